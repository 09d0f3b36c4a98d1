"""Fits a featurizer before any row has a label."""

import warnings

import numpy as np

from pyro_vbc.data.examples import Examples, Inputs, count
from pyro_vbc.data.rows import subsample_evenly
from pyro_vbc.data.tables.overrides import apply_column_overrides
from pyro_vbc.errors import DataWarning
from pyro_vbc.features.backbones import with_default_backbones
from pyro_vbc.features.choose import fit_inputs
from pyro_vbc.features.featurizer import Featurizer
from pyro_vbc.settings.config import Config
from pyro_vbc.utils.devices import pick_device, seeded

_SCHEMA_ROWS = 2000


def featurizer_for(inputs: Inputs, config: Config) -> Featurizer:
    """The featurizer that a fit with few labels would have."""
    sample = inputs[subsample_evenly(np.arange(count(inputs)), _SCHEMA_ROWS)]
    examples = apply_column_overrides(Examples(sample), config)
    config = with_default_backbones(config, examples.inputs)
    with seeded(config.seed, pick_device(config.device)), warnings.catch_warnings():
        warnings.simplefilter("ignore", DataWarning)
        fitted = fit_inputs(examples, config, np.arange(len(examples)))
        fitted.for_training(progress=False)
    return fitted.featurizer
