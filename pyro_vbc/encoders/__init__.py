"""Encoders, which turn a row of a table or an image into features, and the choice among them.

Each encoder is described by an `EncoderSpec`: the data that it accepts, its default training settings, and
how its PyTorch modules are built. A spec sizes those modules from the data's schema. Pyro is not used here.

`tables/` has the encoders of tables and text, and `images/` those of images. The MLP, the user's own module
and the frozen form of a pretrained encoder take either kind of data, and lie in this folder.
"""

from typing import Any

from pyro_vbc.encoders.custom import CustomModule
from pyro_vbc.encoders.frozen import Frozen
from pyro_vbc.encoders.images.cifar_resnet import CifarResNet
from pyro_vbc.encoders.images.cnn import CNN
from pyro_vbc.encoders.images.fast_cnn import FastCNN, WideFastCNN
from pyro_vbc.encoders.images.huggingface import HuggingFace
from pyro_vbc.encoders.images.resnet34 import ResNet34
from pyro_vbc.encoders.images.timm import Timm
from pyro_vbc.encoders.mlp import MLP
from pyro_vbc.encoders.spec import DatasetStats, EncoderSpec, condition_holds
from pyro_vbc.encoders.tables.ngrams import TextTable
from pyro_vbc.encoders.tables.sentences import Sentences
from pyro_vbc.encoders.tables.tabular import Tabular
from pyro_vbc.errors import InputError, listing

KINDS: list[type[EncoderSpec]] = [
    MLP,
    Tabular,
    TextTable,
    Sentences,
    CNN,
    FastCNN,
    WideFastCNN,
    CifarResNet,
    ResNet34,
    Timm,
    HuggingFace,
]
"""`auto` takes the last of these whose `auto` condition holds."""


def find(setting: Any, frozen: bool) -> EncoderSpec:
    """The spec for `setting`, which is an encoder's name or the user's module."""
    spec_class = _spec_class(setting) if isinstance(setting, str) else CustomModule
    if frozen and not spec_class.pretrained:
        raise InputError("only a pretrained encoder can be frozen: name one, such as timm:resnet18.a1_in1k")
    spec = spec_class(setting)
    return Frozen(spec) if frozen else spec


def choose(setting: Any, frozen: bool, stats: DatasetStats) -> EncoderSpec:
    """Like `find`, but it also resolves "auto", and checks that the encoder accepts the data."""
    if setting == "auto":
        candidates = [spec for spec in KINDS if spec.auto is not None and condition_holds(spec.auto, stats)]
        setting = candidates[-1].names[0]
    spec = find(setting, frozen)
    data = "images" if stats.images else "a table"
    if data not in spec.accepts:
        raise InputError(f"the encoder {setting!r} needs {spec.accepts[0]}, and the data is {data}: use auto")
    return spec


def _spec_class(setting: str) -> type[EncoderSpec]:
    """The class for a name such as "mlp". A name such as "timm:resnet18" is listed as "timm:NAME"."""
    by_name = {name: spec_class for spec_class in KINDS for name in spec_class.names}
    family, colon, _ = setting.partition(":")
    listed_name = f"{family}:NAME" if colon else setting
    if listed_name not in by_name:
        # A sentence model is chosen with `text_encoder`, and not with `encoder`.
        names = [name for name in ("auto", *by_name) if name not in Sentences.names]
        raise InputError(f"there is no encoder {setting!r}: choose from {listing(names, len(names))}")
    return by_name[listed_name]
