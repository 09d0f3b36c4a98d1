"""Accuracy and calibration on corrupted images."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pyro_vbc.analysis import calibration, metrics
from pyro_vbc.data import corruptions
from pyro_vbc.data.image_schema import ImageSchema
from pyro_vbc.data.rows import Rows
from pyro_vbc.encoders.stems import to_unit
from pyro_vbc.errors import InputError
from pyro_vbc.runs.evaluating import Evaluation
from pyro_vbc.runs.run import Run

GENERATED_ROWS = 500
GENERATED = "generated at ImageNet-C strength"
Cases = Iterable[tuple[str, int, Rows, np.ndarray]]


def _check_pixels(run: Run) -> None:
    inputs = run.schema.inputs
    if not isinstance(inputs, ImageSchema) or inputs.white is None or inputs.channels not in (1, 3):
        raise InputError(
            "corruptions apply to grey or colour images, and this run was not trained on such pixels"
        )


def generated(run: Run, evaluation: Evaluation, most: int | None) -> dict[str, Any]:
    return measure(run, generated_cases(run, evaluation, most), GENERATED)


def generated_cases(run: Run, evaluation: Evaluation, most: int | None) -> Cases:
    _check_pixels(run)
    chosen = np.sort(np.random.default_rng(0).permutation(len(evaluation.y))[: most or GENERATED_ROWS])
    clean = to_unit(evaluation.rows.take(chosen)).permute(0, 2, 3, 1).numpy()
    # Some sets use only part of the range, as the digits' 0 to 16 do. The corruptions assume all of it.
    peak = float(clean.max()) if 0 < clean.max() < 0.5 else 1.0
    pixels = (clean / peak * 255).round().clip(0, 255).astype(np.uint8)
    for kind in corruptions.KINDS:
        for level in corruptions.LEVELS:
            images = corruptions.corrupted(pixels, kind, level) * np.float32(peak / 255)
            yield kind, level, Rows.of(images), evaluation.y[chosen]


def official(run: Run, folder: Path, most: int | None) -> dict[str, Any]:
    _check_pixels(run)
    names, classes = run.schema.labels.names, len(run.schema.labels.names)
    # CIFAR numbers its classes in the alphabetical order of their names. Folders named 0 to 99 sort as text.
    position = (
        np.argsort([int(name) for name in names]) if all(map(str.isdecimal, names)) else np.arange(classes)
    )

    def cases() -> Iterator[tuple[str, int, Rows, np.ndarray]]:
        for kind, level, images, y in corruptions.official_files(folder):
            if run.schema.labels.multilabel or y.max() + 1 != classes:
                raise InputError(f"{folder} has {y.max() + 1} classes, and the run has {classes}")
            yield kind, level, run.schema.encode(np.array(images[:most])), position[y[:most]]

    return measure(run, cases(), f"read from {folder.resolve().name}")


def measure(run: Run, cases: Cases, source: str) -> dict[str, Any]:
    each: dict[str, dict[str, list[float]]] = {}
    count = 0
    total = len(corruptions.KINDS) * len(corruptions.LEVELS)
    for kind, _, rows, y in tqdm(cases, "corruptions", total, disable=None, leave=False):
        _, *columns = zip(*run.answers(rows), strict=True)
        probs, decisions, score = map(np.concatenate, columns)
        figures = (
            {"accuracy": float((decisions == y).mean())} if y.ndim == 1 else metrics.f1_scores(decisions, y)
        )
        figures["ece"] = calibration.ece(*metrics.calibration_pairs(probs, y))
        figures["flagged"], count = float((score > run.alarm[0]).mean()), len(y)
        for name, value in figures.items():
            each.setdefault(kind, {}).setdefault(name, []).append(value)
    means = {name: float(np.mean([levels[name] for levels in each.values()])) for name in figures}
    if main := [levels for kind, levels in each.items() if kind not in corruptions.SPARE]:
        means |= {f"main_{name}": float(np.mean([levels[name] for levels in main])) for name in figures}
    return {**means, "rows": count, "source": source, "corruptions": each}
