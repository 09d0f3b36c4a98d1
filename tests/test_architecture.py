import ast
import graphlib
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro_vbc.guides
import pytest
import torch
from pyro.infer import Predictive

import pyro_vbc
import pyro_vbc.priors
from pyro_vbc import VBClassifier, compare, encoders, posthoc, registry
from pyro_vbc.classifier import Classifier
from pyro_vbc.data import columns
from pyro_vbc.data.examples import Examples, Table
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.data.rows import Rows
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.store.onnx import to_onnx
from pyro_vbc.training.svi import SVIStep

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "architecture.md").read_text("utf-8")
LAYERS = {
    name: int(layer)
    for layer, names in re.findall(r"^\| (\d) \| (.*?) \|", PAGE, re.MULTILINE)
    for name in re.findall(r"`(\w+)`", names)
}


def imports():
    """Each module of the package, and the package's modules that it imports anywhere in its text."""
    files = {p.relative_to(ROOT / "pyro_vbc"): p for p in (ROOT / "pyro_vbc").rglob("*.py")}
    files |= {p.relative_to(ROOT): p for p in (ROOT / "guides").glob("*.py")}
    files = {".".join(name.with_suffix("").parts).removesuffix(".__init__"): p for name, p in files.items()}
    del files["__init__"], files["__main__"]
    found = {}
    for module, path in files.items():
        found[module] = set()
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if name.startswith("pyro_vbc.") and name != "pyro_vbc.__version__":
                    name = name.removeprefix("pyro_vbc.")
                    found[module].add(name if name in files else name.rpartition(".")[0])
    return found


def test_imports_run_one_way():
    graph = imports()
    assert {module.split(".")[0] for module in graph} == set(LAYERS)
    layer = {module: LAYERS[module.split(".")[0]] for module in graph}
    assert [(a, b) for a in graph for b in graph[a] if layer[b] > layer[a]] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)  # a cycle raises


def test_a_row_meets_at_most_ten_types_on_its_way_to_the_loss(harvest, monkeypatch):
    """A type counts if it holds the rows or one of its methods is handed them. The network counts once."""
    data, met = (Examples, Table, Rows, pd.DataFrame, torch.Tensor), {"Config"}  # the config is always there

    def watch(frame, event, _):
        values = (
            list(frame.f_locals.values())
            if event == "call" and "pyro_vbc" in frame.f_code.co_filename
            else []
        )
        owner = frame.f_locals.get("self") if values else None
        if type(owner).__module__.startswith("pyro_vbc") and any(isinstance(v, data) for v in values):
            base = [kind for kind in type(owner).__mro__ if kind.__module__.startswith("pyro_vbc")][-1]
            inside = isinstance(owner, torch.nn.Module | torch.distributions.Distribution)
            met.add("network" if inside and base not in (SVIStep, Classifier) else base.__name__)

    def stop(*_):
        raise StopIteration

    monkeypatch.setattr(torch.Tensor, "backward", stop)
    sys.setprofile(watch)
    try:
        with pytest.raises(StopIteration):
            VBClassifier().fit(harvest.drop(columns="grade"), harvest.grade)
    finally:
        sys.setprofile(None)
    met = met - {"Options"} | {"Plan"}  # Options is the base of the estimator itself
    assert met == {
        "Config",
        "Plan",
        "Examples",
        "Table",
        "Schema",
        "Column",
        "Task",
        "Rows",
        "SVIStep",
        "network",
    }


@pytest.mark.parametrize(("model", "data"), [("fitted", "blobs"), ("chained", "tags")])
def test_evaluation_takes_its_probabilities_from_predictive(request, monkeypatch, model, data):
    model, data = request.getfixturevalue(model), request.getfixturevalue(data)
    x, y = data.x_test[:200], data.y_test[:200]
    found, probs = evaluate(model._classifier, as_examples(x, y)), model.predict_proba(x)
    np.testing.assert_allclose(found.prediction.probs, probs, atol=1e-5)
    np.testing.assert_allclose(found.prediction.log_likelihood, model.log_prob(x, y), atol=1e-4)
    np.testing.assert_allclose(found.prediction.ood_score, model.ood_score(x), atol=1e-3)

    forward = Predictive.forward

    def scrambled(self, *arguments):
        sites = forward(self, *arguments)
        return sites | {"logits": sites["logits"].roll(1, 1)}

    monkeypatch.setattr(Predictive, "forward", scrambled)
    wrong = evaluate(model._classifier, as_examples(x, y))
    nll = "nll" if y.ndim == 1 else "joint_nll"
    assert (
        wrong.figures[nll] > found.figures[nll] + 0.5 and wrong.figures["ece"] > found.figures["ece"] + 0.05
    )
    assert wrong.figures["coverage_90"] < found.figures["coverage_90"] - 0.1
    np.testing.assert_array_equal(model.predict_proba(x), probs)


def test_every_output_goes_through_one_forward_pass(fitted, blobs, cli, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    forward, x = Classifier.forward, blobs.x_test[:40]
    expected = fitted.predict_proba(-x)
    monkeypatch.setattr(Classifier, "forward", lambda self, rows, *a, **k: forward(self, -rows, *a, **k))
    np.testing.assert_array_equal(fitted.predict_proba(x), expected)
    assert compare({"a": fitted}, x, expected.argmax(1))["accuracy"].item() == 1
    fitted.save("run")
    np.save("x.npy", x)
    cli("predict", "run", "x.npy", "--out", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 6:], expected, atol=1e-4)
    to_onnx(fitted._classifier, Path("model.onnx"))
    np.testing.assert_allclose(
        runtime.InferenceSession("model.onnx").run(None, {"input": x})[0], expected, atol=1e-4
    )


def test_each_recipe_is_one_file_and_one_line(blobs, tmp_path, monkeypatch, fitted):
    fitted.save("earlier")
    for path, source in re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(source)
    for package, folder in ((pyro_vbc.guides, "guides"), (pyro_vbc.priors, "pyro_vbc/priors")):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / folder)])
    monkeypatch.setattr(
        encoders, "KINDS", [*encoders.KINDS, registry.run_file(Path("pyro_vbc/encoders/linear.py")).Linear]
    )
    monkeypatch.setattr(
        columns,
        "KINDS",
        [registry.run_file(Path("pyro_vbc/data/columns/duration.py")).Duration, *columns.KINDS],
    )
    monkeypatch.setattr(
        "pyro_vbc.classifier.STEPS",
        [*posthoc.STEPS, registry.run_file(Path("pyro_vbc/posthoc/doubt.py")).Doubt],
    )

    x = pd.DataFrame({f"wait {i}": pd.to_timedelta(blobs.x[:, i], "h") for i in range(3)})
    VBClassifier("narrow", "axes", "linear", epochs=5, val_size=300).fit(x[:1000], blobs.y[:1000]).save("run")
    model = VBClassifier.load("run")
    assert model.score(x[1000:], blobs.y[1000:]) > 0.7
    assert model._output(x[1000:], "doubtful").mean() == pytest.approx(0.1, abs=0.06)
    assert not VBClassifier.load("earlier")._output(blobs.x, "doubtful").any()
