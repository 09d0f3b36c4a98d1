"""Builds the network from a description that a run saves, so that later defaults cannot change it."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pyro_vbc.config import CUSTOM, Config
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.schema import Schema
from pyro_vbc.encoders import backbones, resnet, small
from pyro_vbc.encoders.base import Adapter, Contiguous, Encoder
from pyro_vbc.encoders.stems import ImageStem, TableStem
from pyro_vbc.errors import InputError
from pyro_vbc.interfaces import Likelihood
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.runs.parts import Parts, build_part, given

CIFAR_RESNETS = {"resnet20": 20, "resnet56": 56, "resnet110": 110}
ENCODERS = ("mlp", "cnn", *CIFAR_RESNETS, "resnet34")


@dataclass(frozen=True)
class Blueprint:
    encoder: str
    dim: int
    kl_weight: float
    prior_scale: float
    frozen: bool = False
    width: int = 0
    """Features that a ResNet, a backbone or the user's module gives."""
    projected: bool = False
    """A linear layer takes those features to `dim`."""
    last_relu: bool = True
    hidden: int = 0
    dropout: float = 0.0
    input_dropout: float = 0.0
    layers: list[list[int]] = field(default_factory=list)
    """Multi-label: the labels of each layer of the chain."""
    head: str = ""
    """The user's module was a whole classifier, and its pass ends before the layer of this name."""
    adapted: bool = False
    """A swap has put a linear layer after the encoder."""


def standardizes(config: Config) -> bool:
    """A frozen module of the user's has learnt on the inputs as they are."""
    return config.standardize and not (config.freeze and config.encoder.startswith(CUSTOM))


def build_preprocessing(
    schema: Schema, config: Config, preprocessing: dict[str, Any] | None
) -> ImageStem | TableStem:
    """`preprocessing` is a timm backbone's own."""
    inputs = schema.inputs
    if not isinstance(inputs, ImageSchema):
        numbers = [column for column in inputs.used if column.kind == "number"]
        levels = [len(column.levels) for column in inputs.used if column.kind == "category"]
        flagged = [i for i, column in enumerate(numbers) if column.has_gaps]
        return TableStem(len(numbers), flagged, levels, clip=standardizes(config))
    if preprocessing is None:
        return ImageStem(inputs.channels)
    crop, resize = preprocessing["crop"], preprocessing["resize"]
    if inputs.shape[:2] == (crop, crop):
        stem = ImageStem(len(preprocessing["mean"]))
    else:
        stem = ImageStem(
            len(preprocessing["mean"]), resize if inputs.keep == 1 else crop, crop, preprocessing["mode"]
        )
    stem.mean.copy_(torch.tensor(preprocessing["mean"]).view(-1, 1, 1))
    stem.std.copy_(torch.tensor(preprocessing["std"]).view(-1, 1, 1))
    return stem


def outside_module(encoder: str, parts: Parts, pretrained: bool) -> nn.Module | None:
    """The timm backbone, or a copy of the user's module. None for a built-in encoder."""
    if encoder.startswith(backbones.PREFIX):
        return backbones.backbone(encoder, pretrained).to(memory_format=torch.channels_last)
    if encoder.startswith(CUSTOM):
        return nn.Sequential(Contiguous(), copy.deepcopy(given("encoder", encoder, parts)).cpu())
    return None


def build_stem(blueprint: Blueprint, preprocessing: nn.Module, outside: nn.Module | None) -> nn.Module:
    if blueprint.frozen and outside is not None:
        return nn.Sequential(preprocessing, outside, TableStem(blueprint.width, [], []))
    return preprocessing


def build_network(
    blueprint: Blueprint,
    config: Config,
    schema: Schema,
    parts: Parts,
    stem: nn.Module,
    outside: nn.Module | None,
) -> VariationalClassifier:
    network = around_encoder(Encoder(stem, nn.Identity()), blueprint, config, schema, parts)
    body = _body(blueprint, schema, stem, outside)
    network.encoder.body = body.append(Adapter(blueprint.dim)) if blueprint.adapted else body
    return network


def around_encoder(
    encoder: Encoder, blueprint: Blueprint, config: Config, schema: Schema, parts: Parts
) -> VariationalClassifier:
    dim, num_classes = blueprint.dim, len(schema.labels.classes)
    guide = build_part("guide", config.guide, parts, dim)
    prior = build_part(
        "prior", config.prior, parts, num_classes, dim, blueprint.prior_scale, config.learn_scale
    )
    if getattr(prior, "num_classes", num_classes) != num_classes:
        raise InputError(
            f"the prior was built for {prior.num_classes} classes, and the data has {num_classes}"
        )
    likelihood: Likelihood
    if schema.labels.multilabel:
        likelihood = LabelChain(dim, blueprint.layers, config.chain == "soft", config.num_draws)
    else:
        likelihood = CategoricalLikelihood(dim, num_classes)
    return VariationalClassifier(encoder, guide, prior, likelihood, blueprint.kl_weight)


def _body(plan: Blueprint, schema: Schema, stem: nn.Module, outside: nn.Module | None) -> nn.Sequential:
    def mlp(width: int) -> nn.Sequential:
        return small.mlp(width, plan.hidden, plan.dim, plan.dropout, plan.input_dropout, plan.last_relu)

    if plan.frozen:
        return mlp(plan.width)
    if outside is not None:
        body = nn.Sequential(copy.deepcopy(outside))
    elif isinstance(stem, TableStem):
        return mlp(stem.width)
    else:
        assert isinstance(schema.inputs, ImageSchema)
        height, width, channels = schema.inputs.shape
        if plan.encoder == "mlp":
            return small.Staged(nn.Flatten(), *mlp(height * width * channels))
        if plan.encoder == "cnn":
            body = small.cnn(channels, height, width, plan.dim, plan.dropout, plan.last_relu)
        elif plan.encoder == "resnet34":
            body = resnet.resnet34(channels)
        else:
            body = resnet.cifar_resnet(CIFAR_RESNETS[plan.encoder], channels, plan.last_relu)
        body.to(memory_format=torch.channels_last)
    return body.append(nn.Linear(plan.width, plan.dim)) if plan.projected else body
