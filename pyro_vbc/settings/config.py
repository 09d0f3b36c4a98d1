"""The settings of a fit. The estimator's arguments and the command line's flags both come from here.

This module must not import torch: `pyro-vbc --help` reads it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, TypeAdapter, ValidationError, WrapValidator
from pydantic_core import PydanticCustomError

from pyro_vbc.errors import InputError
from pyro_vbc.settings.classes import declared_classes

CUSTOM = "custom:"
"""Marks, in a saved config, a part that was the user's own object."""
PARTS = ("guide", "prior", "likelihood")
"""The parts of the model that are found by name, or come from the user's own file."""


def _must_be(expected: str) -> WrapValidator:
    """Reports any failure of the constraints before it with one description of the valid values."""

    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value)
        except ValidationError:
            raise PydanticCustomError("setting", expected) from None

    return WrapValidator(validate)


Count = Annotated[int, Field(ge=1), _must_be("a whole number from 1")]
Members = Annotated[int, Field(ge=1, le=256), _must_be("a whole number from 1 to 256")]
BatchSize = Annotated[int, Field(ge=2), _must_be("a whole number from 2")]
Pixels = Annotated[int, Field(ge=4, le=2048), _must_be("a whole number from 4 to 2048")]
Seed = Annotated[int, Field(ge=0, lt=2**32), _must_be("a whole number from 0 and below 4294967296")]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), _must_be("a number above 0")]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), _must_be("a number from 0")]
Rate = Annotated[float, Field(ge=0, lt=1), _must_be("a number from 0 and below 1")]
Portion = Annotated[float, Field(ge=0, le=1), _must_be("a number from 0 to 1")]
Share = Annotated[float, Field(gt=0, lt=1)]
Flag = Annotated[bool, _must_be("True or False")]

LARGEST = {"num_draws": 100_000, "num_particles": 1000, "latent_dim": 4096}
"""Upper limits on settings. They hold for a new fit, and not for a saved run. docs/data.md states them."""


def _flattened(names: Any) -> list[Any]:
    """A flat list, from None, one name, or nested sequences of names."""
    if names is None:
        return []
    if isinstance(names, str) or not isinstance(names, Iterable):
        return [names]
    return [name for part in names for name in _flattened(part)]


def _python_scalar(value: Any) -> Any:
    """A NumPy or torch scalar as a plain Python value."""
    return value.item() if hasattr(value, "item") else value


def _plain_values(values: Any) -> list[Any]:
    return [_python_scalar(value) for value in _flattened(values)]


Columns = Annotated[
    tuple[Annotated[str | StrictInt, BeforeValidator(_python_scalar)], ...],
    BeforeValidator(_flattened),
    _must_be("the names or the positions of columns"),
]


@dataclass(kw_only=True, eq=False, repr=False)
class Options:
    """The settings that the estimator and the command line share. None and "auto" mean: choose by the data.

    The string below each field describes it both in `help(VBClassifier)` and in `pyro-vbc train --help`.
    tyro keeps its line breaks, so break it only between sentences.
    """

    members: Members | None = None
    """Size of the ensemble, whose encoders and guides train together in one latent space.
    1 is the paper's model."""
    epochs: Count | None = None
    """Passes over the training rows."""
    kl_weight: NotNegative | None = None
    """Weight of the KL term in the objective.
    The paper's is 1.
    The default is 1 over the number of latent dimensions, or less for tables and label sets."""
    prior_scale: Positive | None = None
    """Distance of the prior's class means from the origin. The default is 6, or 12 for label sets."""
    learn_scale: Flag = False
    """Learn the prior's scale, as the paper does. The scale tends to collapse, which harms calibration."""
    num_particles: Count | None = None
    """Draws of the latent vector z for each training row.
    The default is 10, or 2 for label sets, or 1 with the tabular encoder."""
    num_draws: Count = 128
    """Draws of the latent vector z that each prediction averages over."""
    latent_dim: Count | None = None
    """Number of dimensions of the latent vector z."""

    freeze: Flag = False
    """Keep a pretrained encoder fixed, and train a small network on its features."""
    text_encoder: Annotated[
        str | None, Field(pattern="^hf:."), _must_be("hf:NAME, with a model's name or folder")
    ] = None
    """Embed free text with this frozen Hugging Face model, as hf:NAME.
    The default is MiniLM for text alone, and hashed n-grams beside other columns."""
    date_order: Literal["day-first", "month-first", "year-first"] | None = None
    """How to read dates such as 03/04/2025, where the column does not show it."""
    image_size: Pixels | None = None
    """Scale and crop images to a square with this many pixels a side."""
    standardize: Flag = True
    """Centre and scale the inputs by the training rows."""
    dropout: Rate | None = None
    """Dropout rate in the tabular encoder, the MLP and the small CNN."""
    input_dropout: Rate | None = None
    """Dropout rate on the inputs of the tabular encoder and the MLP."""

    batch_size: BatchSize | None = None
    """Rows in a training step. In distributed training, this is the total over all processes."""
    optimizer: Literal["auto", "adamw", "sgd"] = "auto"
    """The optimizer. sgd has momentum 0.9."""
    learning_rate: Positive | None = None
    """The peak learning rate."""
    weight_decay: NotNegative | None = None
    """The optimizer's weight decay."""
    lr_drops: Annotated[tuple[Share, ...], _must_be("shares of the run between 0 and 1")] = ()
    """Points at which the learning rate falls tenfold, as shares of the training run.
    Without any, the rate warms up and then decays linearly."""
    augment: Literal["auto", "none", "crop", "flip", "crop-flip", "resized-crop"] = "auto"
    """Augmentation of training images."""
    mixup: Portion | None = None
    """Share of the training images that are blended with another image (mixup).
    Their labels and prior means are blended too."""
    augmix: Portion | None = None
    """Share of the training images that are mixed with recoloured and slightly moved copies (AugMix)."""

    calibrate: Flag = True
    """Calibrate the probabilities, by fitting a temperature and the scale of q(z|x) on validation rows."""
    val_size: NotNegative | None = None
    """Validation rows, as a share below 1 or a count.
    By default, each member of an ensemble is validated on its own fold."""
    conformal_size: NotNegative | None = None
    """Rows set aside for prediction sets and the OOD flag, as a share below 1 or a count.
    By default, an ensemble uses its members' folds."""
    false_alarm_rate: Annotated[Share, _must_be("a number between 0 and 1")] = 0.05
    """Share of familiar inputs that the OOD flag may mark."""

    label_layers: Count | None = None
    """Multi-label: number of layers in the chain.
    Each layer predicts its labels given earlier layers.
    1 gives independent labels, and the maximum is one layer for each label."""
    chain: Literal["sampled", "soft"] = "sampled"
    """Multi-label: whether a layer reads earlier layers' labels (sampled) or their probabilities (soft)."""
    threshold: Literal["auto", "regressed", "global", "per-label"] = "auto"
    """Multi-label: how probabilities become decisions. auto chooses on validation rows."""

    device: Annotated[str, BeforeValidator(str)] = "auto"
    """Where to train and predict: auto, cpu, cuda or cuda:N."""
    compile: Literal["auto", "on", "off"] = "auto"
    """Whether to torch.compile the encoder. auto does so where the run is long enough to repay it."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of the encoder in training, and of a frozen backbone.
    auto takes bfloat16 where the hardware is faster with it."""


@dataclass(kw_only=True, repr=False)
class Config(Options):
    """What the user asked for. Each part is a name, or the user's own object, which is never changed."""

    guide: Any = "lvvc"
    prior: Any = "orthogonal"
    likelihood: Any = "categorical"
    objective: Any = "elbo"
    encoder: Any = "auto"
    partition: Any = "learnt"
    class_weight: Any = None
    classes: Any = None
    """After `checked_config`, the result of `declared_classes`, or None."""
    order: Annotated[tuple[Any, ...], BeforeValidator(_plain_values)] = ()
    seed: Seed = 0
    numeric: Columns = ()
    categorical: Columns = ()
    text: Columns = ()
    subgroups: Columns = ()

    def name_of(self, setting: str) -> str:
        """How a saved run and a message refer to a part, the objective or the partition."""
        part = getattr(self, setting)
        if isinstance(part, str):
            return part
        return CUSTOM + getattr(part, "__name__", type(part).__name__)

    def to_json(self) -> dict[str, Any]:
        """The settings as a run saves them, with each part given by its name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        del values["class_weight"]  # JSON would turn the classes that it names into text
        values["classes"] = self.classes and list(self.classes.items())
        return values | {name: self.name_of(name) for name in (*PARTS, "encoder", "objective", "partition")}


def checked_config(settings: dict[str, Any]) -> Config:
    """A Config of plain Python values, or an error that names the first bad one. Other keys are ignored."""
    settings = settings | {"classes": declared_classes(settings.get("classes")) or None}
    try:
        return _VALIDATOR.validate_python(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        setting = fault["loc"][0]
        expected = f"one of {fault['ctx']['expected']}" if fault["type"] == "literal_error" else fault["msg"]
        raise InputError(f"{setting} must be {expected}, not {fault['input']!r}") from None


_VALIDATOR = TypeAdapter(Config)
