import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pyro_vbc import DataWarning, InputError, VBClassifier, compare
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.store import provenance
from pyro_vbc.store.onnx import to_onnx

pytestmark = pytest.mark.filterwarnings("error:these are not the rows")


@pytest.mark.parametrize(
    "changes",
    [{"guide": "fvvc", "prior": "simplex"}, {"guide": "lowrank", "prior": "mixture"}, {"guide": "distance"}],
)
def test_a_swap_keeps_the_encoder_leaves_the_original_and_saves(fitted, blobs, changes):
    before, state = fitted.predict_proba(blobs.x_test), torch.get_rng_state()
    swapped = fitted.swap(blobs.x, blobs.y, epochs=4, **changes)
    assert torch.equal(state, torch.get_rng_state())
    np.testing.assert_array_equal(fitted.predict_proba(blobs.x_test), before)
    assert swapped.get_params() == fitted.get_params() | changes | {"epochs": 4}
    for name, kept in fitted.module_.encoder.state_dict().items():
        found = swapped.module_.encoder.state_dict()[name]
        assert torch.equal(found, kept) and (found.data_ptr() != kept.data_ptr() or not kept.numel())

    table = compare({"old": fitted, "new": swapped}, blobs.x_test, blobs.y_test, ood=blobs.x_test * 10)
    assert table.loc["new", "accuracy"] == swapped.score(blobs.x_test, blobs.y_test)
    assert table.loc["new", "nll"] == pytest.approx(-swapped.log_prob(blobs.x_test, blobs.y_test).mean())
    assert table.loc["new", "nll"] < table.loc["old", "nll"] + 0.05 and table["ood_auroc"].min() > 0.99
    assert abs(table.loc["new", "coverage_90"] - 0.9) < 0.04

    probs = swapped.predict_proba(blobs.x_test[:50])
    np.testing.assert_allclose(swapped.predict_proba(blobs.x_test[7:9]), probs[7:9], atol=1e-5)
    swapped.save("run")
    for again in (VBClassifier.load("run", "cpu"), pickle.loads(pickle.dumps(swapped))):
        np.testing.assert_array_equal(again.predict_proba(blobs.x_test[:50]), probs)
        np.testing.assert_array_equal(again.ood_score(blobs.x_test), swapped.ood_score(blobs.x_test))


def test_images_pass_the_encoder_once_for_all_swaps(pictures, monkeypatch):
    VBClassifier(encoder="cnn", epochs=4, device="cpu").fit(*pictures).save("run")
    model, seen, views = VBClassifier.load("run", "cpu"), [], Encoder.views
    monkeypatch.setattr(
        Encoder,
        "views",
        lambda self, x: (seen.append(len(x) * (x.ndim == 4)), views(self, x))[1],
    )
    first = model.swap(*pictures, guide="fvvc", epochs=3)
    second = first.swap(*pictures, prior="free", epochs=3)
    assert sum(seen) == 90
    assert (second.guide, second.prior) == ("fvvc", "free") and second.score(*pictures) > 0.9
    assert len(second.module_.encoder.body) == len(first.module_.encoder.body)
    model.swap(*pictures, epochs=1)
    with pytest.warns(DataWarning, match="not the rows of the first fit"):
        other = model.swap(pictures[0][::-1], pictures[1][::-1], epochs=3)
    assert other.score(*pictures) > 0.9  # and not fitted on the stale features


def test_a_swap_is_validated_on_rows_that_each_encoder_never_saw(blobs):
    model = VBClassifier(members=3, epochs=2, device="cpu").fit(blobs.x[:600], blobs.y[:600])
    swapped = model.swap(blobs.x[:600], blobs.y[:600], epochs=1)
    for index in range(3):
        before, after = (
            list(one._predictor.split.of_member(index).arrays().values()) for one in (model, swapped)
        )
        assert [part.tolist() for part in after] == [part.tolist() for part in before] and len(
            after[1]
        ) == 200


def test_label_sets_swap_too(chained, tags):
    swapped = chained.swap(tags.x, tags.y, guide="distance", prior="mixture", epochs=20, learning_rate=0.02)
    table = compare({"old": chained, "new": swapped}, tags.x_test, tags.y_test)
    assert table.loc["new", "joint_nll"] < table.loc["old", "joint_nll"] + 0.2


def test_a_swap_refuses_what_would_need_another_encoder(fitted, blobs):
    from pyro_vbc.guides.fvvc import FVVC

    with pytest.raises(InputError, match=r"cannot change .?latent_dim"):
        fitted.swap(blobs.x, blobs.y, latent_dim=3)
    with pytest.raises(InputError, match="gives 16 features"):
        fitted.swap(blobs.x, blobs.y, guide=FVVC(5))


def test_a_part_that_was_built_wider_than_the_encoder_still_swaps_in(fitted, blobs):
    from pyro_vbc.guides.fvvc import FVVC

    swapped = fitted.swap(blobs.x, blobs.y, guide=FVVC(64), epochs=4).swap(
        blobs.x, blobs.y, guide="lvvc", epochs=4
    )
    swapped.save("run")
    loaded = VBClassifier.load("run", "cpu")
    assert (
        loaded.transform(blobs.x_test).shape == (1500, 64) and loaded.score(blobs.x_test, blobs.y_test) > 0.74
    )


def test_a_trained_network_becomes_a_variational_classifier(blobs):
    x, x_test = 20 * blobs.x + 100, 20 * blobs.x_test + 100
    net = nn.Sequential(nn.BatchNorm1d(6, momentum=None), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(
            net(torch.from_numpy(x[:700])), torch.from_numpy(blobs.y[:700])
        ).backward()
        optimizer.step()
    logits = net.append(nn.LogSoftmax(1)).eval()(torch.from_numpy(x_test)).detach()
    model = VBClassifier(encoder=net, freeze=True, epochs=6, val_size=100, device="cpu")
    model.fit(x[700:], blobs.y[700:])
    assert model.score(x_test, blobs.y_test) > (logits.argmax(1).numpy() == blobs.y_test).mean() - 0.03
    # It reads the last hidden layer, from inputs that nothing has rescaled, and the network is unchanged.
    torch.testing.assert_close(
        model.module_.encoder.stem.unscaled(torch.from_numpy(x_test)), net[:3](torch.from_numpy(x_test))
    )
    assert torch.equal(net(torch.from_numpy(x_test)), logits)
    model.swap(x[700:], blobs.y[700:], guide="distance", epochs=2).save("run")
    assert VBClassifier.load("run", "cpu", encoder=net).score(x_test, blobs.y_test) > 0.7


class Binary(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body, self.unused = nn.Linear(9, 1), nn.Linear(6, 9), nn.Linear(9, 2)

    def forward(self, x):
        return self.head(self.body(x).view(-1, self.head.in_features)).squeeze(-1).sigmoid()


def test_the_head_is_the_layer_that_runs_last_and_columns_are_never_shifted(blobs):
    model = VBClassifier(encoder=Binary(), freeze=True, epochs=1, val_size=40, device="cpu")
    assert model.fit(blobs.x[:200], blobs.y[:200] > 0)._predictor.plan.width == 9
    with pytest.raises(InputError, match="would not reach your frozen network"):
        model.fit(np.where(blobs.x > 3, np.nan, blobs.x), blobs.y > 0)


def test_a_guide_from_a_file_runs_only_when_it_is_passed_in(cli, refused, blobs, own_guide):
    np.savez("data.npz", x=blobs.x[:300], y=blobs.y[:300])
    assert "Mine keeps the contract" in cli("check", own_guide).out
    train = ("train", "--data", "data.npz", "--guide", own_guide, "--epochs", 2, "--val-size", 40)
    assert "runs/data-mine" in cli(*train).out
    assert "finished already" in cli(*train, "--resume").err
    assert len(cli("predict", "runs/data-mine", "data.npz", "--guide", own_guide).out.splitlines()) == 301
    assert "accuracy" in cli("evaluate", "runs/data-mine", "--guide", own_guide).out
    assert type(VBClassifier.load("runs/data-mine", guide=own_guide).module_.q[0]).__name__ == "Mine"

    loaded = VBClassifier.load("runs/data-mine", guide=own_guide)
    own_guide.write_text(own_guide.read_text().replace("features, 0.5", "-features, 0.5"))
    assert "gives different outputs" in refused("predict", "runs/data-mine", "data.npz", "--guide", own_guide)
    swapped = loaded.swap(blobs.x[:300], blobs.y[:300], prior="free", epochs=1)
    assert type(swapped.module_.q[0]) is type(loaded.module_.q[0])
    with pytest.raises(InputError, match="record any test rows"):  # it has now seen them
        provenance.test_examples(swapped._predictor, None, ReadOptions())

    own_guide.write_text("open('ran', 'w').close()")
    assert "--guide FILE.py" in refused("predict", "runs/data-mine", "data.npz")
    config = Path("runs/data-mine/config.json")
    saved = json.loads(config.read_text())
    saved["config"]["guide"] = str(own_guide)
    config.write_text(json.dumps(saved))
    assert "there is no guide" in refused("predict", "runs/data-mine", "data.npz")
    assert not Path("ran").exists()


def test_a_swapped_run_on_a_trained_network_exports(blobs):
    runtime = pytest.importorskip("onnxruntime")
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    model = VBClassifier(encoder=net, freeze=True, epochs=2, val_size=100, device="cpu").fit(blobs.x, blobs.y)
    swapped = model.swap(blobs.x, blobs.y, guide="distance", epochs=2)
    to_onnx(swapped._predictor, Path("model.onnx"))
    x = blobs.x_test[:20] * 3
    probs = runtime.InferenceSession("model.onnx").run(None, {"input": x})[0]
    np.testing.assert_allclose(probs, swapped.predict_proba(x), atol=1e-4)
