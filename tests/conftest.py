from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

from pyro_vbc import VBClassifier, registry
from pyro_vbc.cli import main
from pyro_vbc.encoders.base import Encoder
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier

# The tests' tensors are tiny, so more threads would only wait for each other.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYRO_VBC_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.manual_seed(0)


@pytest.fixture
def cli(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        got = main([str(word) for word in words])
        out, err = capsys.readouterr()
        assert got == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def refused(cli):
    """The one line with which a command is refused."""

    def run(*words):
        lines = [line for line in cli(*words, status=2).err.splitlines() if not line.startswith("warning")]
        assert len(lines) == 1 and lines[0].startswith("error: "), lines
        return lines[0]

    return run


@pytest.fixture
def no_report(monkeypatch):
    """Drawing the report takes longer than a tiny fit."""
    monkeypatch.setattr("pyro_vbc.report.sections.of_evaluation", lambda *a: {})
    monkeypatch.setattr("pyro_vbc.report.sections.of_unfamiliar", lambda *a: None)
    monkeypatch.setattr("pyro_vbc.report.sections.of_training", lambda *a: None)
    monkeypatch.setattr("pyro_vbc.report.page.extend", lambda *a, **k: None)


@pytest.fixture(scope="session")
def blobs():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=3000)
    x = (1.6 * np.eye(3, 6)[y] + rng.normal(size=(3000, 6))).astype(np.float32)
    return SimpleNamespace(x=x[:1500], y=y[:1500], x_test=x[1500:], y_test=y[1500:])


@pytest.fixture(scope="session")
def fitted(blobs):
    return VBClassifier(epochs=8, val_size=250, conformal_size=500, device="cpu").fit(blobs.x, blobs.y)


@pytest.fixture(scope="session")
def tags():
    """Label 3 nearly repeats label 0, which the features say nothing about."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 4)).astype(np.float32)
    coin = rng.random(900) < 0.4
    y = np.stack([coin, x[:, 0] > 0, x[:, 1] > 0.5, coin ^ (rng.random(900) < 0.03)], 1).astype(int)
    return SimpleNamespace(x=x[:700], y=y[:700], x_test=x[700:], y_test=y[700:])


@pytest.fixture(scope="session")
def chained(tags):
    settings = {"epochs": 25, "learning_rate": 0.02, "val_size": 100, "device": "cpu"}
    return VBClassifier(partition=[[2, 0], [3, 1]], **settings).fit(tags.x, tags.y)


@pytest.fixture(scope="session")
def pictures():
    """uint8 [90, 16, 16, 3]: the class is the brightest channel."""
    rng = np.random.default_rng(0)
    y = np.arange(90) % 3
    return (rng.integers(120, size=(90, 16, 16, 3)) + 130 * np.eye(3)[y][:, None, None]).astype(np.uint8), y


@pytest.fixture
def write_folder(pictures, tmp_path):
    def write(name, classes="abc", rows=slice(None)):
        for i, (image, label) in enumerate(zip(pictures[0][rows], pictures[1][rows], strict=True)):
            if "abc"[label] in classes:
                (tmp_path / name / "abc"[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(tmp_path / name / "abc"[label] / f"{i:03}.png")
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def harvest():
    rng = np.random.default_rng(0)
    grade = np.arange(90) % 3
    return pd.DataFrame(
        {
            "width": (2 + 3 * grade + rng.normal(0, 0.3, 90)).round(2),
            "weight": (40 - 9 * grade + rng.normal(0, 2, 90)).round(1),
            "region": rng.choice(["NA", "côte"], 90),
            "grade": np.array(["007", "None", "Äpfel"])[grade],
        }
    )


@pytest.fixture
def network():
    """An untrained network on raw features, with every weight random."""

    def build(
        guide="lvvc", prior="orthogonal", k=4, classes=3, layers=None, soft=False, kl_weight=1.0, draws=64
    ):
        likelihood = LabelChain(k, layers, soft, draws) if layers else CategoricalLikelihood(k, classes)
        built = VariationalClassifier(
            Encoder(nn.Identity(), nn.Linear(5, k)),
            registry.find("guide", guide)(k),
            registry.find("prior", prior)(likelihood.num_classes, k, 2.0, True),
            likelihood,
            kl_weight,
        )
        for parameter in built.parameters():
            parameter.data += 0.4 * torch.randn_like(parameter)
        for link in getattr(likelihood, "links", []):
            link.weight.data *= 4
        return built

    return build
