import itertools
import math

import numpy as np
import pytest

from pyro_vbc.stats.audit import RISK, Audit, wealth_needed
from pyro_vbc.stats.error_rates import corrected_doubts


def audit_of(is_wrong, rows, bet, max_error=0.05, needed=None, is_unknown=None):
    is_wrong = np.asarray(is_wrong, bool)
    unknown = np.zeros(len(is_wrong), bool) if is_unknown is None else is_unknown
    bets = np.broadcast_to(bet, is_wrong.shape)
    return Audit(
        max_error,
        needed or wealth_needed(0),
        rows - len(is_wrong),
        bets,
        is_wrong & ~unknown,
        unknown,
        unknown,
    )


def test_all_attempts_together_spend_the_risk():
    assert sum(math.exp(-wealth_needed(failed)) for failed in range(99)) == pytest.approx(RISK)


def test_a_clean_audit_of_a_huge_release_passes_when_the_closed_form_says():
    rows = math.ceil(wealth_needed(0) / math.log(1 + 0.9 * 0.05))
    assert [audit_of(np.zeros(n), 10**7, 0.9).has_passed for n in (rows - 1, rows)] == [False, True]
    course = Audit.new(0.05, wealth_needed(0), 10**5).cheapest_course(np.zeros(10**5))
    assert course.bet == 0.9 and rows <= course.first_draws == course.audited <= rows + 2


@pytest.mark.parametrize("error_rate", [0.005, 0.015, 0.026])
def test_the_course_foresees_how_long_audits_take(error_rate):
    rng, rows = np.random.default_rng(0), 5000
    course = Audit.new(0.05, wealth_needed(0), rows).cheapest_course(np.full(rows, error_rate))
    lengths = []
    for is_wrong in rng.random((200, rows)) < error_rate:
        looks = (n for n in range(50, rows, 10) if audit_of(is_wrong[:n], rows, course.bet).has_passed)
        lengths.append(next(looks))
    assert course.doubtful == 0 and np.mean(lengths) == pytest.approx(course.audited, rel=0.2)


@pytest.mark.parametrize("errors", [1, 2, 3, 4])
@pytest.mark.parametrize("chosen", [(), (2, 3)])
def test_the_exact_chance_of_a_bad_release_is_within_the_risk(errors, chosen):
    """Every order of 14 rows, with a look after each row. The rows at `chosen` carry no bet."""
    rows, max_error, risk, bad = 14, 0.25, 0.4, []
    bets = np.where(np.isin(range(rows), chosen), 0, 0.8)
    for places in itertools.combinations(range(rows), errors):
        is_wrong = np.isin(range(rows), places)
        looks = (n for n in range(1, rows) if is_wrong[n:].mean() > max_error)
        bad.append(
            any(audit_of(is_wrong[:n], rows, bets[:n], max_error, -math.log(risk)).has_passed for n in looks)
        )
    assert np.mean(bad) <= risk and (errors < 4 or np.mean(bad) > risk / 20)


def test_a_missing_label_never_helps():
    rng = np.random.default_rng(0)
    passed = []
    for _ in range(200):
        is_wrong, is_unknown = rng.random((2, 130)) < 0.01
        full, partial = (audit_of(is_wrong, 400, 0.7, is_unknown=u).has_passed for u in (None, is_unknown))
        passed.append((full, partial))
    assert set(passed) == {(True, True), (True, False), (False, False)}


def test_errors_found_among_chosen_rows_count_for_the_rest():
    drawn, bets = np.arange(150) % 30 == 0, np.append(np.full(150, 0.6), np.zeros(40))
    assert not audit_of(drawn, 1000, 0.6).has_passed
    assert audit_of(np.append(drawn, np.ones(40)), 1000, bets).has_passed


def test_the_course_sends_people_the_doubtful_rows_or_all():
    audit = Audit.new(0.05, wealth_needed(0), 5000)
    course = audit.cheapest_course(np.repeat([0.5, 0.005], [500, 4500]))
    assert 350 < course.doubtful <= 550 and course.labels < 700
    assert audit.cheapest_course(np.full(5000, 0.06))[:2] == (5000, 0)


@pytest.mark.parametrize("odds_factor", [0.25, 1, 6])
def test_doubts_are_corrected_from_a_sample_that_favours_the_doubtful(odds_factor):
    rng = np.random.default_rng(0)
    doubts = rng.uniform(0.002, 0.7, 40_000) ** 2 + 0.002
    chances = 1 / (1 + (1 - doubts) / doubts / odds_factor)
    is_checked = rng.random(len(doubts)) < 0.05 + doubts
    were_wrong = (rng.random(len(doubts)) < chances)[is_checked]
    corrected = corrected_doubts(doubts, doubts[is_checked], were_wrong, np.ones(is_checked.sum()))
    assert corrected.mean() == pytest.approx(chances.mean(), rel=0.06)
