"""Starting from the classes' names, with no label or with few, on CLINC150 and on TrashNet.

The backbones' features are cached, so only the first case pays for them. The peers get the same features.
SetFit needs the `peers` extra.
"""

import time
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from runner import RESULTS_FOLDER, means, run_missing
from sklearn.linear_model import LogisticRegression

from pyro_vbc import VBClassifier
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.features.backbones import with_default_backbones
from pyro_vbc.features.names import as_words, named_rows
from pyro_vbc.features.unlabelled import featurizer_for
from pyro_vbc.settings.config import checked_config
from studies.few_labels import Part, few_a_class, scores, take
from studies.photos_and_text import MINILM, with_empty_cache

RESULTS = RESULTS_FOLDER / "names.json"
LABELS_A_CLASS = {"even": (0, 1, 5, 10, 25, 100), "skewed": (0, 5), "trashnet": (0, 5)}


def labelled(train: Part) -> Part:
    return take(train, np.flatnonzero(pd.notna(train[1])))


def ours(case: str, source: Path, labels: int, how: str, part: int, seed: int) -> dict[str, float]:
    """`how` says what the fit gets beside its labels. `part` is 1 for validation rows, 2 for test rows."""
    parts = few_a_class(case, source, seed, labels)
    train, test = parts[0] if "pool" in how else labelled(parts[0]), parts[part]
    classes = np.unique(test[1])
    if "codes" in how:
        codes = {name: f"Q{number}" for number, name in enumerate(classes)}
        train, test = ((x, np.array([codes.get(name) for name in y], object)) for x, y in (train, test))
        classes = np.array(list(codes.values()))
    is_declared = "names" in how or "codes" in how
    start = time.process_time()
    model = VBClassifier(classes=classes if is_declared else None, random_state=seed, device="cpu").fit(
        *train
    )
    return {"seconds": time.process_time() - start} | scores(model, test)


@cache
def features(case: str, source: Path, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """The backbone's own features of the training, validation and test rows, and of the names."""
    parts = few_a_class(case, source, seed, 0)
    classes = np.unique(parts[2][1]).tolist()
    inputs = [as_inputs(part[0]) for part in parts]
    config = with_default_backbones(checked_config({"classes": classes, "device": "cpu"}), inputs[0])
    featurizer = featurizer_for(inputs[0], config)
    scaling: Any = featurizer.stem.scaling
    scaling.centre.zero_()
    scaling.gain.fill_(1)
    names = named_rows(featurizer, config, classes)
    assert names is not None
    *of_parts, of_names = (
        rows.fetch(slice(None))
        for rows in (*(featurizer.features(featurizer.schema.encode(part)) for part in inputs), names.rows)
    )
    return [x / np.linalg.norm(x, axis=1, keepdims=True) for x in of_parts], of_names


def peers(case: str, source: Path, labels: int, seed: int) -> dict[str, float]:
    """Logistic regression gets its best setting on validation rows that ours never sees."""
    (_, y), (_, y_validation), (_, y_test) = few_a_class(case, source, seed, labels)
    (x, x_validation, x_test), names = features(case, source, seed)
    found = {"cosine": np.mean(np.unique(y_test)[(x_test @ names.T).argmax(1)] == y_test)}
    if labels:
        known = pd.notna(y)
        found["linear"] = best_linear((x[known], y[known]), (x_validation, y_validation), (x_test, y_test))
    return found


def best_linear(train: Any, validation: Any, test: Any) -> float:
    """The test accuracy of logistic regression, with the penalty that is best on the validation rows."""
    models = [LogisticRegression(C=c, max_iter=300).fit(*train) for c in (1, 10, 100, 1000)]
    return max(models, key=lambda model: model.score(*validation)).score(*test)


def ours_from_nothing(data: Path, seed: int) -> dict[str, float]:
    """For `with_empty_cache`, so that the time includes the backbone's pass over the whole pool."""
    torch.set_num_threads(1)
    return ours("even", data, 5, "names, pool", 2, seed)


def setfit(data: Path, seed: int) -> dict[str, float]:
    """Its paper's recipe: one epoch over 20 pairs of each kind for each row. The names are rows too.

    It trains in bfloat16, which is faster. Its head is then tuned like the other linear peers, untimed.
    """
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    train, validation, test = few_a_class("even", data, seed)
    texts, y = labelled(train)
    classes = np.unique(y)
    texts, y = [*texts, *map(as_words, classes)], np.append(y, classes)
    start = time.process_time()
    model = SetFitModel.from_pretrained(MINILM.removeprefix("hf:"), device="cpu")
    with TemporaryDirectory() as folder, torch.autocast("cpu", cache_enabled=False):
        arguments = TrainingArguments(
            folder,
            num_iterations=20,
            seed=seed,
            save_strategy="no",
            report_to="none",
            show_progress_bar=False,
        )
        Trainer(model, arguments, Dataset.from_dict({"text": texts, "label": pd.factorize(y)[0]})).train()
    seconds = time.process_time() - start
    parts = [(model.encode(x), labels) for x, labels in ((texts, y), validation, test)]
    return {"seconds": seconds, "accuracy": best_linear(*parts)}


def main(
    data: Path,
    trashnet: Path | None = None,
    seeds: int = 3,
    only: tuple[str, ...] = (),
    validation: bool = False,
    results: Path = RESULTS,
) -> None:
    """
    Args:
        data: The folder that holds text/.
        trashnet: TrashNet's class folders.
        seeds: Runs of each method, with the seeds 0, 1 and so on.
        only: Run just the cases whose names start with one of these.
        validation: Measure on the validation rows, on which settings are chosen. Give other --results too.
        results: A JSON file that keeps each finished case. What it holds is not run again.
    """
    sources = {"even": data, "skewed": data} | ({"trashnet": trashnet} if trashnet else {})
    jobs = {}
    for seed in range(seeds):
        for case, source in sources.items():
            for labels in LABELS_A_CLASS[case]:
                hows = {0: ["names, pool"], 100: ["labels alone"]}.get(labels, ["names", "names, pool"])
                if (case, labels) == ("even", 5):
                    hows += ["pool", "codes, pool"]
                for how in hows:
                    job = partial(ours, case, source, labels, how, 1 if validation else 2, seed)
                    jobs[f"{case} {labels}/{how}/{seed}"] = job
                jobs[f"{case} {labels}/peers/{seed}"] = partial(peers, case, source, labels, seed)
        jobs[f"timed/ours/{seed}"] = partial(with_empty_cache, partial(ours_from_nothing, data), seed)
        jobs[f"timed/setfit/{seed}"] = partial(setfit, data, seed)
    chosen = {name: job for name, job in jobs.items() if name.startswith(only or "")}
    print(means(run_missing(chosen, results)).round(4).to_string())
