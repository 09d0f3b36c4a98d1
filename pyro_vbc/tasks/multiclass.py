"""One class a row. y holds class indices [N]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.raters import all_given_labels
from pyro_vbc.data.tables.cells import as_text, category_text, distinct_texts
from pyro_vbc.data.tables.numbers import readings
from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.plugins.custom import build_part, likelihood_class
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.stats import calibration
from pyro_vbc.tasks.base import Task

RISKS = (0.01, 0.05)
"""The error rates at which the metrics give the share of rows that could be automated."""
_MOST_GRADES = 20
"""Labels with fractions, such as half stars, are classes if they have no more values than this."""
_FEW_CLASSES = 16
"""With fewer, the classes are too short a last axis for a softmax to vectorise, so the rows go last."""


@dataclass(frozen=True)
class Multiclass(Task):
    name = "multiclass"
    noun = "classes"
    is_multiclass = True
    nll = "nll"
    headline = ("accuracy",)
    defaults = {"kl_share": 1.0, "prior_scale": 6.0, "num_particles": 10, "signed": False}

    @classmethod
    def _classes_in(cls, examples: Examples) -> np.ndarray:
        declared = examples.declared_classes
        return _distinct_classes(all_given_labels(examples) if declared is None else declared, examples.name)

    def encode(self, examples: Examples) -> Tensor:
        assert examples.labels is not None
        if examples.labels.ndim == 2:
            raise InputError(f"{examples.name} has a set of labels a row, and the model predicts one class")
        codes, texts = distinct_texts(pd.Series(examples.labels))
        unknown = [text for text in texts if self.find(text) is None]
        if unknown:
            raise InputError(
                f"{examples.name} has the classes {listing(unknown)}, which the model does not know "
                f"(it knows {listing(self.names)}): remove them, or pass them as unfamiliar data with --ood"
            )
        positions = np.array([self.find(text) for text in texts], np.int64)
        return torch.from_numpy(positions[codes])

    def encode_known(self, known: Any, rows: int) -> Tensor:
        raise InputError("known labels need a multi-label model: this one predicts one class a row")

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return self.array[decisions]

    def texts(self, decisions: np.ndarray) -> list[str]:
        return [self.names[decision] for decision in decisions.tolist()]

    def strata(self, y: Tensor) -> Tensor:
        return y

    def indicators(self, y: Tensor) -> Tensor:
        return y[:, None] == torch.arange(len(self.classes), device=y.device)

    def class_weights(self, setting: Any, y: Tensor) -> Tensor:
        counts = torch.bincount(y, minlength=len(self.classes)).clamp(min=1)
        weights = 1 / counts if setting == "balanced" else self.given_weights(setting)
        # A mean of 1 over the rows leaves the balance with the KL term as it was.
        return weights / weights[y].mean()

    def row_weights(self, y: Tensor, class_weight: Tensor | None) -> Tensor:
        return super().row_weights(y, None) if class_weight is None else class_weight[y]

    def likelihood(self, plan: Plan, config: Config) -> Likelihood:
        return build_part("likelihood", config.likelihood, True, plan.dim, len(self.classes))

    def ranks(self, config: Config) -> list[int]:
        if config.order:
            positions = [position for position in map(self.find, config.order) if position is not None]
            wrong = [name for position, name in enumerate(self.names) if positions.count(position) != 1]
            if wrong:
                raise InputError(f"the order must name each class once, and does not for {listing(wrong)}")
            return np.argsort(positions).tolist()
        if not likelihood_class(config).ordered:
            return []
        return _ranks_of_numbers(self.classes)

    def link(self, logits: Tensor) -> Tensor:
        if logits.ndim > 1 and logits.shape[-1] < _FEW_CLASSES:
            return logits.mT.softmax(-2).mT
        return logits.softmax(-1)

    def entropy(self, probs: Tensor) -> Tensor:
        return -(probs * probs.clamp(min=1e-30).log()).sum(-1)

    def energy(self, logits: Tensor) -> Tensor:
        return -logits.logsumexp(-1)

    def hits(self, logits: Tensor, y: Tensor) -> Tensor:
        return logits.argmax(-1) == y

    def expected_error(self, probs: Tensor, labels: Tensor) -> Tensor:
        # A sum of the other classes keeps its precision where 1 - p would round to 0.
        return probs.masked_fill(self.indicators(labels), 0).sum(1, keepdim=True)

    def confidence(self, probs: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        return probs[np.arange(len(probs)), decisions]

    def loss(self, decisions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return (decisions != y).astype(float)

    def calibration_pairs(self, probs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return probs.max(1), probs.argmax(1) == y

    def brier(self, probs: np.ndarray, y: np.ndarray) -> float:
        return calibration.brier(probs, y)

    def decision_metrics(self, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return {"accuracy": float((decisions == y).mean())}

    def metrics(self, probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        true_probs = probs[np.arange(len(y)), y]
        true_rank = (probs > true_probs[:, None]).sum(1)
        metrics = self.decision_metrics(decisions, y)
        metrics["majority_accuracy"] = float(np.bincount(y).max() / len(y))
        metrics["top5_accuracy"] = float((true_rank < 5).mean())
        confidence = self.confidence(probs, decisions)
        losses = self.loss(decisions, y)
        for risk in RISKS:
            metrics[f"automated_at_{100 * risk:.0f}pct"] = calibration.automation(confidence, losses, risk)[0]
        return metrics


def _ranks_of_numbers(classes: Sequence[Any]) -> list[int]:
    """Each class's place by its value. 1,000 is a thousand or one, so both readings must give one order."""
    names = listing(map(as_text, classes))
    advice = "list them from lowest to highest, with --order or order="
    numbers = readings(Table(pd.DataFrame({"class": list(classes)})), "class")
    orders = [
        values.argsort().argsort() for values in (numbers.point, numbers.comma) if np.isfinite(values).all()
    ]
    if not orders:
        raise InputError(f"the classes {names} are no numbers: {advice}")
    if (orders[0] != orders[-1]).any():
        raise InputError(f"the order of the classes {names} depends on their decimal mark: {advice}")
    return orders[0].tolist()


def _distinct_classes(labels: np.ndarray, name: str) -> np.ndarray:
    """The sorted classes among labels [N]. `name` is the dataset's, for messages."""
    distinct = pd.unique(labels)
    if labels.dtype.kind in "OUS":
        # Spellings of one class are merged. Going backwards keeps the spelling that comes first in the data.
        spellings = {category_text(label): label for label in distinct[::-1]}
        distinct = np.array(list(spellings.values()), dtype=labels.dtype)
    try:
        classes = np.sort(distinct)
    except TypeError:  # numbers and text together
        classes = np.array(sorted(distinct, key=as_text), dtype=object)
    has_fractions = any(isinstance(label, float | np.floating) and label % 1 for label in classes)
    if has_fractions and len(classes) > min(_MOST_GRADES, len(labels) / 2):
        raise InputError(
            f"Unknown label type: continuous. The labels of {name} are measurements, not classes"
        )
    if len(classes) < 2:
        raise InputError(f"{name} has only one class, {listing(classes)}: a classifier needs two or more")
    return classes
