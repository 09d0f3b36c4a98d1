"""Reads how a sentence-transformers model pools its tokens' vectors into one embedding of the text."""

from typing import Any

from pyro_vbc.encoders import hub
from pyro_vbc.errors import InputError

_SUPPORTED_MODULES = ("Transformer", "Pooling", "Normalize")
_USUAL_POOLING_FOLDER = "1_Pooling"
_MODE_OF_FLAG = {
    "cls_token": "cls",
    "mean_tokens": "mean",
    "max_tokens": "max",
    "weightedmean_tokens": "weightedmean",
}
"""The mode of each flag "pooling_mode_NAME", where the two are named differently."""
_MEAN_MODES = ("mean", "mean_sqrt_len_tokens")
"""These differ only in the embedding's length, which we scale to 1."""


def pools_first_token(name: str) -> bool:
    """Whether the model's embedding of a text is its first token, and not the mean of its tokens.

    A model that states no pooling gets the mean. One whose embedding we would not reproduce is refused.
    """
    module_folders = hub.read_json(name, "modules.json", _module_folders) or {}
    for module in module_folders:
        if module not in _SUPPORTED_MODULES:
            raise InputError(
                f"{name!r} has a {module} module, which is not supported, and its embeddings would be wrong "
                "without it: take a model that only pools its tokens"
            )

    filename = f"{module_folders.get('Pooling', _USUAL_POOLING_FOLDER)}/config.json"
    modes = hub.read_json(name, filename, _pooling_modes)
    if modes is None and "Pooling" in module_folders:
        raise InputError(
            f"{name!r} lists a Pooling module but lacks its file {filename}: copy the whole model"
        )
    if not modes:
        return False
    if len(modes) > 1 or modes[0] not in ("cls", *_MEAN_MODES):
        raise InputError(
            f"{name!r} uses {' and '.join(modes)} pooling, which is not supported: take a model that pools "
            "by the mean or by the first token (cls)"
        )
    return modes == ["cls"]


def _module_folders(modules: list[dict[str, Any]]) -> dict[str, str]:
    """The folder of each module in modules.json, by the name of the module's class."""
    return {module["type"].rpartition(".")[2]: module["path"] for module in modules}


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    """The modes in a pooling file. It either names them under "pooling_mode", or has a flag for each."""
    named = settings.get("pooling_mode")
    if named:
        return [named] if isinstance(named, str) else list(named)
    flags = [key for key, is_set in settings.items() if key.startswith("pooling_mode_") and is_set]
    names = [flag.removeprefix("pooling_mode_") for flag in flags]
    return [_MODE_OF_FLAG.get(name, name) for name in names]
