import json
import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import results_page
import torch
from baselines import comparison
from baselines.comparison import Comparison, compare
from baselines.methods import METHODS, fit_method
from baselines.point import PointGuide
from studies import images as study

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.evaluation.corruptions import KINDS
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.inference.elbo import make_elbo
from pyro_vbc.settings.config import Config
from pyro_vbc.training.svi import SVIStep

EXPERIMENTS = Path(__file__).parents[2] / "experiments"
QUICK = {
    "members": 1,
    "encoder": "mlp",
    "epochs": 5,
    "val_size": 100,
    "num_draws": 8,
    "learning_rate": 0.005,
    "device": "cpu",
}


def test_without_the_latent_the_loss_is_cross_entropy(network):
    net, x, y = network(kl_weight=0.0), torch.randn(6, 5), torch.arange(6) % 3
    net.q = PointGuide(4)
    expected = torch.nn.functional.cross_entropy(net.likelihood.head(net.encoder(x)), y, reduction="sum")
    torch.testing.assert_close(
        make_elbo("elbo", 1, 1).differentiable_loss(net.model, net.guide, x, y), expected
    )


@pytest.mark.parametrize("name", [name for name in METHODS if not re.match("fvvc-|.*dropout-raw", name)])
def test_every_method_learns(blobs, name):
    if name in ("laplace", "vbll"):
        pytest.importorskip(name)
    run = fit_method(name, as_examples(blobs.x[:600], blobs.y[:600]), Config(**QUICK), Path("kept"), 2)
    figures = evaluate(run, as_examples(blobs.x_test[:300], blobs.y_test[:300])).figures
    assert figures["accuracy"] > 0.68 and figures["nll"] < 0.85
    draws_differ = name.startswith(
        ("lvvc", "fvvc", "ensemble", "mc", "ll", "lowrank", "distance", "members", "laplace", "vbll")
    )
    assert (figures["mutual_information"] > 1e-6) == draws_differ
    # A fitted temperature may shrink all the way to 1.
    assert run.config.calibrate == (not name.endswith("-raw")) and (
        run.config.calibrate or figures["temperature"] == 1
    )


def test_an_ensemble_is_the_mean_of_its_members_and_lvvc_is_our_default(blobs):
    examples, x = as_examples(blobs.x[:400], blobs.y[:400]), blobs.x_test[:9]
    run = fit_method("ensemble", examples, Config(**QUICK), Path("kept"), 3)
    members, temperature = run.network.encoder.body.members, run.network.likelihood.temperature
    each = torch.stack([m.likelihood.head(m.encoder(torch.from_numpy(x))) for m in members]).detach()
    np.testing.assert_allclose(
        run(torch.from_numpy(x)).probs, (each / temperature).softmax(-1).mean(0), atol=1e-5
    )
    assert not torch.allclose(each[0], each[1], atol=0.01)
    for method, guide in (("lvvc", "lvvc"), ("distance", "distance")):
        ours = fit_method(method, examples, Config(**QUICK), Path("kept"))
        expected = VBClassifier(guide, **QUICK).fit(examples.inputs, examples.labels).predict_proba(x)
        np.testing.assert_array_equal(ours(torch.from_numpy(x)).probs, expected)


def test_the_runner_gives_means_and_spread_and_trains_nothing_twice(blobs, capsys, monkeypatch):
    np.savez("data.npz", x=blobs.x[:400], y=blobs.y[:400])
    np.savez("far.npz", x=blobs.x[:50] * 10)
    asked = Comparison(data="data.npz", methods=("ce", "fvvc"), seeds=2, json=True, **QUICK)
    runpy.run_path(str(EXPERIMENTS / "compare.py"))["main"](asked)
    found = json.loads(capsys.readouterr().out)
    each = [json.loads(path.read_text())["test"]["nll"] for path in Path("runs").glob("*/*/ce-*.json")]
    assert found["ce"]["test"]["nll"] == pytest.approx(np.mean(each))
    assert found["ce"]["spread"]["test"]["nll"] == pytest.approx(np.std(each, ddof=1))

    monkeypatch.setattr(SVIStep, "step", lambda *_: pytest.fail("trained again"))
    more = compare(replace(asked, methods=("ce", "ce-raw", "fvvc"), ood=("far.npz",)))
    assert more["fvvc"]["test"] == found["fvvc"]["test"] and more["ce"]["ood"]["far"]["auroc"] > 0.99
    with pytest.raises(InputError, match="no method 'svm'"):
        compare(replace(asked, methods=("svm",)))


def test_a_file_of_ones_own_is_compared_seed_by_seed(blobs, capsys):
    np.savez("data.npz", x=blobs.x[:200], y=blobs.y[:200])
    guide = "import pyro, pyro_vbc\nclass Mine(pyro_vbc.Guide):\n    def forward(self, features):\n"
    guide += "        return pyro.distributions.Laplace(features, {}).to_event(1)\n"
    asked = Comparison(data="data.npz", methods=("ce", "mine.py"), seeds=2, **QUICK)
    Path("mine.py").write_text(guide.format(0.5))
    runpy.run_path(str(EXPERIMENTS / "compare.py"))["main"](asked)
    run = comparison.runner(asked)
    first, second = (run("mine.py", seed)["test"]["nll"] - run("ce", seed)["test"]["nll"] for seed in (0, 1))
    assert f"{(first + second) / 2:+.4f} ± {abs(first - second) / 2:.4f} |" in capsys.readouterr().out
    before = run("mine.py", 0)
    Path("mine.py").write_text(guide.format(2.0))
    assert run("mine.py", 0)["test"]["nll"] != before["test"]["nll"]


def test_a_study_keeps_each_run_and_the_page_gives_their_mean(blobs, monkeypatch):
    np.savez("data.npz", x=blobs.x[:400], y=blobs.y[:400])
    asked = Comparison(data="data.npz", methods=("ce", "fvvc"), seeds=2, **QUICK)
    monkeypatch.setitem(study.STUDIES, "digits", [asked])
    study.main("digits", methods=("fvvc",), seeds=(1,), results=Path("results"))
    first = json.loads(Path("results/digits.json").read_text())
    study.main("digits", out=Path("elsewhere"), results=Path("results"))
    saved = json.loads(Path("results/digits.json").read_text())
    assert list(saved) == ["ce/0", "ce/1", "fvvc/0", "fvvc/1"] and first == {"fvvc/1": saved["fvvc/1"]}

    monkeypatch.setattr(results_page, "read_runs", lambda _: saved)
    found, nll = results_page.read_study("digits")["ce"], [saved[f"ce/{i}"]["figures"]["nll"] for i in (0, 1)]
    assert (found["mean"]["nll"], found["spread"]["nll"]) == pytest.approx(
        (np.mean(nll), np.std(nll, ddof=1))
    )
    assert found["seeds"] == 2 and found["mean"]["predict_microseconds"] > 0
    with pytest.raises(InputError, match="has no 'svm'"):
        study.main("digits", methods=("svm",))


def test_held_out_classes_are_unfamiliar(blobs):
    np.savez("data.npz", x=blobs.x[:600] + 6 * (blobs.y[:600, None] == 2), y=blobs.y[:600])
    asked = Comparison(data="data.npz", methods=("fvvc",), seeds=1, hold_out=("2",), **QUICK)
    found = compare(asked)["fvvc"]
    assert found["plots"]["classes"] == ["0", "1"] and found["ood"]["held-out"]["auroc"] > 0.99
    assert found["test"]["rows"] + found["ood"]["held-out"]["rows"] == 120
    with pytest.raises(InputError, match="--hold-out names"):
        compare(replace(asked, hold_out=("7",)))


def test_a_sample_of_the_training_rows_is_fitted_apart(blobs, monkeypatch):
    np.savez("data.npz", x=blobs.x[:600], y=blobs.y[:600])
    fit, sizes = comparison.fit_method, []
    monkeypatch.setattr(comparison, "fit_method", lambda *a: sizes.append(len(a[1])) or fit(*a))
    for rows in (None, 200, 200):
        compare(Comparison(data="data.npz", methods=("ce",), seeds=1, train_rows=rows, **QUICK))
    assert sizes == [480, 200]


@pytest.mark.parametrize(
    ("preset", "part", "methods"),
    [
        ("table1", "cifar100-resnet56", ("sphereface",)),
        ("table1", "imagenet-resnet34", ("fvvc",)),
        ("figure2", "cifar10-resnet20", ("ce", "ll-dropout-raw")),
        ("figure3", "cifar10-resnet20", ("mc-dropout",)),
        ("figure4", "mnist-resnet20", ("lvvc-free",)),
    ],
)
def test_presets_run_on_files_in_the_official_layouts(official, monkeypatch, preset, part, methods):
    for name in (part.split("-")[0], "svhn"):
        x, y = official(name)
    Path("cache/CIFAR-10-C").mkdir()
    np.save("cache/CIFAR-10-C/labels.npy", np.tile(y[:3], 5))
    for kind in KINDS[:2]:
        np.save(f"cache/CIFAR-10-C/{kind}.npy", np.tile(x[:3], (5, 1, 1, 1)))
    paper = runpy.run_path(str(EXPERIMENTS / "paper.py"))
    assert all(set(asked.methods) <= set(METHODS) for asked in paper["comparisons"](preset))
    monkeypatch.setattr(paper["CIFAR"], "num_draws", 2)
    paper["main"](preset, only=part, epochs=1, seeds=1, methods=methods)
    stem = Path(f"runs/paper/{preset}-{part}")
    assert list(json.loads(stem.with_suffix(".json").read_text())) == list(methods)
    assert stem.with_suffix(".png").exists()


def test_a_preset_reads_a_local_copy():
    rng = np.random.default_rng(0)
    np.savez("copy.npz", x=rng.integers(256, size=(60, 8, 8, 3), dtype=np.uint8), y=np.arange(60) % 2)
    paper = runpy.run_path(str(EXPERIMENTS / "paper.py"))
    part = "cifar10-resnet20"
    paper["main"]("table1", only=part, epochs=1, seeds=1, methods=("ce",), local={"cifar10": "copy.npz"})
    assert json.loads(Path(f"runs/paper/table1-{part}.json").read_text())["ce"]["test"]["rows"] == 12
