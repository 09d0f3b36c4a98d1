"""Hugging Face models, by name or from a folder. No code that comes with a model is ever run."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyro_vbc.errors import InputError

_FEW_WORDS = 5
"""An empty tokenizer may still know a mark or two, such as the start of a word."""
_SAFE = {"trust_remote_code": False}
_FETCHING = (
    "attn_implementation",
    "experts_implementation",
    "auto_map",
    "quantization_config",
    "name_or_path",
)
"""Keys of a config that can make transformers fetch code or weights."""


class Unavailable(InputError):
    """The model is not in the cache, and could not be downloaded."""


def fetch(kind: str, name: str, **options: Any) -> Any:
    """What transformers' class `kind` loads for the model."""
    import transformers

    what = {"AutoModel": "weights", "AutoTokenizer": "tokenizer", "AutoConfig": "settings"}.get(
        kind, "preprocessing"
    )

    def load(place: str, **where: bool) -> Any:
        found = getattr(transformers, kind).from_pretrained(place, **_SAFE, **options, **where)
        # Given a config and no tokenizer files, transformers makes a tokenizer that knows no word.
        if what == "tokenizer" and len(found) <= len(found.all_special_tokens) + _FEW_WORDS:
            raise OSError("it has no vocabulary")
        return found

    return _cached_first(load, name, what)


def _cached_first(load: Callable[..., Any], name: str, what: str) -> Any:
    place = str(Path(name).expanduser())
    is_folder = Path(place).is_dir()
    try:
        with _quiet(bars=False), suppress(*() if is_folder else (OSError, ValueError, TypeError)):
            return load(place, local_files_only=True)
        print(f"downloading the {what} of {name} from Hugging Face", file=sys.stderr)
        with _quiet(bars=True):
            return load(name)
    except Exception as error:  # the hub's clients raise many kinds
        cause = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name!r} needs code of its own, which is never run: take another model"
            ) from None
        if is_folder:
            raise InputError(f"could not read the {what} in the folder {name} ({cause})") from error
        raise Unavailable(
            f"could not get the {what} of {name!r} ({cause}): check the name and the network, "
            "or point HF_HOME at a cache that holds the model"
        ) from error


@contextmanager
def _quiet(bars: bool) -> Iterator[None]:
    """Otherwise transformers lists the weights of a model's unused head, and draws a bar at each load."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hidden = not bars and logging.is_progress_bar_enabled()
    if hidden:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hidden:
            logging.enable_progress_bar()


def config(name: str, takes: str) -> dict[str, Any]:
    """The model's architecture as JSON values. `takes` is the input that it must have."""
    found = json.loads(_tower(fetch("AutoConfig", name)).to_json_string(use_diff=False))
    found = {key: value for key, value in found.items() if key not in ("id2label", "label2id")}
    with torch.device("meta"):
        model = Model.blank(found).model
    if model.main_input_name != takes or model.config.is_encoder_decoder:
        needed = "images" if takes == "pixel_values" else "text"
        raise InputError(f"{name!r} is a {found['model_type']} model, and not an encoder of {needed}")
    return _harmless(found)


def pools_first(name: str) -> bool:
    """Whether a sentence-transformers model takes its first token for the text, and not the mean."""
    from transformers.utils import cached_file

    with suppress(OSError, TypeError):
        path = cached_file(str(Path(name).expanduser()), "1_Pooling/config.json")
        saved = json.loads(Path(path).read_bytes())  # type: ignore[arg-type]
        return bool(saved.get("pooling_mode_cls_token") or saved.get("pooling_mode") == "cls")
    return False


def _tower(part: Any) -> Any:
    """Of a model like CLIP, or of its config, the half for images."""
    return getattr(part, "vision_config", part)


def _harmless(saved: Any) -> Any:
    if not isinstance(saved, dict):
        return saved
    if "timm" in str(saved.get("model_type")) or saved.get("backbone"):
        raise InputError(
            "this model is built from another one by name: take that one, as timm:NAME or hf:NAME"
        )
    return {key: _harmless(value) for key, value in saved.items() if not any(k in key for k in _FETCHING)}


class Model(nn.Module):
    """Its state dict has the published file's names, since transformers' own change between releases."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()
        self.register_state_dict_post_hook(_to_published)
        self.register_load_state_dict_pre_hook(_from_published)

    @classmethod
    def pretrained(cls, name: str) -> "Model":
        whole = fetch("AutoModel", name, dtype=torch.float32)
        return cls(getattr(whole, "vision_model", whole))

    @classmethod
    def blank(cls, saved: dict[str, Any]) -> "Model":
        """From what `config` gave, with random weights and without the network."""
        from transformers import AutoConfig, AutoModel

        try:
            with _quiet(bars=False):
                settings = AutoConfig.for_model(**_harmless(saved))
                return cls(AutoModel.from_config(settings, dtype=torch.float32, **_SAFE))
        except ValueError as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"this release of transformers cannot build a {saved.get('model_type')!r} model: upgrade it"
            ) from error

    def forward(self, **inputs: Tensor) -> Any:
        return self.model(**inputs, return_dict=True)


def _to_published(module: Model, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    published = revert_weight_conversion(module.model, _taken(state, prefix + "model."))
    state.update({f"{prefix}model.{name}": tensor for name, tensor in published.items()})


def _from_published(module: Model, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    with _quiet(bars=False), torch.random.fork_rng([]):
        model, found = type(module.model).from_pretrained(
            None,
            config=module.model.config,
            state_dict=_taken(state, prefix + "model."),
            output_loading_info=True,
        )
    absent = set(found["missing_keys"])
    state.update({f"{prefix}model.{name}": t for name, t in model.state_dict().items() if name not in absent})


def _taken(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
