"""Builds the report's sections from the measurements."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from pyro_vbc.evaluation import geometry
from pyro_vbc.evaluation.measure import Evaluation, Outputs
from pyro_vbc.labelling.training_labels import rater_confusion
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import importance, multiclass, multilabel, plots, subgroups
from pyro_vbc.report.cases import cases
from pyro_vbc.report.page import Element, Section, figure, table, text
from pyro_vbc.report.summary import curves, summary
from pyro_vbc.utils.formatting import percent

WORDING = {"multiclass": multiclass, "multilabel": multilabel}
"""For each task, the module with its wording and its error section."""
MAP_CLASSES = 10
MAP_ROWS = 1000
_SHOWN_RATERS = 20


def of_evaluation(predictor: Predictor, evaluation: Evaluation) -> dict[str, Section]:
    """The sections on labelled test rows."""
    wording = WORDING[predictor.task.name]
    sections = {
        "summary": Section("In short", summary(predictor, evaluation, wording)),
        "subgroups": subgroups.section(predictor, evaluation) if evaluation.subgroups else None,
        "importance": importance.section(predictor, evaluation),
        "curves": Section("ROC and precision–recall curves", curves(evaluation)),
        "calibration": Section("Calibration", _calibration(predictor, evaluation, wording)),
        "errors": Section("Errors", wording.errors(predictor, evaluation)),
        "cases": Section("Rows to look at", _rows_to_look_at(predictor, evaluation)),
        "embedding": Section("Embedding space", _embedding(predictor, evaluation, wording)),
    }
    return {key: section for key, section in sections.items() if section is not None}


def _rows_to_look_at(predictor: Predictor, evaluation: Evaluation) -> list[Element]:
    prediction = evaluation.prediction
    confident_first = np.argsort(-evaluation.confidence, kind="stable")
    blocks = [cases(predictor, evaluation, confident_first[::-1], "Most uncertain")]
    wrong = confident_first[evaluation.loss[confident_first] > 0.5]
    if len(wrong):
        blocks.append(cases(predictor, evaluation, wrong, "Most confidently wrong"))
    else:
        blocks.append(text("No test row is wrong."))
    if predictor.plan.members > 1:
        disputed = np.argsort(-prediction.epistemic, kind="stable")
        blocks.append(cases(predictor, evaluation, disputed, "Where the members disagree most"))
    num_flagged = int(prediction.ood.sum())
    if num_flagged:
        flagged = np.argsort(-prediction.ood_score, kind="stable")[:num_flagged]
        blocks.append(cases(predictor, evaluation, flagged, "Flagged as unfamiliar"))
    return blocks


def _calibration(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    figures = evaluation.figures
    prediction = evaluation.prediction
    assert prediction.raw_probs is not None
    titles = {
        "nll": "NLL",
        "joint_nll": "joint NLL",
        "brier": "Brier score",
        "ece": "ECE, 15 equal-width bins",
        "ece_equal_mass": "ECE, 15 equal-mass bins",
    }
    calibrated = predictor.task.calibration_pairs(prediction.probs, evaluation.y)
    raw = predictor.task.calibration_pairs(prediction.raw_probs, evaluation.y)
    parts, explanation = _entropy_parts(predictor.plan.members, evaluation, wording)
    return [
        table(
            ["", f"calibrated (T = {figures['temperature']:.2f}, spread × {figures['spread']:.2f})", "raw"],
            [[titles[name], figures[name], figures[f"raw_{name}"]] for name in titles if name in figures],
        ),
        figure(
            plots.reliability(calibrated, raw),
            f"Reliability of {wording.CALIBRATED}. A calibrated model lies "
            "on the dotted line; larger dots stand for more predictions.",
        ),
        figure(
            plots.risk_and_entropy(evaluation.confidence, evaluation.loss, wording.RISK, parts),
            f"Risk against coverage (AURC {figures['aurc']:.4f}), and each row's entropy in its two parts.",
        ),
        text(*explanation),
    ]


def _entropy_parts(
    members: int, evaluation: Evaluation, wording: ModuleType
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The two parts of each row's entropy by name, and sentences on what they mean."""
    figures = evaluation.figures
    outputs = evaluation.prediction
    opening = f"Of a mean entropy of {figures['entropy']:.3f} nats,"
    if members == 1:
        parts = {
            "expected entropy": outputs.expected_entropy,
            "mutual information": outputs.mutual_information,
        }
        sentences = [
            opening,
            f"{figures['mutual_information']:.3f} is mutual information: disagreement between draws.",
            "That spread comes from the embedding z, and not from the weights, of which there is one set.",
            wording.ENTROPY_NOTE,
            "It is no sign of unfamiliar input; the OOD score is.",
        ]
    else:
        parts = {"aleatoric": outputs.scores["entropy"] - outputs.epistemic, "epistemic": outputs.epistemic}
        sentences = [
            opening,
            f"{figures['epistemic']:.3f} is epistemic: disagreement between the {members} members, "
            "which more training rows would reduce.",
            "The rest is aleatoric: all members find those rows ambiguous.",
        ]
    return parts, sentences


def _embedding(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    num_classes = len(predictor.task.classes)
    angles, shown = angles_between_classes(predictor, evaluation)
    caption = "Mean angle between the embeddings of two rows. Orthogonal classes show 90."
    if len(shown) < num_classes:
        caption += f" The {len(shown)} commonest of {num_classes:,} classes are shown."
    points, groups, names = map_of_embeddings(predictor, evaluation)
    return [
        figure(plots.matrix(angles, shown, "", "", "degrees"), caption),
        figure(
            plots.embedding_map(points, groups, names),
            f"t-SNE map of {len(groups):,} mean embeddings, by true {wording.MAPPED}.",
        ),
    ]


def angles_between_classes(predictor: Predictor, evaluation: Evaluation) -> tuple[np.ndarray, list[str]]:
    """The matrix of angles between the commonest classes, and their names."""
    truth, commonest = _truth_and_commonest(predictor, evaluation)
    shown = np.sort(commonest[: multiclass.MATRIX_CLASSES])
    rows = _sample_rows(truth[:, shown])
    rows = rows[: max(int(truth[:, shown].any(1).sum()), 1)]
    angles = geometry.class_angles(evaluation.prediction.embedding[rows], truth[rows][:, shown])
    return angles, [predictor.task.names[c] for c in shown]


def map_of_embeddings(
    predictor: Predictor, evaluation: Evaluation
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The points [n, 2] of some rows, each one's position among the names or -1, and those names."""
    truth, commonest = _truth_and_commonest(predictor, evaluation)
    mapped = WORDING[predictor.task.name].map_order(commonest[:MAP_CLASSES])
    rows = _sample_rows(truth[:, mapped])
    indicators = truth[rows][:, mapped]
    groups = np.where(indicators.any(1), indicators.argmax(1), -1)
    points = geometry.flat_map(evaluation.prediction.embedding[rows])
    return points, groups, [predictor.task.names[c] for c in mapped]


def _truth_and_commonest(predictor: Predictor, evaluation: Evaluation) -> tuple[np.ndarray, np.ndarray]:
    truth = predictor.task.indicators(torch.from_numpy(evaluation.y)).numpy()
    return truth, np.argsort(-truth.sum(0), kind="stable")


def _sample_rows(indicators: np.ndarray) -> np.ndarray:
    """Rows of the classes in `indicators` [N, n] come first, or other classes would crowd them out."""
    rows = np.random.default_rng(0).permutation(len(indicators))
    return rows[np.argsort(~indicators[rows].any(1), kind="stable")][:MAP_ROWS]


def of_unfamiliar(
    predictor: Predictor, name: str, familiar: Outputs, unfamiliar: Outputs, figures: dict[str, Any]
) -> Section:
    """The section on one set of unfamiliar rows. `figures` are those of `detection_figures`."""
    by_score = {"default": figures} | figures["scores"]
    rows = [
        [score.replace("_", " "), metrics["auroc"], metrics["aupr"], metrics["fpr95"]]
        for score, metrics in by_score.items()
    ]
    sentences = [
        f"The flag marks {percent(figures['flagged'])} of these {figures['rows']:,} rows.",
        "The default score ranks one of them above a familiar row "
        f"{percent(figures['auroc'])} of the time (AUROC).",
    ]
    if "prior_density" not in by_score:
        sentences.append("The prior's density has no closed form for label sets, and is left out.")
    plot = plots.detection(familiar.scores, unfamiliar.scores, float(predictor.steps.ood.threshold))
    return Section(
        f"Unfamiliar data: {name}",
        [
            text(*sentences),
            figure(plot, "The further the two colours lie apart, the better."),
            table(["score", "AUROC", "AUPR", "FPR at 95% TPR"], rows),
        ],
    )


def of_shift(shift: dict[str, Any]) -> Section:
    """The section on corrupted images, from the figures of `shift.measure`."""
    metric, title = ("accuracy", "accuracy") if "accuracy" in shift else ("micro_f1", "micro-F1")
    by_corruption = shift["corruptions"]
    by_level = {
        label: np.array([levels[name] for levels in by_corruption.values()])
        for name, label in ((metric, title), ("ece", "ECE"))
    }
    rows = [
        [kind.replace("_", " "), *(float(np.mean(levels[name])) for name in (metric, "ece", "flagged"))]
        for kind, levels in by_corruption.items()
    ]
    return Section(
        "Corrupted images",
        [
            text(
                f"Over {len(by_corruption)} corruptions at 5 levels ({shift['source']}; "
                f"{shift['rows']:,} images each),",
                f"mean {title} is {percent(shift[metric])} and mean ECE is {shift['ece']:.3f}. The OOD "
                f"flag marks {percent(shift['flagged'])} of the images.",
            ),
            figure(plots.shift_boxes(by_level), "Each box spans the kinds of corruption at one level."),
            table(["corruption", title, "ECE", "flagged"], rows),
        ],
    )


def of_training(predictor: Predictor) -> Section:
    config, plan, record = predictor.config, predictor.plan, predictor.record
    objective = (
        f"{config.name_of('objective')}, KL weight {plan.kl_weight:.3g}, {plan.num_particles} particles"
    )
    recipe = f"{plan.epochs} epochs of {plan.optimizer}, batch {plan.batch_size}, augmentation {plan.augment}"
    settings = [
        ["model", predictor.describe_model()],
        ["objective", f"{objective}, {config.num_draws} draws"],
        ["training", f"{recipe}, seed {config.seed}"],
        ["rows", predictor.record.describe_rows()],
        *(["input", line] for line in predictor.schema.summary()),
    ]
    if plan.layers and record.threshold:
        sizes = " + ".join(str(len(layer)) for layer in plan.layers)
        settings.append(["labels", f"{config.chain} chain of {sizes}, {record.threshold['kind']} thresholds"])
    extra_columns = (record.origin or {}).get("extras", {})
    settings += [[f"{role} column", name] for role, name in extra_columns.items()]
    if record.pool:
        settings.append(["unlabelled", record.pool.describe()])
    if record.recalibrated:
        settings.append(["recalibrated", f"on {record.recalibrated.rows:,} new rows"])
    plot = plots.training_curves(record.history, record.kept_epoch)
    return Section(
        "Training",
        [
            figure(plot, "The dotted line marks the epoch that was kept."),
            table(["setting", "value"], settings),
            *(_raters(predictor) if predictor.network.likelihood.has_label_noise() else []),
        ],
    )


def _raters(predictor: Predictor) -> list[Element]:
    """How often each rater gives the true class, and what that means for the report's figures."""
    frequencies = predictor.network.likelihood.frequencies.cpu().numpy()
    rows = []
    for rater, confusion in rater_confusion(predictor).items():
        matrix = confusion.to_numpy()
        true, answer = np.unravel_index((matrix - np.eye(len(matrix))).argmax(), matrix.shape)
        names = predictor.task.names
        slip = f"{names[answer]!r} for {percent(matrix[true, answer])} of {names[true]!r}"
        rows.append((float(matrix.diagonal() @ frequencies), str(rater), slip))
    worst = [[rater, percent(right), slip] for right, rater, slip in sorted(rows)[:_SHOWN_RATERS]]
    caption = "Label noise, worst rater first" + (
        f" ({len(worst)} of {len(rows)})" if len(rows) > len(worst) else ""
    )
    return [
        table(["rater", "answers that are right", "commonest slip"], worst, caption),
        text(
            "The probabilities are those of the true class.",
            "The sets and the error bound were calibrated on the given labels.",
            "The figures above take the test labels as true, so wrong test labels make them look worse.",
        ),
    ]
