"""The command line, ONNX and MLflow, with CatBoost through each. A function takes the rows of a call."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.contest import MAX_ERROR, Contest, Pair
from pyro_vbc.serving.export import to_mlflow
from pyro_vbc.store.onnx import to_onnx

_READ = "import sys, catboost, pandas; x = pandas.read_csv(sys.argv[1]); "
_TRAIN = _READ + (
    "y = x.pop('target'); text = list(x.select_dtypes(exclude=['number', 'bool'])); "
    "catboost.CatBoostClassifier(cat_features=text, thread_count=1, allow_writing_files=False)"
    ".fit(x, y).save_model(sys.argv[2])"
)
_PREDICT = _READ + (
    "trees = catboost.CatBoostClassifier().load_model(sys.argv[2]); "
    "pandas.DataFrame(trees.predict_proba(x, thread_count=1)).to_csv(sys.stdout)"
)


def _python(*words: object) -> Callable[[], object]:
    """A new process on one thread."""
    command = [sys.executable, *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return partial(subprocess.run, command, check=True, capture_output=True, env=environment)


def _new_path(contest: Contest, name: str) -> Path:
    return Path(tempfile.mkdtemp(dir=contest.folder), name)


def _csv(contest: Contest, rows: pd.DataFrame) -> Path:
    path = _new_path(contest, "rows.csv")
    rows.to_csv(path, index=False)
    return path


def start_up(*_: object) -> Pair:
    ours = _python("-c", "from pyro_vbc import VBClassifier")
    return ours, _python("-c", "from catboost import CatBoostClassifier")


def train_command(contest: Contest, _: int) -> Pair:
    """Our command also measures the run, and writes its report."""
    table, for_trees = (_csv(contest, x.assign(target=contest.y)) for x in (contest.x, contest.x_for_trees))

    def ours() -> object:
        flags = ["--data", table, "--target", "target", "--device", "cpu", "--out", _new_path(contest, "run")]
        return _python("-m", "pyro_vbc", "train", *flags)()

    return ours, _python("-c", _TRAIN, for_trees, _new_path(contest, "trees.cbm"))


def predict_command(contest: Contest, rows: int) -> Pair:
    x, for_trees, _ = contest.rows(rows)
    flags = ["--max-error", MAX_ERROR, "--device", "cpu"]
    ours = _python("-m", "pyro_vbc", "predict", contest.run, _csv(contest, x), *flags)
    return ours, _python("-c", _PREDICT, _csv(contest, for_trees), contest.trees_file)


def onnx(contest: Contest, rows: int) -> Pair:
    """CatBoost exports no categories. With those, its own library stands in."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3

    def call(path: Path, values: np.ndarray) -> Callable[[], object]:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return partial(session.run, None, {session.get_inputs()[0].name: values})

    x, for_trees, _ = contest.rows(rows)
    graph, trees_graph = contest.folder / "model.onnx", contest.folder / "trees.onnx"
    if not graph.exists():
        to_onnx(contest.model._predictor, graph, 0.9, MAX_ERROR)
    ours = call(graph, contest.model.module_.as_tensor(x).numpy())
    if contest.trees.get_cat_feature_indices():
        return ours, partial(contest.trees.predict_proba, for_trees, thread_count=1)
    contest.trees.save_model(trees_graph, format="onnx")
    return ours, call(trees_graph, for_trees.to_numpy(np.float32))


def mlflow_request(contest: Contest, rows: int) -> Pair:
    """What MLflow's server does with a request in JSON, without the socket."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow.catboost
    from mlflow.pyfunc import load_model, scoring_server

    def request(folder: Path, x: pd.DataFrame) -> Callable[[], object]:
        model: Any = load_model(str(folder))
        body = f'{{"dataframe_split": {x.to_json(orient="split", index=False)}}}'
        schema = model.metadata.get_input_schema()

        def post() -> None:
            reply = scoring_server.invocations(body, "application/json", model, schema)
            assert reply.status == 200, reply.response

        return post

    x, for_trees, _ = contest.rows(rows)
    ours, peer = _new_path(contest, "model"), _new_path(contest, "model")
    to_mlflow(contest.model._predictor, ours, MAX_ERROR, 0.9, {})
    mlflow.catboost.save_model(contest.trees, peer, pip_requirements=[])
    return request(ours, x), request(peer, for_trees)
