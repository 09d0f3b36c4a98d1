"""Builds the network that a plan describes, for a new fit and for a saved run alike."""

from dataclasses import replace

import torch
from torch import nn

from pyro_vbc.encoders.spec import EncoderSpec
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Encoder, adapter
from pyro_vbc.inference.ensemble import stack_members
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins.custom import build_part
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks.base import Task


def build_network(
    config: Config, plan: Plan, task: Task, spec: EncoderSpec, stem: nn.Module, backbone: nn.Module | None
) -> VariationalClassifier:
    encoder = Encoder(stem, nn.Identity(), plan.members)
    # After a swap has added an adapter, the layers before the adapter keep their old size.
    body_plan = replace(plan, dim=plan.adapted or plan.dim)

    def build_body() -> nn.Module:
        layers = spec.build(body_plan, encoder.preprocessing, backbone)
        if plan.projected:
            layers.add_module("projection", nn.Linear(plan.width, body_plan.dim))
        if plan.adapted:
            layers.add_module("adapter", adapter(plan.adapted, plan.dim))
        return layers

    network = around_encoder(encoder, config, plan, task)
    encoder.body = stack_members(build_body, plan.members)
    return network


def around_encoder(encoder: Encoder, config: Config, plan: Plan, task: Task) -> VariationalClassifier:
    """A network around this encoder, with a new guide for each member, and a shared prior and likelihood."""
    classes = len(task.classes)
    guide = stack_members(
        lambda: build_part("guide", config.guide, task.is_multiclass, plan.dim), plan.members
    )
    prior = build_part(
        "prior", config.prior, task.is_multiclass, classes, plan.dim, plan.prior_scale, config.learn_scale
    )
    likelihood = task.likelihood(plan, config)
    for kind, part in (("prior", prior), ("likelihood", likelihood)):
        if part.num_classes != classes:
            raise InputError(
                f"the {kind} was built for {part.num_classes} classes, and the data has {classes}"
            )
    likelihood.num_raters = max(len(plan.raters), 1)
    if plan.ranks:
        likelihood.ranks.copy_(torch.tensor(plan.ranks))
    return VariationalClassifier(
        encoder, guide, prior.find_latents(), likelihood.find_latents(), plan.kl_weight
    )
