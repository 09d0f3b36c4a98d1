import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.targets import Answers
from pyro_vbc.likelihoods.noisy import NoisyLikelihood

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(3, size=500)
X = pd.DataFrame(4 * np.eye(3)[TRUTH] + RNG.normal(size=(500, 3)), columns=list("abc"))
NAMES = np.array(["jazz", "pop", "rock"])


@pytest.fixture(scope="module")
def answers():
    """Two raters are mostly right, one guesses, and one calls all jazz pop."""
    given = {
        "good": np.where(RNG.random(500) < 0.1, (TRUTH + 1) % 3, TRUTH),
        "fair": np.where(RNG.random(500) < 0.25, (TRUTH + 2) % 3, TRUTH),
        "<b>random": RNG.integers(3, size=500),
        "biased": np.maximum(TRUTH, 1),
    }
    frames = [X.assign(rater=rater, genre=NAMES[y], truth=NAMES[TRUTH]) for rater, y in given.items()]
    return pd.concat(frames).sample(frac=0.8, random_state=0)


def test_summing_out_the_true_class_equals_pyros_enumeration():
    likelihood = NoisyLikelihood(4, 3)
    likelihood.num_raters = 2
    (part, *_), z = likelihood.find_latents().each_draw(), torch.randn(1, 4)
    given = torch.tensor([[[1, 2], [0, 0], [-1, -1]]])

    def model():
        true = pyro.sample("true", part(z[0]), infer={"enumerate": "parallel"})
        for rater, answer in given[0, :2]:
            pyro.sample(
                f"answer_{rater}", dist.Categorical(logits=part.log_confusion()[rater, true]), obs=answer
            )

    expected = -TraceEnum_ELBO(max_plate_nesting=0).loss(model, lambda: None)
    found = part.log_prob(
        part.logits(z), part.evidence(torch.tensor([2]), Answers(torch.tensor([0, 2]), *given[0, :2].T))
    )
    assert found.item() == pytest.approx(expected, abs=1e-5)


def test_the_noise_rate_and_the_true_labels_are_found():
    given = np.where(RNG.random(500) < 0.3, (TRUTH + 1) % 3, TRUTH)
    model = VBClassifier(likelihood="noisy", members=4).fit(X, given)
    assert 1 - np.diag(model.rater_confusion_["all"]).mean() == pytest.approx(
        np.mean(given != TRUTH), abs=0.06
    )
    assert np.mean(model.inferred_labels_ == TRUTH) > 0.92


def test_each_rater_gets_a_matrix_and_an_item_is_one_row(answers):
    model = VBClassifier(likelihood="noisy", members=4, epochs=20)
    model.fit(answers[list(X)], answers.genre, raters=answers.rater).save("run")
    assert model._predictor.record.rows.total == answers.index.nunique()
    for fitted in (model, VBClassifier.load("run")):
        confusion = fitted.rater_confusion_
        np.testing.assert_allclose(pd.concat(confusion).sum(axis=1), 1, atol=1e-6)
        assert np.diag(confusion["good"]).mean() == pytest.approx(0.9, abs=0.06)
        assert confusion["<b>random"].to_numpy() == pytest.approx(1 / 3, abs=0.13)
        assert confusion["biased"].loc["jazz", "pop"] > 0.85
        assert np.mean(fitted.inferred_labels_ == answers.truth) > 0.96
    with pytest.raises(InputError, match="pass raters="):
        model.swap(answers[list(X)], answers.genre, guide="fvvc")


def test_another_likelihood_gets_the_majority():
    x = np.repeat(X[:40].to_numpy(), 3, 0)
    y = np.repeat(TRUTH[:40], 3)
    y[::3] = 0
    with pytest.warns(DataWarning, match="commonest answer"):
        model = VBClassifier(epochs=1, members=1, val_size=0, conformal_size=0).fit(
            x, y, raters=[1, 2, 3] * 40
        )
    np.testing.assert_allclose(model.module_.likelihood.frequencies, (np.bincount(TRUTH[:40]) + 1) / 43)
    assert len(model.label_quality_) == 120


def test_the_command_names_the_raters_and_finds_its_test_rows_again(cli, answers, draws_reports):
    answers.drop(columns="truth").to_csv("t.csv", index=False)
    words = ("--target", "genre", "--rater", "rater", "--likelihood", "noisy", "--epochs", 3, "--members", 2)
    trained = cli("train", "--data", "t.csv", *words, "--out", "run").out
    assert cli("evaluate", "run").out.splitlines()[:3] == trained.splitlines()[:3]
    with open("run/report.html", encoding="utf-8") as page:
        assert "<td>&lt;b&gt;random</td>" in page.read()


def test_an_item_is_one_row_in_test_and_calibration_files(cli, answers):
    answers = answers.drop(columns="truth")
    answers[answers.index < 300].to_csv("t.csv", index=False)
    new = answers[answers.index >= 300]
    new.to_csv("new.csv", index=False)
    words = ("--target", "genre", "--rater", "rater", "--likelihood", "noisy", "--epochs", 1, "--members", 2)
    items = new.index.nunique()
    assert (
        f"{items} test rows"
        in cli("train", "--data", "t.csv", "--test-data", "new.csv", *words, "--out", "run").out
    )
    assert f"{items} test rows" in cli("evaluate", "run", "--data", "new.csv").out
    assert f"on {items} rows" in cli("calibrate", "run", "--data", "new.csv", "--out", "new").out


@pytest.mark.parametrize("num_raters", [4, 3000])
def test_columns_about_an_answer_never_keep_an_items_answers_apart(num_raters):
    rng = np.random.default_rng(0)
    item = np.repeat(np.arange(200), 3)
    raters = np.concatenate([rng.choice(num_raters, 3, replace=False) for _ in range(200)])
    x = X.iloc[item].assign(seconds=rng.integers(3, 300, 600))
    model = VBClassifier(likelihood="noisy", members=2, epochs=1)
    with pytest.raises(InputError, match="differ in 'seconds': leave those columns out"):
        model.fit(x, TRUTH[item], raters=raters)
    with pytest.warns(DataWarning, match="'seconds' differ between an item's answers"):
        model.fit(x, TRUTH[item], raters=raters, groups=item)
    assert model._predictor.record.rows.total == 200 and len(model.predict(X)) == 500


@pytest.mark.parametrize("num_raters", [4, 3000])
def test_single_answers_are_not_merged_by_a_column_that_recurs(num_raters):
    rng = np.random.default_rng(0)
    x = X.assign(shop=rng.integers(150, size=500).astype(str))
    model = VBClassifier(members=1, epochs=1)
    model.fit(x, TRUTH, raters=rng.integers(num_raters, size=500), groups=np.arange(500) // 2)
    assert model._predictor.record.rows.total == 500


@pytest.mark.parametrize("likelihood", ["noisy", "categorical"])
def test_a_class_that_never_wins_a_vote_is_kept(likelihood):
    y = NAMES[np.repeat(TRUTH[:100], 3)].astype(object)
    y[:90:3] = "folk"
    model = VBClassifier(likelihood=likelihood, members=2, epochs=2)
    model.fit(X[:100].to_numpy().repeat(3, 0), y, raters=["expert", "b", "c"] * 100)
    assert model.classes_.tolist() == ["folk", *NAMES] and np.isfinite(model.ood_score(X.to_numpy())).all()


def test_a_batch_holds_only_the_answers_that_its_rows_have():
    counts = torch.tensor([2, 2000, 0, 3])
    total = int(counts.sum())
    answers = Answers(torch.cat([counts[:1] * 0, counts.cumsum(0)]), torch.arange(total), torch.ones(total))
    batch = answers[torch.tensor([[3, 0], [2, 0]])]
    assert batch.raters.tolist() == [2002, 2003, 2004, 0, 1, 0, 1]
    assert batch.sum_by_row(batch.classes[:, None])[:, 0].tolist() == [3, 2, 0, 2]


@pytest.mark.parametrize("seed", range(1, 5))
def test_no_class_is_explained_away_as_noise(answers, seed):
    model = VBClassifier(likelihood="noisy", members=2, epochs=20, random_state=seed)
    model.fit(answers[list(X)], answers.genre, raters=answers.rater)
    assert model.score(X, NAMES[TRUTH]) > 0.95


def test_a_rare_class_is_neither_lost_nor_as_common_as_its_noisy_labels():
    rng = np.random.default_rng(0)
    truth = rng.random(2000) < 0.04
    x = 4 * truth[:, None] + rng.normal(size=(2000, 2))
    labels = truth ^ (rng.random(2000) < 0.2)  # 22% of them name the rare class
    model = VBClassifier(likelihood="noisy", members=2, device="cpu").fit(x, labels)
    assert model.predict(x).mean() == pytest.approx(0.04, abs=0.015)


def test_classes_that_overlap_are_not_taken_for_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    y = x[:, 0] + rng.logistic(size=1500) > 1
    with pytest.warns(DataWarning, match="labels are taken as true"):
        model = VBClassifier(likelihood="noisy", members=4, device="cpu").fit(x, y)
    model.save("run")
    np.testing.assert_allclose(VBClassifier.load("run").rater_confusion_["all"], np.eye(2), atol=1e-6)
    assert np.abs(model.predict_proba(x)[:, 1] - 1 / (1 + np.exp(1 - x[:, 0]))).mean() < 0.04
    assert (model.inferred_labels_ == y).all()


def test_biased_raters_with_one_answer_a_row_are_found_out():
    rng = np.random.default_rng(1)
    errors, raters = np.array([0.05, 0.1, 0.5, 0.6, 0.7, 0.7]), rng.integers(6, size=500)
    is_wrong = rng.random(500) < errors[raters]
    model = VBClassifier(likelihood="noisy", members=4).fit(X, (TRUTH + is_wrong) % 3, raters=raters)
    found = [1 - np.diag(model.rater_confusion_[rater]).mean() for rater in range(6)]
    assert np.abs(found - errors).mean() < 0.1 and model.score(X, TRUTH) > 0.96
