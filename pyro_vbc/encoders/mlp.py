"""An MLP with one hidden layer, on the standardised inputs."""

import math
from typing import Any

from torch import nn

from pyro_vbc.encoders.spec import SMALL_BATCH, UNBOUNDED, ByRows, Defaults, EncoderSpec
from pyro_vbc.inference.encoder import MAX_LOW_LEVEL_FEATURES, Layers
from pyro_vbc.settings.plan import Plan

MAX_WEIGHTS = 1 << 24
"""The hidden layer narrows, down to 64 units, so that very wide rows do not need more weights than this."""


class MLP(EncoderSpec):
    names = ("mlp",)
    accepts: tuple[str, ...] = ("a table", "images")
    auto = {"images": False}
    defaults: Defaults = (
        ({}, {"epochs": ByRows(1.5e6, -1, 5, 40), "batch_size": SMALL_BATCH, "keep_best": True}),
        ({}, {"optimizer": "adamw", "learning_rate": 2e-3, "weight_decay": 0.05, "aim_head": True}),
        ({}, {"hidden": 256, "dropout": 0.3, "input_dropout": 0.0}),
        ({"images": False}, {"members": 8}),
        ({"images": False, "rows": (20_000, UNBOUNDED)}, {"members": 4}),
        ({"rows": (20_000, UNBOUNDED)}, {"hidden": 512, "dropout": 0.1}),
        ({"rows": (100_000, UNBOUNDED)}, {"batch_size": 256}),
        ({"rows": (400_000, UNBOUNDED)}, {"batch_size": 512}),
        ({"mostly_zero": True}, {"members": 4, "hidden": 1024}),
        ({"mostly_zero": True}, {"dropout": ByRows(10, -0.3, 0.5, 0.8), "input_dropout": 0.1}),
        ({"columns": (300_000, UNBOUNDED)}, {"hidden": 32}),
    )

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        settings = plan.architecture
        shape = preprocessing.shape
        width = math.prod(shape)
        hidden = min(settings["hidden"], max(64, round(MAX_WEIGHTS / width)))
        flatten_images = {"flatten": nn.Flatten(-3)} if len(shape) > 1 else {}
        body = Layers.of(
            **flatten_images,
            input_dropout=nn.Dropout(settings["input_dropout"]),
            hidden=nn.Linear(width, hidden),
            activation=nn.ReLU(),
            dropout=nn.Dropout(settings["dropout"]),
            output=nn.Linear(hidden, plan.dim),
            last_activation=nn.ReLU() if plan.last_relu else nn.Identity(),
        )
        # The OOD score reads the inputs themselves, unless a table has too many of them.
        is_wide_table = shape[0] == width and width > MAX_LOW_LEVEL_FEATURES
        body.low_level_layers = ("activation",) if is_wide_table else ()
        body.batchable = True
        return body
