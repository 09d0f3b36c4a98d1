"""Accuracy and calibration on corrupted images."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from pyro_vbc.data.images.schema import ImageSchema
from pyro_vbc.data.rows import Rows
from pyro_vbc.encoders.stems import to_unit
from pyro_vbc.errors import InputError
from pyro_vbc.evaluation import corruptions
from pyro_vbc.evaluation.measure import Evaluation
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.stats import calibration

GENERATED_ROWS = 500
GENERATED = "generated at ImageNet-C strength"
Cases = Iterable[tuple[str, int, Rows, np.ndarray]]


def _check_pixels(predictor: Predictor) -> None:
    inputs = predictor.schema
    if not isinstance(inputs, ImageSchema) or inputs.white is None or inputs.channels not in (1, 3):
        raise InputError(
            "corruptions apply to grey or colour images, and this run was not trained on such pixels"
        )


def generated(predictor: Predictor, evaluation: Evaluation, most: int | None) -> dict[str, Any]:
    return measure(predictor, generated_cases(predictor, evaluation, most), GENERATED)


def generated_cases(predictor: Predictor, evaluation: Evaluation, most: int | None) -> Cases:
    _check_pixels(predictor)
    chosen = np.sort(np.random.default_rng(0).permutation(len(evaluation.y))[: most or GENERATED_ROWS])
    clean = to_unit(evaluation.rows.take(chosen)).permute(0, 2, 3, 1).numpy()
    # Some sets use only part of the range, as the digits' 0 to 16 do. The corruptions assume all of it.
    peak = float(clean.max()) if 0 < clean.max() < 0.5 else 1.0
    pixels = (clean / peak * 255).round().clip(0, 255).astype(np.uint8)
    for kind in corruptions.KINDS:
        for level in corruptions.LEVELS:
            images = corruptions.corrupted(pixels, kind, level) * np.float32(peak / 255)
            yield kind, level, Rows.of(images), evaluation.y[chosen]


def official(predictor: Predictor, folder: Path, most: int | None) -> dict[str, Any]:
    _check_pixels(predictor)
    names, classes = predictor.task.names, len(predictor.task.names)
    # CIFAR numbers its classes in the alphabetical order of their names. Folders named 0 to 99 sort as text.
    position = (
        np.argsort([int(name) for name in names]) if all(map(str.isdecimal, names)) else np.arange(classes)
    )

    def cases() -> Iterator[tuple[str, int, Rows, np.ndarray]]:
        for kind, level, images, y in corruptions.official_files(folder):
            if predictor.plan.layers or y.max() + 1 != classes:
                raise InputError(f"{folder} has {y.max() + 1} classes, and the run has {classes}")
            yield kind, level, predictor.schema.encode(np.array(images[:most])), position[y[:most]]

    return measure(predictor, cases(), f"read from {folder.resolve().name}")


def measure(predictor: Predictor, cases: Cases, source: str) -> dict[str, Any]:
    each: dict[str, dict[str, list[float]]] = {}
    count = 0
    total = len(corruptions.KINDS) * len(corruptions.LEVELS)
    for kind, _, rows, y in tqdm(cases, "corruptions", total, disable=None, leave=False):
        probs, decisions, flagged = predictor.outputs(rows, "probs", "decisions", "ood", predictive=True)
        figures = predictor.task.decision_metrics(decisions, y)
        figures["ece"] = calibration.ece(*predictor.task.calibration_pairs(probs, y))
        figures["flagged"], count = float(flagged.mean()), len(y)
        for name, value in figures.items():
            each.setdefault(kind, {}).setdefault(name, []).append(value)
    means = {name: float(np.mean([levels[name] for levels in each.values()])) for name in figures}
    if main := [levels for kind, levels in each.items() if kind not in corruptions.SPARE]:
        means |= {f"main_{name}": float(np.mean([levels[name] for levels in main])) for name in figures}
    return {**means, "rows": count, "source": source, "corruptions": each}
