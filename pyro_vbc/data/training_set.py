"""The encoded rows of a fit, with all that is known of each: its label, its role and how it was selected."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.splits import Split
from pyro_vbc.data.targets import UNLABELLED, Answers, Beliefs, Targets
from pyro_vbc.utils.devices import to_device

_LABELLED_SHARE = 0.2
"""Beside a pool, the labelled rows are repeated until they are at least this share of an epoch."""


@dataclass(frozen=True)
class TrainingSet:
    """N rows that train a network or calibrate it, and any pool of unlabelled rows beside them."""

    rows: Rows
    """As the network's trainable part reads them. They may have been through the featurizer's stem."""
    y: Tensor
    """[N] or [N, C], as the task encodes labels."""
    split: Split
    """Each row's role and fold, and whether it was drawn at random."""
    units: np.ndarray
    """[N], which numbers the sets of rows that are not independent, such as one patient's."""
    weights: Tensor | None = None
    """[N] with a mean of 1, unless all rows count alike."""
    answers: Answers | None = None
    rows_as_new: Rows | None = None
    """If the encoding of `rows` was fitted to them, the rows as they would be had each been left out."""
    pool: Rows | None = None
    """The unlabelled rows, in the same form as `rows`."""
    pool_size: int = 0
    """How many unlabelled rows there were, before a large pool was sampled."""
    beliefs: Beliefs | None = None
    rows_by_member: list[np.ndarray] | None = None
    """Only the methods that add rows set these two: q(y) for each row, and each member's rows in an epoch."""

    def __len__(self) -> int:
        return len(self.y)

    @property
    def encoded_rows(self) -> Rows:
        """The rows as the schema encodes them."""
        return self.rows.source or self.rows

    @property
    def subgroups(self) -> np.ndarray:
        """[N], the code of each row's subgroup. Without subgroups, all rows have the code 0."""
        codes = self.encoded_rows.subgroups
        return np.zeros(len(self), np.int16) if codes is None else codes

    def source_sample(self, positions: np.ndarray) -> tuple[Rows | None, np.ndarray]:
        """The random rows among `positions` and any pool, in the form of `rows`, and the unit of each.

        Chosen rows are unlike ordinary batches. So where a fit has some, these rows describe the source.
        """
        random_rows = self.split.at_random(positions)
        parts = [self.rows.subset(random_rows)] if len(random_rows) else []
        units = self.units[random_rows]
        if self.pool is not None:
            parts.append(self.pool)
            units = np.append(units, len(self) + np.arange(len(self.pool)))
        return Rows.joined(parts) if parts else None, units

    def as_encoded(self) -> "TrainingSet":
        """With the rows and the pool as the schema encodes them."""
        pool = None if self.pool is None else self.pool.source or self.pool
        return replace(self, rows=self.encoded_rows, pool=pool)

    def epoch_rows(self, members: int) -> list[np.ndarray]:
        """The positions of the rows that each member trains on in an epoch."""
        return self.rows_by_member or [self.split.of_member(index).train for index in range(members)]

    def targets(self, positions: np.ndarray, device: torch.device) -> Targets:
        """What the model observes of the rows at `positions`, which may have any shape."""
        at = torch.from_numpy(positions)
        return Targets(
            to_device(self.y[at], device),
            None if self.answers is None else self.answers[at].to(device),
            None if self.beliefs is None else self.beliefs[at].to(device),
        )

    def with_rows_for_all(self, rows: Rows, y: Tensor, members: int) -> "TrainingSet":
        """These rows and then some more, which every member trains on and which have no other role."""
        added = len(self) + np.arange(len(y))
        return replace(
            self,
            rows=Rows.of(
                np.concatenate([part.fetch(slice(None)) for part in (self.rows, rows)]), rows.prepared
            ),
            y=torch.cat([self.y, y]),
            weights=None if self.weights is None else torch.cat([self.weights, torch.ones(len(y))]),
            answers=None if self.answers is None else self.answers.followed_by_unanswered(len(y)),
            rows_by_member=[np.append(own, added) for own in self.epoch_rows(members)],
        )

    def with_pool_believed(self, by_member: list[Beliefs]) -> "TrainingSet":
        """These rows and then the pool, once for each member, since each has its own q(y)."""
        assert self.pool is not None
        pool_size = len(self.pool)
        num_added = len(by_member) * pool_size
        rows_by_member = []
        for index, labelled in enumerate(self.epoch_rows(len(by_member))):
            repeats = max(1, round(_LABELLED_SHARE * pool_size / len(labelled)))
            unlabelled = len(self) + index * pool_size + np.arange(pool_size)
            rows_by_member.append(np.concatenate([np.tile(labelled, repeats), unlabelled]))
        pool_positions = np.tile(len(self) + np.arange(pool_size), len(by_member))
        rows = Rows.joined([self.rows, self.pool]).subset(np.append(np.arange(len(self)), pool_positions))
        return replace(
            self,
            rows=rows,
            y=torch.cat([self.y, torch.full((num_added,), UNLABELLED)]),
            weights=None if self.weights is None else torch.cat([self.weights, torch.ones(num_added)]),
            answers=None if self.answers is None else self.answers.followed_by_unanswered(num_added),
            pool=None,
            beliefs=Beliefs.joined(len(self), by_member),
            rows_by_member=rows_by_member,
        )
