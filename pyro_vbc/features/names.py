"""Puts the classes' names into the space of a backbone's features, for text and for photos."""

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.data.rows import Rows
from pyro_vbc.data.tables.cells import as_text
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.backbone_stem import BackboneStem
from pyro_vbc.encoders.images.huggingface import HuggingFace
from pyro_vbc.encoders.tables.sentences import SentenceStem
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.settings.classes import About
from pyro_vbc.settings.config import Config

_WORD_BREAK = re.compile(r"_+|(?<=\w)[-./](?=\w)|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_WORD = re.compile(r"[^\W\d_]{2,}|[^\x00-\x7f]")
_FEW_CODES = 0.2


class NamedRows(NamedTuple):
    """A row of features for each class whose name says something."""

    rows: Rows
    classes: Tensor
    """[n], the position of each row's class."""
    are_captions: bool
    """A name is a text like any other. A caption is unlike any photo, so it teaches less as a row."""

    def vectors(self, num_classes: int) -> Tensor:
        """[C, F], with zeros for the other classes."""
        features = self.rows.take(slice(None))
        return features.new_zeros(num_classes, features.shape[1]).index_copy_(0, self.classes, features)


def as_words(name: Any) -> str:
    """`card_arrival` and `CardArrival` -> "card arrival"."""
    return " ".join(_WORD_BREAK.sub(" ", as_text(name)).split()).lower()


def coded_classes(classes: dict[Any, About]) -> list[Any]:
    """The classes without a description whose names hold no word, or the same words as another's."""
    words = {label: tuple(_WORD.findall(as_words(label))) for label in classes}
    uses = Counter(words.values())
    return [
        label
        for label, about in classes.items()
        if not isinstance(about, str) and (not words[label] or uses[words[label]] > 1)
    ]


def phrases(classes: dict[Any, About]) -> dict[Any, str]:
    """What a model is told of each class.

    A few codes among words, such as "w2" among tax questions, are taken to mean something too.
    """
    coded = set(coded_classes(classes))
    left_out = coded if len(coded) > _FEW_CODES * len(classes) else set()
    codes_of_described = set(coded_classes(dict.fromkeys(classes)))
    told = {}
    for label, about in classes.items():
        if isinstance(about, str):
            told[label] = about if label in codes_of_described else f"{as_words(label)}: {about}"
        elif label not in left_out:
            told[label] = as_words(label)
    return told


@torch.no_grad()
def named_rows(featurizer: Featurizer, config: Config, classes: list[Any]) -> NamedRows | None:
    """None if the names say nothing, or if the backbone cannot read them. Its scaling must be fitted."""
    told = phrases(config.classes or {})
    positions = [position for position, label in enumerate(classes) if label in told]
    if not positions:
        return None
    texts = [told[classes[position]] for position in positions]
    stem = featurizer.stem
    are_captions = isinstance(stem, BackboneStem) and bool((stem.settings or {}).get("has_text_half"))
    features = None
    if isinstance(stem, SentenceStem):
        features = _as_texts(featurizer, texts)
    elif are_captions:
        features = _as_photos(featurizer, HuggingFace(config.encoder).embed_captions(texts))
    if features is None:
        return None
    return NamedRows(Rows.of(features.cpu().numpy(), prepared=True), torch.tensor(positions), are_captions)


def _as_texts(featurizer: Featurizer, texts: list[str]) -> Tensor | None:
    """The features of rows that hold nothing but the name. Beside other columns, a name is no row."""
    schema = featurizer.schema
    assert isinstance(schema, TableSchema)
    if schema.fields:
        return None
    slots = np.hstack([column.encode_texts(texts).toarray() for column in schema.texts])
    return featurizer.features(Rows.of(slots)).take(slice(None))


def _as_photos(featurizer: Featurizer, captions: Tensor) -> Tensor:
    """Directions among the standardised features, along which a photo matches each caption better.

    Captions and photos lie far apart in their shared space. So only the captions' differences are kept.
    """
    scaling: Any = featurizer.stem.scaling
    directions = nn.functional.normalize((captions - captions.mean(0)) / scaling.gain.cpu(), dim=1)
    return directions * directions.shape[1] ** 0.5
