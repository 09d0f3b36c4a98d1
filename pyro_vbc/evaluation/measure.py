"""Metrics on labelled test rows and on unfamiliar ones. Rates are fractions of 1, and likelihoods in nats."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import DataWarning, warn
from pyro_vbc.evaluation.per_class import class_figures
from pyro_vbc.predictor.decide import Evidence, Verdicts, decide
from pyro_vbc.predictor.posthoc.ood import PARTS
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.stats import calibration, metrics

COVERAGES = (0.9, 0.95)
MAX_ERRORS = (0.01, 0.02, 0.05)

Outputs = SimpleNamespace
"""Attributes of `Prediction` for all rows, as arrays. `scores` holds every OOD score by name."""


@dataclass(frozen=True)
class Evaluation:
    examples: Examples
    rows: Rows
    y: np.ndarray
    prediction: Outputs
    confidence: np.ndarray
    loss: np.ndarray
    figures: dict[str, float]
    classes: dict[str, dict[str, Any]]
    verdicts: dict[float, Verdicts]
    """For each of MAX_ERRORS. A run without an error bound has none."""


def predict(predictor: Predictor, rows: Rows, y: Tensor | None = None) -> Outputs:
    names = ["probs", "decisions", "embedding", "expected_entropy", "mutual_information", "energy"]
    names += ["epistemic", "ood_score", "ood", "ood_parts", "expected_error"]
    # For label sets, p(z) would be a sum over every possible set.
    names += ["prior_density"] * (not predictor.plan.layers)
    names += ["log_likelihood", "raw.probs", "raw.log_likelihood"] * (y is not None)
    arrays = predictor.outputs(rows, *names, y=y, predictive=True)
    found = {name.replace(".", "_"): array for name, array in zip(names, arrays, strict=True)}
    scores = {
        "default": found["ood_score"],
        "confidence": 1 - found["probs"].max(1),
        "energy": found["energy"],
    }
    scores |= {"epistemic": found["epistemic"]} if predictor.plan.members > 1 else {}
    scores |= dict(zip(PARTS, found["ood_parts"].T, strict=True))
    return Outputs(**found, scores=scores | {name: found[name] for name in {"prior_density"} & set(found)})


def evaluate(predictor: Predictor, examples: Examples, rows: Rows | None = None) -> Evaluation:
    """`rows` are the examples already encoded, in which case all of them must have labels."""
    examples, task = drop_unlabelled(examples), predictor.task
    labels = task.encode(examples)
    rows, y = rows or predictor.schema.encode(examples.inputs), labels.numpy()
    renewed = predictor.record.recalibrated
    if renewed and renewed.digest == predictor.schema.digest(rows, labels):
        warn("the run was recalibrated on these very rows, so the figures are too optimistic")
    found = predict(predictor, rows, labels)
    confidence, loss = task.confidence(found.probs, found.decisions), task.loss(found.decisions, y)
    raw = task.calibration_metrics(found.raw_probs, y, found.raw_log_likelihood)
    figures = {
        **task.metrics(found.probs, found.decisions, y),
        **task.calibration_metrics(found.probs, y, found.log_likelihood),
        "aurc": calibration.aurc(confidence, loss),
        "entropy": float(found.expected_entropy.mean() + found.mutual_information.mean()),
        "expected_entropy": float(found.expected_entropy.mean()),
        "mutual_information": float(found.mutual_information.mean()),
        **{f"raw_{name}": value for name, value in raw.items()},
        "epistemic": float(found.epistemic.mean()),
        "spread": float(predictor.network.spread),
        "temperature": float(predictor.network.likelihood.temperature),
        "false_alarm_rate": float(found.ood.mean()),
        "stated_false_alarm_rate": predictor.steps.ood.stated_rate(predictor.config),
    }
    probs, decisions, steps = (
        torch.from_numpy(found.probs),
        torch.from_numpy(found.decisions),
        predictor.steps,
    )
    truth, chosen = task.indicators(labels).numpy(), task.indicators(decisions).numpy()
    marks = {"flagged": found.ood[:, None]}
    for coverage in COVERAGES:
        # The report says if the conformal rows are too few, and nobody asked for these sets.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            sets = steps.sets.of(probs, steps.sets.floors(task, coverage)[0]).numpy()
        marks[f"coverage_{coverage * 100:.0f}"] = sets
        figures[f"coverage_{coverage * 100:.0f}"] = float((sets | ~truth).all(1).mean())
        figures[f"set_size_{coverage * 100:.0f}"] = float(sets.sum(1).mean())
    losses = task.bounded_loss(decisions, labels).numpy()
    verdicts = _verdicts(predictor, rows, found, marks["coverage_90"]) if len(steps.accept.losses) else {}
    for bound, verdict in verdicts.items():
        accepted, at = verdict.accept, f"at_{100 * bound:.0f}pct"
        figures[f"accepted_{at}"] = float(accepted.mean())
        figures[f"accepted_error_{at}"] = float(losses[accepted].sum() / max(accepted.sum(), 1))
        marks[f"accepted_and_missed_{at}"] = accepted[:, None] & ~chosen
    known = np.broadcast_to(~np.isnan(y.reshape(len(y), -1)), truth.shape)
    classes = class_figures(task.names, truth, known, chosen, found.probs, marks)
    return Evaluation(
        examples, rows, y, found, confidence, loss, figures | {"rows": len(y)}, classes, verdicts
    )


def _verdicts(predictor: Predictor, rows: Rows, found: Outputs, sets: np.ndarray) -> dict[float, Verdicts]:
    """What `decide` answers at each of MAX_ERRORS. `sets` are those at its default coverage."""
    faults = predictor.cell_limits.faults(rows)
    evidence = Evidence(found.probs, found.decisions, sets, 0.9, found.ood_score, found.ood, faults)
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return {bound: decide(predictor, evidence, bound) for bound in MAX_ERRORS}


def detection_figures(familiar: Outputs, unfamiliar: Outputs) -> dict[str, Any]:
    """The default score's figures, and under "scores" those of every other score."""
    each = {
        name: metrics.detection_metrics(score, unfamiliar.scores[name])
        for name, score in familiar.scores.items()
    }
    return {
        **each.pop("default"),
        "flagged": float(unfamiliar.ood.mean()),
        "rows": len(unfamiliar.ood),
        "scores": each,
    }
