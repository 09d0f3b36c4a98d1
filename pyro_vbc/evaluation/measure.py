"""Metrics on labelled test rows and on unfamiliar ones. Rates are fractions of 1, and likelihoods in nats."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_vbc.data.examples import Examples
from pyro_vbc.data.labels import drop_unlabelled
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import DataWarning, warn
from pyro_vbc.evaluation.per_class import class_figures
from pyro_vbc.evaluation.subgroups import rows_by_subgroup, subgroup_figures
from pyro_vbc.predictor.batch_gates import within_bound
from pyro_vbc.predictor.drift_check import LEAST_ROWS, DriftCheck, Finding
from pyro_vbc.predictor.posthoc.ood import PARTS
from pyro_vbc.predictor.prediction import Prediction
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.predictor.verdicts import Outcomes, Verdicts, judge
from pyro_vbc.stats import calibration, metrics
from pyro_vbc.utils.devices import without_tf32

COVERAGES = (0.9, 0.95)
MAX_ERRORS = (0.01, 0.02, 0.05)


@dataclass(frozen=True)
class Outputs:
    """What evaluation reads of a `Prediction`, as arrays for all N rows."""

    probs: np.ndarray
    """[N, C], the calibrated probabilities."""
    decisions: np.ndarray
    """The likeliest class [N], or the chosen labels [N, C]."""
    embedding: np.ndarray
    """[N, k], the mean of z."""
    expected_entropy: np.ndarray
    """[N], the mean over the draws of each draw's entropy."""
    mutual_information: np.ndarray
    """[N], the entropy that the draws of z add, within the members and between them."""
    energy: np.ndarray
    """[N], the energy score of the logits."""
    epistemic: np.ndarray
    """[N], the mutual information between the label and the member."""
    ood_score: np.ndarray
    """[N], the default OOD score. Higher is less familiar."""
    ood: np.ndarray
    """[N] booleans, the OOD flag."""
    ood_parts: np.ndarray
    """[N, 5], the parts of the OOD score, in the order of `PARTS`."""
    expected_error: np.ndarray
    """[N], the share of a row's labels that the decisions are expected to have wrong."""
    places: np.ndarray
    """[N, D], where the check of a batch takes each row to lie."""
    scores: dict[str, np.ndarray]
    """Every OOD score [N] by name. "default" is `ood_score`."""
    prior_density: np.ndarray | None = None
    """[N], -log p(z) of the embedding. None for label sets."""
    log_likelihood: np.ndarray | None = None
    """[N], log p(y|x). None without labels."""
    raw_probs: np.ndarray | None = None
    """[N, C], the probabilities before calibration. None without labels."""
    raw_log_likelihood: np.ndarray | None = None
    """[N], log p(y|x) before calibration. None without labels."""


@dataclass(frozen=True)
class Evaluation:
    """All that was measured on N labelled rows."""

    examples: Examples
    rows: Rows
    y: np.ndarray
    prediction: Outputs
    confidence: np.ndarray
    """[N], the confidence in each row's decision."""
    loss: np.ndarray
    """[N], from 0 for a right decision to 1 for a wholly wrong one."""
    figures: dict[str, float]
    """The metrics of all rows together, by name."""
    classes: dict[str, dict[str, Any]]
    """Each class's metrics and curves."""
    verdicts: dict[float, Verdicts]
    """For each of MAX_ERRORS. A run without an error bound has none."""
    drift: list[str]
    """What has moved in these rows. If anything has, no bound is promised for them."""
    subgroups: dict[str, dict[str, Any]]
    """Each subgroup's metrics. It is empty if neither the run nor the examples' kept columns give any."""


def predict(predictor: Predictor, rows: Rows, y: Tensor | None = None) -> Outputs:
    """The outputs for all rows. Those that only labelled rows need are computed if `y` is given."""
    with without_tf32(predictor.device):
        parts = [_outputs_of(batch) for _, batch in predictor.predictions(rows, y=y, predictive=True)]
    arrays = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name, first in vars(parts[0]).items()
        if isinstance(first, np.ndarray)
    }
    outputs = Outputs(**arrays, scores={})
    return replace(outputs, scores=_ood_scores(outputs, predictor.plan.members))


def _outputs_of(batch: Prediction) -> Outputs:
    """The outputs of one batch, without the `scores`."""
    outputs = Outputs(
        probs=_array(batch.probs),
        decisions=_array(batch.decisions),
        embedding=_array(batch.embedding),
        expected_entropy=_array(batch.expected_entropy),
        mutual_information=_array(batch.mutual_information),
        energy=_array(batch.energy),
        epistemic=_array(batch.epistemic),
        ood_score=_array(batch.ood_score),
        ood=_array(batch.ood),
        ood_parts=_array(batch.ood_parts),
        expected_error=_array(batch.expected_error),
        places=_array(batch.steps.density(batch)),
        scores={},
        # For label sets, p(z) would be a sum over every possible set.
        prior_density=_array(batch.prior_density) if batch.task.is_multiclass else None,
    )
    if batch.y is None:
        return outputs
    return replace(
        outputs,
        log_likelihood=_array(batch.log_likelihood),
        raw_probs=_array(batch.raw.probs),
        raw_log_likelihood=_array(batch.raw.log_likelihood),
    )


def _array(values: Tensor) -> np.ndarray:
    return values.cpu().numpy()


def _ood_scores(outputs: Outputs, members: int) -> dict[str, np.ndarray]:
    scores = {"default": outputs.ood_score, "confidence": 1 - outputs.probs.max(1), "energy": outputs.energy}
    if members > 1:
        scores["epistemic"] = outputs.epistemic
    scores |= dict(zip(PARTS, outputs.ood_parts.T, strict=True))
    if outputs.prior_density is not None:
        scores["prior_density"] = outputs.prior_density
    return scores


def evaluate(
    predictor: Predictor, examples: Examples, rows: Rows | None = None, costs: np.ndarray | None = None
) -> Evaluation:
    """Measures the predictor on the labelled examples.

    `rows` are the examples already encoded. If they are given, all examples must have labels.
    `costs` [true class, answer] bear on what is automated, and add the mean cost to the figures.
    """
    task = predictor.task
    examples = drop_unlabelled(examples)
    labels = task.encode(examples)
    y = labels.numpy()
    rows = rows or predictor.schema.encode(examples.inputs)
    recalibration = predictor.record.recalibrated
    if recalibration and recalibration.digest == predictor.schema.digest(rows, labels):
        warn("the run was recalibrated on these very rows, so the figures are too optimistic")

    outputs = predict(predictor, rows, labels)
    confidence = task.confidence(outputs.probs, outputs.decisions)
    loss = task.loss(outputs.decisions, y)
    figures = _overall_figures(predictor, outputs, y, calibration.aurc(confidence, loss))

    decisions = torch.from_numpy(outputs.decisions)
    truth = task.indicators(labels).numpy()
    chosen = task.indicators(decisions).numpy()
    masks = {"flagged": outputs.ood[:, None]}
    for coverage in COVERAGES:
        level = f"{coverage * 100:.0f}"
        sets = _prediction_sets(predictor, rows, outputs, coverage)
        masks[f"coverage_{level}"] = sets
        figures[f"coverage_{level}"] = float((sets | ~truth).all(1).mean())
        figures[f"set_size_{level}"] = float(sets.sum(1).mean())

    bounded_loss = task.bounded_loss(decisions, labels).numpy()
    if costs is not None:
        cheapest = predictor.quiet_policy(costs=costs).answers(torch.from_numpy(outputs.probs), decisions)
        figures["cost"] = float(costs[y, cheapest.numpy()].mean())
        figures["cost_of_likeliest"] = float(costs[y, outputs.decisions].mean())
    verdicts, finding = _verdicts(predictor, rows, outputs, examples.metadata.group, costs)
    for bound, verdict in verdicts.items():
        accepted = verdict.accept
        suffix = f"at_{100 * bound:.0f}pct"
        figures[f"accepted_{suffix}"] = float(accepted.mean())
        figures[f"accepted_error_{suffix}"] = float(bounded_loss[accepted].sum() / max(accepted.sum(), 1))
        masks[f"accepted_and_missed_{suffix}"] = accepted[:, None] & ~chosen
    figures["rows"] = len(y)

    known = np.broadcast_to(~np.isnan(y.reshape(len(y), -1)), truth.shape)
    classes = class_figures(task.names, truth, known, chosen, outputs.probs, masks)
    accepted_at = {bound: verdict.accept for bound, verdict in verdicts.items()}
    subgroups = {
        name: subgroup_figures(is_member, task.names, truth, masks["coverage_90"], bounded_loss, accepted_at)
        for name, is_member in rows_by_subgroup(predictor, examples, rows).items()
    }
    return Evaluation(
        examples, rows, y, outputs, confidence, loss, figures, classes, verdicts, finding.reasons, subgroups
    )


def _overall_figures(predictor: Predictor, outputs: Outputs, y: np.ndarray, aurc: float) -> dict[str, float]:
    """Accuracy, calibration, uncertainty and false alarms."""
    task = predictor.task
    assert outputs.log_likelihood is not None
    assert outputs.raw_probs is not None and outputs.raw_log_likelihood is not None
    ranks = predictor.plan.ranks
    raw = task.calibration_metrics(outputs.raw_probs, y, outputs.raw_log_likelihood)
    return {
        **task.metrics(outputs.probs, outputs.decisions, y),
        **(metrics.ordinal_metrics(outputs.probs, y, ranks) if ranks else {}),
        **task.calibration_metrics(outputs.probs, y, outputs.log_likelihood),
        "aurc": aurc,
        "entropy": float(outputs.expected_entropy.mean() + outputs.mutual_information.mean()),
        "expected_entropy": float(outputs.expected_entropy.mean()),
        "mutual_information": float(outputs.mutual_information.mean()),
        **{f"raw_{name}": value for name, value in raw.items()},
        "epistemic": float(outputs.epistemic.mean()),
        "spread": float(predictor.network.spread),
        "temperature": float(predictor.network.likelihood.temperature),
        "false_alarm_rate": float(outputs.ood.mean()),
        "stated_false_alarm_rate": predictor.steps.ood.stated_rate(predictor.config),
    }


def _prediction_sets(predictor: Predictor, rows: Rows, outputs: Outputs, coverage: float) -> np.ndarray:
    """[N, C] booleans."""
    # Nobody asked for these sets, and the report says so if the conformal rows are too few.
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        return predictor.sets(outputs.probs, predictor.schema.subgroups_of(rows), predictor.floors(coverage))


def _verdicts(
    predictor: Predictor, rows: Rows, outputs: Outputs, groups: np.ndarray | None, costs: np.ndarray | None
) -> tuple[dict[float, Verdicts], Finding]:
    """What `decide` answers at each of MAX_ERRORS and at its default coverage, and what its check finds."""
    if not len(predictor.steps.accept.losses):
        return {}, Finding()
    outcomes = Outcomes.of(
        predictor, rows, outputs.probs, outputs.decisions, outputs.ood_score, outputs.places
    )
    finding = DriftCheck(predictor, rows, outcomes, groups).run() if len(rows) >= LEAST_ROWS else Finding()
    verdicts = {}
    for bound in MAX_ERRORS:
        policy = predictor.quiet_policy(bound, costs)
        by_own_gates = judge(predictor, policy, outcomes, predictor.schema.subgroups_of(rows))
        verdicts[bound] = within_bound(predictor, policy, bound, by_own_gates, finding)
    return verdicts, finding


def detection_figures(familiar: Outputs, unfamiliar: Outputs) -> dict[str, Any]:
    """How well the default OOD score tells familiar from unfamiliar rows. Other scores are under "scores"."""
    by_score = {
        name: metrics.detection_metrics(score, unfamiliar.scores[name])
        for name, score in familiar.scores.items()
    }
    return {
        **by_score.pop("default"),
        "flagged": float(unfamiliar.ood.mean()),
        "rows": len(unfamiliar.ood),
        "scores": by_score,
    }
