"""What the report says."""

from types import ModuleType
from typing import Any

import numpy as np
import torch

from pyro_vbc.evaluation import geometry
from pyro_vbc.evaluation.measure import Evaluation, Outputs
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.report import multiclass, multilabel, plots
from pyro_vbc.report.cases import cases
from pyro_vbc.report.page import Element, Section, figure, table, text
from pyro_vbc.report.summary import curves, summary
from pyro_vbc.utils.formatting import percent

WORDING = {"multiclass": multiclass, "multilabel": multilabel}
"""What each task's report says in its own way."""
MAP_CLASSES = 10
MAP_ROWS = 1000


def of_evaluation(predictor: Predictor, evaluation: Evaluation) -> dict[str, Section]:
    wording, loss = WORDING[predictor.task.name], evaluation.loss
    sure_first = np.argsort(-evaluation.confidence, kind="stable")
    wrong = sure_first[loss[sure_first] > 0.5]
    look = [cases(predictor, evaluation, sure_first[::-1], "Most uncertain")]
    look += [
        cases(predictor, evaluation, wrong, "Most confidently wrong")
        if len(wrong)
        else text("No test row is wrong.")
    ]
    if predictor.plan.members > 1:
        disputed = np.argsort(-evaluation.prediction.epistemic, kind="stable")
        look.append(cases(predictor, evaluation, disputed, "Where the members disagree most"))
    if flagged := int(evaluation.prediction.ood.sum()):
        strangest = np.argsort(-evaluation.prediction.ood_score, kind="stable")[:flagged]
        look.append(cases(predictor, evaluation, strangest, "Flagged as unfamiliar"))
    return {
        "summary": Section("In short", summary(predictor, evaluation, wording)),
        "curves": Section("ROC and precision–recall curves", curves(evaluation)),
        "calibration": Section("Calibration", _calibration(predictor, evaluation, wording)),
        "errors": Section("Errors", wording.errors(predictor, evaluation)),
        "cases": Section("Rows to look at", look),
        "embedding": Section("Embedding space", _embedding(predictor, evaluation, wording)),
    }


def _calibration(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    f, prediction, y = evaluation.figures, evaluation.prediction, evaluation.y
    titles = {
        "nll": "NLL",
        "joint_nll": "joint NLL",
        "brier": "Brier score",
        "ece": "ECE, 15 equal-width bins",
        "ece_equal_mass": "ECE, 15 equal-mass bins",
    }
    pairs = [predictor.task.calibration_pairs(probs, y) for probs in (prediction.probs, prediction.raw_probs)]
    parts, explanation = _entropy_parts(predictor.plan.members, evaluation, wording)
    return [
        table(
            ["", f"calibrated (T = {f['temperature']:.2f}, spread × {f['spread']:.2f})", "raw"],
            [[title, f[name], f[f"raw_{name}"]] for name, title in titles.items() if name in f],
        ),
        figure(
            plots.reliability(*pairs),
            f"Reliability of {wording.CALIBRATED}. A calibrated model lies "
            "on the dotted line; larger dots stand for more predictions.",
        ),
        figure(
            plots.risk_and_entropy(evaluation.confidence, evaluation.loss, wording.RISK, parts),
            f"Risk against coverage (AURC {f['aurc']:.4f}), and each row's entropy in its two parts.",
        ),
        text(*explanation),
    ]


def _entropy_parts(
    members: int, evaluation: Evaluation, wording: ModuleType
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The two parts of each row's entropy by name, and sentences on what they mean."""
    f, found = evaluation.figures, evaluation.prediction
    if members == 1:
        return {"expected entropy": found.expected_entropy, "mutual information": found.mutual_information}, [
            f"Of a mean entropy of {f['entropy']:.3f} nats, {f['mutual_information']:.3f} is mutual "
            "information: disagreement between draws.",
            "That spread comes from the embedding z, and not from the weights, of which there is one set.",
            wording.ENTROPY_NOTE,
            "It is no sign of unfamiliar input; the OOD score is.",
        ]
    return {"aleatoric": found.scores["entropy"] - found.epistemic, "epistemic": found.epistemic}, [
        f"Of a mean entropy of {f['entropy']:.3f} nats, {f['epistemic']:.3f} is epistemic: disagreement "
        f"between the {members} members, which more training rows would reduce.",
        "The rest is aleatoric: all members find those rows ambiguous.",
    ]


def _embedding(predictor: Predictor, evaluation: Evaluation, wording: ModuleType) -> list[Element]:
    names, rng = predictor.task.names, np.random.default_rng(0)
    y = predictor.task.indicators(torch.from_numpy(evaluation.y)).numpy()
    common = np.argsort(-y.sum(0), kind="stable")

    def sample(classes: np.ndarray, only_theirs: bool) -> tuple[np.ndarray, np.ndarray]:
        members = y[:, classes]
        rows = rng.permutation(len(y))
        # The classes in question come first, or a thousand others would crowd them out.
        rows = rows[np.argsort(~members[rows].any(1), kind="stable")]
        rows = rows[: min(MAP_ROWS, max(int(members.any(1).sum()), 1) if only_theirs else MAP_ROWS)]
        return evaluation.prediction.embedding[rows], members[rows]

    shown = np.sort(common[: multiclass.MATRIX_CLASSES])
    angles = geometry.class_angles(*sample(shown, True))
    part = (
        f" The {len(shown)} commonest of {len(names):,} classes are shown." if len(shown) < len(names) else ""
    )
    mapped = wording.map_order(common[:MAP_CLASSES])
    embedding, members = sample(mapped, False)
    groups = np.where(members.any(1), members.argmax(1), -1)
    return [
        figure(
            plots.matrix(angles, [names[c] for c in shown], "", "", "degrees"),
            f"Mean angle between the embeddings of two rows. Orthogonal classes show 90.{part}",
        ),
        figure(
            plots.embedding_map(geometry.flat_map(embedding), groups, [names[c] for c in mapped]),
            f"t-SNE map of {len(groups):,} mean embeddings, by true {wording.MAPPED}.",
        ),
    ]


def of_unfamiliar(
    predictor: Predictor, name: str, familiar: Outputs, unfamiliar: Outputs, f: dict[str, Any]
) -> Section:
    scores = [
        [score.replace("_", " "), each["auroc"], each["aupr"], each["fpr95"]]
        for score, each in ({"default": f} | f["scores"]).items()
    ]
    return Section(
        f"Unfamiliar data: {name}",
        [
            text(
                f"The flag marks {percent(f['flagged'])} of these {f['rows']:,} rows.",
                "The default score ranks one of them above a familiar row "
                f"{percent(f['auroc'])} of the time (AUROC).",
                "The prior's density has no closed form for label sets, and is left out."
                if "prior_density" not in f["scores"]
                else "",
            ),
            figure(
                plots.detection(familiar.scores, unfamiliar.scores, float(predictor.steps.ood.threshold)),
                "The further the two colours lie apart, the better.",
            ),
            table(["score", "AUROC", "AUPR", "FPR at 95% TPR"], scores),
        ],
    )


def of_shift(shift: dict[str, Any]) -> Section:
    main, title = ("accuracy", "accuracy") if "accuracy" in shift else ("micro_f1", "micro-F1")
    each = shift["corruptions"]
    by_level = {
        label: np.array([kind[name] for kind in each.values()])
        for name, label in ((main, title), ("ece", "ECE"))
    }
    rows = [
        [kind.replace("_", " "), *(float(np.mean(levels[name])) for name in (main, "ece", "flagged"))]
        for kind, levels in each.items()
    ]
    return Section(
        "Corrupted images",
        [
            text(
                f"Over {len(each)} corruptions at 5 levels ({shift['source']}; "
                f"{shift['rows']:,} images each),",
                f"mean {title} is {percent(shift[main])} and mean ECE is {shift['ece']:.3f}. The OOD "
                f"flag marks {percent(shift['flagged'])} of the images.",
            ),
            figure(plots.shift_boxes(by_level), "Each box spans the kinds of corruption at one level."),
            table(["corruption", title, "ECE", "flagged"], rows),
        ],
    )


def of_training(predictor: Predictor) -> Section:
    config, plan, training = predictor.config, predictor.plan, predictor.record
    objective = f"{config.objective}, KL weight {plan.kl_weight:.3g}, {plan.num_particles} particles"
    recipe = f"{plan.epochs} epochs of {plan.optimizer}, batch {plan.batch_size}, augmentation {plan.augment}"
    settings = [
        ["model", predictor.describe_model()],
        ["objective", f"{objective}, {config.num_draws} draws"],
        ["training", f"{recipe}, seed {config.seed}"],
        ["rows", predictor.record.describe_rows()],
        *(["input", line] for line in predictor.schema.summary()),
    ]
    if plan.layers and training.threshold:
        sizes = " + ".join(str(len(layer)) for layer in plan.layers)
        settings.append(
            ["labels", f"{config.chain} chain of {sizes}, {training.threshold['kind']} thresholds"]
        )
    settings += [[f"{role} column", name] for role, name in (training.origin or {}).get("extras", {}).items()]
    if training.recalibrated:
        settings.append(["recalibrated", f"on {training.recalibrated.rows:,} new rows"])
    drawn = plots.training_curves(training.history, training.kept_epoch)
    return Section(
        "Training",
        [
            figure(drawn, "The dotted line marks the epoch that was kept."),
            table(["setting", "value"], settings),
        ],
    )
