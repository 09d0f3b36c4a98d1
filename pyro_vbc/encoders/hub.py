"""Loads Hugging Face models, by name or from a folder. No code that comes with a model is ever run.

A name may end with @ and a revision: a commit, a tag or a branch.
"""

import glob
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import safetensors
import torch
from torch import Tensor, nn

from pyro_vbc.errors import InputError, listing
from pyro_vbc.utils.devices import PYRO_LOCK

Loaded = TypeVar("Loaded")

_MODEL_PARTS = {
    "AutoConfig": "settings",
    "AutoImageProcessor": "preprocessing",
    "AutoModel": "weights",
    "AutoTokenizer": "tokenizer",
}
"""What each class of transformers loads, in the words of our messages."""
_EMPTY_VOCABULARY_SIZE = 5
"""An empty tokenizer may still have a few tokens besides its special ones, such as the start of a word."""
_FETCHING_KEYS = (
    "attn_implementation",
    "experts_implementation",
    "auto_map",
    "quantization_config",
    "name_or_path",
)
"""Keys of a config that can make transformers fetch code or weights."""
_KERNELS_VARIABLE = "USE_HUB_KERNELS"
UNUSED_WEIGHTS = ("pooler.", "mask_token", "post_layernorm", "model.head.")
"""Parts of the names of the weights that no feature depends on. A checkpoint may lack them."""


class Unavailable(InputError):
    """The model is not in the cache, and could not be downloaded."""


def load_part(auto_class: str, name: str, **options: Any) -> Any:
    """Loads a part of the model with the class of transformers that is called `auto_class`."""
    import transformers

    def load(source: str, **where: Any) -> Any:
        part = getattr(transformers, auto_class).from_pretrained(
            source, trust_remote_code=False, **where, **options
        )
        # Given a config and no tokenizer files, transformers makes a tokenizer that knows no word.
        if (
            auto_class == "AutoTokenizer"
            and len(part) <= len(part.all_special_tokens) + _EMPTY_VOCABULARY_SIZE
        ):
            raise OSError("it has no vocabulary")
        return part

    return _cache_first(load, name, _MODEL_PARTS[auto_class])


def download_weights(name: str) -> None:
    """Makes sure that the model's model.safetensors is on this machine, without loading it."""
    from transformers.utils import SAFE_WEIGHTS_NAME, cached_file

    _cache_first(partial(cached_file, filename=SAFE_WEIGHTS_NAME), name, "weights")


def revision_of(name: str) -> str | None:
    """The commit of the model that is loaded under this name, or None for a folder."""
    if os.path.isdir(os.path.expanduser(name)):
        return None
    return os.path.basename(_folder_of(name))


def _folder_of(name: str) -> str:
    """The folder that holds the model's files. In the cache, it is named after the commit."""
    from transformers.utils import CONFIG_NAME, cached_file

    return os.path.dirname(_cache_first(partial(cached_file, filename=CONFIG_NAME), name, "settings") or "")


def _damaged_weights(folder: str) -> list[str]:
    """The files of weights in the folder that are cut short or are no safetensors files."""
    damaged = []
    for path in glob.glob(os.path.join(glob.escape(folder), "*.safetensors")):
        try:
            with safetensors.safe_open(path, "pt"):
                pass
        except (safetensors.SafetensorError, OSError):
            damaged.append(path)
    return damaged


def read_json(name: str, filename: str, parse: Callable[[Any], Loaded]) -> Loaded | None:
    """What `parse` makes of one of the model's JSON files, or None if the model has no such file.

    A file that cannot be fetched, read or parsed is an error.
    """

    def load(source: str, **where: Any) -> Loaded | None:
        path = _locate_file(source, filename, **where)
        if path is None:
            return None
        with open(path, "rb") as file:
            return parse(json.load(file))

    return _cache_first(load, name, f"file {filename}")


def _locate_file(source: str, filename: str, local_files_only: bool, revision: str | None) -> str | None:
    """The local path of a model's file, or None if the model is known to have no such file.

    Only the model's list of files shows that. A request for the file itself does not: on a mirror of the hub,
    a missing file raises the same error as a failed download.
    """
    from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    if os.path.isdir(source):
        path = os.path.join(source, filename)
        return path if os.path.lexists(path) else None  # a broken link is a file that cannot be read
    if not local_files_only:
        # This also caches the list of files. Every model has a config.json, so no warning says "no match".
        snapshot_download(source, revision=revision, allow_patterns=[filename, "config.json"])
    with suppress(CachedRepoTreeNotFoundError):
        if all(file.path != filename for file in get_cached_repo_tree(source, revision=revision)):
            return None
    return hf_hub_download(source, filename, revision=revision, local_files_only=local_files_only)


def _cache_first(load: Callable[..., Loaded], name: str, part: str) -> Loaded:
    """Calls `load(source, local_files_only=, revision=)` on local files, and only if that fails on the hub.

    Left to itself, `from_pretrained` asks the hub before it uses the cache. On a network that drops requests,
    every load would wait for timeouts. Nor could we tell the user when a download starts.
    """
    # The name stays a string: on Windows, a Path would turn the slash of "owner/model" into a backslash.
    folder = os.path.expanduser(name)
    is_folder = os.path.isdir(folder)
    repository, _, revision = name.partition("@")
    try:
        with _quiet(progress_bars=False):
            if is_folder:
                return load(folder, local_files_only=True, revision=None)
            with suppress(OSError, ValueError, TypeError):  # the part is not in the cache
                return load(repository, local_files_only=True, revision=revision or None)
        print(f"downloading the {part} of {name} from Hugging Face", file=sys.stderr)
        with _quiet(progress_bars=True):
            return load(repository, local_files_only=False, revision=revision or None)
    except Exception as error:  # the hub's clients raise many kinds
        cause = " ".join(str(error).split())[:200]
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{name!r} needs code of its own, which is never run: take another model"
            ) from None
        if is_folder:
            raise InputError(f"could not read the {part} in the folder {name} ({cause})") from error
        raise Unavailable(
            f"could not get the {part} of {name!r} ({cause}): check the name and the network, "
            "or point HF_HOME at a cache that holds the model"
        ) from error


@contextmanager
def _quiet(progress_bars: bool) -> Iterator[None]:
    """Stops transformers from listing the weights of a model's unused head, and optionally hides its bars."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hides_bars = not progress_bars and logging.is_progress_bar_enabled()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()


def architecture(name: str, input_name: str) -> dict[str, Any]:
    """The model's config as JSON values. The model must be an encoder whose main input is `input_name`."""
    config = load_part("AutoConfig", name)
    config = getattr(config, "vision_config", config)  # of a model like CLIP, the half for images
    settings = _settings_of(config)
    with torch.device("meta"):
        model = Model.untrained(settings).model
    if model.main_input_name != input_name or model.config.is_encoder_decoder:
        needed = "images" if input_name == "pixel_values" else "text"
        raise InputError(f"{name!r} is a {settings['model_type']} model, and not an encoder of {needed}")
    own_class = (settings.get("auto_map") or {}).get("AutoModel", "")
    if own_class and own_class.rpartition(".")[2] != type(model).__name__:
        raise InputError(f"{name!r} needs code of its own, which is never run: take another model")
    return _without_fetching(settings)


def _settings_of(config: Any) -> dict[str, Any]:
    """A config as JSON values, without the labels of its unused head."""
    settings = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in settings.items() if key not in ("id2label", "label2id")}


def _config_of(settings: dict[str, Any]) -> Any:
    """A config with these values, apart from those that can make transformers fetch something."""
    from transformers import AutoConfig

    with _quiet(progress_bars=False):
        return AutoConfig.for_model(**_without_fetching(settings))


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """On a GPU, transformers would download compiled kernels for the layers of a model that it builds.

    Unlike `use_kernels=False`, this variable also stops the models that fetch kernels of their own.
    """
    with PYRO_LOCK:  # the environment belongs to the whole process
        previous = os.environ.get(_KERNELS_VARIABLE)
        os.environ[_KERNELS_VARIABLE] = "NO"
        try:
            yield
        finally:
            if previous is None:
                del os.environ[_KERNELS_VARIABLE]
            else:
                os.environ[_KERNELS_VARIABLE] = previous


def _without_fetching(settings: Any) -> Any:
    """A config's values without the keys, at any depth, that can make transformers fetch something."""
    if not isinstance(settings, dict):
        return settings
    if "timm" in str(settings.get("model_type")) or settings.get("backbone"):
        raise InputError(
            "this model is built from another one by name: take that one, as timm:NAME or hf:NAME"
        )
    return {
        key: _without_fetching(value)
        for key, value in settings.items()
        if not any(fetching in key for fetching in _FETCHING_KEYS)
    }


def whole_model(name: str) -> Any:
    """The transformers model with its published weights."""
    damaged = _damaged_weights(_folder_of(name))
    if damaged:
        raise InputError(f"{damaged[0]} is cut short or damaged: delete it, and get the model again")
    settings = _settings_of(load_part("AutoConfig", name))
    if settings.get("quantization_config"):
        raise InputError(f"{name!r} is quantized, which needs code of its own: take the unquantized model")
    with _without_hub_kernels():
        model, loading_info = load_part(
            "AutoModel", name, config=_config_of(settings), dtype=torch.float32, output_loading_info=True
        )
    random = [key for key in loading_info["missing_keys"] if not any(part in key for part in UNUSED_WEIGHTS)]
    if random:
        raise InputError(
            f"{name!r} lacks the weights {listing(sorted(random), 3)} of a {type(model).__name__}, so "
            "its features would be partly random: take a whole checkpoint, or another model"
        )
    return model


class Model(nn.Module):
    """A transformers model whose state dict names the weights as the published file does.

    The names that transformers uses in memory change between its releases, and saved runs must still open.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()
        self.register_state_dict_post_hook(_to_published_names)
        self.register_load_state_dict_pre_hook(_from_published_names)

    @classmethod
    def pretrained(cls, name: str) -> "Model":
        """The model with its published weights. Of a model like CLIP, only the half for images is kept."""
        model = whole_model(name)
        return cls(getattr(model, "vision_model", model))

    @classmethod
    def untrained(cls, settings: dict[str, Any]) -> "Model":
        """The model with random weights, from the result of `architecture`. Nothing is downloaded."""
        from transformers import AutoModel

        settings = _without_fetching(settings)
        try:
            with _quiet(progress_bars=False), _without_hub_kernels():
                config = _config_of(settings)
                return cls(AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False))
        except ValueError as error:
            model_type = settings.get("model_type")
            raise InputError(
                f"this release of transformers cannot build a {model_type!r} model: upgrade it"
            ) from error

    def forward(self, **inputs: Tensor) -> Any:
        return self.model(**inputs, return_dict=True)


def _to_published_names(module: Model, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    from transformers.core_model_loading import revert_weight_conversion

    prefix += "model."
    published = revert_weight_conversion(module.model, _pop_prefixed(state, prefix))
    state.update({prefix + name: tensor for name, tensor in published.items()})


def _from_published_names(module: Model, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    prefix += "model."
    with _quiet(progress_bars=False), _without_hub_kernels(), torch.random.fork_rng([]):
        model, loading_info = type(module.model).from_pretrained(
            None,
            config=module.model.config,
            state_dict=_pop_prefixed(state, prefix),
            output_loading_info=True,
        )
    missing = set(loading_info["missing_keys"])
    state.update(
        {prefix + name: tensor for name, tensor in model.state_dict().items() if name not in missing}
    )


def _pop_prefixed(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Removes the entries whose names start with `prefix`, and returns them without that prefix."""
    return {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
