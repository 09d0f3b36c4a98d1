"""What the report says."""

from collections import Counter
from typing import Any

import numpy as np

from pyro_vbc.analysis import geometry, metrics, plots
from pyro_vbc.analysis.prediction import Prediction
from pyro_vbc.report.cases import cases
from pyro_vbc.report.page import Block, Section, figure, table, text
from pyro_vbc.report.summary import summary
from pyro_vbc.runs.evaluating import Evaluation
from pyro_vbc.runs.run import Run

MATRIX_CLASSES = 20
MAP_CLASSES = 10
MAP_ROWS = 1000


def of_evaluation(run: Run, evaluation: Evaluation) -> dict[str, Section]:
    prediction, y = evaluation.prediction, evaluation.y
    confidence, loss = metrics.confidence_and_loss(prediction.probs, prediction.decisions, y)
    sure_first = np.argsort(-confidence, kind="stable")
    wrong = sure_first[loss[sure_first] > 0.5]
    look = [cases(run, evaluation, sure_first[::-1], confidence, "Most uncertain")]
    look += [
        cases(run, evaluation, wrong, confidence, "Most confidently wrong")
        if len(wrong)
        else text("No test row is wrong.")
    ]
    return {
        "summary": Section("In short", summary(run, evaluation, confidence, loss)),
        "calibration": Section("Calibration", _calibration(evaluation, confidence, loss)),
        "errors": Section("Errors", (_confusion if y.ndim == 1 else _label_errors)(run, evaluation)),
        "cases": Section("Rows to look at", look),
        "embedding": Section("Embedding space", _embedding(run, evaluation)),
    }


def _calibration(evaluation: Evaluation, confidence: np.ndarray, loss: np.ndarray) -> list[Block]:
    f, prediction, y = evaluation.figures, evaluation.prediction, evaluation.y
    titles = {
        "nll": "NLL",
        "joint_nll": "joint NLL",
        "brier": "Brier score",
        "ece": "ECE, 15 equal-width bins",
        "ece_equal_mass": "ECE, 15 equal-mass bins",
    }
    pairs = [metrics.calibration_pairs(probs, y) for probs in (prediction.probs, evaluation.raw_probs)]
    risk = "error rate" if y.ndim == 1 else "1 − F1"
    return [
        table(
            ["", f"calibrated (T = {f['temperature']:.2f})", "raw"],
            [[title, f[name], f[f"raw_{name}"]] for name, title in titles.items() if name in f],
        ),
        figure(
            plots.reliability(*pairs),
            f"Reliability of {'the top class' if y.ndim == 1 else 'every label'}. A calibrated model lies "
            "on the dotted line; larger dots stand for more predictions.",
        ),
        figure(
            plots.risk_and_entropy(
                confidence, loss, risk, prediction.expected_entropy, prediction.mutual_information
            ),
            f"Risk against coverage (AURC {f['aurc']:.4f}), and each row's entropy in its two parts.",
        ),
        text(
            f"Of a mean entropy of {f['entropy']:.3f} nats, {f['mutual_information']:.3f} is mutual "
            "information: disagreement between draws.",
            "That spread comes from the embedding z, and not from the weights, of which there is one set.",
            ""
            if y.ndim == 1
            else "For label sets it includes earlier layers' draws, and is summed over the labels.",
            "It is no sign of unfamiliar input; the OOD score is.",
        ),
    ]


def _confusion(run: Run, evaluation: Evaluation) -> list[Block]:
    y, guess, names = evaluation.y, evaluation.prediction.decisions, run.schema.labels.names
    wrong = y != guess
    mistakes = Counter(zip(y[wrong].tolist(), guess[wrong].tolist(), strict=True))
    shown, caption = list(range(len(names))), "Test rows by true and predicted class."
    if len(names) > MATRIX_CLASSES:
        confused = [c for pair, _ in mistakes.most_common() for c in pair] + shown
        shown = list(dict.fromkeys(confused))[:MATRIX_CLASSES]
        caption += f" Only the {MATRIX_CLASSES} most confused of {len(names):,} classes are shown."
    counts = np.array([np.bincount(guess[y == c], minlength=len(names)) for c in shown])
    shares = (counts / counts.sum(1, keepdims=True).clip(1))[:, shown]
    drawn = plots.matrix(
        counts[:, shown], [names[c] for c in shown], "predicted", "true", "share of the true class", shares
    )
    pairs = [[names[true], names[other], rows] for (true, other), rows in mistakes.most_common(8)]
    return [figure(drawn, caption)] + [
        table(["true", "predicted", "rows"], pairs, "Commonest mistakes")
    ] * bool(pairs)


def _label_errors(run: Run, evaluation: Evaluation) -> list[Block]:
    y, on, f = evaluation.y, evaluation.prediction.decisions, evaluation.figures
    found, missed, false = (on & (y == 1)).sum(0), (~on & (y == 1)).sum(0), (on & (y == 0)).sum(0)
    f1, rows = 2 * found / (2 * found + missed + false).clip(1), found + missed
    titles = {f"p_at_{k}": f"P@{k}" for k in (1, 3, 5, 10)} | {
        f"{kind}_f1": f"{kind}-F1" for kind in ("micro", "macro", "sample")
    }
    titles |= {"hamming_loss": "Hamming loss", "subset_accuracy": "subset accuracy"}
    common = [
        [run.schema.labels.names[j], found[j], missed[j], false[j], float(f1[j])]
        for j in np.argsort(-rows)[:15]
    ]
    blocks = [
        table(list(titles.values()), [[f[name] for name in titles]]),
        text("Label sets have no confusion matrix, so each label's own errors stand in its place."),
        table(["label", "found", "missed", "false", "F1"], common, "Commonest labels"),
    ]
    if (rows > 0).sum() > len(common):
        blocks.append(
            figure(
                plots.label_quality(rows[rows > 0], f1[rows > 0]),
                "F1 of every label that occurs in the test rows.",
            )
        )
    return blocks


def _embedding(run: Run, evaluation: Evaluation) -> list[Block]:
    y, names, rng = evaluation.y, run.schema.labels.names, np.random.default_rng(0)
    counts = np.bincount(y, minlength=len(names)) if y.ndim == 1 else (y == 1).sum(0)
    common = np.argsort(-counts, kind="stable")

    def sample(classes: np.ndarray, only_theirs: bool) -> tuple[np.ndarray, np.ndarray]:
        members = y[:, None] == classes if y.ndim == 1 else y[:, classes] == 1
        rows = rng.permutation(len(y))
        # The classes in question come first, or a thousand others would crowd them out.
        rows = rows[np.argsort(~members[rows].any(1), kind="stable")]
        rows = rows[: min(MAP_ROWS, max(int(members.any(1).sum()), 1) if only_theirs else MAP_ROWS)]
        return evaluation.prediction.embedding[rows], members[rows]

    shown = np.sort(common[:MATRIX_CLASSES])
    angles = geometry.class_angles(*sample(shown, True))
    part = (
        f" The {len(shown)} commonest of {len(names):,} classes are shown." if len(shown) < len(names) else ""
    )
    mapped = np.sort(common[:MAP_CLASSES]) if y.ndim == 1 else common[:MAP_CLASSES][::-1]
    embedding, members = sample(mapped, False)
    groups = np.where(members.any(1), members.argmax(1), -1)
    return [
        figure(
            plots.matrix(angles, [names[c] for c in shown], "", "", "degrees"),
            f"Mean angle between the embeddings of two rows. Orthogonal classes show 90.{part}",
        ),
        figure(
            plots.embedding_map(geometry.flat_map(embedding), groups, [names[c] for c in mapped]),
            f"t-SNE map of {len(groups):,} mean embeddings, by true "
            f"{'class' if y.ndim == 1 else 'label (the rarest listed one of each row)'}.",
        ),
    ]


def of_unfamiliar(
    run: Run, name: str, familiar: Prediction, unfamiliar: Prediction, f: dict[str, Any]
) -> Section:
    scores = [
        [score.replace("_", " "), each["auroc"], each["aupr"], each["fpr95"]]
        for score, each in ({"default": f} | f["scores"]).items()
    ]
    return Section(
        f"Unfamiliar data: {name}",
        [
            text(
                f"The flag marks {f['flagged']:.1%} of these {f['rows']:,} rows.",
                "The default score ranks one of them above a familiar row "
                f"{f['auroc']:.1%} of the time (AUROC).",
                "The prior's density has no closed form for label sets, and is left out."
                if run.schema.labels.multilabel
                else "",
            ),
            figure(
                plots.detection(familiar.scores, unfamiliar.scores, run.alarm[0]),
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
                f"mean {title} is {shift[main]:.1%} and mean ECE is {shift['ece']:.3f}. The OOD flag marks "
                f"{shift['flagged']:.0%} of the images.",
            ),
            figure(plots.shift_boxes(by_level), "Each box spans the kinds of corruption at one level."),
            table(["corruption", title, "ECE", "flagged"], rows),
        ],
    )


def of_training(run: Run) -> Section:
    config, plan, training = run.config, run.blueprint, run.training
    recipe, rows = training["recipe"], training["rows"]
    judged = (
        f"{training['folds']}-fold cross-validation" if training["folds"] else f"{rows['val']:,} validation"
    )
    settings = [
        [
            "model",
            f"{config.guide} guide, {config.prior} prior, {plan.encoder} "
            f"encoder{' (frozen)' * plan.frozen}, k = {plan.dim}",
        ],
        [
            "objective",
            f"{config.objective}, KL weight {plan.kl_weight:.3g}, {recipe['num_particles']} "
            f"particles, {config.num_draws} draws",
        ],
        [
            "training",
            f"{recipe['epochs']} epochs of {recipe['optimizer']}, batch {recipe['batch_size']}, "
            f"augmentation {recipe['augment']}, seed {config.seed}",
        ],
        ["rows", f"{rows['train']:,} training, {judged}, {rows['conformal']:,} conformal"],
        *(["input", line] for line in run.schema.inputs.summary()),
    ]
    if plan.layers:
        sizes = " + ".join(str(len(layer)) for layer in plan.layers)
        settings.append(
            ["labels", f"{config.chain} chain of {sizes}, {training['threshold']['kind']} thresholds"]
        )
    curves = plots.training_curves(training["history"], training["kept_epoch"])
    return Section(
        "Training",
        [
            figure(curves, "The dotted line marks the epoch that was kept."),
            table(["setting", "value"], settings),
        ],
    )
