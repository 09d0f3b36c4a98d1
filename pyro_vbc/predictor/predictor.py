"""The fitted model, with all that a run saves."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.splits import Split
from pyro_vbc.inference.distributions import shared_noise
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.predictor.background import Background
from pyro_vbc.predictor.cell_limits import CellLimits
from pyro_vbc.predictor.column_profile import Profile
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.predictor.posthoc import STEPS
from pyro_vbc.predictor.record import TrainingRecord
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks.base import Task


class Predictor(Engine):
    """An `Engine` with the schema of its inputs and the record of its training.

    weights.safetensors holds its state dict.
    """

    sample_weight: Tensor
    """[N] with a mean of 1, or empty."""
    label_quality: Tensor
    """[N], the held-out probability of each row's label, or NaN. It is empty if none was saved."""
    inferred_labels: Tensor
    """[N], each row's likeliest true class, if the labels may be wrong. Otherwise empty."""
    items: Tensor
    """With raters: for each row that was read, its position among the N rows, or -1. Otherwise empty."""
    answers: Tensor
    """[N, A, 2], the raters' answers, or empty. They are not saved."""
    row_hashes: Tensor
    """The sorted hashes of the rows of the fit, apart from rows so common that new data would repeat them."""

    def __init__(
        self, config: Config, plan: Plan, schema: Schema, task: Task, network: VariationalClassifier
    ) -> None:
        steps = nn.ModuleDict({step.name: step(config) for step in STEPS if task.name in step.tasks})
        noise = shared_noise(plan.draws(config.num_draws), plan.dim)
        super().__init__(config, plan, task, network, steps, noise)
        self.schema = schema
        self.steps.sets.ranks = plan.ranks
        self.register_buffer("sample_weight", torch.zeros(0))
        self.register_buffer("label_quality", torch.zeros(0))
        self.register_buffer("row_hashes", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("inferred_labels", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("items", torch.zeros(0, dtype=torch.int64))
        self.register_buffer("answers", torch.zeros(0, dtype=torch.int64), persistent=False)
        network.schema = schema
        self.profile = Profile(schema)
        self.cell_limits = CellLimits(schema)
        self.background = Background(schema)
        self.split = Split()
        self.record = TrainingRecord()

    def member(self, index: int) -> Engine:
        """One member of the ensemble on its own. It shares the weights, and so follows their training."""
        plan = replace(self.plan, members=1)
        return Engine(self.config, plan, self.task, self.network.member(index), self.steps, self.noise)

    def remember_rows(self, rows: Rows, extras: dict[str, np.ndarray]) -> None:
        """Records encoded rows as seen, so that they are never used to evaluate or recalibrate the model."""
        hashes = np.union1d(self.row_hashes.cpu().numpy(), self.schema.remembered_hashes(rows, extras))
        self.row_hashes = self.row_hashes.new_tensor(hashes)

    def describe_model(self) -> str:
        parts = [
            f"{self.config.name_of('guide')} guide",
            f"{self.config.name_of('prior')} prior",
            f"{self.plan.encoder} encoder (frozen)" if self.plan.frozen else f"{self.plan.encoder} encoder",
            f"k = {self.plan.dim}",
        ]
        if self.config.likelihood != "categorical":
            parts.insert(2, f"{self.config.name_of('likelihood')} likelihood")
        if self.plan.members > 1:
            parts.append(f"{self.plan.members} members")
        return ", ".join(parts)
