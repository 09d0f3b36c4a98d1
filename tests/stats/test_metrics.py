import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn import metrics as sk
from sklearn.calibration import calibration_curve
from torch.nn.functional import cross_entropy

from pyro_vbc import DataWarning, InputError
from pyro_vbc.calibration.temperature import fit_factors
from pyro_vbc.evaluation import geometry
from pyro_vbc.inference.mahalanobis import Mahalanobis
from pyro_vbc.predictor.posthoc.ood import Detector, part_quantiles
from pyro_vbc.settings.config import Config
from pyro_vbc.stats import calibration, conformal, metrics


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_ece_worked_cases():
    assert calibration.ece(np.array([0.95, 1.0]), np.array([1, 0]), bins=10) == pytest.approx(0.475)
    assert calibration.ece(np.array([0.95, 1 + 2e-7]), np.array([1, 0]), bins=10) == pytest.approx(0.475)
    confidence, right = np.array([0.6, 0.7, 0.8, 0.9]), np.array([0, 0, 1, 1])
    assert calibration.ece(confidence, right, bins=2, equal_mass=True) == pytest.approx((0.65 + 0.15) / 2)


@pytest.mark.parametrize("strategy", ["uniform", "quantile"])
def test_reliability_equals_scikit_learns(rng, strategy):
    confidence = rng.beta(4, 1, 999)
    right = rng.random(999) < confidence**2
    table = calibration.reliability(confidence, right, equal_mass=strategy == "quantile")
    expected = calibration_curve(right, confidence, n_bins=15, strategy=strategy)
    np.testing.assert_allclose([table.accuracy, table.confidence], expected)


def test_brier_equals_scikit_learns(rng):
    probs, y = rng.dirichlet(np.ones(4), 200), rng.integers(4, size=200)
    assert calibration.brier(probs, y) == pytest.approx(
        sk.brier_score_loss(np.eye(4)[y].ravel(), probs.ravel()) * 4
    )


def test_risk_coverage_worked_case():
    confidence, loss = np.array([0.6, 0.9, 0.7, 0.8]), np.array([1.0, 0, 1, 0])
    assert calibration.aurc(confidence, loss) == pytest.approx((0 + 0 + 1 / 3 + 2 / 4) / 4)
    assert calibration.automation(confidence, loss, 0.34) == (0.75, 0.7)
    # No threshold can split a tie.
    assert calibration.automation(np.ones(4), np.array([0.0, 0, 0, 1]), 0.1)[0] == 0


def test_label_set_metrics_equal_scikit_learns(rng):
    probs, y = rng.random((80, 12)), (rng.random((80, 12)) < 0.2).astype(float)
    y[:, 0] = probs[:, 0] = 0
    got = metrics.label_set_metrics(probs, probs > 0.7, y)
    for name, average in (("micro_f1", "micro"), ("macro_f1", "macro"), ("sample_f1", "samples")):
        assert got[name] == pytest.approx(sk.f1_score(y, probs > 0.7, average=average, zero_division=0))
    assert got["hamming_loss"] == pytest.approx(sk.hamming_loss(y, probs > 0.7))
    assert got["subset_accuracy"] == pytest.approx(sk.accuracy_score(y, probs > 0.7))
    for k in (1, 3, 5, 10):
        expected = np.mean([row[p >= sorted(p)[-k]].mean() for p, row in zip(probs, y, strict=True)])
        assert got[f"p_at_{k}"] == pytest.approx(expected)


def test_unknown_labels_count_neither_way():
    got = metrics.label_set_metrics(
        np.array([[0.9, 0.8, 0.1]]), np.array([[True, True, False]]), np.array([[np.nan, 1, 0]])
    )
    assert (got["p_at_1"], got["micro_f1"], got["hamming_loss"]) == (1, 1, 0)


def test_detection_metrics(rng):
    worked = metrics.detection_metrics(np.array([1.0, 3]), np.array([2.0, 4]))
    assert worked == pytest.approx({"auroc": 0.75, "aupr": (1 + 2 / 3) / 2, "fpr95": 0.5})
    familiar, unfamiliar = rng.normal(size=500), rng.normal(1, size=333)
    fpr, tpr, _ = sk.roc_curve([0] * 500 + [1] * 333, np.r_[familiar, unfamiliar], drop_intermediate=False)
    assert metrics.detection_metrics(familiar, unfamiliar)["fpr95"] == pytest.approx(
        fpr[np.argmax(tpr >= 0.95)]
    )


def test_temperature_is_recovered(rng):
    logits = rng.normal(0, 5, (5000, 4))
    y = (softmax(logits / 2.5, 1).cumsum(1) < rng.random((5000, 1))).sum(1)
    (found,) = fit_factors(
        lambda t: cross_entropy(torch.tensor(logits) / t, torch.tensor(y), reduction="sum")
    )
    assert found == pytest.approx(2.5, rel=0.05)


def test_a_correction_within_the_noise_shrinks_toward_none(rng):
    """The rows are calibrated already, so any correction is noise."""
    found = []
    for _ in range(60):
        logits = torch.tensor(rng.normal(0, 2, (300, 3)))
        y = torch.tensor((softmax(logits, 1).cumsum(1) < rng.random((300, 1))).sum(1))
        found += fit_factors(lambda t, g=logits, y=y: cross_entropy(g / t, y, reduction="sum"))
    assert np.median(np.abs(np.log(found))) < 0.01 and np.abs(np.log(found)).mean() < 0.035


@pytest.mark.parametrize(("gain", "kept"), [(1, 0.2), (2, 0.5), (100, 1)])
def test_the_share_of_a_correction_that_is_kept(gain, kept):
    curvature = 1e4  # so sharp that the prior has no say
    best = math.sqrt(gain / curvature)
    (found,) = fit_factors(lambda t: curvature * (t[0].log() - best) ** 2 / 2)
    assert math.log(found) == pytest.approx(best * kept, abs=1e-3)


@pytest.mark.parametrize("margin", [1.0, -1.0])
def test_all_right_or_all_wrong_rows_do_not_drive_the_temperature_far(margin):
    assert 0.49 < fit_factors(lambda t: 5000 * (-margin / t[0]).exp().log1p(), informative=False)[0] < 2.01


@pytest.mark.parametrize(("rows", "coverage"), [(9, 0.9), (19, 0.95), (50, 0.8), (33, 0.9), (200, 0.5)])
def test_conformal_levels_hold_exactly_when_each_row_is_left_out(rng, rows, coverage):
    scores = rng.random(rows + 1)
    covered = np.mean(
        [s >= conformal.probability_floor(np.delete(scores, i), coverage) for i, s in enumerate(scores)]
    )
    assert coverage - 1e-9 <= covered < coverage + 1 / (rows + 1)


@pytest.mark.parametrize(("rows", "rate"), [(45, 0.05), (143, 0.05), (2000, 0.05), (300, 0.2)])
def test_the_flag_keeps_its_rate_in_nine_calibrations_of_ten(rng, rows, rate):
    """As the OOD score's tail does, an exponential score exceeds the level t in the share exp(-t)."""
    rates = np.exp([-conformal.alarm_level(rng.exponential(size=rows), rate) for _ in range(2000)])
    assert 0.05 < (rates > rate).mean() < 0.115


def test_too_few_conformal_rows_are_said():
    with pytest.warns(DataWarning, match="needs 99 conformal rows and the run has 50"):
        assert conformal.probability_floor(np.full(50, 0.5), 0.99) == 0
    with pytest.raises(InputError, match="between 0 and 1"):
        conformal.probability_floor(np.ones(50), 90)


@pytest.mark.parametrize("classes", [2, 12])
def test_mahalanobis_equals_scipys(rng, classes):
    groups = rng.integers(classes, size=4000)
    x = rng.normal(size=(4000, 3)) @ [[1, 0.5, 0], [0, 1, 0.3], [0, 0, 1]] + 3 * groups[:, None]
    means, distance = np.array([x[groups == g].mean(0) for g in range(classes)]), Mahalanobis()
    distance.fit(torch.tensor(x).float(), torch.tensor(groups))
    expected = cdist(x[:50], means, "mahalanobis", VI=np.linalg.inv(np.cov((x - means[groups]).T))).min(1)
    np.testing.assert_allclose(distance(torch.tensor(x[:50]).float()), expected, rtol=3e-3)


def test_surprise_is_minus_log_of_the_p_value_and_keeps_rising():
    detector = Detector(Config())
    detector.quantiles = part_quantiles(torch.empty(50_000, 5).exponential_())
    parts = torch.tensor([[1.0, 2, 0, 4, 0], [1, 2, 9, 0, 1], [1, 2, 9, 30, 0]])
    expected = torch.tensor([3.5, 7, 21])
    torch.testing.assert_close(detector.total_surprise(parts), expected, rtol=0.05, atol=0)


def test_class_angles_worked_case():
    embedding = np.array([[1.0, 0], [2, 2], [0, 3]])
    angles = geometry.class_angles(embedding, np.array([[1, 0], [1, 0], [0, 1]]))
    np.testing.assert_allclose(angles, [[45, 67.5], [67.5, np.nan]])
