"""The state of an unfinished fit, in one safetensors file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from pyro_vbc.errors import InputError
from pyro_vbc.training import distributed
from pyro_vbc.utils.tensor_files import write_tensors

FORMAT = 8
"""The run format in which a checkpoint's own contents last changed."""
_DESCRIPTIONS = {
    "data": "other data",
    "split": "other groups, times, weights or calibration rows",
    "plan": "another recipe",
}
"""How a message describes a change in a part of the identity that is only a digest."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    identity: dict[str, Any]
    """The settings and a digest of the data. A checkpoint continues only the fit that wrote it."""
    resumes: bool = True
    """Whether to continue from a file that is at the path already. Otherwise that file is deleted."""

    def save(self, tensors: dict[str, Tensor], history: list[dict[str, float]]) -> None:
        metadata = {
            "identity": json.dumps(self.identity | {"format": FORMAT}),
            "history": json.dumps(history),
        }
        write_tensors(self.path, tensors, metadata)

    def load(self) -> tuple[dict[str, Tensor], list[dict[str, float]]] | None:
        """The saved tensors and history, or None if there is no checkpoint yet."""
        if not self.resumes:
            if distributed.rank() == 0:
                self.path.unlink(missing_ok=True)
            return None
        if not self.path.exists():
            return None
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                metadata = file.metadata()
            saved = json.loads(metadata["identity"])
            history = json.loads(metadata["history"])
            tensors = safetensors.torch.load(self.path.read_bytes())
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.path} is damaged ({error}): start again with --overwrite") from error
        if saved.pop("format", 0) != FORMAT:
            raise InputError(
                f"{self.path.parent} was started by an earlier release: finish it with that one, "
                "or start again with --overwrite"
            )
        # The round trip through JSON turns tuples into lists, as it did for the saved identity.
        for name, value in json.loads(json.dumps(self.identity)).items():
            if saved.get(name, value) != value:
                change = _DESCRIPTIONS.get(name) or f"{name} {saved[name]!r}, not {value!r}"
                raise InputError(f"{self.path.parent} was started with {change}: resume it as it was started")
        return tensors, history
