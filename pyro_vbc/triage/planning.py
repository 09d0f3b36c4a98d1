"""Decides what people label next: rows that teach the model, that audit it, or that it cannot answer.

An audit gets cheaper as the most doubtful rows leave it. `Audit.cheapest_course` weighs the two, and says how
many doubtful rows people must answer as things stand. Teaching rows are taken from among those, so a label
teaches only where it would have been needed anyway. Once few are left, learning no longer pays.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pyro_vbc.labelling.choosing import View, covering, covering_unfamiliar
from pyro_vbc.stats.audit import Audit, Course
from pyro_vbc.stats.error_rates import corrected_doubts
from pyro_vbc.triage.ledger import FAILED, Ledger

_MEMORY = 600
"""A check of the model counts half as much once so many more rows have been labelled."""
_GROWTH = 0.1
"""The model trains again when the new labels are this share of its old ones, or of the open rows."""
_RANDOM_SHARE = 0.1
"""Of the first teaching rounds. Only random rows show errors of which the model is sure."""
_ENOUGH_RANDOM_ROWS = 120
"""Most random rows are easy, and teach little. Once there are so many, only audits draw more."""
_LEAST_TEACHING_ROWS = 30
_FIRST_SHARE = 0.03
"""Before there is a model, at most this share of the rows is asked for."""
_CANDIDATES_PER_ROW = 4
_KEPT_AFTER_LEARNING = 0.6
"""Of the doubtful rows, about this share is still doubtful after the model has learnt from a failed audit."""
_LEAST_DRAWS = 10
_MOST_COMPARED_ROWS = 5000


class Outlook(NamedTuple):
    """What is expected of some open rows."""

    ids: np.ndarray
    errors: np.ndarray
    """The chance that the model's answer for each row is wrong, largest first."""
    course: Course


def outlook(ledger: Ledger, ids: np.ndarray, audit: Audit) -> Outlook:
    """A row that has no answer yet counts as wrong."""
    rows = ledger.rows
    labelled = rows[rows["label"].notna()].sort_values("step")
    # A model that had far fewer labels of a class says little of this one. Neither do checks of old batches.
    classes = labelled.groupby("label")["step"]
    age = labelled["step"].max() - labelled["step"]
    share_known = (classes.cumcount() + 1) / classes.transform("size")
    weights = share_known**3 * 0.5 ** (age / _MEMORY)
    checked = labelled[labelled["round"].notna() & labelled["guess"].notna()]
    were_wrong = (checked["label"] != checked["guess"]).to_numpy()
    doubts = rows["doubt"].to_numpy()[ids]
    errors = corrected_doubts(
        doubts, checked["doubt"].to_numpy(), were_wrong, weights[checked.index].to_numpy()
    )
    errors = np.nan_to_num(errors, nan=1)
    order = np.lexsort((-doubts, -errors))
    return Outlook(ids[order], errors[order], audit.cheapest_course(errors[order]))


def labels_to_go(ledger: Ledger) -> int:
    """By the model as it is. It is too high while the model still learns, or has not seen the newest rows."""
    later, labels = ledger.unasked, len(ledger.waiting)
    if ledger.running is not None:
        held = ledger.held_by(ledger.running)
        labels += outlook(ledger, held, ledger.audit(ledger.running)).course.labels
        later = np.setdiff1d(later, held)
    if len(later):
        labels += outlook(ledger, later, ledger.next_audit(later)).course.labels
    return labels


def give_up_hopeless_audit(ledger: Ledger) -> None:
    """Ends the running attempt if a new one, with a model that has learnt, looks cheaper."""
    if ledger.running is None:
        return
    held, audit = ledger.held_by(ledger.running), ledger.audit(ledger.running)
    if not len(held):
        ledger.end_audit(FAILED)
        return
    _, errors, going_on = outlook(ledger, held, audit)
    anew = ledger.next_audit(held).cheapest_course(errors)
    if going_on.labels == len(held) or _KEPT_AFTER_LEARNING * anew.doubtful + anew.audited < going_on.labels:
        ledger.end_audit(FAILED)


def may_teach(ledger: Ledger) -> bool:
    """False during an audit, and if labelling all open rows is cheaper than auditing even a perfect model."""
    if ledger.running is not None:
        return False
    ids = ledger.unasked
    return bool(ledger.next_audit(ids).cheapest_course(np.zeros(len(ids))).audited)


def is_training_due(ledger: Ledger) -> bool:
    """Whether there are rows or classes that the model has not seen, or enough new labels."""
    if not may_teach(ledger):
        return False
    has_new_rows = ledger.rows["guess"].iloc[ledger.unasked].isna().any()
    has_new_classes = len(ledger.classes) > ledger.settings.get("classes_trained", 0)
    told_then = ledger.settings.get("trained_at", 0)
    has_grown = ledger.num_told - told_then >= max(1, _GROWTH * min(told_then, len(ledger.unasked)))
    return has_new_rows or has_new_classes or has_grown


class Planner:
    """Sends one round of at most `size` rows to people."""

    def __init__(self, ledger: Ledger, size: int, view: View | None, seed: int) -> None:
        """The `view` is None unless `may_teach`."""
        self.ledger = ledger
        self.size = size
        self.view = view
        self.seed = seed
        self.rng = np.random.default_rng([seed, ledger.rows["step"].count()])

    def send_round(self, unasked: np.ndarray) -> None:
        ledger = self.ledger
        if ledger.running is not None:
            self._audit(outlook(ledger, ledger.held_by(ledger.running), ledger.audit(ledger.running)))
            return
        if self.view is None:
            self._send(unasked[: self.size], unasked)
            return
        if ledger.rows["guess"].iloc[unasked].isna().any():
            size = max(_LEAST_TEACHING_ROWS, round(_FIRST_SHARE * len(unasked)))
            self._teach(self.rng.permutation(unasked), unasked, min(self.size, size))
            return
        ahead = outlook(ledger, unasked, ledger.next_audit(unasked))
        doubtful = ahead.course.doubtful
        unfamiliar = self._unfamiliar(ahead.ids)
        if len(unfamiliar) or doubtful > max(_LEAST_TEACHING_ROWS, ahead.course.audited / 2):
            # Learning will remove some of the doubts, above all while the model has few labels.
            size = min(self.size, max(_LEAST_TEACHING_ROWS, min(doubtful // 2, len(ledger.labelled))))
            # A varied selection repays the loss of the most doubtful rows only if errors abound.
            num_candidates = min(doubtful, round(2 * ahead.errors.sum()), _CANDIDATES_PER_ROW * size)
            self._teach(ahead.ids[: max(size, num_candidates)], unasked, size, unfamiliar)
        elif not ahead.course.audited:
            self._send(ahead.ids[: self.size], unasked)
        elif not len(ledger.waiting):  # the labels that are still out may improve the answers
            ledger.start_audit(unasked)
            self._audit(ahead)

    def _audit(self, ahead: Outlook) -> None:
        """The doubtful rows go first, so that the random ones are drawn from the rest."""
        course = ahead.course
        chosen = ahead.ids[: min(course.doubtful, self.size)]
        needs_draws = course.audited or not (course.doubtful or len(self.ledger.waiting))
        draws = max(_LEAST_DRAWS, course.first_draws) if needs_draws else 0
        self._send(chosen, ahead.ids, min(draws, self.size - len(chosen)), course.bet)

    def _teach(
        self, candidates: np.ndarray, unasked: np.ndarray, size: int, first: np.ndarray | None = None
    ) -> None:
        """Rows that cover the `candidates`, after those that must come `first`."""
        assert self.view
        first = candidates[:0] if first is None else first
        needs_draws = (self.ledger.rows["chance"] < 1).sum() < _ENOUGH_RANDOM_ROWS
        draws = round(_RANDOM_SHARE * size) if needs_draws else 0
        fresh = self._without_copies(np.append(first, candidates))
        first = fresh[np.isin(fresh, first)]
        others = fresh[len(first) :]
        num_others = max(0, min(size - draws - len(first), len(others)))
        chosen = np.append(first, covering(self.view, others, num_others, self.seed))
        # If only copies are doubtful, nothing is left to teach, and people just answer them.
        self._send(chosen if len(chosen) else candidates[: size - draws], unasked, draws)

    def _unfamiliar(self, ids: np.ndarray) -> np.ndarray:
        """Rows of new groups. Only a batch's first round looks for them."""
        rows = self.ledger.rows
        seen_batches = rows["batch"][rows["round"].notna()]
        is_new = ~rows["batch"].isin(seen_batches).to_numpy() & rows["label"].isna().to_numpy()
        new, known = (
            self.rng.permutation(among)[:_MOST_COMPARED_ROWS]
            for among in (self._without_copies(ids[is_new[ids]]), np.flatnonzero(~is_new))
        )
        assert self.view
        return covering_unfamiliar(self.view, new, known, self.size // 4, self.seed)

    def _without_copies(self, ids: np.ndarray) -> np.ndarray:
        """A copy of a row that people have had would teach nothing, and neither would a second copy."""
        keys = self.ledger.column("copy_key")
        had = keys[self.ledger.rows["step"].notna()]
        return ids[~np.isin(keys[ids], had) & ~pd.Series(keys[ids]).duplicated().to_numpy()]

    def _send(self, chosen: np.ndarray, among: np.ndarray, draws: int = 0, bet: float = 0.0) -> None:
        drawn = self.rng.permutation(np.setdiff1d(among, chosen))[:draws]
        self.ledger.send_to_people(chosen, drawn, among, bet)
