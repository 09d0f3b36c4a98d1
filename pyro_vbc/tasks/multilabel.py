"""A set of labels a row. y holds floats [N, C] of 0 and 1, with NaN for unknown."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import UNKNOWN, Examples, on_host
from pyro_vbc.data.readers.delimited import open_text
from pyro_vbc.data.tables.cells import category_text, name_key
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.likelihoods.partition import layers_from, markov_blanket_order
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.stats import metrics
from pyro_vbc.tasks.base import Task

MAX_DEFAULT_LAYERS = 16
"""Up to here each label has its own layer. Prediction walks the layers one after the other."""
MOST_LABELS_FOR_FOLDS = 16
"""With more labels, conformal rows are set aside. With fewer, the chain is too small to memorise rows."""


@dataclass(frozen=True)
class Multilabel(Task):
    name, noun, nll, is_multiclass = "multilabel", "labels", "joint_nll", False
    headline = ("p_at_1", "p_at_5", "micro_f1", "macro_f1")
    # With many labels the head costs more than the encoder, and it runs once for each particle.
    defaults = {"kl_share": 0.5, "prior_scale": 12.0, "num_particles": 2, "signed": True}

    @classmethod
    def _classes_in(cls, examples: Examples) -> np.ndarray:
        labels = np.asarray(examples.labels)
        # In a matrix of -1 and +1, or of ticks and blanks, what reads as "unknown" was meant as a no.
        if (labels == UNKNOWN).any() and not (labels == 0).any():
            raise InputError(
                f'{examples.name} has no label that is 0: write 0 for "no", since -1, NaN and empty cells '
                'mean "unknown"'
            )
        return np.array(examples.label_names or range(labels.shape[1]))

    def encode(self, examples: Examples) -> Tensor:
        assert examples.labels is not None
        if examples.labels.ndim != 2:
            raise InputError(f"{examples.name} has one class a row, and the model predicts a set of labels")
        matrix = torch.from_numpy(self._aligned(examples, examples.labels)).float()
        return matrix.masked_fill_(matrix == UNKNOWN, torch.nan)

    def _aligned(self, examples: Examples, labels: np.ndarray) -> np.ndarray:
        if examples.label_names is None or not (self.target_columns or examples.tagged):
            if labels.shape[1] != len(self.classes):
                raise InputError(
                    f"{examples.name} has {labels.shape[1]} labels, and the model {len(self.classes)}"
                )
            return labels
        key = category_text if examples.tagged or set(examples.label_names) <= set(self.classes) else name_key
        given = {key(name): i for i, name in enumerate(examples.label_names)}
        wanted = [key(name) for name in self.classes]
        if not examples.tagged and (missing := [c for c in self.classes if key(c) not in given]):
            raise InputError(f"{examples.name} lacks the labels {listing(missing)}")
        if extra := given.keys() - set(wanted):
            warn(
                f"{examples.name}: {len(extra)} labels that the model does not know are left "
                f"out: {listing(sorted(extra))}"
            )
        padded = np.pad(labels, ((0, 0), (0, 1)))
        return padded[:, [given.get(name, -1) for name in wanted]]

    def encode_known(self, known: Any, rows: int) -> Tensor:
        matrix = np.full((rows, len(self.classes)), np.nan, np.float32)
        # A dict or a DataFrame names some labels, and an array has them all.
        places = (
            [(self.index(k), v) for k, v in known.items()]
            if hasattr(known, "items")
            else [(slice(None), known)]
        )
        try:
            for place, values in places:
                matrix[:, place] = on_host(values)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"known must be a dict from label to 0 or 1, or an array of the shape {matrix.shape}"
            ) from error
        matrix[matrix == UNKNOWN] = np.nan
        if not np.isin(matrix[~np.isnan(matrix)], (0, 1)).all():
            raise InputError("known labels must be 0 or 1, with NaN for those that are not known")
        return torch.from_numpy(matrix)

    def decode(self, decisions: np.ndarray) -> np.ndarray:
        return decisions.astype(int)

    def values(self, decisions: np.ndarray) -> Any:
        return self.listed(decisions)

    def texts(self, decisions: np.ndarray) -> list[str]:
        return self.joined(decisions)

    @property
    def target_columns(self) -> tuple[str, ...]:
        return () if self.array.dtype.kind == "i" else tuple(self.names)

    @property
    def folds_can_conform(self) -> bool:
        """All members share the chain, which so learns each fold's rare labels from the other members."""
        return len(self.classes) <= MOST_LABELS_FOR_FOLDS

    def strata(self, y: Tensor) -> Tensor:
        return y.new_zeros(len(y), dtype=torch.long)

    def indicators(self, y: Tensor) -> Tensor:
        return y == 1

    def class_weights(self, setting: Any, y: Tensor) -> Tensor:
        """A label's weight applies where it is on."""
        if setting == "balanced":
            return (y == 0).sum(0).clamp(min=1) / y.nansum(0).clamp(min=1)
        return self.given_weights(setting)

    def layers(self, config: Config, y: Tensor) -> list[list[int]]:
        named, is_text = config.partition, isinstance(config.partition, str)
        count = config.label_layers or (2 if config.chain == "soft" else MAX_DEFAULT_LAYERS)
        if is_text and named == "learnt" and count > 1:
            return layers_from(markov_blanket_order(y.numpy()), count)
        if is_text and named in ("learnt", "random"):
            return layers_from(np.random.default_rng(config.seed).permutation(y.shape[1]), count)
        named = _read_partition(Path(named)) if is_text else named
        if not named or not all(isinstance(layer, list | tuple | np.ndarray | range) for layer in named):
            raise InputError(
                "partition must be 'learnt', 'random' or a list of layers, each a list of labels"
            )
        layers = [[self.index(label) for label in layer] for layer in named if len(layer)]
        times = Counter(label for layer in layers for label in layer)
        if wrong := [name for i, name in enumerate(self.names) if times[i] != 1]:
            raise InputError(f"the partition must name each label once, and does not for {listing(wrong)}")
        # A file with no blank line is an order, to be cut into equal layers.
        return layers_from(np.array(layers[0]), count) if is_text and len(layers) == 1 else layers

    def rates(self, learning_rate: float) -> dict[str, tuple[float, float]]:
        """The links start at zero. A few need large steps to reach several nats; many would overfit."""
        share = min(0.3, max(0.002, 10 / len(self.classes) ** 1.5)) / learning_rate
        return {Role.LABEL_LINKS: (share, 1 / share)}

    def likelihood(self, plan: Plan, config: Config) -> Likelihood:
        return LabelChain(plan.dim, plan.layers, config.chain == "soft", plan.draws(config.num_draws))

    def link(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def entropy(self, probs: Tensor) -> Tensor:
        """The sum of the labels' own entropies."""
        p = probs.clamp(1e-12, 1 - 1e-7)
        return -(p * p.log() + (1 - p) * (1 - p).log()).sum(-1)

    def energy(self, logits: Tensor) -> Tensor:
        return -nn.functional.softplus(logits).sum(-1)

    def hits(self, logits: Tensor, y: Tensor) -> Tensor:
        return ((logits > 0) == y)[~y.isnan()]

    def expected_error(self, probs: Tensor, labels: Tensor) -> Tensor:
        return (probs - labels.float()).abs().nan_to_num()

    def bounded_loss(self, decisions: Tensor, y: Tensor) -> Tensor:
        """One minus the Jaccard index of the known labels. Giving no label costs 1 if the row has any."""
        chosen, true = decisions & ~y.isnan(), y == 1
        return (chosen ^ true).sum(1) / (chosen | true).sum(1).clamp(min=1)

    def expected_loss(self, probs: Tensor, decisions: Tensor) -> Tensor:
        """The expected number of wrong labels, over the expected size of the union of both sets."""
        missed = probs.masked_fill(decisions, 0).sum(1)
        false = (1 - probs).masked_fill(~decisions, 0).sum(1)
        chosen = decisions.sum(1)
        has_a_label = 1 - (1 - probs).prod(1)
        return torch.where(chosen > 0, (missed + false) / (chosen + missed).clamp(min=1), has_a_label)

    def confidence(self, probs: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """The mean probability of the chosen labels; with none chosen, the probability that all are off."""
        chosen = decisions.sum(1)
        return np.where(chosen > 0, (probs * decisions).sum(1) / np.maximum(chosen, 1), (1 - probs).prod(1))

    def loss(self, decisions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 1 - metrics.f1(decisions, y, axis=1, empty=1.0)

    def calibration_pairs(self, probs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = ~np.isnan(y)
        return probs[known], y[known] == 1

    def brier(self, probs: np.ndarray, y: np.ndarray) -> float:
        return float(np.square(np.subtract(*self.calibration_pairs(probs, y))).mean(dtype=float))

    def decision_metrics(self, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return metrics.f1_scores(decisions, y)

    def metrics(self, probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return metrics.label_set_metrics(probs, decisions, y)


def _read_partition(path: Path) -> list[list[str]]:
    if not path.is_file():
        raise InputError(f"partition must be learnt, random or a file of labels, and {path} is no file")
    layers: list[list[str]] = [[]]
    with open_text(path) as file:
        for line in file:
            if line.strip():
                layers[-1].append(line.strip())
            else:
                layers.append([])
    return layers
