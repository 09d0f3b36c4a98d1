"""The slow tests need `pip install mlflow pyspark` and Java. They listen on loopback only."""

import base64
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from signal import SIGTERM

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import VBClassifier

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # MLflow reads this when it is imported
mlflow = pytest.importorskip("mlflow")
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    """Loading a model puts its copy of the package on the path."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def loans():
    """A classifier, and new rows with whole numbers, empty cells, a new category and an unusual number."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(
        {
            "age": rng.integers(18, 80, 700),
            "debt": np.where(rng.random(700) < 0.1, np.nan, rng.normal(size=700)),
            "branch": rng.choice(["007", "côte", None], 700),
            "opened": rng.choice(pd.date_range("2024-01-01", periods=90).strftime("%Y-%m-%d"), 700),
            "sex": rng.choice(["f", "m"], 700),
        }
    )
    y = np.where(x.age + 8 * rng.normal(size=700) > 45, "repaid", "default")
    model = VBClassifier(epochs=5, members=2, subgroups=["sex"], device="cpu").fit(x[:600], y[:600])
    new = x[600:].copy()
    new.loc[601, "branch"] = "new"
    new.loc[602, "age"] = 900
    return model, new


@pytest.fixture
def exported(cli, loans):
    loans[0].save("run")
    cli("export", "run", "--mlflow", "model", "--max-error", 0.1, "--coverage", 0.85)
    return str(Path("model").resolve())


def with_malformed_row(rows):
    return rows.assign(age=["unknown", *rows.age[1:]])


def assert_same_answers(found, model, rows):
    expected = model.decide(rows, 0.1, 0.85).reset_index(drop=True)
    assert 0 < expected.accept.mean() < 1
    found = found.assign(set=found["set"].map(list)).reset_index(drop=True)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-4)


def test_the_model_loads_and_answers_as_decide_does(exported, loans, refused):
    model, new = loans
    loaded = mlflow.pyfunc.load_model(exported)
    for rows in (new, with_malformed_row(new)):
        assert_same_answers(loaded.predict(rows), model, rows)
    signature = loaded.metadata.signature
    assert signature.inputs.input_names() == list(new)
    assert signature.outputs.input_names() == list(model.decide(new))
    with pytest.raises(mlflow.MlflowException, match="missing inputs"):
        loaded.predict(new.drop(columns="sex"))
    assert "pyro-ppl==" in Path("model/requirements.txt").read_text()
    assert Path("model/code/pyro_vbc/guides/lvvc.py").exists() and not list(Path("model").rglob("*.pkl"))
    assert "exists already" in refused("export", "run", "--mlflow", "model")
    assert "--onnx FILE, --mlflow DIR" in refused("export", "run")
    assert "between 0 and 1" in refused("export", "run", "--mlflow", "other", "--max-error", 2)
    assert not list(Path().glob("*other*")) and not list(Path().glob(".*.partial"))


def test_a_bare_matrix_with_an_own_guide(cli, blobs, own_guide):
    model = VBClassifier(own_guide, epochs=1, members=1).fit(blobs.x[:300], blobs.y[:300])
    model.save("run")
    cli("export", "run", "--mlflow", "model", "--guide", own_guide)
    own_guide.unlink()
    rows = pd.DataFrame(blobs.x_test[:9]).add_prefix("x")
    pd.testing.assert_frame_equal(mlflow.pyfunc.load_model("model").predict(rows), model.decide(rows))


def test_images_come_as_bytes_or_base64_and_never_as_paths(cli, write_folder):
    run = FIXTURES / "format-6" / "images"
    paths = sorted(write_folder("photos", rows=slice(2)).rglob("*.png"))
    cli("export", run, "--mlflow", "model")
    cells = [paths[0].read_bytes(), base64.b64encode(paths[1].read_bytes()).decode(), str(paths[0]), None]
    answers = mlflow.pyfunc.load_model("model").predict(pd.DataFrame({"image": cells}))
    pd.testing.assert_frame_equal(answers[:2], VBClassifier.load(run).decide(paths), atol=1e-4)
    assert answers.reason[2:].str.startswith("malformed").all()


@pytest.mark.slow
def test_mlflows_server_answers_as_decide_does(exported, loans):
    import requests

    model, new = loans
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", exported, "--env-manager", "local", "-h", "127.0.0.1"]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    server = subprocess.Popen(
        [sys.executable, "-m", *command, "-p", str(port)], env=env, start_new_session=True
    )
    session = requests.Session()
    session.trust_env = False  # no proxy
    try:
        for _ in range(240):
            assert server.poll() is None
            try:
                session.get(f"http://127.0.0.1:{port}/ping", timeout=60)
                break
            except requests.ConnectionError:
                time.sleep(0.5)
        url = f"http://127.0.0.1:{port}/invocations"
        for rows in (new, with_malformed_row(new)):
            body = {"dataframe_records": json.loads(rows.to_json(orient="records"))}
            reply = session.post(url, json=body, timeout=60)
            assert reply.ok, reply.text
            assert_same_answers(pd.DataFrame(reply.json()["predictions"]), model, rows)
        assert session.post(url, json={"dataframe_records": [{"age": 30}]}, timeout=60).status_code == 400
    finally:
        os.killpg(server.pid, SIGTERM)
        server.wait()


@pytest.mark.slow
def test_spark_answers_as_decide_does(exported, loans, monkeypatch):
    sql = pytest.importorskip("pyspark.sql")
    model, new = loans
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    builder = sql.SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    spark = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
    try:
        decide = mlflow.pyfunc.spark_udf(spark, exported, env_manager="local")
        new.reset_index().to_parquet("new.parquet")
        table = spark.read.parquet(str(Path("new.parquet").resolve())).repartition(3)
        answers = table.withColumn("answer", decide()).orderBy("index").select("answer.*")
        assert_same_answers(pd.DataFrame([row.asDict() for row in answers.collect()]), model, new)
    finally:
        spark.stop()
