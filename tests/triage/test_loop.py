"""The loop, with real models on small data and with a stand-in."""

import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import TOPICS
from PIL import Image
from pyro_vbc.guides.lvvc import LVVC
from scipy import sparse
from studies import audits
from studies.triage import played, release_errors

from pyro_vbc import DataWarning, InputError, Triage, VBClassifier
from pyro_vbc.triage.ledger import Ledger

QUICK = {"members": 2, "epochs": 15, "device": "cpu"}


def clusters(rows, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return pd.DataFrame(5 * np.eye(4)[y] + rng.normal(size=(rows, 4)), columns=list("abcd")), y


def with_stand_in(folder="work"):
    world = audits.world("an honest model", np.random.default_rng(0))
    work = Triage(folder, VBClassifier(classes=audits.CLASSES))
    work._learner = audits.StandIn(world, work._learner.config)
    work.add(np.arange(1000)[:, None])
    return work, world.truth


def test_a_stream_is_answered_within_the_bound_and_a_new_class_is_learnt():
    (x, y), (later, later_y) = clusters(1000), clusters(1000, classes=4, seed=1)
    x, y = pd.concat([x, later], ignore_index=True), np.append(y, later_y)
    work = Triage("work", VBClassifier(**QUICK))
    played(work, x, y, 1000)
    work = Triage("work")
    answers, status = work.answers(), work.status()
    by_model = answers.source == "model"
    assert (answers.label == y)[~by_model].all() and (release_errors(work, y) < 0.05).tolist() == [True, True]
    assert (answers.label == 3)[by_model & (y == 3)].mean() > 0.8
    assert status.pop("audited_error") < 0.05 and by_model.mean() > 0.7
    counts = {"rows": 2000, "by_people": (~by_model).sum(), "by_model": by_model.sum()}
    assert status == counts | {"open": 0, "labels_to_go": 0}
    assert "first in batch" in Path("work/report.html").read_text("utf-8")

    classifier = work.classifier
    assert classifier is work.classifier and classifier.classes_.tolist() == [0, 1, 2, 3]
    fresh, fresh_y = clusters(500, classes=4, seed=2)
    assert classifier.predict_set(fresh)[np.arange(500), fresh_y].mean() > 0.85
    with pytest.raises(InputError, match="'a'"):
        work.add(fresh.assign(a="many"))
    assert work.status()["rows"] == 2000


def test_a_fitted_classifier_needs_only_an_audit_and_keeps_what_it_knew():
    fitted = VBClassifier(**QUICK).fit(*clusters(600, seed=5))
    (x, y), (later, later_y) = clusters(1000), clusters(600, classes=4, seed=1)
    before = fitted.predict_proba(x)
    work = Triage("work", fitted)
    played(work, x, y, 1000)
    assert work.status()["by_people"] < 130
    work = Triage("work")
    ids = work.add(later, np.where(np.arange(600) < 40, later_y, None))
    y = np.append(y, later_y)
    while len(todo := work.ask()):
        work.tell(pd.Series(y[todo.index], todo.index))
    assert (work.answers().source[ids] == "model").mean() > 0.5 and release_errors(work, y).max() < 0.05
    np.testing.assert_array_equal(fitted.predict_proba(x), before)


def test_text_goes_through_its_backbone_once_and_trains_on(notes, reader, monkeypatch):
    from pyro_vbc.encoders.tables.sentences import Embedder
    from pyro_vbc.triage import learner

    embedded, fits = [], []
    embed, fit = Embedder.embed_by_length, learner.fit
    monkeypatch.setattr(
        Embedder, "embed_by_length", lambda self, x: (embedded.append(len(x)), embed(self, x))[1]
    )
    monkeypatch.setattr(learner, "fit", lambda *a: (fits.append(1), fit(*a))[1])
    classes = {topic: " ".join(words) for topic, words in TOPICS.items()}
    work = Triage("work", VBClassifier(classes=classes, text_encoder=reader, device="cpu"), 0.1)
    for batch in (notes.note[:200], notes.note[200:]):
        work.add(batch.tolist())
        while len(todo := work.ask()):
            assert todo.text.tolist() == notes.note[todo.index].tolist()
            work.tell(notes.topic[todo.index])
        work = Triage("work")
    assert work.status()["by_model"] > 120 and release_errors(work, notes.topic.to_numpy()).max() < 0.1
    work.add(notes.note[:100].tolist())
    work.tell(notes.topic[work.ask(1).index - 400].rename(lambda row: row + 400))
    work.add(notes.note[:1].tolist(), notes.topic[:1])  # its features are first needed to choose rows
    assert len(work.ask(1)) == 1 and len(fits) == 1 and sum(embedded) < 420


@pytest.mark.parametrize("case", ["confidently wrong", "people skip hard rows", "random labels"])
def test_the_bound_holds_with_a_stand_in_that_misleads(case):
    found = audits.many(case, range(2))
    assert found["broken"] == 0 and (found["people"] == 1 or case != "random labels")


def test_rows_wait_until_they_are_labelled_or_set_aside():
    work, truth = with_stand_in()
    todo = work.ask(100)
    assert work.ask(100).index.equals(todo.index) and set(work.ask(10).index) < set(todo.index)
    assert todo.index.is_monotonic_increasing and not todo.shape[1]
    first, second, *rest = todo.index
    work.tell({first: "?", second: None} | {row: truth[row].upper() for row in reversed(rest)})
    assert second in work.ask(100).index and first not in work.ask(100).index
    assert work.answers().loc[[first, second]].to_numpy().tolist() == [[None, "person"], [None, "open"]]
    assert work.answers().label[rest].tolist() == truth[rest].tolist()


def test_people_who_answer_in_small_parts_label_hardly_more():
    labels = []
    for folder, part in (("whole", 200), ("parts", 25)):
        work, truth = with_stand_in(folder=folder)
        while len(todo := work.ask(200)[:part]):
            work.tell(pd.Series(truth[todo.index], todo.index))
        labels.append(work.status()["by_people"])
    assert labels[1] < 1.3 * labels[0] < 700


def test_a_release_is_final_but_for_people_and_a_slip_is_named():
    work, truth = with_stand_in()
    while len(todo := work.ask()):
        work.tell(pd.Series(truth[todo.index], todo.index))
    before = work.answers()
    row = before.index[before.source == "model"][0]
    with pytest.warns(DataWarning, match="new classes: 'refunds', 'refund' \\(like 'refunds'\\)"):
        work.tell({row: "refunds", row + 1: "refund"})
    work._learner.world.guesses[:] = "c"
    work.add(np.arange(1000, 1020)[:, None])
    assert work.ask().index.tolist() == list(range(1000, 1020))  # too few for an audit
    changed = work.answers()[:1000].compare(before).index
    assert changed.tolist() == [row, row + 1] and work.answers().source[row] == "person"


def test_the_rows_that_calibrate_are_a_fair_sample_although_hard_ones_were_chosen():
    from pyro_vbc.data.selection import random_sample

    work, truth = with_stand_in()
    guesses, doubts, _ = work._learner.world
    doubts[:] = np.where(np.arange(len(doubts)) < 250, 0.5, 0.002)
    truth[:] = guesses
    truth[:250:2] = np.where(guesses[:250:2] == "a", "b", "a")
    while len(todo := work.ask()):
        work.tell(pd.Series(truth[todo.index], todo.index))
    with Ledger.of(work.path) as ledger:
        labelled = ledger.labelled
    sample = labelled[random_sample(ledger.selection(labelled))]
    assert np.mean(labelled < 250) > 0.5 and np.mean(sample < 250) == pytest.approx(0.25, abs=0.1)


def test_no_teaching_label_goes_to_a_copy():
    x, y = clusters(100)
    work = Triage("work", VBClassifier(**QUICK))
    work.add(x[:1], y[:1])
    ids = work.add(pd.concat([x] * 10))
    work.ask()
    with Ledger.of(work.path) as ledger:
        chosen = (np.flatnonzero(ledger.rows.chance == 1) - ids[0]) % 100
    assert len(set(chosen)) == len(chosen) > 20 and 0 not in chosen


def test_a_new_group_is_asked_about_although_the_model_is_sure():
    import torch

    from pyro_vbc.labelling.choosing import covering_unfamiliar

    x = np.append(clusters(600)[0], np.random.default_rng(1).normal([0, 0, 0, 9], 1, (30, 4)), 0)
    points = torch.nn.functional.normalize(torch.tensor(np.pad(x, ((0, 0), (0, 1)), constant_values=20)))
    chosen = covering_unfamiliar(lambda ids: points[ids], np.arange(300, 630), np.arange(300), 20, 0)
    assert (chosen >= 600).sum() >= 2 and len(chosen) <= 8


@pytest.mark.parametrize("kind", ["sparse", "pixels", "pillow", "mixed cells"])
def test_every_kind_of_row_is_kept_as_it_came(kind, pictures):
    x = {
        "sparse": sparse.csr_array(np.eye(90)),
        "pixels": pictures[0],
        "pillow": [Image.fromarray(pixels) for pixels in pictures[0]],
        "mixed cells": pd.DataFrame({"a": [1.5, "2", None] * 30, "day": pd.date_range("2024", periods=90)}),
    }[kind]
    work = Triage("work", VBClassifier(members=1, epochs=1, device="cpu"))
    work.add(x[:40], pictures[1][:40])
    assert work.add(x[40:]).tolist() == list(range(40, 90))
    todo = work.ask()
    if kind == "pillow":
        np.testing.assert_array_equal(Image.open(todo.image[41]), pictures[0][41])
    if kind == "mixed cells":
        assert todo.day.tolist() == x.day[40:].tolist() and todo.a[42] == "1.5"
    assert len(todo) == 50 and work.classifier.predict(x).shape == (90,)
    with pytest.raises(InputError, match="the work holds"):
        work.add(np.zeros((3, 2)))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"], "must be a Series"),
        ({0: "a", 1000: "b"}, "ids 0 to 999, and not '1000'"),
        (pd.Series(["new", "a", "b"], [0, 1, 1]), "two different labels"),
        ({0: ["a", "b"]}, "one class a row"),
    ],
)
def test_bad_labels_change_nothing(labels, message):
    work, _ = with_stand_in()
    with pytest.raises(InputError, match=message):
        work.tell(labels)
    assert (work.answers().source == "open").all()


def test_a_cell_that_would_stop_every_round_is_refused_when_it_is_added():
    x = pd.DataFrame({"size": [*map(str, range(99)), "tall"]})
    with pytest.raises(InputError, match="'tall' is not a number"):
        Triage("work", max_error=0.05).add(x)
    assert len(Triage("other", VBClassifier(numeric="size")).add(x)) == 100


def test_a_folder_opens_only_as_what_it_is():
    class Mine(LVVC):
        pass

    with pytest.raises(InputError, match="holds no work"):
        Triage("work")
    Triage("work", VBClassifier(Mine, classes=["a", "b"]), 0.02)
    assert not len(Triage("work", VBClassifier(Mine, classes=["a", "b"]), 0.02).ask())
    for arguments, message in [
        ((), "guide of .* is your own"),
        ((VBClassifier(Mine, classes=["a", "b"]), 0.05), "max_error of 0.02"),
        ((VBClassifier(Mine),), "another 'classes'"),
    ]:
        with pytest.raises(InputError, match=message):
            Triage("work", *arguments)
    with pytest.raises(InputError, match="is in use"):
        Triage(".", VBClassifier())
    with closing(sqlite3.connect("work/work.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="newer format 99"):
        Triage("work")


@pytest.mark.parametrize(
    ("labelled", "others"),
    [(["1", "2", "3"], ["A7", "2", "3"]), (["01/02/2024", "03/04/2024", "05/06/2024"], ["23/04/2024"] * 3)],
)
def test_the_first_labels_do_not_settle_a_columns_kind_against_the_other_rows(labelled, others):
    x, y = clusters(600)
    work = Triage("work", VBClassifier(**QUICK))
    work.add(x.assign(code=labelled * 190 + others * 10), np.where(np.arange(600) < 30, y, None))
    assert len(work.ask(50)) > 0
    assert work._learner.predictor.schema.used[-1].name == "code"


def test_dates_of_an_unclear_order_are_refused_before_they_are_added():
    x, _ = clusters(90)
    with pytest.raises(InputError, match="may have the day or the month first"):
        Triage("work", max_error=0.05).add(x.assign(when=["01/02/2024", "03/04/2024", "05/06/2024"] * 30))
    assert Triage("work").status()["rows"] == 0


def test_ticket_numbers_are_no_input_though_a_few_of_them_do_not_look_like_ids():
    x, y = clusters(400)
    tickets = np.random.default_rng(0).permutation(np.arange(1000, 1400)).astype(str)
    work = Triage("work", VBClassifier(**QUICK))
    work.add(x.assign(ticket=tickets), np.where(np.arange(400) < 60, y, None))
    work.ask(10)
    assert [column.name for column in work._learner.predictor.schema.used] == list(x)
