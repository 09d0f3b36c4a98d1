"""A pretrained encoder that stays fixed, with the MLP on its features."""

from typing import Any

from torch import nn

from pyro_vbc.data.images.decode import Framing
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders.backbone_stem import BackboneStem
from pyro_vbc.encoders.headless import Headless
from pyro_vbc.encoders.mlp import MLP
from pyro_vbc.encoders.spec import UNBOUNDED, Backbone, EncoderSpec
from pyro_vbc.encoders.stems import TableStem
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.settings.plan import Plan


class Frozen(MLP):
    """Wraps the spec of a pretrained encoder. Its backbone joins the stem, and only an MLP is trained."""

    largest_latent = 0
    costly_stem = True
    defaults = (
        *MLP.defaults,
        ({}, {"members": 8}),
        # Under this much dropout the last epoch is the best.
        ({"rows": (0, 20_000)}, {"epochs": 25, "learning_rate": 1e-3, "keep_best": False}),
        ({"rows": (0, 20_000), "width": (256, UNBOUNDED)}, {"dropout": 0.5, "input_dropout": 0.5}),
    )

    def __init__(self, pretrained: EncoderSpec) -> None:
        super().__init__(pretrained.setting)
        self.inner = pretrained
        self.accepts = pretrained.accepts

    def image_size(self) -> tuple[int, float]:
        return self.inner.image_size()

    def framing(self) -> Framing | None:
        return self.inner.framing()

    def backbone_settings(self) -> dict[str, Any] | None:
        return self.inner.backbone_settings()

    def preprocessing(
        self, schema: Schema, backbone_settings: dict[str, Any] | None, standardize: bool
    ) -> nn.Module:
        """Nothing is standardised to our data, because the backbone expects inputs as it was trained on."""
        return self.inner.preprocessing(schema, backbone_settings, standardize=False)

    def backbone(self, download: bool) -> nn.Module | None:
        return self.inner.backbone(download)

    def backbone_for_loading(self, plan: Plan) -> nn.Module | None:
        return self.inner.backbone_for_loading(plan)

    def stem(self, preprocessing: nn.Module, backbone: Backbone) -> nn.Module:
        assert backbone.module is not None
        return BackboneStem.around(
            backbone,
            preprocessing=preprocessing,
            backbone=Headless(backbone.module, backbone.head) if backbone.head else backbone.module,
            scaling=_feature_scaling(backbone.width),
        )

    def build(self, plan: Plan, preprocessing: Any, backbone: nn.Module | None) -> Layers:
        return super().build(plan, _feature_scaling(plan.width), backbone=None)


def _feature_scaling(width: int) -> TableStem:
    """Standardises the backbone's features, as a table of numbers alone."""
    return TableStem(numbers=width, flagged=[], levels=[])
