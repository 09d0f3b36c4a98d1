"""A new guide or prior on a trained encoder, fitted on features that are computed once."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_vbc.config import Config
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.labels import labelled_only
from pyro_vbc.data.rows import Rows
from pyro_vbc.encoders.base import Adapter, Encoder
from pyro_vbc.errors import InputError, listing, warn
from pyro_vbc.runs import defaults, fitting
from pyro_vbc.runs.blueprint import around_encoder
from pyro_vbc.runs.calibrating import Trial
from pyro_vbc.runs.parts import Parts
from pyro_vbc.runs.predictor import Predictor, shared_noise
from pyro_vbc.runs.run import Run
from pyro_vbc.runs.setup import Setup, aim_head, digest_of, is_cheap
from pyro_vbc.runs.targets import class_weights
from pyro_vbc.training.devices import seeded
from pyro_vbc.training.split import Split, hold_out, split_rows

SWAPPABLE = (
    *("guide", "prior", "kl_weight", "prior_scale", "learn_scale", "objective", "num_particles", "num_draws"),
    *("epochs", "batch_size", "learning_rate", "weight_decay", "calibrate", "false_alarm_rate", "threshold"),
)
"""The settings that have no bearing on the encoder or on the split."""
RECIPE = ("epochs", "batch_size", "learning_rate", "weight_decay")
_DIGESTED_VALUES = 50_000_000


@dataclass
class FeatureCache:
    """The kept encoder's output for the last rows that were swapped on. Swapped copies share it."""

    key: str = ""
    values: Tensor | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FeatureCache, ()  # it stays out of pickles and deep copies


class _OnCache(Encoder):
    """Stands in for the encoder. A row is its features [k], followed by its low-level features."""

    def views(self, prepared: Tensor) -> tuple[Tensor, Tensor]:
        return self.body(prepared), prepared[:, self.body.in_features :]


def check_changes(changes: dict[str, object]) -> None:
    if wrong := [name for name in changes if name not in SWAPPABLE]:
        raise InputError(
            f"swap keeps the encoder and the split, so it cannot change {listing(wrong)}: "
            f"choose from {listing(SWAPPABLE, len(SWAPPABLE))}, or fit anew"
        )


def swap(
    run: Run, examples: Examples, config: Config, parts: Parts, changed: set[str], cache: FeatureCache
) -> Run:
    """`config` is the run's own apart from the settings in `changed`. The run is left as it was."""
    examples, device, dim = labelled_only(examples), run.predictor.device, run.blueprint.dim
    rows, y = run.schema.encode(examples.inputs), run.schema.labels.encode(examples)
    if sizes := defaults.asked_dims(config, parts) - {dim}:
        raise InputError(
            f"the kept encoder gives {dim} features, and the new part has the size {sizes.pop()}"
        )
    same_rows = run.training.get("digest") == digest_of(rows, y)
    if not same_rows:
        warn(
            "these are not the rows of the first fit, in their order: if the encoder was trained on any of "
            "them, the temperature, the prediction sets and the OOD flag will be too optimistic"
        )
    encoder = copy.deepcopy(run.network.encoder)
    assert isinstance(encoder.body, nn.Sequential)
    if run.blueprint.adapted:
        del encoder.body[-1]
    blueprint = replace(run.blueprint, adapted=True, **defaults.objective_defaults(config, dim, y.ndim == 2))
    split = _split(run, config, y)
    unchanged: dict[str, Any] = {name: None for name in RECIPE if name not in changed}
    recipe = defaults.swap_recipe(replace(config, **unchanged), len(split.train), y.ndim == 2)
    with seeded(config.seed, device), torch.enable_grad():
        network = around_encoder(_OnCache(nn.Identity(), Adapter(dim)), blueprint, config, run.schema, parts)
        weights = class_weights(parts.class_weight, run.schema.labels, y[split.train])
        network.likelihood.start_from(y[split.train], weights)
        if y.ndim == 1:
            aim_head(network)
        setup = Setup(
            config=config,
            parts=parts,
            schema=run.schema,
            preprocessing=run.preprocessing,
            blueprint=blueprint,
            recipe=recipe,
            split=split,
            trials=[Trial(network.to(device), split.train, split.val)],
            rows=Rows.of(_features(run, encoder, rows, cache).numpy()),
            prepared=False,
            y=y,
            noise=shared_noise(config.num_draws, dim).to(device),
            digest=run.training.get("digest", ""),
        )
        swapped = fitting.finish(setup, fitting.train(setup, None, progress=False))
    encoder.body.append(network.encoder.body)
    network.encoder = encoder.eval()
    if same_rows and "origin" in run.training:  # other rows may include the first fit's test rows
        swapped.training["origin"] = run.training["origin"]
    return swapped


def _split(run: Run, config: Config, y: Tensor) -> Split:
    """The first fit's own split, so that no row that trained the encoder judges the result."""
    images = isinstance(run.schema.inputs, ImageSchema)
    split = split_rows(
        y.numpy(), config.val_size, config.conformal_size, is_cheap(config, images), config.seed
    )
    if not split.folds:
        return split
    # The folds' encoders are gone, and the kept one has seen every row but the conformal ones.
    rng = np.random.default_rng(config.seed)
    conformal, val = hold_out(split.conformal, y.numpy(), len(split.conformal) // 2, rng)
    return Split(split.train, val, conformal, [])


def _features(run: Run, encoder: Encoder, rows: Rows, cache: FeatureCache) -> Tensor:
    key = digest_of(rows, torch.zeros(0), _DIGESTED_VALUES)
    if cache.values is None or cache.key != key:
        bare = copy.copy(run.network)
        bare._modules = bare._modules | {"encoder": encoder}
        blocks = Predictor(bare, run.state.noise).blocks(rows)
        cache.key, cache.values = key, torch.cat([torch.cat(block[1:], 1).cpu() for block in blocks])
    return cache.values
