"""Fits the guide of a likelihood's global latents once more, on rows that the network did not train on.

A network partly memorises its training rows. It then explains away what a latent should, such as label noise.
"""

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from pyro_vbc.calibration.held_out import HeldOut
from pyro_vbc.inference.base import Likelihood
from pyro_vbc.predictor.engine import Engine
from pyro_vbc.utils.devices import seeded

_STEPS = 300
_BATCH_ROWS = 1024
_LEARNING_RATE = 0.1


def refit_latents(engine: Engine, folds: list[HeldOut]) -> None:
    """Runs SVI on the folds' held-out rows, for the parameters of the latents' guide alone."""
    likelihood = engine.network.likelihood
    held_out = [fold.predict_sample() for fold in folds]
    # The spread of z is not calibrated yet, and its noise would pass for noise in the labels.
    z = torch.cat([rows.embedding for rows in held_out])
    weights = torch.cat([rows.weights for rows in held_out])
    targets = folds[0].data.targets(np.concatenate([fold.sample for fold in folds]), engine.device)
    y, answers = targets.y, targets.answers
    batch_share = min(1.0, _BATCH_ROWS / len(y))
    # Under label noise the temperature acts on the true class, so the two must be fitted together.
    log_temperature = z.new_zeros((), requires_grad=likelihood.has_label_noise())

    def model(rows: Tensor) -> None:
        with poutine.scale(scale=batch_share):
            sampled = likelihood.sampled(likelihood.latents)
        logits = sampled.logits(z[rows]) / log_temperature.exp()
        evidence = sampled.evidence(y[rows], None if answers is None else answers[rows])
        pyro.factor("y", sampled.log_prob(logits, evidence) @ weights[rows])

    def guide(rows: Tensor) -> None:
        with poutine.scale(scale=batch_share):
            likelihood.sampled(likelihood.latents_guide)

    with torch.enable_grad(), seeded(engine.config.seed, engine.device), pyro.validation_enabled(False):
        parameters = _guide_parameters(likelihood)
        if likelihood.has_label_noise():
            parameters.append(log_temperature)
        if not parameters:
            return
        optimizer = torch.optim.Adam(parameters, _LEARNING_RATE, betas=(0.9, 0.95))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, _STEPS)
        for _ in range(_STEPS):
            rows = torch.randperm(len(y), device=y.device)[:_BATCH_ROWS]
            Trace_ELBO(max_plate_nesting=0).differentiable_loss(model, guide, rows).backward(
                inputs=parameters
            )
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def _guide_parameters(likelihood: Likelihood) -> list[Tensor]:
    """The parameters on which the guide depends."""
    trainable = [parameter for parameter in likelihood.parameters() if parameter.requires_grad]
    trace = poutine.trace(likelihood.latents_guide).get_trace()
    total = trace.log_prob_sum() + sum(trace.nodes[name]["value"].sum() for name in likelihood.latent_shapes)
    if not total.requires_grad:
        return []
    gradients = torch.autograd.grad(total, trainable, allow_unused=True)
    return [
        parameter for parameter, gradient in zip(trainable, gradients, strict=True) if gradient is not None
    ]
