"""What an encoder's file states: what it accepts, how it is built, and its default recipe as data."""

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
"""For each field of `DatasetStats` that matters: a truth value, or a range that includes its start and not its end."""
Defaults = Sequence[tuple[Condition, dict[str, Any]]]
"""Settings under conditions. All whose condition holds apply, and later ones overrule earlier ones."""

MANY = math.inf


def holds(condition: Condition, stats: DatasetStats) -> bool:
    return all(_is_met(wanted, getattr(stats, name)) for name, wanted in condition.items())


def _is_met(wanted: bool | tuple[float, float], value: float) -> bool:
    return wanted[0] <= value < wanted[1] if isinstance(wanted, tuple) else value == wanted


class ByRows(NamedTuple):
    """A default of factor · rows^power, within bounds. It is rounded if the bounds are whole numbers."""

    factor: float
    power: float
    least: float
    most: float

    def at(self, rows: float) -> float:
        value = max(self.least, min(self.most, self.factor * rows**self.power))
        return round(value) if isinstance(self.least, int) else value


SMALL_BATCH = ByRows(1 / 16, 1, 16, 128)


def resolve_defaults(defaults: Defaults, stats: DatasetStats) -> dict[str, Any]:
    """The default settings for data with these statistics."""
    found = {name: value for when, some in defaults if holds(when, stats) for name, value in some.items()}
    return {name: v.at(stats.rows) if isinstance(v, ByRows) else v for name, v in found.items()}


class EncoderSpec:
    names: tuple[str, ...] = ()
    accepts: tuple[str, ...] = ("images",)
    """Either or both of "images" and "a table"."""
    auto: Condition | None = None
    """The data for which `auto` takes this encoder."""
    defaults: Defaults = ()
    """Fields of `Plan`. Any other name goes into `Plan.architecture`."""

    width = 0
    """The number of features that it gives, if it cannot be built for any k."""
    largest_latent = 512
    """Up to this width, its features serve as z with no projection."""
    signed = False
    """Whether it can give negative features at that width, which some priors' means need."""
    max_levels = 500
    """A column keeps this many of its most frequent categories."""
    pretrained = False
    costly_stem = False
    """Whether its stem must run only once for each training row, however many there are."""
    compile_from = MANY
    """The number of rows, counted over all epochs, from which compiling repays its time."""
    bfloat16_from = MANY
    """The same for bfloat16 on a CPU."""
    mixing_from = MANY
    """The number of epochs from which mixup and AugMix are its default. A shorter run would underfit."""

    def __init__(self, setting: Any) -> None:
        self.setting = setting

    def image_size(self) -> tuple[int, float]:
        """The largest side that images keep, and the share of a photo that the centre crop keeps."""
        return 64, 1.0

    def framing(self) -> Framing | None:
        """How a pretrained backbone's pictures are brought to that size."""
        return None

    def read_text(self, table: Table, name: str) -> Column | None:
        """A column of free text, fitted to these training rows, or None if the encoder cannot read one."""
        return None

    def own_preprocessing(self) -> dict[str, Any] | None:
        """What a pretrained backbone expects. It is saved as `Plan.preprocessing`."""
        return None

    def preprocessing(self, schema: Schema, own: dict[str, Any] | None, standardize: bool) -> nn.Module:
        """The fixed first layer. It has the `shape` of a row of its output, and a `fit` to training rows."""
        if isinstance(schema, ImageSchema):
            return ImageStem((schema.channels, schema.height, schema.width), standardize)
        assert isinstance(schema, TableSchema)
        return TableStem(*schema.layout, standardize, schema.date_bounds)

    def backbone(self, download: bool) -> nn.Module | None:
        """The pretrained network."""
        return None

    def rebuilt(self, plan: Plan) -> nn.Module | None:
        """That network for a saved run, whose weights are yet to be loaded."""
        return self.backbone(download=False)

    def stem(self, plan: Plan, preprocessing: nn.Module, backbone: nn.Module | None) -> nn.Module:
        """The part of the encoder that never trains."""
        return preprocessing

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        """The trainable part: rows [B, *preprocessing.shape] -> features [B, k], or [B, width]."""
        assert backbone is not None, "an encoder without a backbone must say how it is built"
        return _FineTuned.of(backbone=copy.deepcopy(backbone))


class _FineTuned(Layers):
    foldable = False
    backbone: nn.Module

    def parameter_roles(self) -> Roles:
        return {Role.BACKBONE: self.backbone.parameters()}
