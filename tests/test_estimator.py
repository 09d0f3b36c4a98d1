import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from pyro import distributions as dist
from scipy import sparse, stats
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss, top_k_accuracy_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn

from pyro_vbc import DataWarning, Guide, InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.predictor.prediction import through_predictive

QUICK = {"epochs": 4, "val_size": 0.15}
EXCEPTIONS = {
    "check_methods_subset_invariance": "in float32, batches agree to 1e-5 and not always to 1e-7",
    "check_classifier_multioutput": "it expects labels to be decided at 0.5; the thresholds are learnt",
    **dict.fromkeys(
        [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")],
        "a weight equals repeated rows on average, and not in each random batch",
    ),
}


@parametrize_with_checks(
    [VBClassifier(epochs=5, learning_rate=0.01, val_size=0.1, latent_dim=8, members=2)],
    expected_failed_checks=lambda _: EXCEPTIONS,
)
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


@pytest.mark.parametrize("guide", ["lvvc", "fvvc"])
@pytest.mark.parametrize("members", [1, 4])
@pytest.mark.parametrize("table_fits", [True, False])
def test_probabilities_equal_predictives_for_the_same_noise(blobs, guide, members, table_fits, monkeypatch):
    if not table_fits:
        monkeypatch.setattr("pyro_vbc.likelihoods.categorical._MAX_TABLE", 0)
    model, x = (
        VBClassifier(guide, members=members, **QUICK, device="cpu").fit(blobs.x[:300], blobs.y[:300]),
        blobs.x_test[:40],
    )
    features = model.module_.encoder(torch.from_numpy(x)).detach()
    q, noise = (
        model.module_.q(features).base_dist,
        model._predictor.noise.view(members, -1, 1, features.shape[-1]),
    )
    z = q.loc.view(members, 1, 40, -1) + model.module_.spread * q.scale.reshape(members, 1, 40, -1) * noise
    logits, _ = through_predictive(model.module_, z.flatten(0, 1), 0)
    probs = model.predict_proba(x)
    np.testing.assert_allclose(probs, logits.softmax(-1).mean(0), atol=1e-6)
    np.testing.assert_array_equal(probs, model.predict_proba(x))
    np.testing.assert_allclose(
        np.concatenate([model.predict_proba(row[None]) for row in x]), probs, atol=1e-5
    )


def test_samples_have_their_own_noise_and_the_encoder_runs_once(blobs):
    model = VBClassifier(encoder=nn.Linear(6, 8), **QUICK).fit(blobs.x, blobs.y)
    calls, x = [], blobs.x_test[[0, 0, 1]]
    model.module_.encoder.body.register_forward_hook(lambda *_: calls.append(1))
    draws = model.sample(x, 3000, random_state=1)
    assert len(calls) == 1
    assert abs(np.corrcoef(draws.z[:, 0, 0], draws.z[:, 1, 0])[0, 1]) < 0.06
    np.testing.assert_allclose(draws.z.mean(0), model.transform(x), atol=0.1)
    np.testing.assert_allclose(np.eye(3)[draws.y].mean(0), model.predict_proba(x), atol=0.04)
    np.testing.assert_array_equal(draws.y, model.sample(x, 3000, random_state=1).y)
    assert not np.array_equal(model.sample(x, 9).z, model.sample(x, 9).z)


@pytest.mark.parametrize(("model", "data"), [("fitted", "blobs"), ("chained", "tags")])
def test_arviz_gets_the_models_own_draws_and_likelihood(request, model, data):
    model, data = request.getfixturevalue(model), request.getfixturevalue(data)
    x, y = data.x_test[:5], data.y_test[:5]
    draws, over = model.to_arviz(x, y, num_samples=2000), ("chain", "draw")
    assert list(draws.posterior["class"].values) == [str(c) for c in model.classes_]
    np.testing.assert_allclose(draws.posterior["probs"].mean(over), model.predict_proba(x), atol=0.05)
    (log_likelihood,) = draws.log_likelihood.data_vars.values()
    np.testing.assert_allclose(np.log(np.exp(log_likelihood).mean(over)), model.log_prob(x, y), atol=0.15)


def test_no_label_reaches_a_prediction(fitted, blobs):
    x, y = blobs.x_test[:50], blobs.y_test[:50]
    true, false = (
        evaluate(fitted._predictor, as_examples(x, labels)).prediction for labels in (y, (y + 1) % 3)
    )
    np.testing.assert_array_equal(true.probs, false.probs)
    np.testing.assert_array_equal(true.scores["default"], false.scores["default"])
    drawn = [fitted.to_arviz(x, labels).posterior_predictive["y"] for labels in (y, (y + 1) % 3)]
    np.testing.assert_array_equal(*drawn)


def test_figures_equal_independent_ones_and_the_guarantees_hold(fitted, blobs):
    x, y = blobs.x_test, blobs.y_test
    evaluation, probs = evaluate(fitted._predictor, as_examples(x, y)), fitted.predict_proba(x).astype(float)
    f, scores = evaluation.figures, evaluation.prediction.scores
    assert f["accuracy"] == pytest.approx(top_k_accuracy_score(y, probs, k=1)) and f["accuracy"] > 0.74
    assert f["nll"] == pytest.approx(log_loss(y, probs / probs.sum(1, keepdims=True)), rel=1e-4)
    assert f["entropy"] == pytest.approx(stats.entropy(probs, axis=1).mean(), rel=1e-4)
    assert f["ece"] < 0.06
    with torch.no_grad():
        net = fitted.module_
        logits = net.likelihood.head(fitted._predictor(torch.from_numpy(x)).draws()) / fitted.temperature_
    assert f["expected_entropy"] == pytest.approx(stats.entropy(logits.softmax(-1), axis=-1).mean(), rel=1e-4)
    np.testing.assert_allclose(scores["energy"], -logits.logsumexp(-1).mean(0), atol=1e-4)
    for coverage in (0.8, 0.95):
        assert fitted.predict_set(x, coverage)[np.arange(len(y)), y].mean() == pytest.approx(
            coverage, abs=0.045
        )
    assert (fitted.ood_score(x) > fitted.ood_threshold_).mean() == pytest.approx(0.05, abs=0.03)
    assert (fitted.ood_score(x * 10) > fitted.ood_threshold_).mean() > 0.99


def test_conformal_rows_shape_nothing_but_their_own_scores(blobs):
    x, y = blobs.x[:200].copy(), blobs.y[:200]
    first = VBClassifier(epochs=2, conformal_size=20, device="cpu").fit(x, y)
    x[first._predictor.split.conformal] += 5
    second = VBClassifier(epochs=2, conformal_size=20, device="cpu").fit(x, y)
    np.testing.assert_array_equal(first.predict_proba(x), second.predict_proba(x))
    np.testing.assert_array_equal(first.ood_score(x), second.ood_score(x))
    assert second.ood_threshold_ > first.ood_threshold_


def test_global_random_state_and_the_users_objects_are_left_alone(blobs):
    encoder = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
    before = copy.deepcopy(encoder.state_dict())

    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    start = states()
    model = VBClassifier(encoder=encoder, random_state=None, **QUICK).fit(blobs.x[:200], blobs.y[:200])
    model.sample(blobs.x[:3])
    model.save("run")
    VBClassifier.load("run", encoder=encoder)
    assert states() == start
    torch.testing.assert_close(encoder.state_dict(), before)
    assert encoder.training and all(p.requires_grad and p.grad is None for p in encoder.parameters())


def test_pipelines_searches_and_string_labels(blobs):
    x, y = blobs.x[:300], np.array(["b", "a", "c"])[blobs.y[:300]]
    pipeline = make_pipeline(StandardScaler(), VBClassifier(**QUICK))
    search = GridSearchCV(
        pipeline, {"vbclassifier__guide": ["lvvc", "fvvc"]}, cv=2, scoring="neg_log_loss"
    ).fit(x, y)
    assert search.classes_.tolist() == ["a", "b", "c"] and search.score(x, y) > -0.8
    assert cross_val_score(clone(pipeline), x, y, cv=2).mean() > 0.65


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
def test_containers_and_label_spellings_give_one_model(blobs):
    x, y = blobs.x[:100], blobs.y[:100]
    expected = VBClassifier(**QUICK).fit(x, y).predict_proba(x)
    dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    frame = pd.DataFrame(x, columns=list("abcdef"))
    for inputs, labels in (
        (sparse.csr_matrix(x), y[:, None]),
        (frame, np.array([-1, 3, 10])[y]),
        (dataset, None),
    ):
        model = VBClassifier(**QUICK).fit(inputs, labels)
        np.testing.assert_allclose(model.predict_proba(inputs), expected, atol=1e-5)
        assert model.classes_.tolist() == np.unique(y if labels is None else labels).tolist()


def test_sparse_features_stay_sparse_until_the_batch(monkeypatch):
    y = np.arange(6000) % 2
    x = sparse.hstack([sparse.random(6000, 299, 0.01, random_state=0), y[:, None]], format="csr")
    dense, sizes = sparse.csr_array.toarray, []
    monkeypatch.setattr(sparse.csr_array, "toarray", lambda part: sizes.append(part.shape[0]) or dense(part))
    monkeypatch.setattr("pyro_vbc.data.rows._SAMPLE_VALUES", 30_000)
    assert VBClassifier(epochs=2).fit(x, y).score(x, y) > 0.95
    assert max(sizes) <= 2048 and len(sizes) > 70


def test_class_weights_shift_the_answers(blobs):
    shares = [
        (VBClassifier(class_weight=w, **QUICK).fit(blobs.x, blobs.y).predict(blobs.x_test) == 2).mean()
        for w in (None, {2: 8})
    ]
    assert shares[1] > shares[0] + 0.1


def test_tiny_and_lopsided_data_trains_with_a_warning(blobs):
    y = np.r_[np.arange(19) % 2, 2]
    with pytest.warns(DataWarning, match="too few to calibrate"):
        model = VBClassifier(members=1, epochs=5, batch_size=17).fit(blobs.x[:20], y)
    assert model.classes_.tolist() == [0, 1, 2] and 0.2 < model.temperature_ < 5
    assert np.isfinite(model.ood_score(blobs.x)).all()
    with pytest.warns(DataWarning, match="each set holds every class"):
        assert model.predict_set(blobs.x[:3]).all()


def test_more_classes_than_dimensions():
    x, y = load_digits(return_X_y=True)
    model = VBClassifier("fvvc", latent_dim=6, val_size=100).fit(x[:1400], y[:1400])
    assert model.score(x[1400:], y[1400:]) > 0.85 and model.transform(x).min() < 0


class HeavyTailed(Guide):
    def forward(self, features):
        return dist.Laplace(features, 0.5).to_event(1)


def test_a_guide_that_is_not_gaussian(blobs):
    model = VBClassifier(HeavyTailed, **QUICK).fit(blobs.x, blobs.y)
    assert model.score(blobs.x_test, blobs.y_test) > 0.7
    model.save("run")
    with pytest.raises(InputError, match=r"HeavyTailed.*guide=\.\.\."):
        VBClassifier.load("run")
    np.testing.assert_array_equal(
        VBClassifier.load("run", guide=HeavyTailed).predict_proba(blobs.x), model.predict_proba(blobs.x)
    )


def test_threads_share_one_model(fitted, blobs):
    x = blobs.x_test[:64]
    jobs = [
        lambda: fitted.predict_proba(x),
        lambda: fitted.sample(x, 8, random_state=0).z,
        lambda: fitted.ood_score(x),
    ]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(6) as pool:
        for i, got in enumerate(pool.map(lambda i: jobs[i % 3](), range(90))):
            np.testing.assert_array_equal(got, expected[i % 3])


@pytest.mark.parametrize("encoder", ["mlp", "cnn"])
def test_further_training_of_the_module_shows_in_predictions(pictures, encoder):
    x, model = pictures[0], VBClassifier(encoder=encoder, epochs=1, device="cpu").fit(*pictures)
    before = model.predict_proba(x)
    optimizer = torch.optim.Adam(model.module_.encoder.parameters(), 0.05, fused=True)
    model.module_.encoder(torch.from_numpy(x).permute(0, 3, 1, 2)).sum().backward()
    optimizer.step()
    assert np.abs(model.predict_proba(x) - before).max() > 0.01


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"guide": "lvcc"}, "no guide 'lvcc': choose from .*'fvvc', .*'lvvc'"),
        ({"encoder": "cnn"}, "needs images"),
        ({"epochs": 0}, "epochs must be a whole number from 1"),
        ({"kl_weight": float("nan")}, "kl_weight must be a number"),
        ({"objective": "iwae"}, "objective must be one of"),
        ({"freeze": True}, "only a pretrained encoder"),
        ({"val_size": 1500}, "too few"),
        ({"device": "cuda:99"}, "not there"),
        ({"encoder": nn.Linear(3, 3)}, "encoder failed on a batch"),
    ],
)
def test_bad_settings_are_named(blobs, settings, message):
    with pytest.raises(InputError, match=message):
        VBClassifier(**settings).fit(blobs.x, blobs.y)


def test_callbacks_get_each_epochs_figures_and_change_nothing(blobs):
    x, y, seen = blobs.x[:200], blobs.y[:200], []
    settings = {"epochs": 3, "members": 2, "device": "cpu"}
    model = VBClassifier(**settings, callbacks=[lambda figures: seen.append(dict(figures)), dict.clear])
    assert seen == clone(model).fit(x, y).history_ == VBClassifier(**settings).fit(x, y).history_
    assert list(seen[-1]) == ["epoch", "loss", "val_nll", "val_accuracy"]
    model.fit(x, y).swap(x, y, guide="fvvc", epochs=2).save("run")
    assert [figures["epoch"] for figures in seen[3:]] == [1, 2, 3, 1, 2]
    with pytest.raises(InputError, match="callbacks must be"):
        VBClassifier(callbacks=["tensorboard"]).fit(x, y)
