"""Chooses a pretrained backbone for a set of photos that is too small to train a network from scratch."""

from dataclasses import replace

from pyro_vbc.data.examples import Inputs, count
from pyro_vbc.data.images.inspect import are_photos
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.images.huggingface import HuggingFace
from pyro_vbc.errors import warn
from pyro_vbc.settings.config import Config

BACKBONE = "hf:facebook/dinov2-small"
MOST_PHOTOS = 50_000


def with_backbone(config: Config, inputs: Inputs) -> Config:
    """The config with the frozen default backbone in place of `auto`, if that suits the data and settings.

    If the backbone cannot be downloaded, this warns and returns the config as it is.
    """
    augmented = config.mixup or config.augmix or config.augment not in ("auto", "none")
    from_scratch = config.image_size or augmented or not config.standardize
    if config.encoder != "auto" or from_scratch or not are_photos(inputs) or count(inputs) > MOST_PHOTOS:
        return config
    try:
        HuggingFace(BACKBONE).download()
    except hub.Unavailable as error:
        if config.freeze:
            raise
        warn(f"{error}. Meanwhile the photos are trained on from scratch, which is far less accurate")
        return config
    return replace(config, encoder=BACKBONE, freeze=True)
