"""The guarantees themselves, against closed forms and simulation."""

import math

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from pyro_vbc.evaluation.per_class import class_figures
from pyro_vbc.stats import conformal, risk_control
from pyro_vbc.stats.rounding import below
from pyro_vbc.utils.formatting import fraction, percent


@pytest.mark.parametrize("seed", range(4))
def test_each_class_is_covered_when_each_row_is_left_out(seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat([0, 1, 2], [200, 45, 60])
    scores = rng.random(len(labels)) ** np.array([0.1, 5, 1])[labels]
    covered = np.zeros(len(labels), bool)
    for i, (score, label) in enumerate(zip(scores, labels, strict=True)):
        rest = np.delete(scores, i), np.delete(labels, i), 3
        covered[i] = score >= conformal.class_floors(*rest, 0.9, 1.0)[0][label]
    for label, rows in enumerate(np.bincount(labels)):
        assert covered[labels == label].sum() == math.ceil(0.9 * rows - 1e-9)


def test_small_classes_share_a_floor_and_a_small_pool_keeps_all_its_rows():
    scores, labels = np.r_[np.linspace(0.5, 1, 19), np.arange(1, 11) / 100], np.repeat([0, 1, 2], [19, 5, 5])
    floors, pooled = conformal.class_floors(scores, labels, 4, 0.9, 0.4)
    assert (floors.tolist(), pooled) == (list(map(below, [scores[1], 0.01, 0.01, 0.01])), [1, 2, 3])
    assert conformal.class_floors(scores[:21], labels[:21], 2, 0.9, 0.4)[0][1] == below(0.01)
    assert conformal.class_floors(scores[:19], labels[:19], 2, 0.9, 0.4)[0][1] == 0.4


def test_the_p_value_is_the_exact_binomial_test():
    for errors, rows in ((0, 50), (3, 200), (40, 1000)):
        expected = stats.binomtest(errors, rows, 0.05, alternative="less").pvalue
        assert risk_control.p_value(errors, rows, 0.05, binary=True) == pytest.approx(expected)
    assert risk_control.p_value(0, 50, 0.05, binary=False) == pytest.approx(0.95**50)


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("rows", [300, 3000])
def test_the_bound_breaks_in_at_most_a_tenth_of_calibrations_and_is_not_idle(binary, rows):
    """A row of doubt d errs at the rate d / 4, so the rows up to a level t err at t / 8."""
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        expected_error, labels = rng.random(rows), 1 if binary else 4
        found.append(
            risk_control.highest_level(
                expected_error, rng.binomial(labels, expected_error / 4) / labels, 0.05, binary
            )
        )
    assert np.mean(np.array(found) / 8 > 0.05) <= 0.1
    assert rows < 3000 or np.median(found) > 0.2


@pytest.mark.parametrize("rows", [60, 200, 2000])
def test_rows_that_all_err_too_often_are_accepted_in_at_most_a_tenth_of_calibrations(rows):
    rng = np.random.default_rng(0)
    found = [
        risk_control.highest_level(rng.random(rows), rng.random(rows) < 0.051, 0.05, True, lot=rng.random())
        for _ in range(2000)
    ]
    assert np.mean(np.array(found) > -math.inf) <= 0.11


def test_nothing_is_accepted_on_too_few_rows_and_everything_on_enough():
    # 0.95^45 is the first power below 0.1.
    found = [risk_control.highest_level(np.linspace(0, 1, n), np.zeros(n), 0.05, True) for n in (0, 44, 45)]
    assert found == [-math.inf, -math.inf, math.inf]


def test_a_small_calibration_set_accepts_its_confident_rows():
    expected_error = np.arange(229.0)
    assert 210 <= risk_control.highest_level(expected_error, expected_error >= 218, 0.02, True) <= 219


def test_rows_of_equal_doubt_are_accepted_or_refused_together():
    expected_error, wrong = np.repeat([0.01, 0.02], 200), np.arange(400) >= 360
    assert 0.01999 < risk_control.highest_level(expected_error, wrong, 0.05, True) < 0.019999
    # Repeats of one row differ in their last digits.
    rounded = expected_error + np.linspace(0, 1e-7, 400)
    assert 0.01999 < risk_control.highest_level(rounded, wrong, 0.05, True) < 0.019999


def test_each_classs_figures_equal_scikit_learns():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 500, p=[0.8, 0.15, 0.05])
    probs, truth = (rng.random((500, 3)) + 0.5 * np.eye(3)[y]).round(2), np.eye(3, dtype=bool)[y]
    chosen = np.eye(3, dtype=bool)[probs.argmax(1)]
    found = class_figures(list("abc"), truth, np.ones_like(truth), chosen, probs, {})
    precision, recall, _, rows = metrics.precision_recall_fscore_support(y, probs.argmax(1))
    for c, own in enumerate(found.values()):
        assert (own["precision"], own["recall"], own["rows"]) == pytest.approx(
            (precision[c], recall[c], rows[c])
        )
        assert own["roc_auc"] == pytest.approx(metrics.roc_auc_score(y == c, probs[:, c]))
        assert own["average_precision"] == pytest.approx(metrics.average_precision_score(y == c, probs[:, c]))
        assert metrics.auc(*own["roc"].values()) == pytest.approx(own["roc_auc"], abs=0.01)


def test_no_rounding_makes_all_or_none():
    shares = (0, 1e-5, 0.995, 0.9996, 1, math.nan)
    assert [percent(share) for share in shares] == ["0.0%", "0.001%", "99.5%", "99.96%", "100.0%", "–"]
    assert (fraction(0.99996), fraction(1.0), fraction(2.5)) == ("0.9999", "1.0000", "2.5000")


def test_one_early_mistake_does_not_end_the_tests():
    expected_error = np.linspace(0.0001, 0.01, 400)
    assert risk_control.highest_level(expected_error, np.arange(400) == 3, 0.02, True) == math.inf


def test_a_model_that_is_too_sure_keeps_its_safe_rows():
    level = risk_control.highest_level(np.linspace(0, 1e-2, 3000), np.arange(3000) >= 1500, 0.05, True)
    assert 4.9e-3 <= level < 5.3e-3


def test_weighted_rows_keep_the_weighted_bound():
    """A tenth of the rows weigh ten times as much, and make all the errors, at a weighted rate of 5.3%."""
    rng, passes = np.random.default_rng(0), []
    for _ in range(300):
        is_heavy = rng.random(2000) < 0.1
        wrong, weights = is_heavy & (rng.random(2000) < 0.1), np.where(is_heavy, 1, 0.1)
        passes.append(
            risk_control.highest_level(rng.random(2000) / 50, wrong, 0.05, True, weights) > -math.inf
        )
    assert np.mean(passes) <= 0.1


@pytest.mark.parametrize("rows", [45, 120, 700])
def test_the_randomised_test_is_wrong_exactly_as_often_as_its_alpha(rows):
    mistakes = np.arange(rows + 1.0)
    passes = [
        risk_control.randomised_p_value(mistakes, rows, 0.05, lot) <= 0.1 for lot in np.linspace(0, 1, 401)
    ]
    assert np.mean(passes, 0) @ stats.binom.pmf(mistakes, rows, 0.05) == pytest.approx(0.1, abs=1e-3)
