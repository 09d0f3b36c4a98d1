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


def with_probabilities(model, rows, *promises):
    answers = model.decide(rows, *promises)
    probs = model.predict_proba(rows)
    return answers.assign(**{f"p_{name}": probs[:, i] for i, name in enumerate(model.classes_)})


def post(loaded, **body):
    """What MLflow's server does with a request, without a socket."""
    from mlflow.pyfunc import scoring_server

    reply = scoring_server.invocations(
        json.dumps(body), "application/json", loaded, loaded.metadata.get_input_schema()
    )
    assert reply.status == 200
    return pd.DataFrame(json.loads(reply.response)["predictions"])


def assert_same_answers(found, model, rows):
    expected = model.decide(rows, 0.1, 0.85).reset_index(drop=True)
    assert list(found) == [*expected, "p_default", "p_repaid"]
    np.testing.assert_allclose(found[["p_default", "p_repaid"]].max(axis=1), expected.confidence, atol=1e-4)
    found = found[list(expected)]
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
    assert signature.outputs.input_names() == list(with_probabilities(model, new))
    assert loaded.predict(new).index.equals(new.index)
    with pytest.raises(mlflow.MlflowException, match="missing inputs"):
        loaded.predict(new.drop(columns="sex"))
    assert "pyro-ppl==" in Path("model/requirements.txt").read_text()
    assert Path("model/code/pyro_vbc/guides/lvvc.py").exists() and not list(Path("model").rglob("*.pkl"))
    assert "exists already" in refused("export", "run", "--mlflow", "model")
    assert "--onnx FILE, --mlflow DIR" in refused("export", "run")
    assert "between 0 and 1" in refused("export", "run", "--mlflow", "other", "--max-error", 2)
    assert not list(Path().glob("*other*")) and not list(Path().glob(".*.partial"))


def test_a_request_sets_its_own_error_bound(exported, loans):
    model, new = loans
    loaded = mlflow.pyfunc.load_model(exported)
    records = json.loads(new.to_json(orient="records"))
    strict = post(loaded, dataframe_records=records, params={"max_error": 0.03})
    assert strict.accept.tolist() == model.decide(new, 0.03, 0.85).accept.tolist()
    assert strict.accept.sum() < post(loaded, dataframe_records=records).accept.sum()
    with pytest.raises(mlflow.MlflowException, match="between 0 and 1"):
        loaded.predict(new, params={"max_error": 2.0})


@pytest.mark.parametrize("columns", [["note"], ["note", "channel"]])
def test_a_list_of_texts_gets_an_answer_for_each(cli, notes, columns):
    x = notes.assign(channel=np.resize(["mail", "phone"], len(notes)))[columns]
    model = VBClassifier(encoder="text", epochs=6, members=1).fit(x, notes.topic)
    model.save("run")
    Path("model").mkdir()  # an empty folder may be named
    cli("export", "run", "--mlflow", "model")
    loaded = mlflow.pyfunc.load_model("model")
    for count in (1, 3):
        requests = [{"inputs": x[:count].to_dict("list")}, {"instances": x[:count].to_dict("records")}]
        if columns == ["note"]:
            requests += [{key: x.note[:count].tolist()} for key in ("inputs", "instances")]
        for request in requests:
            np.testing.assert_allclose(
                post(loaded, **request).confidence, model.decide(x[:count]).confidence, atol=1e-5
            )


def test_a_bare_matrix_with_an_own_guide(cli, blobs, own_guide):
    model = VBClassifier(own_guide, epochs=1, members=1).fit(blobs.x[:300], blobs.y[:300])
    model.save("run")
    cli("export", "run", "--mlflow", "model", "--guide", own_guide)
    own_guide.unlink()
    rows = pd.DataFrame(blobs.x_test[:9]).add_prefix("x")
    pd.testing.assert_frame_equal(
        mlflow.pyfunc.load_model("model").predict(rows), with_probabilities(model, rows)
    )


def test_images_come_as_bytes_or_base64_and_never_as_paths(cli, write_folder):
    run = FIXTURES / "format-6" / "images"
    paths = sorted(write_folder("photos", rows=slice(2)).rglob("*.png"))
    cli("export", run, "--mlflow", "model")
    cells = [paths[0].read_bytes(), base64.b64encode(paths[1].read_bytes()).decode(), str(paths[0]), None]
    answers = mlflow.pyfunc.load_model("model").predict(pd.DataFrame({"image": cells}))
    pd.testing.assert_frame_equal(answers[:2], with_probabilities(VBClassifier.load(run), paths), atol=1e-4)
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


@pytest.fixture
def spark(monkeypatch):
    sql = pytest.importorskip("pyspark.sql")
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    monkeypatch.setenv("PYSPARK_PYTHON", sys.executable)
    builder = sql.SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
    session = builder.config("spark.driver.host", "127.0.0.1").getOrCreate()
    yield session
    session.stop()


def as_spark_table(spark, rows):
    rows.reset_index().to_parquet("new.parquet", coerce_timestamps="us")
    return spark.read.parquet(str(Path("new.parquet").resolve())).repartition(3)


def collected(table, answer):
    answers = table.withColumn("answer", answer).orderBy("index").select("answer.*")
    return pd.DataFrame([row.asDict() for row in answers.collect()])


@pytest.mark.slow
def test_spark_answers_as_decide_does(exported, loans, spark):
    model, new = loans
    decide = mlflow.pyfunc.spark_udf(spark, exported, env_manager="local")
    assert_same_answers(collected(as_spark_table(spark, new), decide()), model, new)


@pytest.mark.slow
def test_spark_keeps_the_instants_and_takes_names_with_dots(cli, spark):
    rng = np.random.default_rng(0)
    times = pd.to_datetime(rng.integers(1.6e9, 1.7e9, 300), unit="s", utc=True)
    x = pd.DataFrame({"at": times, "parcel.kg": rng.random(300)})
    model = VBClassifier(epochs=10, members=1).fit(x, times.hour > 11)
    model.save("run")
    cli("export", "run", "--mlflow", "model")
    table = as_spark_table(spark, x[:30])
    decide = mlflow.pyfunc.spark_udf(spark, str(Path("model").resolve()), env_manager="local")
    with pytest.raises(Exception, match=r"set spark\.sql\.session\.timeZone"):
        collected(table, decide("at", "`parcel.kg`"))
    spark.conf.set("spark.sql.session.timeZone", "Asia/Tokyo")
    answers = collected(table, decide("at", "`parcel.kg`"))
    np.testing.assert_allclose(answers.p_True, model.predict_proba(x[:30])[:, 1], atol=1e-4)


def test_a_model_of_a_matrix_takes_a_matrix_or_its_columns(cli):
    x = np.random.default_rng(0).normal(size=(80, 2))
    model = VBClassifier(epochs=5, members=2, device="cpu").fit(x, x[:, 0] > 0)
    model.save("run")
    cli("export", "run", "--mlflow", "model")
    loaded, expected = mlflow.pyfunc.load_model("model"), model.decide(x[:3])["confidence"].to_numpy()
    named = pd.DataFrame({"x1": x[:3, 1], "id": 7, "x0": x[:3, 0]})
    for rows in (x[:3], x[:3].tolist(), pd.DataFrame(x[:3]), named, named.to_dict("records")):
        assert loaded.predict(rows)["confidence"].to_numpy() == pytest.approx(expected)
    for body in ({"inputs": x[:3].tolist()}, {"inputs": named.to_dict("list")}):
        assert post(loaded, **body)["confidence"].to_numpy() == pytest.approx(expected)
    with pytest.raises(mlflow.MlflowException, match="rows of 2 values"):
        loaded.predict(x[:3, :1])
