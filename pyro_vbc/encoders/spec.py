"""`EncoderSpec`, which describes an encoder: the data it accepts, its default settings and its layers."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from pyro_vbc.data.examples import Table
from pyro_vbc.data.images.decode import Framing
from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.data.tables.columns.base import Column
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.stems import ImageStem, TableStem
from pyro_vbc.inference.encoder import Layers, Roles
from pyro_vbc.settings.plan import Plan, Role


@dataclass(frozen=True)
class DatasetStats:
    """What is known of the training data. An encoder's defaults may depend on any of these."""

    images: bool = False
    rows: int = 0
    classes: int = 0
    multiclass: bool = False
    """Whether each row has one class, and not a set of labels."""
    raw: bool = False
    """Whether the inputs must reach the network unscaled."""
    width: int = 0
    """The number of features that a backbone gives."""

    columns: int = 0
    text: bool = False
    mostly_zero: bool = False

    channels: int = 0
    side: int = 0
    """The images' shorter side."""
    pixels: bool = False
    """Whether the images hold pixels, and not values that are normalised already."""
    may_mirror: bool = False


Condition = dict[str, bool | tuple[float, float]]
"""What fields of `DatasetStats` must be: a truth value, or a range (start, end) that excludes its end."""
Defaults = Sequence[tuple[Condition, dict[str, Any]]]
"""Pairs of a condition and settings. Every pair whose condition holds applies, and later pairs win."""

UNBOUNDED = math.inf
"""The end of a range that has no upper limit."""


def condition_holds(condition: Condition, stats: DatasetStats) -> bool:
    return all(_is_met(wanted, getattr(stats, name)) for name, wanted in condition.items())


def _is_met(wanted: bool | tuple[float, float], value: float) -> bool:
    if isinstance(wanted, tuple):
        start, end = wanted
        return start <= value < end
    return value == wanted


class ByRows(NamedTuple):
    """A default of factor · rows^power, within bounds. It is rounded if the bounds are whole numbers."""

    factor: float
    power: float
    minimum: float
    maximum: float

    def at(self, rows: float) -> float:
        value = max(self.minimum, min(self.maximum, self.factor * rows**self.power))
        return round(value) if isinstance(self.minimum, int) else value


SMALL_BATCH = ByRows(1 / 16, 1, 16, 128)
_FEW_CLASSES: Condition = {"multiclass": True, "classes": (0, 33)}
LIGHT_LATENT: Defaults = (
    ({"multiclass": True}, {"first_sigma": 0.3, "moments_rate": 0.03}),
    (_FEW_CLASSES, {"first_sigma": 0.05, "moments_rate": 0.003, "objective": {"kl_share": 0.15}}),
)
"""For convolutional networks that start from scratch, which underfit if the noise is wide from the start.

With few classes, a strong KL term also flattens the small probabilities. Chosen on validation rows.
"""


def ood_score(tail: float, **weights: float) -> dict[str, Any]:
    """An OOD score that the study `ood_weights` has chosen. The other parts get the least weight."""
    least = dict.fromkeys(("entropy", "direction", "distance", "input_distance", "nearest_cluster"), 1 / 16)
    return {"ood_weights": least | weights, "ood_tail": tail}


_COLOUR: Condition = {"multiclass": True, "channels": (3, 4)}
COLOUR_OOD: Defaults = (
    (_COLOUR, ood_score(0.2, entropy=1, direction=0.25, nearest_cluster=1)),
    # A photo of a new class is mostly taken for a hard class, whose level would cancel its entropy.
    (_COLOUR, {"ood_by_class": False}),
)
"""For deep networks on colour images, whose first layers see nothing odd in a photo of a new class."""


def resolve_defaults(defaults: Defaults, stats: DatasetStats) -> dict[str, Any]:
    """The default settings for data with these statistics."""
    settings: dict[str, Any] = {}
    for condition, overrides in defaults:
        if condition_holds(condition, stats):
            settings |= overrides
    return {
        name: value.at(stats.rows) if isinstance(value, ByRows) else value for name, value in settings.items()
    }


class Backbone(NamedTuple):
    """An encoder's pretrained network, and how its features are taken. The fields are saved in the plan."""

    module: nn.Module | None
    """None if the encoder has no such network."""
    settings: dict[str, Any] | None
    head: str
    width: int
    bfloat16: bool = False


class EncoderSpec:
    """Describes one kind of encoder, and builds its two parts.

    The stem never trains: it is the preprocessing, and any frozen backbone. The body is trained.
    """

    names: tuple[str, ...] = ()
    """The values of the setting `encoder` that choose this encoder."""
    accepts: tuple[str, ...] = ("images",)
    """Either or both of "images" and "a table"."""
    auto: Condition | None = None
    """The data for which `auto` takes this encoder."""
    defaults: Defaults = ()
    """A setting that names a field of `Plan` goes there. Any other goes into `Plan.architecture`."""

    width = 0
    """The number of features, if the architecture fixes it. With 0, it can be built for any k."""
    largest_latent = 512
    """Up to this width, the features serve as z with no projection."""
    signed = False
    """Whether those features can be negative, as the means of some priors need."""
    max_levels = 500
    """A column keeps this many of its most frequent categories."""
    pretrained = False
    """Whether the encoder has a trained backbone, and so may be frozen."""
    costly_stem = False
    """Whether the stem is so slow that its output is kept for all training rows, however many there are."""
    compile_from = UNBOUNDED
    """The number of rows, counted over all epochs, from which compiling saves more time than it takes."""
    bfloat16_from = UNBOUNDED
    """The number of rows, counted over all epochs, from which bfloat16 is the default on a CPU."""
    mixing_from = UNBOUNDED
    """The number of epochs from which mixup and AugMix are the default. A shorter run would underfit."""

    def __init__(self, setting: Any) -> None:
        self.setting = setting

    def image_size(self) -> tuple[int, float]:
        """The largest side that images keep, and the share of a photo that the centre crop keeps."""
        return 64, 1.0

    def framing(self) -> Framing | None:
        """How a pretrained backbone wants its images resized to `image_size`."""
        return None

    def read_text(self, table: Table, name: str) -> Column | None:
        """A column of free text, fitted to these training rows, or None if the encoder cannot read one."""
        return None

    def backbone_settings(self) -> dict[str, Any] | None:
        """The settings that a pretrained backbone comes with. They are saved as `Plan.preprocessing`."""
        return None

    def preprocessing(
        self, schema: Schema, backbone_settings: dict[str, Any] | None, standardize: bool
    ) -> nn.Module:
        """The fixed first layer. `backbone_settings` is the result of `backbone_settings`.

        The layer has a method `fit`, which takes training rows, and the `shape` of one row of its output.
        """
        if isinstance(schema, ImageSchema):
            return ImageStem((schema.channels, schema.height, schema.width), standardize)
        assert isinstance(schema, TableSchema)
        return TableStem(*schema.layout, standardize, schema.date_bounds)

    def backbone(self, download: bool) -> nn.Module | None:
        """The pretrained network, if the encoder has one. Without `download`, its weights may be random."""
        return None

    def backbone_for_loading(self, plan: Plan) -> nn.Module | None:
        """The backbone for opening a saved run. The run's weights are loaded into it afterwards."""
        return self.backbone(download=False)

    def stem(self, preprocessing: nn.Module, backbone: Backbone) -> nn.Module:
        """The part of the encoder that never trains."""
        return preprocessing

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        """The body: rows [B, *preprocessing.shape] -> features [B, k], or [B, width]."""
        assert backbone is not None, "an encoder without a backbone must say how it is built"
        return _FineTuned.of(backbone=copy.deepcopy(backbone))


class _FineTuned(Layers):
    """A pretrained backbone as the body. It trains at a learning rate of its own."""

    foldable = False
    backbone: nn.Module

    def parameter_roles(self) -> Roles:
        return {Role.BACKBONE: self.backbone.parameters()}
