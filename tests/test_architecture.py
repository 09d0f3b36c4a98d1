import ast
import graphlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyro_vbc.guides
import pytest
from pyro.infer import Predictive

import pyro_vbc
import pyro_vbc.priors
from pyro_vbc import VBClassifier, compare, encoders
from pyro_vbc.data.readers.memory import as_examples
from pyro_vbc.data.tables import columns
from pyro_vbc.evaluation.measure import evaluate
from pyro_vbc.plugins import registry
from pyro_vbc.predictor import posthoc
from pyro_vbc.predictor.posthoc.sets import Sets
from pyro_vbc.predictor.predictor import Predictor
from pyro_vbc.store.onnx import to_onnx

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "contributing.md").read_text("utf-8")
ORDER = [
    *("errors", "utils", "settings", "stats", "data"),
    *("inference", "priors", "likelihoods", "guides", "encoders", "features", "model"),
    *("plugins", "tasks", "predictor", "calibration", "training", "fit"),
    *("labelling", "store", "evaluation", "report", "estimator", "comparison"),
    *("triage", "plot", "serving", "cli"),
]
"""Each imports only from those before it."""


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
    assert {module.split(".")[0] for module in graph} == set(ORDER)
    level = {module: ORDER.index(module.split(".")[0]) for module in graph}
    assert [(a, b) for a in graph for b in graph[a] if level[b] > level[a]] == []
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)  # a cycle raises


def test_the_page_shows_the_folders_in_their_order():
    picture = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
    assert re.findall(r"^(\w+)(?:/|\.py) ", picture, re.MULTILINE) == ORDER[::-1]


def test_few_modules_lie_loose():
    assert len(list((ROOT / "pyro_vbc").glob("*.py"))) <= 6


def test_a_fault_inside_an_output_is_not_hidden(fitted, blobs, monkeypatch):
    monkeypatch.setattr(Sets, "floors", lambda self, *_: self.typo)
    with pytest.raises(AttributeError, match="typo"):
        fitted.predict_set(blobs.x[:3])


@pytest.mark.parametrize(("model", "data"), [("fitted", "blobs"), ("chained", "tags")])
def test_evaluation_takes_its_probabilities_from_predictive(request, monkeypatch, model, data):
    model, data = request.getfixturevalue(model), request.getfixturevalue(data)
    x, y = data.x_test[:200], data.y_test[:200]
    found, probs = evaluate(model._predictor, as_examples(x, y)), model.predict_proba(x)
    np.testing.assert_allclose(found.prediction.probs, probs, atol=1e-5)
    np.testing.assert_allclose(found.prediction.log_likelihood, model.log_prob(x, y), atol=1e-4)
    np.testing.assert_allclose(found.prediction.ood_score, model.ood_score(x), atol=1e-3)

    forward = Predictive.forward

    def scrambled(self, *arguments):
        sites = forward(self, *arguments)
        return sites | {"logits": sites["logits"].roll(1, 1)}

    monkeypatch.setattr(Predictive, "forward", scrambled)
    wrong = evaluate(model._predictor, as_examples(x, y))
    nll = "nll" if y.ndim == 1 else "joint_nll"
    assert (
        wrong.figures[nll] > found.figures[nll] + 0.5 and wrong.figures["ece"] > found.figures["ece"] + 0.05
    )
    assert wrong.figures["coverage_90"] < found.figures["coverage_90"] - 0.1
    np.testing.assert_array_equal(model.predict_proba(x), probs)


def test_every_output_goes_through_one_forward_pass(fitted, blobs, cli, monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    forward, x = Predictor.forward, blobs.x_test[:40]
    expected = fitted.predict_proba(-x)
    monkeypatch.setattr(Predictor, "forward", lambda self, rows, *a, **k: forward(self, -rows, *a, **k))
    np.testing.assert_array_equal(fitted.predict_proba(x), expected)
    assert compare({"a": fitted}, x, expected.argmax(1))["accuracy"].item() == 1
    fitted.save("run")
    np.save("x.npy", x)
    cli("predict", "run", "x.npy", "--out", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").iloc[:, 6:], expected, atol=1e-4)
    to_onnx(fitted._predictor, Path("model.onnx"))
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
        [registry.run_file(Path("pyro_vbc/data/tables/columns/interval.py")).Interval, *columns.KINDS],
    )
    monkeypatch.setattr(
        "pyro_vbc.predictor.engine.STEPS",
        [*posthoc.STEPS, registry.run_file(Path("pyro_vbc/predictor/posthoc/doubt.py")).Doubt],
    )

    x = pd.DataFrame(
        {f"wait {i}": pd.IntervalIndex.from_arrays(blobs.x[:, i], blobs.x[:, i] + 1) for i in range(3)}
    )
    VBClassifier("narrow", "axes", "linear", epochs=5, val_size=300).fit(x[:1000], blobs.y[:1000]).save("run")
    model = VBClassifier.load("run")
    assert model.score(x[1000:], blobs.y[1000:]) > 0.7
    for run, rows, share in ((model, x[1000:], 0.1), (VBClassifier.load("earlier"), blobs.x, 0)):
        prediction = run._predictor.encoded(run._rows(rows))
        assert prediction.steps.doubt(prediction).float().mean().item() == pytest.approx(share, abs=0.06)
