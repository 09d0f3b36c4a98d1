"""One table with our default model and CatBoost's, for timing the two side by side."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from studies.tables import catboost, split

from pyro_vbc import VBClassifier

MAX_ERROR = 0.05
Pair = tuple[Callable[[], object], Callable[[], object]]
"""Our job, and the peer's."""


@dataclass
class Contest:
    """Whatever is named for the trees has text as categories."""

    table: Path
    folder: Path
    """An empty folder for whatever the jobs write."""

    def __post_init__(self) -> None:
        self.x, self.x_test, self.y, self.y_test = split(self.table, 0, for_trees=False)
        self.x_for_trees, self.x_test_for_trees, _, _ = split(self.table, 0, for_trees=True)

    def fit(self) -> VBClassifier:
        return VBClassifier(device="cpu").fit(self.x, self.y)

    def fit_trees(self) -> Any:
        return catboost(self.x_for_trees, self.y, seed=0)

    @cached_property
    def model(self) -> VBClassifier:
        return self.fit()

    @cached_property
    def trees(self) -> Any:
        return self.fit_trees()

    @cached_property
    def run(self) -> Path:
        self.model.save(self.folder / "run")
        return self.folder / "run"

    @cached_property
    def trees_file(self) -> Path:
        self.trees.save_model(self.folder / "trees.cbm")
        return self.folder / "trees.cbm"

    def rows(self, count: int) -> tuple[pd.DataFrame, pd.DataFrame, np.ndarray]:
        """Test rows for us and for the trees, and their labels.

        Rows are drawn with replacement. Their measurements move a little, so that they are no copies.
        """
        rng = np.random.default_rng(0)
        drawn = rng.integers(len(self.y_test), size=count)
        x, for_trees = (
            own.iloc[drawn].reset_index(drop=True) for own in (self.x_test, self.x_test_for_trees)
        )
        for name in x.select_dtypes(float):
            x[name] *= 1 + 1e-4 * rng.normal(size=count)
        return x, for_trees, self.y_test[drawn]

    def scaled(self, for_trees: pd.DataFrame) -> np.ndarray:
        """Standardised numbers and one-hot categories, for the peers that measure distances."""
        train, rows = (pd.get_dummies(own, dtype=float) for own in (self.x_for_trees, for_trees))
        return ((rows - train.mean()) / (train.std() + 1e-9)).fillna(0).to_numpy()
