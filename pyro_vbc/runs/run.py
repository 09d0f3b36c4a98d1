"""A fitted run, and what it answers for new rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.analysis.conformal import alarm_level
from pyro_vbc.analysis.detector import Detector
from pyro_vbc.config import Config
from pyro_vbc.data.rows import Rows
from pyro_vbc.data.schema import Schema
from pyro_vbc.errors import InputError
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import PYRO_LOCK, VariationalClassifier
from pyro_vbc.runs.blueprint import Blueprint
from pyro_vbc.runs.predictor import Predictor, shared_noise
from pyro_vbc.training.devices import seeded


class State(nn.Module):
    """Every tensor of a run: what weights.safetensors holds."""

    noise: Tensor
    conformity: Tensor
    familiar_scores: Tensor

    def __init__(
        self, network: VariationalClassifier, noise: Tensor, detector: Detector, conformal_rows: int
    ) -> None:
        super().__init__()
        self.network, self.detector = network, detector
        self.register_buffer("noise", noise)
        # For each conformal row: the probability of its true label, and its OOD score.
        self.register_buffer("conformity", torch.zeros(conformal_rows))
        self.register_buffer("familiar_scores", torch.zeros(conformal_rows))


class Answers(NamedTuple):
    """For a block of rows."""

    rows: slice
    probs: np.ndarray
    decisions: np.ndarray
    ood_score: np.ndarray


@dataclass
class Run:
    config: Config
    blueprint: Blueprint
    schema: Schema
    state: State
    preprocessing: dict[str, Any] | None = None
    """A timm backbone's own."""
    training: dict[str, Any] = field(default_factory=dict)
    """The recipe, the sizes of the split, each epoch's figures, and where the data came from."""
    _cached: tuple[object, Predictor] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cached": None}

    @property
    def network(self) -> VariationalClassifier:
        return self.state.network

    @property
    def predictor(self) -> Predictor:
        """It holds a folded copy of the encoder, which is renewed if someone trains the network further."""
        if self.network.training:
            self.network.eval()
        cached = self._cached
        if cached is None or cached[1].noise is not self.state.noise or cached[0] != self._stamp(cached[1]):
            predictor = Predictor(self.network, self.state.noise)
            cached = self._cached = (self._stamp(predictor), predictor)
        return cached[1]

    def _stamp(self, predictor: Predictor) -> list[float] | None:
        """Goes by the values: a fused optimizer changes tensors without raising their version counters."""
        if predictor.encoder is self.network.encoder:
            return None
        return torch.stack([tensor.sum(dtype=torch.float32) for tensor in predictor.sources]).tolist()

    @property
    def alarm(self) -> tuple[float, float]:
        """The OOD score above which a row is flagged, and the flag's false-alarm rate."""
        return alarm_level(self.state.familiar_scores.cpu().numpy(), self.config.false_alarm_rate)

    def probs(self, rows: Rows) -> np.ndarray:
        predictor, probs = self.predictor, np.empty((len(rows), len(self.schema.labels.classes)), np.float32)
        for block in predictor.blocks(rows, early=False):
            probs[block.rows] = predictor.probs(block.features).cpu().numpy()
        return probs

    def embeddings(self, rows: Rows) -> np.ndarray:
        predictor = self.predictor
        return torch.cat(
            [predictor.embedding(b.features).cpu() for b in predictor.blocks(rows, early=False)]
        ).numpy()

    def decisions(self, rows: Rows) -> np.ndarray:
        predictor, decide = self.predictor, self.network.likelihood.decide
        features = (block.features for block in predictor.blocks(rows, early=False))
        return torch.cat([decide(predictor.probs(f), predictor.embedding(f)).cpu() for f in features]).numpy()

    def answers(self, rows: Rows) -> Iterator[Answers]:
        predictor, likelihood, detector = self.predictor, self.network.likelihood, self.state.detector
        for where, features, early in predictor.blocks(rows):
            probs = predictor.probs(features)
            decisions = likelihood.decide(probs, predictor.embedding(features))
            score = detector(detector.parts(likelihood.entropy(probs), features, early))
            yield Answers(where, probs.cpu().numpy(), decisions.cpu().numpy(), score.cpu().numpy())

    @torch.no_grad()
    def conditioned(self, rows: Rows, known: Tensor, num_draws: int) -> tuple[np.ndarray, np.ndarray]:
        """Probabilities and decisions, given the labels in `known` [N, C] that are not NaN."""
        predictor, chain = self.predictor, self.network.likelihood
        if not isinstance(chain, LabelChain):
            raise InputError("known labels need a multi-label model: this one predicts one class a row")
        with PYRO_LOCK, seeded(self.config.seed, predictor.device):
            noise = shared_noise(num_draws, self.blueprint.dim).to(predictor.device)
            uniform = torch.rand(num_draws, 1, chain.spans[-1].start).to(predictor.device)
        parts = []
        for block in predictor.blocks(rows, early=False):
            for chunk in predictor.chunks(len(block.features), num_draws):
                features, given = block.features[chunk], known[block.rows][chunk].to(predictor.device)
                probs = chain.condition(predictor.draws(features, noise), given, uniform)
                parts.append((probs.cpu(), chain.decide(probs, predictor.embedding(features)).cpu()))
        probs, decisions = (torch.cat(part) for part in zip(*parts, strict=True))
        return probs.numpy(), decisions.numpy()

    def log_probability(self, rows: Rows, y: Tensor) -> np.ndarray:
        """log p(y|x), [N]. Unknown labels are summed out."""
        predictor = self.predictor
        blocks = predictor.blocks(rows, early=False)
        return torch.cat([predictor.log_likelihood(b.features, y[b.rows]).cpu() for b in blocks]).numpy()
