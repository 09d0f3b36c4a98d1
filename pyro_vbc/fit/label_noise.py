"""Checks the noisy likelihood against the simpler explanation, which is that the labels are right.

With one answer a row, wrong labels look much like classes that overlap. The noisy likelihood puts both down
to noise, which moves the borders between classes that do overlap.
"""

from collections.abc import Callable
from dataclasses import replace

from pyro_vbc.data.training_set import TrainingSet
from pyro_vbc.errors import warn
from pyro_vbc.likelihoods.noisy import NoisyLikelihood
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.settings.plan import Plan
from pyro_vbc.training.checkpoint import Checkpoint
from pyro_vbc.training.loop import History, kept_epoch
from pyro_vbc.utils.tensor_files import copied_state

_LEAST_GAIN = 0.01
"""The user expects noise, so the fit without it must lower the validation NLL by this share."""


def train_and_check_noise(
    engine: Engine,
    data: TrainingSet,
    train: Callable[[Plan, Checkpoint | None], History],
    checkpoint: Checkpoint | None,
) -> History:
    """Trains the network. If its labels may be wrong, it trains again without noise, and keeps the better."""
    network, plan, likelihood = engine.network, engine.plan, engine.network.likelihood
    if type(likelihood) is not NoisyLikelihood or _raters_check_each_other(data):
        return train(plan, checkpoint)

    untrained = copied_state(network)
    with_noise = train(plan, checkpoint)
    if "val_nll" not in with_noise[-1]:
        return with_noise
    weights_with_noise = copied_state(network)

    network.load_state_dict(untrained)
    likelihood.rule_out_noise()
    without_noise = train(replace(plan, balancing=0.0), None)
    if _kept_nll(without_noise, plan) < (1 - _LEAST_GAIN) * _kept_nll(with_noise, plan):
        warn("the validation rows are predicted better without label noise, so the labels are taken as true")
        return without_noise
    network.load_state_dict(weights_with_noise)
    likelihood.mean_field.requires_grad_(True)
    return with_noise


def _raters_check_each_other(data: TrainingSet) -> bool:
    """If many rows have several answers, those show the noise by themselves."""
    return data.answers is not None and bool((data.answers.starts.diff() > 1).float().mean() > 0.2)


def _kept_nll(history: History, plan: Plan) -> float:
    return history[kept_epoch(history, plan) - 1]["val_nll"]
