"""The stem of an encoder with a frozen backbone: its precision, and its use of the cache of features."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyro_vbc.encoders.feature_cache import BackboneCache
from pyro_vbc.encoders.spec import Backbone
from pyro_vbc.inference.encoder import Layers
from pyro_vbc.utils.devices import autocast, has_bfloat16, is_exporting

Encode = Callable[[Tensor], Tensor]
Through = Callable[[Encode, Tensor], Tensor]
"""Gives `encode(rows)`, and may take some of it from elsewhere."""


class BackboneStem(Layers):
    """Preprocessing, a frozen backbone, and the scaling of its features."""

    preprocessing: nn.Module
    backbone: Any
    scaling: nn.Module
    settings: dict[str, Any] | None = None
    """Those of a backbone that has a name. Only such a backbone has a cache, since the user's own code may
    change while its weights do not."""
    in_bfloat16 = False
    """Whether the backbone multiplies in bfloat16 on a device that has it."""
    _caches: dict[bool, BackboneCache]

    @classmethod
    def around(cls, backbone: Backbone, /, **layers: nn.Module) -> Self:
        stem = cls.of(**layers)
        stem.settings = backbone.settings
        stem.in_bfloat16 = backbone.bfloat16
        stem._caches = {}
        stem.register_load_state_dict_post_hook(_forget_caches)
        return stem

    def forward(self, x: Tensor) -> Tensor:
        """Reads the cache, and adds nothing to it: a server would fill the disk with its users' rows."""
        return self.scaling(self.unscaled(x))

    def unscaled(self, x: Tensor, remember: bool = False) -> Tensor:
        """The features before their scaling. With `remember`, new ones go into the cache."""
        if self.settings is None or is_exporting() or x.requires_grad:
            return self._features(x, lambda encode, rows: encode(rows))
        cache = self._cache(self._is_narrow(x.device))
        return self._features(x, partial(cache.through, remember=remember))

    def _features(self, x: Tensor, through: Through) -> Tensor:
        def encode(rows: Tensor) -> Tensor:
            prepared = self.preprocessing(rows)
            with self.precision(rows.device):
                return self.backbone(prepared).float()

        return through(encode, x)

    def precision(self, device: torch.device) -> AbstractContextManager[object]:
        return autocast(device, self._is_narrow(device))

    def _is_narrow(self, device: torch.device) -> bool:
        return self.in_bfloat16 and not is_exporting() and has_bfloat16(device)

    def _cache(self, is_narrow: bool) -> BackboneCache:
        """Finding a cache reads the weights, so it is done once."""
        if is_narrow not in self._caches:
            steps = (getattr(self.preprocessing, "resize", None), self.settings)
            self._caches[is_narrow] = BackboneCache(
                self.backbone, (*steps, "bfloat16") if is_narrow else steps
            )
        return self._caches[is_narrow]


def _forget_caches(stem: BackboneStem, _: object) -> None:
    stem._caches = {}
