"""Chooses the weights of the OOD score's parts for a kind of encoder.

Each case trains without some of the training classes. Their rows are the near unfamiliar rows, and rows of
another data set are the far ones. No class or data set that is reported as unfamiliar takes part.
The scores here lack the classes' offsets.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from runner import RESULTS_FOLDER, run_missing
from scipy.stats import rankdata

from pyro_vbc import VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.predictor.posthoc.ood import PARTS, USUAL_WEIGHTS, beyond_tail

RESULTS = RESULTS_FOLDER / "ood-weights.json"
Kind = Literal["cnn", "colour", "frozen", "sentences", "n-grams"]
_CANDIDATES = np.array([row for row in product((1 / 16, 1 / 4, 1 / 2, 1), repeat=len(PARTS)) if 1 in row])
"""No weight is 0, so that every part can still stop a row that lies very far out."""
_TAILS = (1.0, 0.2, 0.05)
_FAR_ENOUGH = 0.98
_FAR_SLACK = 0.02
"""The weights must find the far rows with that mean AUROC, or to within this of the usual weights'."""
_MEASURED_ROWS = 1500


class Case(NamedTuple):
    settings: dict[str, Any]
    x: np.ndarray
    y: np.ndarray
    """In random order."""
    left_out: Any
    training_rows: int
    far: np.ndarray


def _shuffled(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.default_rng(0).permutation(len(y))
    return np.asarray(x)[order], np.asarray(y)[order]


def _files(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    files = sorted(folder.glob("*/*"))
    return _shuffled([str(file) for file in files], [file.parent.name for file in files])


def _fashion() -> tuple[np.ndarray, np.ndarray]:
    train, _ = read_for_training("fashion-mnist", ReadOptions())
    return _shuffled(np.asarray(train.inputs).reshape(-1, 28, 28), np.asarray(train.labels).astype(int))


def _resized(images: Iterator[Image.Image], mode: str, size: tuple[int, int]) -> np.ndarray:
    return np.stack([np.asarray(image.convert(mode).resize(size)) for image in images])


def _cnn(cifar10: Path) -> Iterator[Case]:
    """Fashion-MNIST, without the classes 7 to 9, which are reported."""
    x, y = _fashion()
    far = _resized(map(Image.open, _files(cifar10 / "train")[0][:500]), "L", (28, 28))
    for left_out in ((0, 1), (2, 5), (3, 4), (5, 6)):
        yield Case({"encoder": "cnn", "epochs": 2}, x[y < 7], y[y < 7], left_out, 15_000, far)


def _colour(cifar10: Path) -> Iterator[Case]:
    files, y = _files(cifar10 / "train")
    x = _resized(map(Image.open, files[:30_000]), "RGB", (32, 32))
    far = _resized(map(Image.fromarray, _fashion()[0][:500]), "RGB", (32, 32))
    for encoder, epochs, left_out in (("resnet20", 10, (1, 2, 5)), ("fast-cnn", 6, (0, 4, 6))):
        settings = {"encoder": encoder, "epochs": epochs, "precision": "bfloat16"}
        yield Case(settings, x, y[: len(x)], np.unique(y)[list(left_out)], 15_000, far)


def _frozen(trashnet: Path, cifar10: Path) -> Iterator[Case]:
    """TrashNet, without the class `trash`, which is reported."""
    x, y = _files(trashnet)
    x, y = x[y != "trash"][:1000], y[y != "trash"][:1000]
    for left_out in np.unique(y):
        yield Case({}, x, y, [left_out], 400, _files(cifar10 / "train")[0][:50])


def _text(settings: dict[str, Any], folder: Path) -> Iterator[Case]:
    table = pd.read_csv(folder / "clinc150_train.csv")
    x, y = _shuffled(table.text, table.target)
    far = pd.read_csv(folder / "sms_spam.csv").text.to_numpy()[:500]
    # The study `batches` reports every fifth intent.
    for first in (1, 2):
        yield Case(settings, x, y, np.unique(y)[first::5], 8000, far)


def _surprises(model: VBClassifier, x: np.ndarray) -> np.ndarray:
    """[N, parts], each with the weight 1."""
    fitted = model._predictor
    rows = fitted.featurizer.backbone_features(model._rows(_as_input(x)))
    detector = fitted.steps.ood
    detector.weigh(dict.fromkeys(PARTS, 1.0))
    parts = torch.from_numpy(fitted.outputs(rows, lambda batch: [detector.parts(batch)])[0])
    unsurprising = detector.quantiles[:, 0]
    alone = torch.eye(len(PARTS), dtype=torch.bool)
    return np.stack([detector.total_surprise(parts.where(part, unsurprising)) for part in alone], 1)


def _as_input(x: np.ndarray) -> Any:
    return x.tolist() if x.ndim == 1 else x


def _aurocs(familiar: np.ndarray, unfamiliar: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """One for each row of the weights."""
    ranks = rankdata(weights @ np.concatenate([unfamiliar, familiar]).T, axis=1)
    return (ranks[:, : len(unfamiliar)].mean(1) - (len(unfamiliar) + 1) / 2) / len(familiar)


def _measured(case: Case, path: Path) -> list[np.ndarray]:
    """The surprises of the familiar rows, the near ones and the far ones. The file keeps them."""
    if not path.exists():
        is_left_out = np.isin(case.y, case.left_out)
        train, familiar = np.split(np.flatnonzero(~is_left_out), [case.training_rows])
        model = VBClassifier(device="cpu", **case.settings).fit(_as_input(case.x[train]), case.y[train])
        sets = (case.x[familiar], case.x[is_left_out], case.far)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *(_surprises(model, x[:_MEASURED_ROWS]) for x in sets))
    return list(np.load(path).values())


def _near_and_far(surprises: list[np.ndarray], weights: np.ndarray, tail: float) -> list[np.ndarray]:
    familiar, *others = (beyond_tail(torch.from_numpy(own), tail).numpy() for own in surprises)
    return [_aurocs(familiar, unfamiliar, weights) for unfamiliar in others]


def chosen(cases: Callable[[], Iterator[Case]], folder: Path) -> dict[str, float]:
    """The best weights. Beside their mean AUROCs stand those of the usual weights and of entropy alone."""
    measured = [_measured(case, folder / f"{number}.npz") for number, case in enumerate(cases())]
    weights = np.vstack([list(USUAL_WEIGHTS.values()), np.eye(len(PARTS))[0], _CANDIDATES])
    by_tail = [np.mean([_near_and_far(own, weights, tail) for own in measured], 0) for tail in _TAILS]
    near, far = np.stack(by_tail, 1)  # each is [tails, weights]
    is_allowed = (far >= min(_FAR_ENOUGH, far[0, 0] - _FAR_SLACK)) & (weights > 0).all(1)
    best = np.unravel_index(np.where(is_allowed, near, 0).argmax(), near.shape)
    figures = dict(zip(PARTS, weights[best[1]], strict=True)) | {"tail": _TAILS[best[0]]}
    for name, index in {"chosen": best, "usual": (0, 0), "by entropy": (0, 1)}.items():
        figures |= {f"near, {name}": near[index], f"far, {name}": far[index]}
    return figures


def main(
    cifar10: Path,
    trashnet: Path,
    text: Path,
    kinds: tuple[Kind, ...] = ("cnn", "colour", "frozen", "sentences", "n-grams"),
    out: Path = Path("runs/ood-weights"),
    results: Path = RESULTS,
) -> None:
    """
    Args:
        cifar10: A folder whose train/ holds a folder of images for each class.
        trashnet: TrashNet's folder.
        text: The folder of clinc150_train.csv and sms_spam.csv.
        kinds: Which to run.
        out: Keeps each case's surprises.
        results: A JSON file that keeps each finished run. What it holds is not run again.
    """
    cases = {
        "cnn": partial(_cnn, cifar10),
        "colour": partial(_colour, cifar10),
        "frozen": partial(_frozen, trashnet, cifar10),
        "sentences": partial(_text, {}, text),
        "n-grams": partial(_text, {"encoder": "text"}, text),
    }
    jobs = {str(kind): partial(chosen, cases[kind], out / kind) for kind in kinds}
    print(pd.DataFrame(run_missing(jobs, results)).round(3))
