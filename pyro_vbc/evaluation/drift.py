"""Whether a batch of unlabelled rows has moved from the rows that the classifier knows."""

from typing import Any

import numpy as np
import torch
from scipy.special import ndtri
from sklearn.isotonic import IsotonicRegression

from pyro_vbc.classifier import Classifier
from pyro_vbc.data.rows import Rows
from pyro_vbc.errors import listing, warn

EFFECT = 0.25
"""A share has moved if Cohen's h surely exceeds this, as from 50% to 62%, or from 2% to 7%."""
SHOWN_COLUMNS = 5


def drift(classifier: Classifier, rows: Rows) -> dict[str, Any]:
    task, steps, profile = classifier.task, classifier.steps, classifier.profile
    decisions, doubt, flags = classifier.outputs(rows, "decisions", "doubt", "ood", predictive=True)
    shares, flagged = task.indicators(torch.from_numpy(decisions)).numpy().mean(0), float(flags.mean())
    familiar, reasons, columns = len(steps.ood.familiar_scores), [], {}
    usually_flagged = float((steps.ood.familiar_scores > steps.ood.threshold).sum() / max(familiar, 1))
    if flagged > usually_flagged and _moved(flagged, usually_flagged, len(rows), familiar)[1]:
        reasons.append("more rows are flagged as unfamiliar")
    if steps.shares.counts.numel():
        usual = steps.shares.counts[0].cpu().numpy() / familiar
        if (moved := _moved(shares, usual, len(rows), familiar)[1]).any():
            names = listing(np.array(task.names)[moved], 5)
            reasons.append(f"the shares of the predicted {task.noun} {names} have moved")
    else:
        warn("this run holds no reference rows, so only the flagged share is checked: recalibrate it")
    if len(profile.marks):
        sizes, moved = _moved(
            profile.shares_in(rows), profile.shares.cpu().numpy(), len(rows), int(profile.rows)
        )
        moved[profile.is_calendar] = False
        order = [j for j in np.argsort(-sizes.max(1), kind="stable") if not profile.is_calendar[j]]
        columns = {profile.names[j]: float(sizes[j].max()) for j in order[:SHOWN_COLUMNS]}
        if moved.any():
            reasons.append(
                f"the columns {listing((profile.names[j] for j in order if moved[j].any()), 5)} have moved"
            )
    return {
        "drifted": bool(reasons),
        "flagged": flagged,
        "expected_accuracy": 1 - _expected_error(classifier, doubt),
        "class_shares": dict(zip(task.classes, shares.tolist(), strict=True)),
        "columns": columns,
        "reasons": reasons,
        "rows": len(rows),
    }


def _moved(now: Any, usual: Any, rows: int, usual_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Cohen's h between shares, and where it exceeds EFFECT by more than chance gives any of them."""
    sizes = 2 * np.abs(np.arcsin(np.sqrt(now)) - np.arcsin(np.sqrt(np.minimum(usual, 1))))
    chance = ndtri(1 - 0.01 / sizes.size) * np.sqrt(1 / rows + 1 / max(usual_rows, 1))
    return sizes, sizes > EFFECT + chance


def _expected_error(classifier: Classifier, doubt: np.ndarray) -> float:
    """The mean doubt. Where weights have skewed the probabilities, the conformal rows say what it means."""
    config, accept = classifier.config, classifier.steps.accept
    skewed = config.class_weight is not None or len(classifier.sample_weight) or not config.calibrate
    if skewed and len(accept.errors):
        meaning = IsotonicRegression(out_of_bounds="clip").fit(accept.doubts.cpu(), accept.errors.cpu())
        doubt = meaning.predict(doubt)
    return float(doubt.mean(dtype=float))
