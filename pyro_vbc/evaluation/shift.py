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
"""For each corruption and level: the corruption's name, the level, the corrupted rows and their labels."""


def _check_pixels(predictor: Predictor) -> None:
    schema = predictor.schema
    if not isinstance(schema, ImageSchema) or schema.white is None or schema.channels not in (1, 3):
        raise InputError(
            "corruptions apply to grey or colour images, and this run was not trained on such pixels"
        )


def generated(predictor: Predictor, evaluation: Evaluation, max_rows: int | None) -> dict[str, Any]:
    """Corrupts up to `max_rows` of the evaluated images in every way, and measures the predictor on them."""
    return measure(predictor, generated_cases(predictor, evaluation, max_rows), GENERATED)


def generated_cases(predictor: Predictor, evaluation: Evaluation, max_rows: int | None) -> Cases:
    _check_pixels(predictor)
    chosen = np.sort(np.random.default_rng(0).permutation(len(evaluation.y))[: max_rows or GENERATED_ROWS])
    clean = to_unit(evaluation.rows.take(chosen)).permute(0, 2, 3, 1).numpy()
    # Some sets use only part of the range, as the digits' 0 to 16 do. The corruptions assume all of it.
    peak = float(clean.max()) if 0 < clean.max() < 0.5 else 1.0
    pixels = (clean / peak * 255).round().clip(0, 255).astype(np.uint8)
    for kind in corruptions.KINDS:
        for level in corruptions.LEVELS:
            images = corruptions.corrupted(pixels, kind, level) * np.float32(peak / 255)
            yield kind, level, Rows.of(images), evaluation.y[chosen]


def official(predictor: Predictor, folder: Path, max_rows: int | None) -> dict[str, Any]:
    """Measures the predictor on the files of CIFAR-10-C or CIFAR-100-C in `folder`."""
    _check_pixels(predictor)
    names = predictor.task.names
    classes = len(names)
    # CIFAR numbers its classes in the alphabetical order of their names. Folders named 0 to 99 sort as text.
    if all(map(str.isdecimal, names)):
        position = np.argsort([int(name) for name in names])
    else:
        position = np.arange(classes)

    def cases() -> Iterator[tuple[str, int, Rows, np.ndarray]]:
        for kind, level, images, y in corruptions.official_files(folder):
            if predictor.plan.layers or y.max() + 1 != classes:
                raise InputError(f"{folder} has {y.max() + 1} classes, and the run has {classes}")
            yield kind, level, predictor.schema.encode(np.array(images[:max_rows])), position[y[:max_rows]]

    return measure(predictor, cases(), f"read from {folder.resolve().name}")


def measure(predictor: Predictor, cases: Cases, source: str) -> dict[str, Any]:
    """Each figure's mean over all cases, and under "corruptions" its value at each level of each corruption.

    The means whose names start with "main_" leave out the `SPARE` corruptions.
    """
    by_corruption: dict[str, dict[str, list[float]]] = {}
    num_rows = 0
    total = len(corruptions.KINDS) * len(corruptions.LEVELS)
    for kind, _, rows, y in tqdm(cases, "corruptions", total, disable=None, leave=False):
        probs, decisions, flagged = predictor.outputs(
            rows, lambda batch: [batch.probs, batch.decisions, batch.ood], predictive=True
        )
        figures = predictor.task.decision_metrics(decisions, y)
        figures["ece"] = calibration.ece(*predictor.task.calibration_pairs(probs, y))
        figures["flagged"] = float(flagged.mean())
        num_rows = len(y)
        for name, value in figures.items():
            by_corruption.setdefault(kind, {}).setdefault(name, []).append(value)
    means = {name: float(np.mean([levels[name] for levels in by_corruption.values()])) for name in figures}
    main = [levels for kind, levels in by_corruption.items() if kind not in corruptions.SPARE]
    if main:
        means |= {f"main_{name}": float(np.mean([levels[name] for levels in main])) for name in figures}
    return {**means, "rows": num_rows, "source": source, "corruptions": by_corruption}
