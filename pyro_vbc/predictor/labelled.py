"""A prediction for labelled rows, with all else that calibration needs to know of them."""

from dataclasses import dataclass, fields
from typing import Any, Self

from torch import Tensor

from pyro_vbc.data.targets import Answers
from pyro_vbc.predictor.prediction import Prediction


@dataclass(eq=False, repr=False, kw_only=True)
class LabelledPrediction(Prediction):
    """The post-hoc steps get their validation rows and their conformal rows in this form."""

    subgroups: Tensor
    """[B], the code of each row's subgroup."""
    is_representative: Tensor
    """[B] booleans that mark one row of each unit."""
    answers: Answers | None = None
    labels_are_true: bool = False
    """Whether y is scored as the true class, even by a likelihood with label noise."""
    sample_weight: Tensor | None = None
    cell_faults: Tensor | None = None
    """[B], the codes of `CellLimits`. Only conformal rows have them."""
    other_members: Tensor | None = None
    """[B, M - 1, k]. For a fold's rows: the mean of z under each member that did train on them."""

    per_row = (
        *Prediction.per_row,
        *("subgroups", "is_representative", "answers", "sample_weight", "cell_faults", "other_members"),
    )

    @classmethod
    def of(cls, prediction: Prediction, **facts: Any) -> Self:
        """The prediction's rows with these further fields, and with nothing computed yet."""
        return cls(**{field.name: getattr(prediction, field.name) for field in fields(Prediction)} | facts)

    @property
    def evidence(self) -> Tensor:
        """What validation scores: the labels or, if they are noisy, log p(answers | class) [B, C]."""
        if self.labels_are_true:
            return self.labels
        return self.network.likelihood.evidence(self.labels, self.answers)

    @property
    def weights(self) -> Tensor:
        """[B], how much each row counts in validation."""
        weights = self.task.row_weights(self.labels, self.network.likelihood.class_weight)
        return weights if self.sample_weight is None else weights * self.sample_weight
