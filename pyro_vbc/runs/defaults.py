"""Fills in, from the data, whatever the config leaves open. docs/training.md has the table."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from pyro_vbc.config import CUSTOM, Config
from pyro_vbc.data.examples import Inputs
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.schema import Schema, holds_images
from pyro_vbc.data.table_schema import TableSchema
from pyro_vbc.encoders import backbones
from pyro_vbc.encoders.stems import is_mostly_zero
from pyro_vbc.errors import InputError, listing
from pyro_vbc.runs.blueprint import CIFAR_RESNETS, ENCODERS, Blueprint
from pyro_vbc.runs.parts import Parts, has_signed_means
from pyro_vbc.training.augment import mirror_is_harmless
from pyro_vbc.training.devices import has_bfloat16, pick_device
from pyro_vbc.training.recipe import Recipe

MANY_ROWS = 20_000
"""From here on an MLP is wider and needs less dropout."""
COMPILE_FROM = 250_000
"""Images, counted over all epochs, from which compiling a ResNet repays its time."""
BFLOAT16_FROM = 100_000
"""The same for bfloat16 on a CPU. A shorter run is over soon anyway, and keeps its precision."""


def _clamp(value: float, low: int, high: int) -> int:
    return max(low, min(high, round(value)))


def _given(config: Config, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(config, name)) is not None}


def is_outside(encoder: str) -> bool:
    return encoder.startswith((backbones.PREFIX, CUSTOM))


def check_encoder(config: Config, images: bool) -> None:
    encoder = config.encoder
    if encoder not in ("auto", *ENCODERS) and not is_outside(encoder):
        raise InputError(
            f"there is no encoder {encoder!r}: choose from {listing(['auto', *ENCODERS, 'timm:NAME'])}"
        )
    if not images and encoder not in ("auto", "mlp") and not encoder.startswith(CUSTOM):
        raise InputError(f"the encoder {encoder!r} needs images, and the data is a table: use mlp")
    if config.freeze and not is_outside(encoder):
        raise InputError("only a pretrained encoder can be frozen: name one, such as timm:resnet18.a1_in1k")


def fit_input_schema(
    inputs: Inputs, config: Config, preprocessing: dict[str, Any] | None
) -> TableSchema | ImageSchema:
    if not holds_images(inputs):
        return TableSchema.fit(inputs)
    if preprocessing:
        crop = preprocessing["crop"]
        return ImageSchema.fit(inputs, config.image_size, crop, crop / preprocessing["resize"])
    if config.encoder == "resnet34":
        return ImageSchema.fit(inputs, config.image_size, 224, 224 / 256)
    # The user's module was made for the user's sizes.
    return ImageSchema.fit(inputs, config.image_size, 1024 if config.encoder.startswith(CUSTOM) else 64)


def asked_dims(config: Config, parts: Parts) -> set[int]:
    sizes = (config.latent_dim, getattr(parts.guide, "dim", None), getattr(parts.prior, "dim", None))
    return {size for size in sizes if isinstance(size, int)}


def objective_defaults(config: Config, dim: int, multilabel: bool) -> dict[str, Any]:
    return {
        "kl_weight": (0.5 if multilabel else 1) / dim if config.kl_weight is None else config.kl_weight,
        "prior_scale": config.prior_scale or (12.0 if multilabel else 6.0),
    }


def choose_blueprint(
    config: Config, schema: Schema, parts: Parts, sample: Tensor, rows: int, width: int
) -> Blueprint:
    """`sample` is some training rows, preprocessed. `width` is what an outside encoder gives, or 0."""
    classes, multilabel, encoder = len(schema.labels.classes), schema.labels.multilabel, config.encoder
    if encoder == "auto":
        colour = sample.ndim == 4 and sample.shape[1] > 1 and min(sample.shape[2:]) >= 24
        encoder = "mlp" if sample.ndim == 2 else "resnet20" if colour else "cnn"
    width = 64 if encoder in CIFAR_RESNETS else 512 if encoder == "resnet34" else width
    asked = asked_dims(config, parts)
    if len(asked) > 1:
        raise InputError(f"latent_dim, the guide and the prior disagree on the size of z: {sorted(asked)}")
    own_width = not config.freeze and not encoder.startswith(backbones.PREFIX) and 0 < width <= 512
    usual = 64 if classes <= 64 else 256 if classes <= 512 else 512
    dim = asked.pop() if asked else width if own_width else usual
    signed = multilabel or has_signed_means(config.prior, parts, classes, dim) or dim < classes
    plan = Blueprint(
        encoder=encoder,
        dim=dim,
        **objective_defaults(config, dim, multilabel),
        frozen=config.freeze,
        width=width,
        projected=bool(width)
        and not config.freeze
        and (width != dim or (signed and encoder not in CIFAR_RESNETS)),
        last_relu=not signed,
        dropout=0.1,
    )
    if encoder == "mlp" or config.freeze:
        inputs = width or sample[0].numel()
        one_hot = isinstance(schema.inputs, TableSchema) and any(c.levels for c in schema.inputs.columns)
        if is_mostly_zero(sample) and not one_hot:
            plan = replace(plan, hidden=1024, dropout=0.8 if rows < 8000 else 0.6, input_dropout=0.1)
        elif rows >= MANY_ROWS:
            plan = replace(plan, hidden=512, dropout=0.1)
        elif config.freeze and width >= 256:
            plan = replace(plan, hidden=256, dropout=0.5, input_dropout=0.5)
        else:
            plan = replace(plan, hidden=256, dropout=0.3)
        plan = replace(plan, hidden=_clamp(2**24 / inputs, 64, plan.hidden))
    return replace(plan, **_given(config, "dropout", "input_dropout"))


def choose_recipe(
    config: Config, plan: Blueprint, schema: Schema, sample: Tensor, y: Tensor, rows: int
) -> Recipe:
    """`sample` is some training rows as the schema encodes them, and y their labels."""
    images, small_batch = sample.ndim == 4, _clamp(rows / 16, 16, 128)
    if plan.frozen or plan.encoder == "mlp" or not images:
        batch = small_batch if rows < 100_000 else 256 if rows < 400_000 else 512
        recipe = Recipe(_clamp(1.5e6 / rows, 5, 40), batch, "adamw", 2e-3, 0.05, keep_best=True)
        if plan.frozen and rows < MANY_ROWS:  # under that much dropout the last epoch is the best
            recipe = replace(recipe, epochs=25, learning_rate=1e-3, keep_best=False)
    elif plan.encoder in CIFAR_RESNETS:
        recipe = Recipe(_clamp(1.5e6 / rows, 30, 60), small_batch, "sgd", 0.2 * small_batch / 128, 5e-4)
    elif plan.encoder == "resnet34":
        recipe = Recipe(90, _clamp(rows / 16, 16, 256), "sgd", 0.1, 1e-4)
    elif plan.encoder.startswith(backbones.PREFIX):
        recipe = Recipe(
            _clamp(2e4 / rows, 3, 15), min(small_batch, 32), "adamw", 2e-3, 0.05, backbone_rate=0.1
        )
    else:
        recipe = Recipe(
            _clamp(4.5e5 / rows, 8, 30), small_batch, "adamw", 4e-3 if plan.encoder == "cnn" else 1e-3, 0.05
        )
    if config.optimizer not in ("auto", recipe.optimizer):
        rate, decay = (0.05, 5e-4) if config.optimizer == "sgd" else (2e-3, 0.05)
        recipe = replace(recipe, optimizer=config.optimizer, learning_rate=rate, weight_decay=decay)
    given = _given(config, "epochs", "batch_size", "learning_rate", "weight_decay")
    recipe = replace(recipe, lr_drops=config.lr_drops, **given)
    recipe = replace(recipe, num_particles=_particles(config, schema.labels.multilabel))
    deep = plan.encoder in (*CIFAR_RESNETS, "resnet34")
    repays = deep and recipe.epochs * rows >= COMPILE_FROM
    recipe = replace(recipe, compile=config.compile == "on" or (config.compile == "auto" and repays))
    recipe = replace(
        recipe, bfloat16=_in_bfloat16(config, deep or plan.encoder == "cnn", recipe.epochs * rows)
    )
    if not images or plan.frozen:
        if config.augment not in ("auto", "none"):
            raise InputError("augment needs images and an encoder that is not frozen: leave it at auto")
        return recipe
    return _with_augmentation(recipe, config, plan, schema, sample, y)


def swap_recipe(config: Config, rows: int, multilabel: bool) -> Recipe:
    """Some 600 steps, which linear layers on trained features need whatever the number of rows."""
    batch = _clamp(rows / 16, 16, 256)
    recipe = Recipe(
        _clamp(600 * batch / rows, 2, 40), batch, "adamw", 5e-3, 0.01, _particles(config, multilabel)
    )
    return replace(recipe, **_given(config, "epochs", "batch_size", "learning_rate", "weight_decay"))


def _particles(config: Config, multilabel: bool) -> int:
    # With many labels the head costs more than the encoder, and it runs once for each particle.
    return config.num_particles or (2 if multilabel else 10)


def _in_bfloat16(config: Config, convolutional: bool, rows_seen: int) -> bool:
    if config.precision != "auto":
        return config.precision == "bfloat16"
    device = pick_device(config.device)
    return has_bfloat16(device) and (device.type == "cuda" or (convolutional and rows_seen >= BFLOAT16_FROM))


def _with_augmentation(
    recipe: Recipe, config: Config, plan: Blueprint, schema: Schema, sample: Tensor, y: Tensor
) -> Recipe:
    side = min(sample.shape[2:])
    if config.augment != "auto":
        return replace(recipe, augment=config.augment, shift=max(1, side // 8))
    if plan.encoder == "mlp" or plan.encoder.startswith(CUSTOM) or side < 16:
        return recipe
    glyphs = all(isinstance(name, str) and len(name) == 1 for name in schema.labels.classes)
    flip = sample.shape[1] == 3 and not glyphs and mirror_is_harmless(sample, y)
    if plan.encoder == "resnet34" and flip and side > 64:
        return replace(recipe, augment="resized-crop")
    # A short run cannot use much variety: it underfits already.
    shift = (
        side // 8
        if recipe.epochs >= 20 and sample.shape[1] == 3
        else side // 16
        if recipe.epochs >= 10
        else 0
    )
    kind = "-".join(["crop"] * bool(shift) + ["flip"] * flip) or "none"
    return replace(recipe, augment=kind, shift=shift)
