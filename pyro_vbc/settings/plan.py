"""What a fit decided. A run saves its plan, so that a later release's defaults cannot change it."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Role(StrEnum):
    """What a parameter is for. The optimizer treats it by its role, and never by its name.

    A module states the roles of its parameters in a method `parameter_roles`.
    """

    BACKBONE = "backbone"
    INPUT = "input"
    INPUT_SCALE = "input_scale"
    TEXT_VECTORS = "text_vectors"
    HIDDEN_MATRIX = "hidden_matrix"
    FILTERS = "filters"
    NORM = "norm"
    OUTPUT_MATRIX = "output_matrix"
    OUTPUT = "output"
    GUIDE = "guide"
    MOMENTS = "moments"
    """LVVC's maps to μ and σ. They also follow the rates of GUIDE."""
    PRIOR = "prior"
    HEAD = "head"
    LABEL_LINKS = "label_links"
    LATENT = "latent"
    OTHER = "other"


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The network, the objective and the training recipe, with every default resolved."""

    # The network.
    encoder: str = ""
    dim: int = 0
    """k, the number of dimensions of z."""
    members: int = 1
    architecture: dict[str, Any] = field(default_factory=dict)
    """The settings that only this encoder reads, such as its hidden width."""
    preprocessing: dict[str, Any] | None = None
    """A pretrained backbone's own resizing and normalisation."""
    frozen: bool = False
    frozen_in_bfloat16: bool = False
    """Whether a frozen backbone ran in bfloat16. It then does so on every device that has it."""
    width: int = 0
    """The number of features that a ResNet, a backbone or the user's module gives."""
    projected: bool = False
    """Whether a linear layer takes those features to k."""
    last_relu: bool = True
    head: str = ""
    """If the user's module is a whole classifier, its pass ends before the layer of this name."""
    adapted: int = 0
    """If a swap has put a linear layer after the encoder: the number of features that go into it."""
    layers: list[list[int]] = field(default_factory=list)
    """The labels in each layer of the chain."""
    ranks: list[int] = field(default_factory=list)
    """Each class's place in the order of the classes, if they have one."""
    raters: list[Any] = field(default_factory=list)
    """The raters whose confusion matrices are learnt."""

    # The objective.
    kl_weight: float = 1.0
    prior_scale: float = 6.0
    num_particles: int = 10

    ood_weights: dict[str, float] = field(default_factory=dict)
    """The weights of the OOD score's parts, where they differ from the usual ones."""
    ood_tail: float = 1.0
    """The score's three distances count only where at most this share of familiar rows lie further out."""
    ood_by_class: bool = True
    """Whether the score that is usual for a row's classes is subtracted."""

    # The training recipe.
    epochs: int
    batch_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    lr_drops: tuple[float, ...] = ()
    warm_up: float = 0.15
    """The share of the steps over which the learning rate rises."""
    balancing: float = 0.0
    """The share of the steps in which the true classes behind noisy labels keep the labels' class shares."""
    beta2: float = 0.999
    averaged: float = 0.0
    """The span of an exponential moving average of the weights, as a share of the run. The averaged
    weights are the ones that are kept. 0 means no averaging."""
    augment: str = "none"
    shift: int = 0
    """The number of pixels by which a random crop may move an image."""
    alternate_flips: bool = False
    """Whether an image is mirrored in every second epoch, and not by chance."""
    augmix: float = 0.0
    """The share of the training images that go through AugMix."""
    mixup: float = 0.0
    """The share of the training images that are blended with another."""
    keep_best: bool = False
    """Whether to end with the epoch that did best on the validation rows, and not with the last."""
    tolerance: float = 0.0
    """A later epoch replaces the best epoch if its validation NLL is at most this share higher."""
    patience: float = 1.0
    """Training stops early when no new epoch has been kept for this share of the epochs (at least 3).

    If it is below 1, a steady rise of the validation NLL stops training too.
    """
    aim_head: bool = False
    """Whether the likelihood's weights are initialised to the prior's class directions."""
    first_sigma: float = 1.0
    """The σ that LVVC starts from."""
    moments_rate: float = 1.0
    """LVVC's learning rate, as a share of the other parameters' rate. With a low one, σ grows slowly."""
    backbone_rate: float = 1.0
    """A pretrained backbone's learning rate, as a share of the other parameters' rate."""
    rates: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For a `Role`: factors on the learning rate and on the weight decay. SGD does not use them."""
    compile: bool = False
    bfloat16: bool = False

    def draws(self, asked: int) -> int:
        """The number of draws behind a prediction, rounded up so that the members share them in pairs."""
        if self.members == 1:
            return asked
        multiple = 2 * self.members
        return (asked + multiple - 1) // multiple * multiple

    def rate(self, progress: float) -> float:
        """The learning rate when the share `progress` of the steps is done."""
        if self.lr_drops:
            drops_passed = sum(progress >= drop for drop in self.lr_drops)
            return self.learning_rate * 0.1**drops_passed
        rising = progress / self.warm_up
        falling = (1 - progress) / (1 - self.warm_up)
        return self.learning_rate * min(rising, falling)
