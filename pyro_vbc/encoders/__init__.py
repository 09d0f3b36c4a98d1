"""Encoders x -> features, one a file. They are plain PyTorch, with no Pyro."""

from typing import Any

from pyro_vbc.encoders.custom import OwnModule
from pyro_vbc.encoders.frozen import Frozen
from pyro_vbc.encoders.images.cifar_resnet import CifarResNet
from pyro_vbc.encoders.images.cnn import CNN
from pyro_vbc.encoders.images.fast_cnn import FastCNN, WideFastCNN
from pyro_vbc.encoders.images.huggingface import HuggingFace
from pyro_vbc.encoders.images.resnet34 import ResNet34
from pyro_vbc.encoders.images.timm import Timm
from pyro_vbc.encoders.mlp import MLP
from pyro_vbc.encoders.spec import DatasetStats, EncoderSpec, holds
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
    """`setting` is an encoder's name, or the user's module."""
    kind: type[EncoderSpec] | None = OwnModule
    if isinstance(setting, str):
        by_name = {name: one for one in KINDS for name in one.names}
        family, colon, _ = setting.partition(":")
        kind = by_name.get(f"{family}:NAME" if colon else setting)
        if kind is None:
            names = [name for name in ("auto", *by_name) if name not in Sentences.names]
            raise InputError(f"there is no encoder {setting!r}: choose from {listing(names, len(names))}")
    assert kind is not None
    if frozen and not kind.pretrained:
        raise InputError("only a pretrained encoder can be frozen: name one, such as timm:resnet18.a1_in1k")
    return Frozen(kind(setting)) if frozen else kind(setting)


def choose(setting: Any, frozen: bool, stats: DatasetStats) -> EncoderSpec:
    """`find`, after `auto` has been chosen for the data. The encoder must accept such data."""
    if setting == "auto":
        setting = [kind for kind in KINDS if kind.auto is not None and holds(kind.auto, stats)][-1].names[0]
    kind, have = find(setting, frozen), "images" if stats.images else "a table"
    if have not in kind.accepts:
        raise InputError(f"the encoder {setting!r} needs {kind.accepts[0]}, and the data is {have}: use auto")
    return kind
