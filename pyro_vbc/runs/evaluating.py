"""Measures a run on test rows and on unfamiliar ones."""

import copy
import warnings
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis import conformal, metrics
from pyro_vbc.analysis.detector import PARTS
from pyro_vbc.analysis.prediction import Prediction
from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import labelled_only
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import DataWarning
from pyro_vbc.runs.draws import through_predictive
from pyro_vbc.runs.predictor import Block
from pyro_vbc.runs.run import Run

COVERAGES = (0.9, 0.95)


@dataclass(frozen=True)
class Evaluation:
    examples: Examples
    rows: Rows
    y: np.ndarray
    prediction: Prediction
    raw_probs: np.ndarray
    """Before the temperature."""
    figures: dict[str, float]


@torch.no_grad()
def _summarise(run: Run, block: Block, y: Tensor | None) -> dict[str, Tensor]:
    predictor, likelihood, detector = run.predictor, run.network.likelihood, run.state.detector
    features = block.features
    probs, embedding = predictor.probs(features), predictor.embedding(features)
    drawn = []
    for chunk in predictor.chunks(len(features)):
        logits, _ = through_predictive(
            run.network, features[chunk], predictor.draws(features[chunk]), run.config.seed
        )
        each = likelihood.link(logits)
        expected = likelihood.entropy(each).mean(0)
        information = (likelihood.entropy(each.mean(0)) - expected).clamp(min=0)
        drawn.append(torch.stack([expected, information, likelihood.energy(logits).mean(0)]))
    expected, information, energy = torch.cat(drawn, 1)
    parts = detector.parts(likelihood.entropy(probs), features, block.early)
    summary = {
        "probs": probs,
        "decisions": likelihood.decide(probs, embedding),
        "embedding": embedding,
        "expected_entropy": expected,
        "mutual_information": information,
        "default": detector(parts),
        "confidence": 1 - probs.amax(1),
        "energy": energy,
        **dict(zip(PARTS, parts.T, strict=True)),
    }
    if not run.schema.labels.multilabel:  # p(z) would be a sum over every possible label set
        summary["prior_density"] = -run.network.prior.marginal(likelihood.frequencies).log_prob(embedding)
    if y is not None:
        raw = copy.deepcopy(likelihood)
        raw.temperature.fill_(1.0)
        summary["log_likelihood"] = predictor.log_likelihood(features, y)
        summary["raw_probs"] = predictor.probs(features, raw)
        summary["raw_log_likelihood"] = predictor.log_likelihood(features, y, raw)
    return {name: values.cpu() for name, values in summary.items()}


def _predict(run: Run, rows: Rows, y: Tensor | None) -> tuple[Prediction, list[np.ndarray]]:
    blocks = [
        _summarise(run, block, None if y is None else y[block.rows]) for block in run.predictor.blocks(rows)
    ]
    whole = {name: torch.cat([block.pop(name) for block in blocks]).numpy() for name in list(blocks[0])}
    raw = [whole.pop(name) for name in ("raw_probs", "raw_log_likelihood") if y is not None]
    named = {field.name: whole.pop(field.name) for field in fields(Prediction) if field.name in whole}
    return Prediction(**named, scores=whole), raw


def predict(run: Run, examples: Examples) -> Prediction:
    return _predict(run, run.schema.encode(examples.inputs), None)[0]


def evaluate(run: Run, examples: Examples, rows: Rows | None = None) -> Evaluation:
    """`rows` are the examples already encoded, in which case all of them must have labels."""
    examples = labelled_only(examples)
    labels = run.schema.labels.encode(examples)
    rows, y = rows or run.schema.encode(examples.inputs), labels.numpy()
    prediction, (raw_probs, raw_log_likelihood) = _predict(run, rows, labels)
    raw = metrics.calibration_metrics(raw_probs, y, raw_log_likelihood)
    level, rate = run.alarm
    figures = {
        **metrics.prediction_metrics(prediction, y),
        **{f"raw_{name}": value for name, value in raw.items()},
        "temperature": float(run.network.likelihood.temperature),
        "false_alarm_rate": float((prediction.scores["default"] > level).mean()),
        "stated_false_alarm_rate": rate,
    }
    truth = conformal.conformity(prediction.probs, y)
    for coverage in COVERAGES:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore", DataWarning
            )  # the report says it, and nobody asked for these sets
            floor = conformal.probability_floor(run.state.conformity.cpu().numpy(), coverage)
        figures[f"coverage_{coverage * 100:.0f}"] = float((truth >= floor).mean())
        figures[f"set_size_{coverage * 100:.0f}"] = float((prediction.probs >= floor).sum(1).mean())
    return Evaluation(examples, rows, y, prediction, raw_probs, figures | {"rows": len(y)})


def detection_figures(run: Run, familiar: Prediction, unfamiliar: Prediction) -> dict[str, Any]:
    """The default score's figures, and under "scores" those of every other score."""
    each = {
        name: metrics.detection_metrics(score, unfamiliar.scores[name])
        for name, score in familiar.scores.items()
    }
    flagged = float((unfamiliar.scores["default"] > run.alarm[0]).mean())
    return {**each.pop("default"), "flagged": flagged, "rows": len(unfamiliar.probs), "scores": each}
