"""What a run remembers of its training. config.json holds it under "training"."""

from dataclasses import asdict, dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class RowCounts:
    train: int = 0
    val: int = 0
    conformal: int = 0

    @property
    def total(self) -> int:
        return self.train + self.val + self.conformal


@dataclass(frozen=True)
class Recalibration:
    rows: int
    digest: str
    """A hash of the new conformal rows and their labels."""


@dataclass(frozen=True)
class PoolRecord:
    """What the unlabelled rows did."""

    rows: int
    helped: bool
    accuracy_without: float | None
    accuracy_with: float | None
    """Single members' accuracy on validation rows, or None if there were none."""

    def describe(self) -> str:
        if self.accuracy_without is None or self.accuracy_with is None:
            return f"the {self.rows:,} unlabelled rows are learnt from; no validation row could judge that"
        change = (
            f"validation accuracy {self.accuracy_without:.1%} without them, {self.accuracy_with:.1%} with"
        )
        verdict = "are learnt from" if self.helped else "did not help, so the model without them is kept"
        return f"the {self.rows:,} unlabelled rows {verdict} ({change})"


@dataclass(frozen=True)
class TrainingRecord:
    rows: RowCounts = RowCounts()
    folds: int = 0
    """How many members have a validation fold of their own."""
    class_weight: list[float] | str | None = None
    """A weight for each class in order, or "balanced"."""
    digest: str = ""
    """A hash of the rows that the fit had, and of their labels."""
    source_rows: int = 0
    """How many rows the user gave, including any that were left out."""
    grouped: bool = False
    leaks: list[str] = field(default_factory=list)
    """The columns that each predict the label by themselves, and so may leak it."""
    history: list[dict[str, float]] = field(default_factory=list)
    """The metrics of each epoch."""
    kept_epoch: int = 0
    threshold: dict[str, Any] | None = None
    """For label sets: the rule that turns probabilities into labels."""
    origin: dict[str, Any] | None = None
    """For a run of the command line: where its data came from, and how it was read."""
    recalibrated: Recalibration | None = None
    pool: PoolRecord | None = None

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        fields: dict[str, Any] = saved | {"rows": RowCounts(**saved["rows"])}
        if "recalibrated" in saved:
            fields["recalibrated"] = Recalibration(**saved["recalibrated"])
        if "pool" in saved:
            fields["pool"] = PoolRecord(**saved["pool"])
        return cls(**fields)

    def describe_rows(self) -> str:
        parts = [f"{self.rows.train:,} training"]
        parts.append(f"{self.folds} validation folds" if self.folds else f"{self.rows.val:,} validation")
        if self.rows.conformal or not self.folds:
            parts.append(f"{self.rows.conformal:,} conformal")
        return ", ".join(parts)
