"""What a task decides: the labels' encoding, the likelihood, the strata of the split and the metrics.

y is always as `encode` gives it. Methods that take tensors run on any device and export to ONNX.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.data.tables.cells import as_text, category_text
from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.stats import calibration


@dataclass(frozen=True)
class Task:
    name: ClassVar[str]
    noun: ClassVar[str]
    """What messages call its classes."""
    is_multiclass: ClassVar[bool]
    """Whether a row has exactly one class, so that its decision is wholly right or wholly wrong."""
    nll: ClassVar[str]
    """The name of its negative log-likelihood among the figures."""
    headline: ClassVar[tuple[str, ...]]
    """The figures that say how often it is right."""
    defaults: ClassVar[dict[str, Any]]
    """The objective's. `kl_share` is the KL weight times k, and `signed` says that z needs both signs."""

    classes: list[Any]
    dtype: str
    """NumPy's name for the type in which the user gave the classes."""

    @classmethod
    def fit(cls, examples: Examples) -> Self:
        classes = cls._classes_in(examples)
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"{examples.name} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}"
            )
        plain = [c.item() if isinstance(c, np.generic) else c for c in classes.tolist()]
        if not all(isinstance(c, str | int | float) for c in plain):
            raise InputError(
                f"Unknown label type: {type(plain[0]).__name__}. Labels must be text or whole numbers"
            )
        return cls(plain, classes.dtype.str)

    def to_json(self) -> dict[str, Any]:
        return {"task": self.name, "classes": self.classes, "dtype": self.dtype}

    @cached_property
    def array(self) -> np.ndarray:
        return np.array(self.classes, dtype=self.dtype)

    @cached_property
    def names(self) -> list[str]:
        return [as_text(c) for c in self.classes]

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {category_text(c): i for i, c in enumerate(self.classes)}

    def index(self, label: Any) -> int:
        """The position of a class, given in any spelling."""
        if (found := self._positions.get(category_text(label))) is None:
            raise InputError(
                f"the model does not know the label {as_text(label)!r}; it knows {listing(self.names)}"
            )
        return found

    def joined(self, chosen: np.ndarray) -> list[str]:
        """Booleans [N, C] -> each row's names, joined with a bar."""
        names = np.array([name.replace("|", "\\|") for name in self.names], dtype=object)
        return ["|".join(names[row]) for row in chosen]

    def listed(self, chosen: np.ndarray) -> list[list[Any]]:
        """Booleans [N, C] -> a list of each row's classes."""
        return [self.array[row].tolist() for row in chosen]

    def given_weights(self, setting: Any) -> Tensor:
        """A dict from class to weight -> [C]."""
        if not isinstance(setting, dict) or not all(0 <= weight < np.inf for weight in setting.values()):
            raise InputError(
                f"class_weight must be 'balanced' or a dict of weights that are not negative, not {setting!r}"
            )
        weights = torch.ones(len(self.classes))
        for label, weight in setting.items():
            weights[self.index(label)] = max(float(weight), 1e-12)
        return weights

    def calibration_metrics(
        self, probs: np.ndarray, y: np.ndarray, log_likelihood: np.ndarray
    ) -> dict[str, float]:
        pairs = self.calibration_pairs(probs, y)
        return {
            self.nll: -float(log_likelihood.mean(dtype=float)),
            "ece": calibration.ece(*pairs),
            "ece_equal_mass": calibration.ece(*pairs, equal_mass=True),
            "brier": self.brier(probs, y),
        }

    # Labels, from the user and back.

    @classmethod
    def _classes_in(cls, examples: Examples) -> np.ndarray:
        raise NotImplementedError

    def encode(self, examples: Examples) -> Tensor:
        """Class indices [N], or a matrix [N, C] of floats with NaN for unknown labels."""
        raise NotImplementedError

    def encode_known(self, known: Any, rows: int) -> Tensor:
        """The labels on which a prediction is conditioned, shaped like y."""
        raise NotImplementedError

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        """Decisions as `predict` returns them."""
        raise NotImplementedError

    def values(self, decisions: np.ndarray) -> Any:
        """Decisions as a column of a DataFrame."""
        return self.decode(decisions)

    def texts(self, decisions: np.ndarray) -> list[str]:
        """Decisions as the CSV holds them."""
        raise NotImplementedError

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The columns of a labelled table, where the classes themselves name them."""
        return ()

    # Training.

    @property
    def folds_can_conform(self) -> bool:
        """Whether a member predicts its own fold as it would new rows."""
        return True

    def strata(self, y: Tensor) -> Tensor:
        """[N] groups that a split keeps in proportion, and that each get a mean in the OOD distances."""
        raise NotImplementedError

    def indicators(self, y: Tensor) -> Tensor:
        """[N, C] booleans that say which classes a row has."""
        raise NotImplementedError

    def class_weights(self, setting: Any, y: Tensor) -> Tensor:
        """[C], from "balanced" or a dict."""
        raise NotImplementedError

    def row_weights(self, y: Tensor, class_weight: Tensor | None) -> Tensor:
        """[N], for validation: the temperature must not undo what class weights did in training."""
        return torch.ones(len(y), device=y.device)

    def layers(self, config: Config, y: Tensor) -> list[list[int]]:
        """The labels in each layer of the chain."""
        return []

    def rates(self, learning_rate: float) -> dict[str, tuple[float, float]]:
        """Its entries of `Plan.rates`, beside an encoder with this default learning rate."""
        return {}

    def likelihood(self, plan: Plan, config: Config) -> Likelihood:
        raise NotImplementedError

    # Prediction.

    def link(self, logits: Tensor) -> Tensor:
        """Logits [..., C] -> probabilities [..., C]."""
        raise NotImplementedError

    def entropy(self, probs: Tensor) -> Tensor:
        """Probabilities [..., C] -> entropy in nats [...]."""
        raise NotImplementedError

    def energy(self, logits: Tensor) -> Tensor:
        """Logits [..., C] -> free energy [...]; higher is less familiar."""
        raise NotImplementedError

    def hits(self, logits: Tensor, y: Tensor) -> Tensor:
        """Whether logits [B, C] get each known label right, as a flat tensor."""
        raise NotImplementedError

    def conformity(self, probs: Tensor, y: Tensor) -> Tensor:
        """[B], the lowest probability that a prediction set must take in to hold the row's truth."""
        return torch.where(self.indicators(y), probs, 1).amin(1)

    def expected_error(self, probs: Tensor, labels: Tensor) -> Tensor:
        """[B, n], the probability that each of a row's n labels is wrong: one class, or C yes/no labels."""
        raise NotImplementedError

    def error(self, decisions: Tensor, y: Tensor) -> Tensor:
        """[B], the share of a row's known labels that the decisions get wrong."""
        wrong = (decisions != y).float().masked_fill(y.isnan(), torch.nan)
        return wrong.view(len(y), -1).nanmean(1)

    def bounded_loss(self, decisions: Tensor, y: Tensor) -> Tensor:
        """[B], from 0 to 1. Its mean over the accepted rows is what `max_error` bounds."""
        return self.error(decisions, y)

    def expected_loss(self, probs: Tensor, decisions: Tensor) -> Tensor:
        """[B], what the probabilities expect `bounded_loss` to be. It ranks the rows for automation."""
        return self.expected_error(probs, decisions)[:, 0]

    def confidence(self, probs: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """[N], how sure it is of each decision, as the user sees it."""
        raise NotImplementedError

    # Metrics.

    def loss(self, decisions: np.ndarray, y: np.ndarray) -> np.ndarray:
        """[N], what each decision costs, from 0 to 1."""
        raise NotImplementedError

    def calibration_pairs(self, probs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The stated probabilities and their outcomes, for ECE."""
        raise NotImplementedError

    def brier(self, probs: np.ndarray, y: np.ndarray) -> float:
        raise NotImplementedError

    def decision_metrics(self, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        """The figures that need no probabilities. The first is the one to show alone."""
        raise NotImplementedError

    def metrics(self, probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        """All figures of how often it is right."""
        raise NotImplementedError
