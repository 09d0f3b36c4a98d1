"""Builds the network that a plan describes, for a new fit and for a saved run alike."""

from dataclasses import replace

from torch import nn

from pyro_vbc.encoders.spec import EncoderSpec
from pyro_vbc.errors import InputError
from pyro_vbc.inference.encoder import Encoder, adapter
from pyro_vbc.inference.ensemble import joined
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins.custom import build_part
from pyro_vbc.settings.config import Config
from pyro_vbc.settings.plan import Plan
from pyro_vbc.tasks.base import Task


def build_network(
    config: Config, plan: Plan, task: Task, kind: EncoderSpec, stem: nn.Module, backbone: nn.Module | None
) -> VariationalClassifier:
    encoder = Encoder(stem, nn.Identity(), plan.members)
    own = replace(plan, dim=plan.adapted or plan.dim)

    def body() -> nn.Module:
        layers = kind.build(own, encoder.preprocessing, backbone)
        if plan.projected:
            layers.add_module("projection", nn.Linear(plan.width, own.dim))
        if plan.adapted:
            layers.add_module("adapter", adapter(plan.adapted, plan.dim))
        return layers

    network = around_encoder(encoder, config, plan, task)
    encoder.body = joined(body, plan.members)
    return network


def around_encoder(encoder: Encoder, config: Config, plan: Plan, task: Task) -> VariationalClassifier:
    """A new guide for each member, and one prior and one likelihood for all."""
    classes = len(task.classes)
    guide = joined(lambda: build_part("guide", config.guide, task.is_multiclass, plan.dim), plan.members)
    prior = build_part(
        "prior", config.prior, task.is_multiclass, classes, plan.dim, plan.prior_scale, config.learn_scale
    )
    if getattr(prior, "num_classes", classes) != classes:
        raise InputError(f"the prior was built for {prior.num_classes} classes, and the data has {classes}")
    return VariationalClassifier(encoder, guide, prior, task.likelihood(plan, config), plan.kl_weight)
