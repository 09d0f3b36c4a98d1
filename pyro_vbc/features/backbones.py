"""Chooses a pretrained backbone for texts, and for photos that are too few to train on from scratch."""

from dataclasses import replace
from typing import Any

from pyro_vbc.data.examples import Inputs, Table, count
from pyro_vbc.data.images.inspect import are_photos
from pyro_vbc.data.tables.columns import detect_column
from pyro_vbc.data.tables.columns.text import Text, cell_texts
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.images.huggingface import HuggingFace
from pyro_vbc.encoders.tables.sentences import Sentences
from pyro_vbc.errors import warn
from pyro_vbc.features.names import phrases
from pyro_vbc.settings.config import Config

BACKBONE = "hf:facebook/dinov2-small"
NAMED_BACKBONE = "hf:google/siglip-base-patch16-224"
"""For photos whose classes have names, which its text half can read."""
MOST_PHOTOS = 50_000
SENTENCE_MODELS = (
    "hf:sentence-transformers/all-MiniLM-L6-v2",
    "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
"""For English, and for texts with other letters."""
_MOST_COLUMNS = 8


def with_default_backbones(config: Config, inputs: Inputs) -> Config:
    return _with_sentence_model(_with_photo_backbone(config, inputs), inputs)


def _with_photo_backbone(config: Config, inputs: Inputs) -> Config:
    """The config with the frozen default backbone in place of `auto`, if that suits the data and settings.

    If the backbone cannot be downloaded, this warns and returns the config as it is.
    """
    augmented = config.mixup or config.augmix or config.augment not in ("auto", "none")
    from_scratch = config.image_size or augmented or not config.standardize
    has_names = bool(phrases(config.classes or {}))
    are_plenty = count(inputs) > MOST_PHOTOS and not has_names
    if config.encoder != "auto" or from_scratch or not are_photos(inputs) or are_plenty:
        return config
    backbone = NAMED_BACKBONE if has_names else BACKBONE
    try:
        HuggingFace(backbone).download()
    except hub.Unavailable as error:
        if config.freeze:
            raise
        warn(f"{error}. Meanwhile the photos are trained on from scratch, which is far less accurate")
        return config
    return replace(config, encoder=backbone, freeze=True)


def _with_sentence_model(config: Config, inputs: Inputs) -> Config:
    """The config with a default `text_encoder`, for text alone.

    If the model cannot be downloaded, this warns and returns the config as it is.
    """
    is_open = config.encoder == "auto" and config.text_encoder is None and not config.freeze
    if not is_open or not isinstance(inputs, Table):
        return config
    texts = _only_text(inputs)
    if not texts:
        return config
    letters = [letter for text in texts for letter in text[:500] if letter.isalpha()]
    is_english = sum(not letter.isascii() for letter in letters) <= 0.005 * len(letters)
    name = SENTENCE_MODELS[0 if is_english else 1]
    try:
        Sentences(f"text:{name}").download()
    except hub.Unavailable as error:
        warn(f"{error}. Meanwhile the texts are read as n-grams, which need more labels")
        return config
    return replace(config, text_encoder=name)


def default_backbone_settings(used: dict[str, Any]) -> dict[str, Any]:
    """Those of a fit's settings that name a default backbone, which the user need not have asked for."""
    if used.get("encoder") in (BACKBONE, NAMED_BACKBONE):
        return {"encoder": used["encoder"], "freeze": True}
    if used.get("text_encoder") in SENTENCE_MODELS:
        return {"text_encoder": used["text_encoder"]}
    return {}


def _only_text(table: Table) -> list[str]:
    """Some of the table's texts, if free text is all that can be learnt from."""
    if table.frame.shape[1] > _MOST_COLUMNS:
        return []
    columns = [detect_column(table, name) for name in table.frame]
    texts = [column.name for column in columns if isinstance(column, Text)]
    if not texts or any(column.learnt or column.kind == "date" for column in columns):
        return []
    return cell_texts(table, texts[0])[1][:500]
