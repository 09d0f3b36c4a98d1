import gzip
import os
import pickle
import struct
import warnings
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.io
import torch
import torchvision
from PIL import Image
from torch import nn

from pyro_vbc import VBClassifier
from pyro_vbc.cli import main
from pyro_vbc.inference.encoder import Encoder
from pyro_vbc.likelihoods.categorical import CategoricalLikelihood
from pyro_vbc.likelihoods.chain import LabelChain
from pyro_vbc.model import VariationalClassifier
from pyro_vbc.plugins import registry

# The tests' tensors are tiny, so more threads would only wait for each other.
torch.set_num_threads(1)
# The hub's client reads this once, when it is imported.
os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_configure(config):
    """ArviZ 0.23 writes a file on its first import of the day, and two workers would race for it."""
    if not hasattr(config, "workerinput"):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            import_module("arviz")


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYRO_VBC_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.manual_seed(0)
    pyro.clear_param_store()


@pytest.fixture
def cli(capsys, request, monkeypatch):
    """Runs a command. Drawing a report takes longer than a tiny fit, so it needs `draws_reports`."""
    if "draws_reports" not in request.fixturenames:
        monkeypatch.setattr("pyro_vbc.report.sections.of_evaluation", lambda *a: {})
        monkeypatch.setattr("pyro_vbc.report.sections.of_unfamiliar", lambda *a: None)
        monkeypatch.setattr("pyro_vbc.report.sections.of_training", lambda *a: None)
        monkeypatch.setattr("pyro_vbc.report.page.extend", lambda *a, **k: None)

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
def draws_reports():
    """Makes the commands of `cli` write their reports."""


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


TOPICS = {
    "billing": ["refund", "invoice", "charge", "payment"],
    "login": ["password", "account", "locked", "username"],
    "shipping": ["parcel", "courier", "delivery", "tracking"],
}
FILLERS = ["my", "the", "please", "today", "again", "help", "with", "is", "wrong", "thanks", "hello", "soon"]


@pytest.fixture(scope="session")
def notes():
    """Each note has two words of its topic among others."""
    rng = np.random.default_rng(0)
    topics = rng.choice(list(TOPICS), 400)
    words = ([*rng.choice(TOPICS[topic], 2), *rng.choice(FILLERS, rng.integers(2, 9))] for topic in topics)
    return pd.DataFrame(
        {
            "note": [" ".join(rng.permutation(own)) for own in words],
            "size": rng.normal(size=400),
            "topic": topics,
        }
    )


@pytest.fixture
def language_model(tmp_path):
    """The folder of a tiny BERT with random weights."""
    from transformers import BertConfig, BertModel, BertTokenizer

    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *FILLERS,
        *np.ravel(list(TOPICS.values())).tolist(),
    ]
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), max_position_embeddings=18, **sizes)).save_pretrained(
        tmp_path / "bert"
    )
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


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
        if layers:
            likelihood.links.data *= 4
        return built

    return build


@pytest.fixture
def own_guide(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pyro.distributions as dist\n"
        "from pyro_vbc import Guide\n"
        "class Mine(Guide):\n"
        "    def forward(self, features):\n"
        "        return dist.Normal(features, 0.5).to_event(1)\n"
    )
    return tmp_path / "mine.py"


@pytest.fixture
def write_idx():
    def write(folder, images, labels, suffix=".gz"):
        folder.mkdir(parents=True)
        for part in ("train", "t10k"):
            for name, array in (
                (f"{part}-images-idx3", images),
                (f"{part}-labels-idx1", labels.astype(np.uint8)),
            ):
                data = (
                    struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
                )
                (folder / f"{name}-ubyte{suffix}").write_bytes(gzip.compress(data) if suffix else data)

    return write


@pytest.fixture
def official(monkeypatch, write_folder, write_idx):
    """Writes six images where, and as, a named data set's download would lie."""

    def write(name):
        x = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
        y, cache = np.arange(6) % 3, Path("cache")
        cache.mkdir(exist_ok=True)
        for module in ("cifar", "svhn"):
            monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)
        monkeypatch.setattr("torchvision.datasets.svhn.download_url", lambda *_: None)
        if "mnist" in name:
            x = np.ascontiguousarray(x[..., 0])
            write_idx(cache / ("MNIST" if name == "mnist" else "FashionMNIST") / "raw", x, y, "")
        elif name == "svhn":
            for part in ("train", "test"):
                scipy.io.savemat(
                    cache / f"{part}_32x32.mat",
                    {"X": x.transpose(1, 2, 3, 0), "y": np.where(y, y, 10)[:, None]},
                )
        elif name == "imagenet":
            for part in ("train", "val"):
                write_folder(f"cache/imagenet/{part}", rows=slice(6))
        else:
            kind = getattr(torchvision.datasets, name.upper())
            (cache / kind.base_folder).mkdir()
            batch = {
                "data": x.transpose(0, 3, 1, 2).reshape(6, -1),
                "labels" if name == "cifar10" else "fine_labels": list(y),
            }
            for file, _ in kind.train_list + kind.test_list:
                (cache / kind.base_folder / file).write_bytes(pickle.dumps(batch))
            (cache / kind.base_folder / kind.meta["filename"]).write_bytes(
                pickle.dumps({kind.meta["key"]: list("012")})
            )
        return x, y

    return write


@pytest.fixture
def short_rounds(monkeypatch):
    """Fewer steps on unlabelled rows."""
    monkeypatch.setattr("pyro_vbc.fit.pool._STEPS", 20)


WORDS = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    *FILLERS,
    *(word for words in TOPICS.values() for word in words),
]


def save_tokenizer(folder):
    import transformers

    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)


@pytest.fixture
def reader():
    """A random BERT that is wide enough for a text's embedding to show its words."""
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=18, **sizes)
    )
    model.embeddings.position_embeddings.weight.data.zero_()
    model.save_pretrained("reader")
    save_tokenizer("reader")
    return "hf:reader"
