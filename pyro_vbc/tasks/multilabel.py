"""A set of labels a row. y holds floats [N, C] of 0 and 1, with NaN for unknown."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.examples import UNKNOWN, Examples, tensors_to_numpy
from pyro_vbc.data.readers.text_files import encoding_of, open_text
from pyro_vbc.data.tables.cells import category_text, name_key
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.likelihoods.partition import layers_from, markov_blanket_order
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan, Role
from pyro_vbc.stats import metrics
from pyro_vbc.tasks.base import Task

MAX_DEFAULT_LAYERS = 64
"""Up to this many labels, each gets its own layer.

Labels within a layer are independent, so more layers fit better. They are slower, as they run one at a time.
"""
MAX_LABELS_FOR_FOLDS = 16
"""With more labels, conformal rows are set aside. With fewer, the chain is too small to memorise rows."""


@dataclass(frozen=True)
class Multilabel(Task):
    name = "multilabel"
    noun = "labels"
    is_multiclass = False
    nll = "joint_nll"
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
        matrix = torch.from_numpy(self._align_columns(examples, examples.labels)).float()
        return matrix.masked_fill_(matrix == UNKNOWN, torch.nan)

    def _align_columns(self, examples: Examples, labels: np.ndarray) -> np.ndarray:
        """The labels [N, C], with their columns in the order of the model's classes."""
        if examples.label_names is None or not (self.target_columns or examples.tagged):
            # There are no names to match, so the columns are taken by position.
            if labels.shape[1] != len(self.classes):
                raise InputError(
                    f"{examples.name} has {labels.shape[1]} labels, and the model {len(self.classes)}"
                )
            return labels
        if examples.tagged:
            return self._align_tags(examples, labels)
        names_are_exact = set(examples.label_names) <= set(self.classes)
        key = category_text if names_are_exact else name_key
        column_by_key = {key(name): column for column, name in enumerate(examples.label_names)}
        class_keys = [key(name) for name in self.classes]
        missing = [name for name in self.classes if key(name) not in column_by_key]
        if missing:
            raise InputError(f"{examples.name} lacks the labels {listing(missing)}")
        _warn_of_unknown_labels(column_by_key.keys() - set(class_keys), examples.name)
        return labels[:, [column_by_key[class_key] for class_key in class_keys]]

    def _align_tags(self, examples: Examples, labels: np.ndarray) -> np.ndarray:
        """A tag that no row has is off everywhere. One with several spellings is on where any of them is."""
        aligned = np.zeros((len(labels), len(self.classes)), labels.dtype)
        filled = set()
        unknown = set()
        for name, column in zip(examples.label_names or (), labels.T, strict=True):
            position = self.find(name)
            if position is None:
                unknown.add(name)
            else:
                aligned[:, position] = (
                    np.maximum(aligned[:, position], column) if position in filled else column
                )
                filled.add(position)
        _warn_of_unknown_labels(unknown, examples.name)
        return aligned

    def encode_known(self, known: Any, rows: int) -> Tensor:
        matrix = np.full((rows, len(self.classes)), np.nan, np.float32)
        assignments: list[tuple[int | slice, Any]]
        if hasattr(known, "items"):  # a dict or a DataFrame names some labels
            assignments = [(self.index(label), values) for label, values in known.items()]
        else:  # an array has them all
            assignments = [(slice(None), known)]
        try:
            for columns, values in assignments:
                matrix[:, columns] = tensors_to_numpy(values)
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
        return self.format_sets(decisions)

    @property
    def target_columns(self) -> tuple[str, ...]:
        return () if self.array.dtype.kind == "i" else tuple(self.names)

    @property
    def folds_can_conform(self) -> bool:
        """The members share the chain, so it learns each fold's rare labels through the other members."""
        return len(self.classes) <= MAX_LABELS_FOR_FOLDS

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
        partition = config.partition
        num_layers = config.label_layers or (2 if config.chain == "soft" else MAX_DEFAULT_LAYERS)
        if not isinstance(partition, str):
            return self._index_layers(partition)
        if partition == "learnt" and num_layers > 1:
            return layers_from(markov_blanket_order(y.numpy()), num_layers)
        if partition in ("learnt", "random"):
            return layers_from(np.random.default_rng(config.seed).permutation(y.shape[1]), num_layers)
        layers = self._index_layers(_read_partition(Path(partition)))
        if len(layers) == 1:  # a file with no blank line is an order, to be cut into equal layers
            return layers_from(np.array(layers[0]), num_layers)
        return layers

    def _index_layers(self, partition: Any) -> list[list[int]]:
        """Checks the user's layers of labels, and returns them as layers of positions."""
        if not partition or not all(
            isinstance(layer, list | tuple | np.ndarray | range) for layer in partition
        ):
            raise InputError(
                "partition must be 'learnt', 'random' or a list of layers, each a list of labels"
            )
        layers = [[self.index(label) for label in layer] for layer in partition if len(layer)]
        counts = Counter(position for layer in layers for position in layer)
        wrong = [name for position, name in enumerate(self.names) if counts[position] != 1]
        if wrong:
            raise InputError(f"the partition must name each label once, and does not for {listing(wrong)}")
        return layers

    def ranks(self, config: Config) -> list[int]:
        if config.order or config.likelihood != "categorical":
            raise InputError("likelihood and order are for one class a row: label sets take the chain")
        return []

    def rates(self, learning_rate: float) -> dict[str, tuple[float, float]]:
        # The chain's links start at zero. With few labels, they need large steps to reach several nats.
        # With many labels, large steps would overfit.
        link_rate = min(0.3, max(0.002, 10 / len(self.classes) ** 1.5))
        rate_factor = link_rate / learning_rate
        decay_factor = 1 / rate_factor
        return {Role.LABEL_LINKS: (rate_factor, decay_factor)}

    def likelihood(self, plan: Plan, config: Config) -> Likelihood:
        return LabelChain(plan.dim, plan.layers, config.chain == "soft", plan.draws(config.num_draws))

    def link(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def entropy(self, probs: Tensor) -> Tensor:
        """The sum of the labels' marginal entropies."""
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
        chosen = decisions & ~y.isnan()
        true = y == 1
        return (chosen ^ true).sum(1) / (chosen | true).sum(1).clamp(min=1)

    def expected_loss(self, probs: Tensor, decisions: Tensor) -> Tensor:
        """The expected number of wrong labels, over the expected size of the union of both sets."""
        false_negatives = probs.masked_fill(decisions, 0).sum(1)
        false_positives = (1 - probs).masked_fill(~decisions, 0).sum(1)
        num_chosen = decisions.sum(1)
        union = (num_chosen + false_negatives).clamp(min=1)
        prob_any_label = 1 - (1 - probs).prod(1)
        return torch.where(num_chosen > 0, (false_negatives + false_positives) / union, prob_any_label)

    def confidence(self, probs: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """The mean probability of the chosen labels. With none chosen, the probability that all are off."""
        num_chosen = decisions.sum(1)
        mean_prob = (probs * decisions).sum(1) / np.maximum(num_chosen, 1)
        prob_all_off = (1 - probs).prod(1)
        return np.where(num_chosen > 0, mean_prob, prob_all_off)

    def loss(self, decisions: np.ndarray, y: np.ndarray) -> np.ndarray:
        return 1 - metrics.f1(decisions, y, axis=1, empty=1.0)

    def calibration_pairs(self, probs: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = ~np.isnan(y)
        return probs[known], y[known] == 1

    def brier(self, probs: np.ndarray, y: np.ndarray) -> float:
        known_probs, outcomes = self.calibration_pairs(probs, y)
        return float(np.square(known_probs - outcomes).mean(dtype=float))

    def decision_metrics(self, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return metrics.f1_scores(decisions, y)

    def metrics(self, probs: np.ndarray, decisions: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return metrics.label_set_metrics(probs, decisions, y)


def _warn_of_unknown_labels(names: set[str], source: str) -> None:
    if names:
        unknown = listing(sorted(names))
        warn(f"{source}: {len(names)} labels that the model does not know are left out: {unknown}")


def _read_partition(path: Path) -> list[list[str]]:
    """Reads a file with one label a line. A blank line starts a new layer."""
    if not path.is_file():
        raise InputError(f"partition must be learnt, random or a file of labels, and {path} is no file")
    layers: list[list[str]] = [[]]
    with open_text(path, encoding_of(path)) as file:
        for line in file:
            if line.strip():
                layers[-1].append(line.strip())
            else:
                layers.append([])
    return layers
