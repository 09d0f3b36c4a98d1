"""ADIOS's comparison: a plain MLP, the chain without the latent, and our model with and without the chain.

All methods share the encoder, the calibration and the choice of thresholds. "ours", "ours-all-rows" and
"no-latent" have the default members and layers; the others are the paper's single networks.
"""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from baselines.point import cross_entropy_settings
from runner import write_runs
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsRestClassifier

from pyro_vbc import VBClassifier
from pyro_vbc.data.examples import Examples, ReadOptions, Table
from pyro_vbc.data.readers.sources import read_for_training
from pyro_vbc.likelihoods.partition import markov_blanket_order
from pyro_vbc.stats.metrics import label_set_metrics

_PAPER: dict[str, Any] = {"members": 1, "encoder": "mlp", "label_layers": 2}
METHODS: dict[str, dict[str, Any]] = {
    "mlp": _PAPER | cross_entropy_settings() | {"label_layers": 1},
    # The plain MLP's own best settings on Delicious's validation rows.
    "mlp-tuned": _PAPER
    | cross_entropy_settings()
    | {"label_layers": 1, "epochs": 30, "dropout": 0.5, "input_dropout": 0.2},
    "adios-random": _PAPER | cross_entropy_settings(num_draws=128) | {"partition": "random"},
    "adios-learnt": _PAPER | cross_entropy_settings(num_draws=128),
    "ours-independent": _PAPER | {"label_layers": 1},
    "no-latent": cross_entropy_settings(num_draws=128),
    "ours": {},
    "ours-all-rows": {"conformal_size": 0},
}
SHOWN = ("p_at_1", "p_at_5", "micro_f1", "macro_f1", "joint_nll")


def measure(
    method: str, seed: int, train: Examples, test: Examples, evidence: tuple[str, ...] = ()
) -> dict[str, float]:
    assert isinstance(train.inputs, Table) and isinstance(test.inputs, Table) and test.labels is not None
    x_train, x_test, y = train.inputs.frame, test.inputs.frame, test.labels.astype(float)
    start, extra = time.perf_counter(), {}
    if method == "logistic":
        # Our own preprocessing, so that categories and scales are read alike.
        reader = VBClassifier(encoder="mlp", members=1, epochs=1).fit(x_train, train.labels)._predictor
        rows = (reader.schema.encode(part.inputs) for part in (train, test))
        seen, unseen = (reader.network.encoder.stem(part.take(slice(None))).numpy() for part in rows)
        probs = (
            OneVsRestClassifier(LogisticRegression(max_iter=1000))
            .fit(seen, train.labels)
            .predict_proba(unseen)
        )
        decisions, log_prob = probs > 0.5, np.log(np.where(y == 1, probs, 1 - probs).clip(1e-12)).sum(1)
    else:
        model = VBClassifier(random_state=seed, **METHODS[method]).fit(x_train, train.labels)
        probs, decisions = model._predictor.outputs(
            model._rows(x_test), lambda batch: [batch.probs, batch.decisions], ood=False
        )
        log_prob = model.log_prob(x_test, y)
        if model.conformal_size != 0:
            sets, flags = model.predict_set(x_test), model.ood_score(x_test) > model.ood_threshold_
            extra = {"coverage_90": (sets >= y).all(1).mean().round(5), "false_alarms": flags.mean().round(5)}
        if evidence:
            known, other = (list(train.label_names or ()).index(name) for name in evidence)
            given = model.predict_proba(x_test, known={known: 1})
            extra |= {
                "before": round(float(probs[:, other].mean()), 5),
                "after": round(float(given[:, other].mean()), 5),
            }
    figures = label_set_metrics(probs, decisions, y) | {"joint_nll": -float(log_prob.mean())}
    return (
        {name: round(figures[name], 5) for name in SHOWN}
        | extra
        | {"seconds": round(time.perf_counter() - start)}
    )


def main(
    data: str,
    methods: tuple[str, ...] = tuple(METHODS),
    seeds: int = 3,
    results: Path | None = None,
    reference_order: Path | None = None,
    evidence: tuple[str, ...] = (),
) -> None:
    """
    Args:
        data: A folder with <set>-train.arff and <set>-test.arff.
        methods: Any of the defaults, and "logistic" for one logistic regression a label.
        seeds: Runs of each method.
        results: A JSON file that keeps each finished run. What it holds is not run again.
        reference_order: A file of labels, one a line, to correlate with the learnt order.
        evidence: Two labels. Records the second's mean probability before and after the first is known.
    """
    train, test = read_for_training(data, ReadOptions())
    assert test is not None and train.labels is not None and train.label_names is not None

    def finished() -> dict[str, dict[str, float]]:
        return json.loads(results.read_text()) if results and results.exists() else {}

    def kept(runs: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
        if results:
            write_runs(results, dict(sorted(runs.items())))
        return runs

    if reference_order:
        start = time.perf_counter()
        rank = markov_blanket_order(train.labels.astype(np.float32)).argsort()
        ranks = [rank[train.label_names.index(name)] for name in reference_order.read_text().split()]
        correlation = round(float(spearmanr(ranks, range(len(ranks)))[0]), 5)
        print(f"Spearman {correlation:.3f}, learnt in {time.perf_counter() - start:.0f} s")
        kept(finished() | {f"order/{Path(data).name}": {"spearman": correlation}})

    runs = finished()
    print("| method |", " | ".join(SHOWN), "|\n" + "|---" * (len(SHOWN) + 1) + "|")
    for method in methods:
        keys = [f"{Path(data).name}/{method}/{seed}" for seed in range(1 if method == "logistic" else seeds)]
        for seed, key in enumerate(keys):
            if key not in runs:
                runs = kept(runs | {key: measure(method, seed, train, test, evidence)} | finished())
        values = np.array([[runs[key][name] for name in SHOWN] for key in keys]) * [100, 100, 100, 100, 1]
        spreads = [f" ± {s:.2f}" for s in values.std(0, ddof=1)] if len(keys) > 1 else [""] * len(SHOWN)
        cells = [f"{mean:.2f}{spread}" for mean, spread in zip(values.mean(0), spreads, strict=True)]
        print(f"| {method} |", " | ".join(cells), "|", flush=True)
