"""What a task decides: the labels' encoding, the likelihood, the strata of the split and the metrics.

y is always as `encode` gives it. Methods that take tensors run on any device and export to ONNX.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.limits import MAX_CLASSES
from pyro_vbc.data.tables.cells import ClassIndex, as_text
from pyro_vbc.errors import InputError, listing
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.stats import calibration


@dataclass(frozen=True)
class Task:
    """The classes of a dataset, and everything that depends on whether a row has one class or several."""

    name: ClassVar[str]
    noun: ClassVar[str]
    """The word that messages use for the classes: "classes" or "labels"."""
    is_multiclass: ClassVar[bool]
    """Whether a row has exactly one class, so that its decision is wholly right or wholly wrong."""
    nll: ClassVar[str]
    """The name of the negative log-likelihood among the metrics."""
    headline: ClassVar[tuple[str, ...]]
    """The names of the main metrics, which say how often the classifier is right."""
    defaults: ClassVar[dict[str, Any]]
    """Default settings of the objective.

    `kl_share` is the KL weight times k. `signed` says that z needs negative values as well as positive ones.
    """

    classes: list[Any]
    dtype: str
    """NumPy's name for the type in which the user gave the classes."""

    @classmethod
    def fit(cls, examples: Examples) -> Self:
        """The task whose classes are those in the examples."""
        classes = cls._classes_in(examples)
        if len(classes) > MAX_CLASSES:
            raise InputError(
                f"{examples.name} has {len(classes):,} classes, and the limit is {MAX_CLASSES:,}"
            )
        plain = [label.item() if isinstance(label, np.generic) else label for label in classes.tolist()]
        if not all(isinstance(label, str | int | float) for label in plain):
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
        return [as_text(label) for label in self.classes]

    @cached_property
    def _index(self) -> ClassIndex:
        return ClassIndex(self.classes)

    def find(self, label: Any) -> int | None:
        """The position of a class, given in any spelling, or None if it is no class."""
        return self._index.find(label)

    def index(self, label: Any) -> int:
        """Like `find`, but an unknown class is an error."""
        position = self.find(label)
        if position is None:
            raise InputError(
                f"the model does not know the label {as_text(label)!r}; it knows {listing(self.names)}"
            )
        return position

    def format_sets(self, chosen: np.ndarray) -> list[str]:
        """Booleans [N, C] -> the names of each row's classes, joined with "|"."""
        names = np.array([name.replace("|", "\\|") for name in self.names], dtype=object)
        return ["|".join(names[row]) for row in chosen]

    def listed(self, chosen: np.ndarray) -> list[list[Any]]:
        """Booleans [N, C] -> a list of each row's classes."""
        classes = self.array[chosen.nonzero()[1]].tolist()
        return [classes[start:end] for start, end in pairwise([0, *chosen.sum(1).cumsum().tolist()])]

    def given_weights(self, setting: Any) -> Tensor:
        """The user's dict from class to weight -> weights [C]. A class that it leaves out gets 1."""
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

    # Encoding and decoding labels.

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
        """The names of a table's label columns, if each class has a column with its name."""
        return ()

    # Training.

    @property
    def folds_can_conform(self) -> bool:
        """Whether folds can serve as conformal rows: a member must predict its fold as it would new rows."""
        return True

    def strata(self, y: Tensor) -> Tensor:
        """[N], each row's stratum. A split keeps their proportions, and the OOD score fits a mean to each."""
        raise NotImplementedError

    def indicators(self, y: Tensor) -> Tensor:
        """[N, C] booleans that say which classes a row has."""
        raise NotImplementedError

    def class_weights(self, setting: Any, y: Tensor) -> Tensor:
        """[C], from the setting `class_weight`, which is "balanced" or a dict."""
        raise NotImplementedError

    def row_weights(self, y: Tensor, class_weight: Tensor | None) -> Tensor:
        """[N], the weights of validation rows. Without them, the temperature would undo the class weights."""
        return torch.ones(len(y), device=y.device)

    def layers(self, config: Config, y: Tensor) -> list[list[int]]:
        """The labels in each layer of the chain."""
        return []

    def ranks(self, config: Config) -> list[int]:
        """Each class's place in the order of the classes, if they have one."""
        raise NotImplementedError

    def rates(self, learning_rate: float) -> dict[str, tuple[float, float]]:
        """The task's entries of `Plan.rates`, given the encoder's default learning rate."""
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
        """[B], the conformity score: the lowest probability that any true class of the row gets."""
        return torch.where(self.indicators(y), probs, 1).amin(1)

    def expected_error(self, probs: Tensor, labels: Tensor) -> Tensor:
        """[B, n], the probability that each label is wrong. n is 1 for a class, and C for a label set."""
        raise NotImplementedError

    def error(self, decisions: Tensor, y: Tensor) -> Tensor:
        """[B], the share of a row's known labels that the decisions get wrong."""
        wrong = (decisions != y).float().masked_fill(y.isnan(), torch.nan)
        return wrong.view(len(y), -1).nanmean(1)

    def bounded_loss(self, decisions: Tensor, y: Tensor) -> Tensor:
        """[B], from 0 to 1. Its mean over the accepted rows is what `max_error` bounds."""
        return self.error(decisions, y)

    def expected_loss(self, probs: Tensor, decisions: Tensor) -> Tensor:
        """[B], the expected `bounded_loss` under `probs`. It ranks the rows for automation."""
        return self.expected_error(probs, decisions)[:, 0]

    def confidence(self, probs: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """[N], the confidence in each decision, as the user sees it."""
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
        """The metrics that need no probabilities. Where only one is shown, it is the first."""
        raise NotImplementedError

    def metrics(self, probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        """All metrics of how often the classifier is right. `calibration_metrics` has the others."""
        raise NotImplementedError
