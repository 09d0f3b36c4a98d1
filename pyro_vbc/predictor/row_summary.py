"""What a run knows of the rows that it was fitted on. It stores none of the rows themselves."""

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.metadata import Metadata
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.inference.sized import SizedByData
from pyro_vbc.predictor.background import Background
from pyro_vbc.predictor.cell_limits import CellLimits
from pyro_vbc.predictor.column_profile import Profile


class RowSummary(SizedByData):
    """A table's columns for the drift check, the gates and explanations, and hashes of any kind of row."""

    hashes: Tensor
    """The sorted hashes of the rows of the fit, apart from rows so common that new data would repeat them."""
    chosen_hashes: Tensor
    repeated_hashes: Tensor
    """A hash for each chosen row, and one for each random row that is common or has copies.

    With these, `suggest` knows how many copies of a row have a label.
    """

    def __init__(self, schema: Schema) -> None:
        super().__init__()
        self.schema = schema
        self.profile = Profile(schema)
        self.cell_limits = CellLimits(schema)
        self.background = Background(schema)
        for name in ("hashes", "chosen_hashes", "repeated_hashes"):
            self.register_buffer(name, torch.zeros(0, dtype=torch.int64))

    def remember(self, data: TrainingSet, metadata: Metadata) -> None:
        """Records the rows as seen, so that they are never used to evaluate or recalibrate the model."""
        rows = data.encoded_rows
        hashes = rows.hashes()
        remembered = self.schema.remembered_hashes(rows, metadata, hashes)
        self.hashes = self.hashes.new_tensor(np.union1d(self.hashes.cpu().numpy(), remembered))
        random_rows = data.split.at_random(np.arange(len(data)))
        self.chosen_hashes = self.hashes.new_tensor(np.sort(np.delete(hashes, random_rows)))
        _, copy_of, copies = np.unique(hashes, return_inverse=True, return_counts=True)
        is_repeated = (copies[copy_of] > 1) | ~np.isin(hashes, remembered)
        self.repeated_hashes = self.hashes.new_tensor(np.sort(hashes[random_rows][is_repeated[random_rows]]))

    def describe_columns(
        self, data: TrainingSet, positions: np.ndarray, strata: Tensor, mostly_zero: bool = False
    ) -> None:
        """Renews the profile from the rows at `positions`, and fits whichever other part is not fitted yet.

        A run of an earlier format may lack such parts. `strata` [N] are those of all rows of the data.
        """
        if not isinstance(self.schema, TableSchema):
            return
        rows = data.encoded_rows
        sampled = subsample_evenly(np.sort(positions), rows.sample_size)
        sample = self.schema.averaged(rows.take(sampled), data.units[sampled])
        if not self.background.is_fitted:
            self.background.fit(sample, strata[sampled])
        if not self.cell_limits.is_fitted:
            self.cell_limits.fit(rows.subset(positions), mostly_zero)
        elif not self.cell_limits.magnitudes.is_fitted:
            self.cell_limits.magnitudes.fit(rows.subset(positions))
        self.profile.fit(sample)
        self.profile_source(data)

    def profile_source(self, data: TrainingSet) -> None:
        """Chosen rows are unlike ordinary batches. So it is the random rows and the pool that count."""
        if data.split.chosen is None or not self.profile.names:
            return
        source, units = data.as_encoded().source_sample(data.split.train)
        if source is None:
            # The profile can still name a row's unusual columns. With no rows behind it, it finds no drift.
            self.profile.rows.zero_()
            return
        sampled = subsample_evenly(np.arange(len(source)), source.sample_size)
        self.profile.fit(self.schema.averaged(source.take(sampled), units[sampled]))
