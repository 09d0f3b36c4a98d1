"""Time and memory beside plain PyTorch, tutorial-style Pyro and the peers, in one process on one encoder.

vbll and laplace-torch take part if the `peers` extra is installed. The networks' data is random:
their time does not depend on it. Run nothing else meanwhile.
"""

import warnings
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch

from benchmarks.prediction import prediction_jobs
from benchmarks.timing import Figures, peak_megabytes, race
from benchmarks.training import training_jobs
from pyro_vbc import DataWarning, VBClassifier
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.fit.prepare import prepare
from pyro_vbc.fit.screen import screen
from pyro_vbc.settings.config import Config
from pyro_vbc.utils.devices import pick_device
from pyro_vbc.utils.files import to_json, write_whole

Job = Literal["train-resnet", "train-mlp", "predict-resnet", "predict-mlp", "draw-passes", "memory"]
ALL: tuple[Job, ...] = get_args(Job)


def made_up(encoder: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng, y = np.random.default_rng(0), np.arange(rows) % 10
    if encoder == "mlp":
        return rng.standard_normal((rows, 784), np.float32), y
    return rng.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8), y


def train(encoder: str, steps: int, rounds: int, device: torch.device) -> Figures:
    # A run long enough to matter compiles its ResNet; the time that takes is not counted.
    extra: dict[str, Any] = (
        {"dropout": 0.0} if encoder == "mlp" else {"augment": "crop-flip", "compile": "on"}
    )
    config = Config(
        members=1, encoder=encoder, batch_size=128, val_size=0, conformal_size=0, device=str(device), **extra
    )
    prepared = prepare(screen(as_examples(*made_up(encoder, 128 * steps)), config), config)
    once = () if encoder == "mlp" else ("tutorial Pyro",)
    return race(
        f"Training {encoder}: epochs of {steps} steps of 128 rows, L = 10",
        training_jobs(prepared),
        rounds,
        device,
        once,
    )


def predict(encoder: str, rows: int, rounds: int, device: torch.device, slow: bool = False) -> Figures:
    model = VBClassifier(members=1, encoder=encoder, epochs=1, val_size=30, device=str(device)).fit(
        *made_up(encoder, 200)
    )
    jobs = prediction_jobs(model, made_up(encoder, rows)[0], slow)
    once = ("tutorial Pyro", "MC dropout, tuned encoder")
    if slow:
        jobs = {
            name: job for name, job in jobs.items() if name in (*once, "pyro-vbc", "plain PyTorch, one pass")
        }
    return race(f"Predicting with {encoder}: {rows:,} rows, 128 draws", jobs, rounds, device, once)


def memory(rows: int, device: torch.device) -> Figures:
    x = np.random.default_rng(0).standard_normal((rows, 64), np.float32)
    model = VBClassifier(
        encoder="mlp", members=1, latent_dim=512, epochs=1, val_size=30, conformal_size=0, device=str(device)
    )
    model.fit(x[:2000], np.arange(2000) % 1000)
    output = rows * 1000 * 4 / 2**20 if device.type == "cpu" else 0
    peak = peak_megabytes(lambda: model.predict_proba(x), device) - output
    print(
        f"\n1,000 classes, k = 512, 128 draws, {rows:,} rows: {peak:.0f} MB beyond the input and the output"
    )
    return {"pyro-vbc": {"rows": rows, "megabytes": round(peak, 1)}}


def measured(job: Job, device: torch.device, rounds: int, scale: float) -> Figures:
    warnings.simplefilter("ignore", DataWarning)
    runs = {
        "train-resnet": lambda: train("resnet20", max(1, round(6 * scale)), rounds, device),
        "train-mlp": lambda: train("mlp", max(1, round(50 * scale)), rounds, device),
        "predict-resnet": lambda: predict("resnet20", max(64, round(512 * scale)), rounds, device),
        "predict-mlp": lambda: predict("mlp", max(64, round(10_000 * scale)), 3 * rounds, device),
        "draw-passes": lambda: predict("resnet20", max(64, round(64 * scale)), rounds, device, slow=True),
        "memory": lambda: memory(max(2000, round(50_000 * scale)), device),
    }
    return runs[job]()


def main(
    jobs: tuple[Job, ...] = ALL,
    device: str = "auto",
    rounds: int = 5,
    scale: float = 1.0,
    results: Path | None = None,
) -> None:
    """
    Args:
        jobs: Which to run.
        device: auto, cpu, cuda or cuda:N.
        rounds: Timed runs of each contender.
        scale: Multiplies every job's rows. A GPU wants more than a CPU.
        results: A JSON file for the figures.
    """
    picked = pick_device(device)
    print(f"torch {torch.__version__} on {picked}, {torch.get_num_threads()} threads")
    found = {job: measured(job, picked, rounds, scale) for job in jobs}
    if results:
        write_whole(results, to_json(found).encode())
