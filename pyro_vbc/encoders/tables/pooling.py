"""Reads how sentence-transformers turns a text into a model's embedding, or refuses the model."""

from typing import Any, NamedTuple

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
_POOLINGS = {"mean": "mean", "mean_sqrt_len_tokens": "mean", "cls": "cls", "lasttoken": "last", "max": "max"}
"""The supported modes. The two means differ only in the embedding's length, which we scale to 1."""


class TextRules(NamedTuple):
    """What is done to a text before the model reads it."""

    prompt: str
    lower_case: bool
    max_tokens: int | None


def text_rules(name: str) -> TextRules:
    transformer = hub.read_json(name, "sentence_bert_config.json", dict) or {}
    whole = hub.read_json(name, "config_sentence_transformers.json", dict) or {}
    unsupported = [key for key in ("truncate_dim", "processing_kwargs") if (whole | transformer).get(key)]
    if unsupported:
        raise InputError(f"{name!r} sets {unsupported[0]}, which is not supported: take another model")
    prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or ""
    return TextRules(prompt, bool(transformer.get("do_lower_case")), transformer.get("max_seq_length"))


def check_no_chat_template(name: str, tokenizer: Any) -> None:
    """Refuses a model whose texts sentence-transformers would wrap in a chat template."""
    if hub.read_json(name, "modules.json", list) is None:
        uses_template = tokenizer.chat_template is not None
    else:
        transformer = hub.read_json(name, "sentence_bert_config.json", dict) or {}
        uses_template = "message" in transformer.get("modality_config", {})
    if uses_template:
        raise InputError(
            f"{name!r} wraps each text in a chat template, which is not supported: take another model, "
            "or pass its embeddings as a column of lists"
        )


def pooling_of(name: str, architecture: dict[str, Any]) -> str:
    """How the tokens' vectors become one embedding: "mean", "cls", "last" or "max".

    A model whose embedding we would not reproduce is refused.
    """
    module_folders = hub.read_json(name, "modules.json", _module_folders) or {}
    for module in module_folders:
        if module not in _SUPPORTED_MODULES:
            raise InputError(
                f"{name!r} has a {module} module, which is not supported, and its embeddings would be wrong "
                "without it: take a model that only pools its tokens"
            )

    filename = f"{module_folders.get('Pooling', _USUAL_POOLING_FOLDER)}/config.json"
    settings = hub.read_json(name, filename, dict)
    if settings is None and "Pooling" in module_folders:
        raise InputError(
            f"{name!r} lists a Pooling module but lacks its file {filename}: copy the whole model"
        )
    if settings is None:
        # In a model that only looks back, only the last token has seen the whole text.
        class_name = (architecture.get("architectures") or [""])[0]
        return (
            "last" if class_name.endswith("ForCausalLM") and architecture.get("is_causal", True) else "mean"
        )
    modes = _pooling_modes(settings) or ["mean"]
    if len(modes) > 1 or modes[0] not in _POOLINGS:
        raise InputError(
            f"{name!r} uses {' and '.join(modes)} pooling, which is not supported: take a model that pools "
            "by the mean, the maximum, the first token (cls) or the last token"
        )
    if not settings.get("include_prompt", True) and text_rules(name).prompt:
        raise InputError(
            f"{name!r} leaves its prompt out of the pooling, which is not supported: take another"
        )
    return _POOLINGS[modes[0]]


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
