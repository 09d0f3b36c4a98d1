"""The tables and figures of "Variational Bayes Classifier", at full size. They want a GPU and days of it.

The paper's appendices are not available, so the recipes are those of its released configs.
"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import tyro
from baselines.comparison import Comparison, compare, markdown
from baselines.figures import accuracy_curves, figure2, figure3, figure4
from baselines.methods import LITERAL

from pyro_vbc.cli import guarded
from pyro_vbc.data.readers.named import cache_folder
from pyro_vbc.errors import InputError
from pyro_vbc.utils.files import to_json, write_whole

Preset = Literal["table1", "figure2", "figure3", "figure4"]

OURS = ("lvvc-free", "lvvc", "fvvc-free", "fvvc")
LOSSES = ("ce", "sphereface", "rbf", "focal", "anchor", "opl", *OURS)
UNCERTAINTY = ("ce-raw", "ce", "ll-dropout-raw", "fvvc-raw", "mc-dropout-raw", "ensemble-raw")
"""In the paper, temperature scaling is a method of its own. No other method is scaled."""
CIFAR = Comparison(
    epochs=160, batch_size=128, optimizer="sgd", learning_rate=0.1, weight_decay=1e-4, lr_drops=(0.5, 0.75),
    augment="crop-flip", num_particles=10, ensemble_size=10, seeds=1,
)  # fmt: skip
IMAGENET = replace(
    CIFAR, data="imagenet", encoder="resnet34", epochs=120, batch_size=256, lr_drops=(0.25, 0.5, 0.75),
    augment="resized-crop", num_particles=100, methods=("ce", *OURS),
)  # fmt: skip


def comparisons(preset: Preset) -> list[Comparison]:
    def cifar(classes: int, depth: int, **more: Any) -> Comparison:
        return replace(CIFAR, data=f"cifar{classes}", encoder=f"resnet{depth}", **more)

    if preset == "table1":
        cells = ((10, 20), (10, 110), (100, 56), (100, 110))
        return [*(cifar(*cell, methods=LOSSES, seeds=5) for cell in cells), IMAGENET]
    if preset == "figure2":
        return [
            cifar(classes, depth, methods=UNCERTAINTY, corruptions_dir=cache_folder() / f"CIFAR-{classes}-C")
            for classes, depth in ((100, 56), (10, 20))
        ]
    if preset == "figure3":
        return [cifar(*cell, methods=UNCERTAINTY, ood=("svhn",)) for cell in ((10, 20), (100, 56))]
    return [replace(CIFAR, data="mnist", encoder="resnet20", augment="none", methods=("ce", *OURS))]


def main(
    preset: tyro.conf.Positional[Preset],
    out: Path = Path("runs/paper"),
    only: str = "",
    epochs: int | None = None,
    seeds: int | None = None,
    methods: tuple[str, ...] = (),
    literal: bool = False,
    local: dict[str, str] | None = None,
) -> None:
    """Reproduces a table or a figure of "Variational Bayes Classifier".

    Args:
        preset: What to make.
        out: Gets a table, a JSON file and a picture for each part, and keeps the checkpoints.
        only: Run only this part, such as cifar10-resnet20.
        epochs: Shortens the schedule.
        seeds: Runs of each method.
        methods: In place of the paper's.
        literal: Train our methods by the paper's objective to the letter, and not by our defaults.
        local: Pairs of a data set's name and a local copy of that name, to read in its place.
    """
    changes: dict[str, Any] = {"epochs": epochs, "seeds": seeds, "methods": methods, "out": out}
    if literal:
        changes |= LITERAL
    parts = {f"{asked.data}-{asked.encoder}": asked for asked in comparisons(preset)}
    if only and only not in parts:
        raise InputError(f"{preset} has no part {only!r}: choose from {', '.join(parts)}")
    for part in [only] if only else parts:
        asked = replace(parts[part], **{name: value for name, value in changes.items() if value})
        found = compare(asked.with_local_data(local or {}))
        stem = out / f"{preset}-{part}{'-literal' * literal}"
        write_whole(stem.with_suffix(".json"), to_json(found).encode())
        write_whole(stem.with_suffix(".md"), f"{markdown(found)}\n".encode())
        draw = {"table1": accuracy_curves, "figure2": figure2, "figure3": figure3, "figure4": figure4}[preset]
        draw(found).savefig(stem.with_suffix(".png"), dpi=130)
        print(f"## {stem}\n\n{markdown(found)}\n", flush=True)


if __name__ == "__main__":
    sys.exit(guarded(lambda: tyro.cli(main)))
