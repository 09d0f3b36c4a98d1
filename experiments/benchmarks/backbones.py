"""`decide` on new texts and photos beside their backbone's own library, in CPU time on one thread.

One run is fitted with the default precision. It is then measured with its backbone in each arithmetic.
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from runner import RESULTS_FOLDER, run_missing

from benchmarks.timing import cpu_seconds
from pyro_vbc import VBClassifier

RESULTS = RESULTS_FOLDER / "backbones.json"
MAX_ERROR = 0.05
Figures = dict[str, float]


def texts(folder: Path, rows: int, rounds: int) -> Figures:
    from sentence_transformers import SentenceTransformer

    train, test = (pd.read_csv(folder / f"clinc150_{part}.csv") for part in ("train", "test"))
    test = test.sample(frac=1, random_state=0)
    model = VBClassifier(device="cpu").fit(train.text.tolist(), train.target)
    peer = SentenceTransformer(str(model._predictor.config.text_encoder).removeprefix("hf:"), device="cpu")
    new = test.text.tolist()
    return _measured(model, new, test.target.to_numpy(), rows, partial(peer.encode, new[:rows]), rounds)


def photos(folder: Path, rows: int, rounds: int, training_rows: int = 700, test_rows: int = 800) -> Figures:
    paths = np.random.default_rng(0).permutation(sorted(map(str, folder.glob("*/*.jpg"))))
    labels = np.array([Path(path).parent.name for path in paths])
    model = VBClassifier(device="cpu").fit(paths[:training_rows].tolist(), labels[:training_rows])
    new = paths[training_rows:][:test_rows].tolist()
    # The peer gets its images already decoded and normalised.
    encoder = model.module_.encoder
    images = encoder.preprocessing(model._rows(new[:rows]).take(slice(None)))
    backbone = encoder.stem.get_submodule("backbone")

    @torch.no_grad()
    def plain_pass() -> None:
        for batch in images.split(encoder.chunk_rows(images.shape[1:], images.device)):
            backbone(batch)

    return _measured(model, new, labels[training_rows:][:test_rows], rows, plain_pass, rounds)


def _measured(
    model: VBClassifier, x: list[str], y: np.ndarray, rows: int, peer: Callable[[], Any], rounds: int
) -> Figures:
    """The first `rows` are timed. All are scored."""
    stem: Any = model.module_.encoder.stem
    precisions = ["bfloat16", "float32"] if stem.in_bfloat16 else ["float32"]

    def decided(precision: str, inputs: list[str]) -> pd.DataFrame:
        stem.in_bfloat16 = precision == "bfloat16"
        return model.decide(inputs, MAX_ERROR)

    jobs = {precision: partial(decided, precision, x[:rows]) for precision in precisions}
    seconds = cpu_seconds({"peer": peer, **jobs}, rounds)
    figures: Figures = {"rows": rows, "test rows": len(y)}
    figures |= {f"{name} seconds": value for name, value in seconds.items()}
    for precision in precisions:
        answers = decided(precision, x)
        is_right = answers.label == y
        shares = {
            "accuracy": is_right.mean(),
            "coverage": np.mean([label in own for label, own in zip(y, answers["set"], strict=True)]),
            "false alarms": answers.ood.mean(),
            "accepted": answers.accept.mean(),
            "errors": (~is_right[answers.accept]).mean(),
        }
        figures |= {f"{precision} {name}": share for name, share in shares.items()}
    return figures


def main(
    text: Path | None = None, trashnet: Path | None = None, rounds: int = 3, results: Path = RESULTS
) -> None:
    """
    Args:
        text: The folder of CLINC150's files.
        trashnet: A folder with a folder of JPEG files for each class.
        rounds: Interleaved runs of each job.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    jobs: dict[str, Callable[[], Figures]] = {}
    if text:
        jobs["texts"] = partial(texts, text, 1000, rounds)
    if trashnet:
        jobs["photos"] = partial(photos, trashnet, 48, rounds)
    with TemporaryDirectory() as empty_cache:
        os.environ["PYRO_VBC_DATA"] = empty_cache
        print(pd.DataFrame(run_missing(jobs, results)).round(4))
