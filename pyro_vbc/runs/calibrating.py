"""What is fitted after the weights: the temperature, the thresholds, the OOD score and the conformal rows."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.analysis.conformal import conformity
from pyro_vbc.analysis.detector import Detector
from pyro_vbc.analysis.metrics import f1_scores
from pyro_vbc.analysis.temperature import fit_temperature
from pyro_vbc.config import Config
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import warn
from pyro_vbc.interfaces import Guide
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.likelihoods.thresholds import Rule, Scored, candidate_rules
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.runs.predictor import Block, Predictor, log_mean
from pyro_vbc.runs.run import State

FEW_ROWS = 30
_REFERENCE_ROWS = 10_000
"""Training rows from which the OOD distances are taken."""
_REGRESSION_ROWS = 4000
_KEPT_LOGITS = 1 << 25
"""The search for the temperature keeps at most this many logits, by using fewer draws and then fewer rows."""


@dataclass(frozen=True)
class Trial:
    """A network, the rows that it trains on, and the rows that judge it."""

    network: VariationalClassifier
    train: np.ndarray
    val: np.ndarray


@dataclass(frozen=True)
class _Judged:
    trial: Trial
    predictor: Predictor
    train: Block
    train_y: Tensor
    val: Block | None
    val_y: Tensor


def spaced(indices: np.ndarray, most: int) -> np.ndarray:
    return indices if len(indices) <= most else indices[np.linspace(0, len(indices) - 1, most).astype(int)]


@torch.no_grad()
def validation_scores(
    trials: list[Trial], rows: Rows, y: Tensor, noise: Tensor, prepared: bool
) -> dict[str, float]:
    """Each epoch's figures. The NLL is at the best of a few temperatures, since one is fitted later."""
    temperatures, totals, right, count = (0.5, 0.7, 0.85, 1.0, 1.2, 1.5, 2.0, 3.0), torch.zeros(8), 0.0, 0.0
    for trial in trials:
        predictor, likelihood = Predictor(trial.network, noise, prepared), trial.network.likelihood
        for block in predictor.blocks(rows.subset(trial.val), early=False) if len(trial.val) else ():
            labels = y[trial.val[block.rows]].to(noise.device)
            logits = likelihood.logits(predictor.draws(block.features, noise[:2]), labels)
            weights = _row_weights(trial.network, labels)
            scaled = (log_mean(likelihood.log_prob(logits / t, labels)) @ weights for t in temperatures)
            totals -= torch.stack(list(scaled)).cpu()
            count += float(weights.sum())
            right += float((logits.mean(0).argmax(-1) == labels).float() @ weights) if labels.ndim == 1 else 0
    if not count:
        return {}
    return {"val_nll": float(totals.min()) / count} | ({"val_accuracy": right / count} if y.ndim == 1 else {})


def _row_weights(network: VariationalClassifier, y: Tensor) -> Tensor:
    """With class weights, the temperature must not undo what they did in training."""
    class_weight = getattr(network.likelihood, "class_weight", None)
    return torch.ones(len(y), device=y.device) if class_weight is None or y.ndim == 2 else class_weight[y]


@torch.no_grad()
def calibrate(
    trials: list[Trial],
    conformal: np.ndarray,
    rows: Rows,
    y: Tensor,
    noise: Tensor,
    prepared: bool,
    config: Config,
) -> tuple[State, Rule | None]:
    """The first trial is the model itself. What the others' validation rows choose is applied to it."""
    judged = []
    for trial in trials:
        predictor = Predictor(trial.network, noise, prepared)
        train = spaced(
            trial.train, max(_REFERENCE_ROWS, 10 * trial.network.likelihood.num_classes * (y.ndim == 1))
        )
        val = predictor.features(rows.subset(trial.val)) if len(trial.val) else None
        seen = predictor.features(rows.subset(train))
        if isinstance(trial.network.q, Guide):
            trial.network.q.observe(seen.features, y[train].to(noise.device))
        judged.append(_Judged(trial, predictor, seen, y[train], val, y[trial.val]))
    available = sum(len(trial.val) for trial in trials)
    if config.calibrate and available < FEW_ROWS:
        warn(
            f"only {available} validation rows: too few to calibrate well, so treat "
            "the probabilities with care"
        )
    if config.calibrate and available:
        temperature = _temperature([one for one in judged if one.val])
        for trial in trials:
            trial.network.likelihood.temperature.fill_(temperature)

    detectors = [_detector(one) for one in judged]
    # With no validation rows at all, training rows must stand in.
    judges = [(one, d, one.val) for one, d in zip(judged, detectors, strict=True) if one.val]
    judges = judges or [(judged[0], detectors[0], judged[0].train)]
    probs = [one.predictor.probs(block.features) for one, _, block in judges]
    parts = [
        detector.parts(one.trial.network.likelihood.entropy(p), block.features, block.early)
        for (one, detector, block), p in zip(judges, probs, strict=True)
    ]
    detectors[0].cpu().fit_surprise(torch.cat(parts).cpu())
    rule = _thresholds(
        judged, [(one, block, p) for (one, _, block), p in zip(judges, probs, strict=True)], config
    )

    state = State(trials[0].network, noise, detectors[0], len(conformal)).to(noise.device).eval()
    _score_conformal_rows(state, judged[0].predictor, rows.subset(conformal), y[conformal], config)
    return state, rule


def _temperature(judged: list[_Judged]) -> float:
    likelihood = judged[0].trial.network.likelihood
    rows = sum(len(one.val_y) for one in judged)
    draws = max(8, _KEPT_LOGITS // (rows * likelihood.num_classes) // 2 * 2)
    kept, right = [], []
    for one in judged:
        assert one.val is not None
        chosen = spaced(np.arange(len(one.val_y)), _KEPT_LOGITS // (8 * likelihood.num_classes * len(judged)))
        features, y = one.val.features[chosen], one.val_y[chosen].to(one.predictor.device)
        for chunk in one.predictor.chunks(len(y)):
            z = one.predictor.draws(features[chunk], one.predictor.noise[:draws])
            logits = one.trial.network.likelihood.logits(z, y[chunk])
            kept.append((logits, y[chunk], _row_weights(one.trial.network, y[chunk])))
            centre = logits.mean(0)
            right.append(
                centre.argmax(1) == y[chunk] if y.ndim == 1 else ((centre > 0) == y[chunk])[~y[chunk].isnan()]
            )

    def total_nll(temperature: float) -> float:
        return -sum(float(log_mean(likelihood.log_prob(g / temperature, y)) @ w) for g, y, w in kept)

    outcomes = torch.cat(right)
    return fit_temperature(total_nll, informative=bool(outcomes.any() and not outcomes.all()))


def _detector(one: _Judged) -> Detector:
    dim = getattr(one.trial.network.q, "dim", None)
    features, early = one.train.features[:, :dim].cpu(), one.train.early.cpu()
    means = one.trial.network.likelihood.num_classes if one.train_y.ndim == 1 else 1
    detector = Detector(features.shape[1], early.shape[1], means)
    detector.fit_distances(features, early, one.train_y)
    return detector.to(one.predictor.device)


def _thresholds(
    judged: list[_Judged], judges: list[tuple[_Judged, Block, Tensor]], config: Config
) -> Rule | None:
    if judged[0].train_y.ndim == 1:
        return None

    def chain(one: _Judged) -> LabelChain:
        assert isinstance(one.trial.network.likelihood, LabelChain)
        return one.trial.network.likelihood

    for one in judged if config.threshold in ("auto", "regressed") else ():
        chosen = spaced(np.arange(len(one.train_y)), _REGRESSION_ROWS)
        features, quick = one.train.features[chosen], copy.copy(one.predictor)
        quick.noise = quick.noise[:16]
        scored = Scored(quick.probs(features).cpu(), quick.embedding(features).cpu(), one.train_y[chosen])
        chain(one).thresholds.regress(scored)
    y = torch.cat([one.val_y if one.val else one.train_y for one, _, _ in judges]).numpy()
    embeddings = [one.predictor.embedding(block.features) for one, block, _ in judges]

    def merit(rule: Rule) -> float:
        decisions = []
        for (one, _, probs), embedding in zip(judges, embeddings, strict=True):
            thresholds = copy.deepcopy(chain(one).thresholds)
            thresholds.adopt(rule, chain(one).frequencies)
            decisions.append(thresholds(probs, embedding).cpu())
        f1 = f1_scores(torch.cat(decisions).numpy(), y)
        return f1["micro_f1"] + f1["macro_f1"] / 2

    # Where the rows are easy many levels tie, and the middle one has the most room on both sides.
    merits = {rule: merit(rule) for rule in candidate_rules(config.threshold)}
    best = max(merits, key=lambda rule: merits[rule])
    tied = [r for r in merits if merits[r] == merits[best] and (r.kind, r.power) == (best.kind, best.power)]
    best = tied[len(tied) // 2]
    chain(judged[0]).thresholds.adopt(best, chain(judged[0]).frequencies)
    return best


def _score_conformal_rows(state: State, predictor: Predictor, rows: Rows, y: Tensor, config: Config) -> None:
    """Nothing was fitted or chosen on these rows, which is what the two guarantees rest on."""
    if (len(rows) + 1) * config.false_alarm_rate < 1 - 1e-9:
        effect = f"raises false alarms for about 1 row in {len(rows) + 1}" if len(rows) else "is never raised"
        warn(
            f"only {len(rows)} conformal rows: too few for a rate of "
            f"{config.false_alarm_rate:g}, so the OOD flag {effect}"
        )
    for where, features, early in predictor.blocks(rows) if len(rows) else ():
        probs = predictor.probs(features)
        state.conformity[where] = torch.from_numpy(conformity(probs.cpu().numpy(), y[where].numpy()))
        parts = state.detector.parts(state.network.likelihood.entropy(probs), features, early)
        state.familiar_scores[where] = state.detector(parts)
