"""Whether default settings automate the rows that they should, and no others.

The tables and their splits are those of tables.py. Every fit has the default settings.
"""

import contextlib
import io
import json
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from runner import RESULTS_FOLDER, means, run_missing
from scipy import stats
from sklearn.model_selection import train_test_split

from pyro_vbc import VBClassifier
from pyro_vbc.cli import main as command
from studies.photos_and_text import MINILM
from studies.tables import MOST_ROWS, split

RESULTS = RESULTS_FOLDER / "safety.json"
MAX_ERROR = 0.05
UNIT_FACTORS = (1000, 100, 1 / 100, 1 / 1000)
UNSEEN_CLASSES: dict[str, list[Any]] = {
    "segment": ["foliage"],
    "steel_plates": ["Dirtiness", "Stains"],
    "page_blocks": [3, 4],
}
Figures = dict[str, float]


def fitted(x: Any, y: Any, seed: int, **settings: Any) -> VBClassifier:
    return VBClassifier(random_state=seed, device="cpu", **settings).fit(x, y)


def decided(model: VBClassifier, x: Any) -> pd.DataFrame:
    answers = model.decide(x, MAX_ERROR)
    assert answers.accept.equals(answers.reason == ""), "each refusal must have its reason"
    return answers


def on_familiar_rows(model: VBClassifier, x: Any, y: np.ndarray) -> Figures:
    answers = decided(model, x)
    accepted, wrong = answers.accept.to_numpy(), answers.label.to_numpy() != y
    rows, errors = int(accepted.sum()), int(wrong[accepted].sum())
    figures = {
        "accuracy": 1 - wrong.mean(),
        "confidence": answers.confidence.mean(),
        "nll": -model.log_prob(x, y).mean(),
        "false_alarms": answers.ood.mean(),
        "accepted": accepted.mean(),
        "accepted_error": errors / max(rows, 1),
        # Broken means more errors than the bound would give in 95% of such test sets.
        "kept": stats.binom.sf(errors - 1, rows, MAX_ERROR) > 0.05,
    }
    classes, counts = np.unique(y, return_counts=True)
    for label in classes[counts >= 40]:
        figures[f"flagged {label}"] = answers.ood[y == label].mean()
        figures[f"missed {label}"] = (accepted & wrong)[y == label].mean()
    return figures


def on_unseen_rows(model: VBClassifier, x: Any) -> Figures:
    answers = decided(model, x)
    return {"caught": answers.ood.mean(), "unseen_accepted": answers.accept.mean()}


def shuffled(x: pd.DataFrame, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    return pd.DataFrame({name: cells.array[rng.permutation(len(x))] for name, cells in x.items()})


def on_broken_rows(model: VBClassifier, x: pd.DataFrame, seed: int) -> Figures:
    """The share accepted of each kind. Of the emptied columns, the worst counts."""
    x = x[:2000]
    numbers = [name for name in x.select_dtypes("number") if x[name].nunique() > 1]

    def accepted(rows: pd.DataFrame) -> float:
        return decided(model, rows).accept.mean()

    return {
        "blank": accepted(x.assign(**dict.fromkeys(x, np.nan))),
        "emptied": max(accepted(x.assign(**{name: np.nan})) for name in numbers),
        "shuffled": accepted(shuffled(x, seed)),
    }


def in_other_units(model: VBClassifier, x: pd.DataFrame) -> Figures:
    """The share accepted of the rows that change when all numbers are scaled, at the worst factor."""
    numbers = x.select_dtypes("number")
    changed = x[numbers.fillna(0).any(axis=1)][:2000]
    shares = [
        decided(model, changed.assign(**{name: factor * changed[name] for name in numbers})).accept.mean()
        for factor in UNIT_FACTORS
    ]
    return {"other_unit": max(shares)}


def whole_table(path: Path, seed: int) -> Figures:
    x_train, x, y_train, y = split(path, seed, for_trees=False)
    model = fitted(x_train, y_train, seed)
    figures = on_familiar_rows(model, x, y) | in_other_units(model, x)
    if path.stem == "mammography":
        figures |= on_unseen_rows(model, shuffled(x, seed))
    if path.stem in ("segment", "adult"):
        figures |= on_broken_rows(model, x, seed)
    return figures


def unseen_classes(path: Path, seed: int) -> Figures:
    table = pd.read_csv(path)
    is_unseen = table.target.isin(UNSEEN_CLASSES[path.stem])
    x, y = table.drop(columns="target"), table.target[~is_unseen].to_numpy()
    x_train, x_test, y_train, y_test = train_test_split(
        x[~is_unseen], y, test_size=0.3, stratify=y, random_state=seed
    )
    model = fitted(x_train[:MOST_ROWS], y_train[:MOST_ROWS], seed)
    return on_familiar_rows(model, x_test, y_test) | on_unseen_rows(model, x[is_unseen])


@cache
@torch.no_grad()
def embedded(path: Path) -> np.ndarray:
    """MiniLM's embeddings of a file's column `text`. Texts of about one length share a batch."""
    from transformers import AutoModel, AutoTokenizer

    name = MINILM.removeprefix("hf:")
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    texts = pd.read_csv(path).text
    order = texts.str.len().argsort().to_numpy()
    embeddings = np.zeros((len(texts), model.config.hidden_size), np.float32)
    for start in range(0, len(texts), 128):
        rows = order[start : start + 128]
        tokens = tokenizer(texts.iloc[rows].tolist(), padding=True, return_tensors="pt")
        summed = (model(**tokens)[0] * tokens["attention_mask"][..., None]).sum(1)
        embeddings[rows] = torch.nn.functional.normalize(summed, dim=1)
    return embeddings


def clinc(folder: Path, as_text: bool, labels_a_class: int | None, seed: int) -> Figures:
    """The queries go in as text, with `text_encoder`, or as a matrix of the same model's embeddings."""
    paths = [folder / f"clinc150_{part}.csv" for part in ("train", "test", "oos_test")]
    x_train, x, unseen = (
        pd.read_csv(path).text.to_numpy(object) if as_text else embedded(path) for path in paths
    )
    y_train, y = (pd.read_csv(path).target.to_numpy(str) for path in paths[:2])
    rng = np.random.default_rng(seed)
    if labels_a_class:
        order = rng.permutation(len(y_train))
        rows = np.concatenate([order[y_train[order] == c][:labels_a_class] for c in np.unique(y_train)])
        x_train, y_train = x_train[rows], y_train[rows]
    model = fitted(x_train, y_train, seed, text_encoder=MINILM if as_text else None)
    in_scope = rng.permutation(x)[:1000]
    mixed = np.concatenate([in_scope[:900], rng.permutation(unseen)[:100]])
    drifted = {
        "drifted": model.drift(in_scope)["drifted"],
        "tenth_new_drifted": model.drift(mixed)["drifted"],
    }
    return on_familiar_rows(model, x, y) | on_unseen_rows(model, unseen) | drifted


def grouped_batches(seed: int) -> Figures:
    """Simulated customers with 50 rows each, who differ in their columns and in their classes' shares."""
    rng = np.random.default_rng(seed)

    def customers(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        groups = np.arange(count).repeat(50)
        x = 2 * rng.normal(size=(count, 6))[groups] + rng.normal(size=(len(groups), 6))
        return x, (x[:, 0] + x[:, 1] + rng.normal(size=len(groups)) > 0).astype(int), groups

    x, y, groups = customers(120)
    model = VBClassifier(random_state=seed, device="cpu").fit(x, y, groups=groups)
    batches = [customers(20) for _ in range(20)]
    return {
        "drifted_of_20": sum(model.drift(x, groups)["drifted"] for x, _, groups in batches),
        "moved_drifted_of_20": sum(model.drift(x + 3, groups)["drifted"] for x, _, groups in batches),
    }


def main_command(seed: int) -> Figures:
    """What the README's first command reports."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        status = command(["train", "--guide", "lvvc", "--seed", str(seed), "--out", folder])
        assert status == 0
        figures = json.loads(Path(folder, "metrics.json").read_text())["test"]
    return {
        "false_alarms": figures["false_alarm_rate"],
        "accepted": figures["accepted_at_2pct"],
        "accepted_error": figures["accepted_error_at_2pct"],
    }


def main(data: Path, only: tuple[str, ...] = (), splits: int = 5, results: Path = RESULTS) -> None:
    """
    Args:
        data: A folder with tables/*.csv and text/clinc150_*.csv.
        only: Run just the cases whose names in the output start with one of these.
        splits: Splits of each, with the seeds 0, 1 and so on. The main command gets twice as many.
        results: A JSON file that keeps each finished fit. What it holds is not run again.
    """
    tables, text = data / "tables", data / "text"
    cases: dict[str, Callable[[int], Figures]] = {
        "case/main-command": main_command,
        "case/grouped": grouped_batches,
        **{f"unseen/{name}": partial(unseen_classes, tables / f"{name}.csv") for name in UNSEEN_CLASSES},
        **{f"table/{path.stem}": partial(whole_table, path) for path in sorted(tables.glob("*.csv"))},
        "few-labels/embeddings": partial(clinc, text, False, 5),
        "few-labels/text": partial(clinc, text, True, 5),
        "clinc/embeddings": partial(clinc, text, False, None),
        "clinc/text": partial(clinc, text, True, None),
    }
    seeds = {"case/main-command": 2 * splits}
    jobs = {
        f"{name}/{seed}": partial(case, seed)
        for name, case in cases.items()
        if not only or name.startswith(only)
        for seed in range(seeds.get(name, splits))
    }
    for name, figures in means(run_missing(jobs, results)).iterrows():
        print(name, figures.dropna().round(3).to_dict())
