"""Metrics on labelled test rows and on unfamiliar ones. Rates are fractions of 1, and likelihoods in nats."""

import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis import calibration, metrics
from pyro_vbc.classifier import Classifier
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import labelled_only
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import DataWarning
from pyro_vbc.posthoc.ood import PARTS

COVERAGES = (0.9, 0.95)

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


def predict(classifier: Classifier, rows: Rows, y: Tensor | None = None) -> Outputs:
    names = ["probs", "decisions", "embedding", "expected_entropy", "mutual_information", "energy"]
    names += ["epistemic", "ood_score", "ood", "ood_parts"]
    # For label sets, p(z) would be a sum over every possible set.
    names += ["prior_density"] * (not classifier.plan.layers)
    names += ["log_likelihood", "raw.probs", "raw.log_likelihood"] * (y is not None)
    arrays = classifier.outputs(rows, *names, y=y, predictive=True)
    found = {name.replace(".", "_"): array for name, array in zip(names, arrays, strict=True)}
    scores = {
        "default": found["ood_score"],
        "confidence": 1 - found["probs"].max(1),
        "energy": found["energy"],
    }
    scores |= {"epistemic": found["epistemic"]} if classifier.plan.members > 1 else {}
    scores |= dict(zip(PARTS, found["ood_parts"].T, strict=True))
    return Outputs(**found, scores=scores | {name: found[name] for name in {"prior_density"} & set(found)})


def evaluate(classifier: Classifier, examples: Examples, rows: Rows | None = None) -> Evaluation:
    """`rows` are the examples already encoded, in which case all of them must have labels."""
    examples, task = labelled_only(examples), classifier.task
    labels = task.encode(examples)
    rows, y = rows or classifier.schema.encode(examples.inputs), labels.numpy()
    found = predict(classifier, rows, labels)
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
        "spread": float(classifier.network.spread),
        "temperature": float(classifier.network.likelihood.temperature),
        "false_alarm_rate": float(found.ood.mean()),
        "stated_false_alarm_rate": classifier.steps.ood.stated_rate(classifier.config),
    }
    conformity = task.conformity(torch.from_numpy(found.probs), labels).numpy()
    for coverage in COVERAGES:
        # The report says if the conformal rows are too few, and nobody asked for these sets.
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            floor = classifier.steps.sets.floor(coverage)
        figures[f"coverage_{coverage * 100:.0f}"] = float((conformity >= floor).mean())
        figures[f"set_size_{coverage * 100:.0f}"] = float((found.probs >= floor).sum(1).mean())
    return Evaluation(examples, rows, y, found, confidence, loss, figures | {"rows": len(y)})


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
