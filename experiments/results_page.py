"""Rewrites the tables and pictures of docs/results.md, and the README's table, from experiments/results/."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from pyro_vbc.baselines.figures import Found, figure2, figure3, figure4

ROOT = Path(__file__).resolve().parents[1]
PAPER = {
    **{"ce": 91.68, "sphereface": 91.68, "rbf": 91.28, "focal": 91.44, "anchor": 90.86, "opl": 91.88},
    **{"lvvc-free": 91.73, "lvvc": 91.81, "fvvc-free": 91.65, "fvvc": 91.86},
}
"""Table 1 of "Variational Bayes Classifier": top-1 on CIFAR-10 with ResNet-20."""
UNCERTAINTY = (
    "ce-raw",
    "ce",
    "ll-dropout",
    "laplace",
    "vbll",
    "fvvc",
    "lvvc",
    "best",
    "mc-dropout",
    "ensemble",
)
SETTINGS = ("lvvc", "lvvc-kl0", "lvvc-kl1", "lvvc-learnt-scale", "lvvc-paper-objective", "lvvc-literal")
Row = list[str]


def read(study: str) -> dict[str, Any]:
    return json.loads((ROOT / "experiments" / "results" / f"{study}.json").read_text())


def cell(figures: dict[str, Any], name: str, spread: bool = True) -> str:
    """Accuracies in percent."""
    factor, places = (100, 2) if "accuracy" in name else (1, 3)
    deviation = figures["spread"][name] if spread else None
    text = f"{figures['mean'][name] * factor:.{places}f}"
    return text if deviation is None else f"{text} ± {deviation * factor:.{places}f}"


def markdown(head: Row, rows: list[Row]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def table(found: Found, methods: tuple[str, ...], columns: dict[str, str], spread: bool = True) -> str:
    rows = [[f"`{m}`", *(cell(found[m], name, spread) for name in columns.values())] for m in methods]
    return markdown(["Method", *columns], rows)


def best_score(figures: dict[str, Any], data: str) -> str:
    name = max((n for n in figures["mean"] if n.startswith(f"{data} ")), key=figures["mean"].get)
    return f"{cell(figures, name, spread=False)} (`{name.split()[1]}`)"


def label_sets(data: str) -> str:
    runs: dict[str, list[list[float]]] = {}
    for key, one in read("multilabel").items():
        if key.startswith(f"{data}/"):
            percents = [100 * one[name] for name in ("p_at_1", "p_at_5", "micro_f1", "macro_f1")]
            runs.setdefault(key.split("/")[1], []).append([*percents, one["joint_nll"]])
    rows = [
        [f"`{method}`", *(f"{np.mean(v):.2f} ± {np.std(v, ddof=1):.2f}" for v in zip(*seeds, strict=True))]
        for method, seeds in runs.items()
    ]
    return markdown(["Method", "P@1", "P@5", "micro-F1", "macro-F1", "Joint NLL"], rows)


def tables() -> dict[str, str]:
    fashion, held_out, cifar = read("fashion"), read("held-out"), read("cifar10")
    clean = {"Top-1": "accuracy", "NLL": "nll", "ECE": "ece"}
    shifted = {"Shifted top-1": "shift accuracy", "Shifted ECE": "shift ece"}
    main = {"Shifted top-1": "shift main_accuracy", "Shifted ECE": "shift main_ece"}
    losses = [
        [f"`{m}`", *(cell(fashion[m], name) for name in ("accuracy", "top5_accuracy", "nll")), f"{top1:.2f}"]
        for m, top1 in PAPER.items()
    ]
    detection = [
        [f"`{m}`", cell(one, "mnist entropy"), cell(one, "mnist default"), best_score(one, "mnist")]
        for m, one in fashion.items()
    ]
    far = {f"{data}: {score}": f"{data.lower().replace('-', '')} {score}"
           for data in ("CIFAR-100", "MNIST") for score in ("entropy", "default")}  # fmt: skip
    contest = ("ce", "lvvc", "best", "ensemble")
    return {
        "headline": table(fashion, contest, clean | main | {"OOD AUROC": "mnist default"}, spread=False),
        "losses": markdown(["Method", "Top-1", "Top-5", "NLL", "Paper's top-1 (CIFAR-10)"], losses),
        "calibration": table(fashion, UNCERTAINTY, clean | shifted),
        "detection": markdown(
            ["Method", "By entropy", "By our default score", "By its best score"], detection
        ),
        "settings": table(fashion, SETTINGS, clean | {"Raw ECE": "raw_ece"} | shifted),
        "cifar10": table(cifar, tuple(cifar), clean | main),
        "cifar10-ood": table(cifar, tuple(cifar), far),
        "main-shift": table(fashion, contest, main),
        "held-out": table(
            held_out, contest, {"By entropy": "held-out entropy", "By our default score": "held-out default"}
        ),
        "delicious": label_sets("delicious"),
        "bibtex": label_sets("bibtex"),
    }


def filled(page: str, made: dict[str, str]) -> str:
    """A table stands between <!-- its name --> and <!-- end -->."""
    pattern = r"<!-- ([\w-]+) -->\n.*?<!-- end -->"
    return re.sub(pattern, lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", page, flags=re.DOTALL)


def main() -> None:
    made, fashion, cifar = tables(), read("fashion"), read("cifar10")
    for page in (ROOT / "README.md", ROOT / "docs" / "results.md"):
        page.write_text(filled(page.read_text("utf-8"), made), "utf-8")
    shown = ("ce", "ll-dropout", "fvvc", "lvvc", "best", "mc-dropout", "ensemble")
    pictures = {
        "shift": figure2({method: fashion[method] for method in shown}),
        "ood-cifar100": figure3(cifar, "cifar100"),
        "ood-mnist": figure3(cifar, "mnist"),
        "angles": figure4(read("mnist")),
    }
    for name, figure in pictures.items():
        figure.savefig(ROOT / "docs" / "figures" / f"{name}.png", dpi=90)


if __name__ == "__main__":
    main()
