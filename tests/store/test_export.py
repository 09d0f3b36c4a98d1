import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyro import distributions as dist

from pyro_vbc import Guide, InputError, VBClassifier
from pyro_vbc.store.onnx import to_onnx

runtime = pytest.importorskip("onnxruntime")
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.mark.parametrize("kind", ["table", "images", "tags"])
def test_onnxruntime_gives_the_same_answers_from_the_metadata_alone(cli, kind):
    cli("export", FIXTURES / kind, "--onnx", "model.onnx")
    session, model = runtime.InferenceSession("model.onnx"), VBClassifier.load(FIXTURES / kind, "cpu")
    metadata = {
        name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()
    }
    assert metadata["classes"] == [str(name) for name in model.classes_]
    x = json.loads((FIXTURES / kind / "expected.json").read_text())["input"]
    if kind == "table":
        x = pd.DataFrame(x)
        columns = [
            x[c["name"]].map({level: i for i, level in enumerate(c["categories"])})
            if "categories" in c
            else x[c["name"]]
            for c in metadata["input"]["columns"]
        ]
        fed = np.stack(columns, 1).astype(np.float32)
    else:
        x = np.array(x)
        fed = x.reshape(-1, *metadata["input"]["shape"][1:]).astype(np.float32)
    for rows in (1, len(x)):
        probs, score, flag, label = session.run(None, {"input": fed[:rows]})
        np.testing.assert_allclose(probs, model.predict_proba(x[:rows]), atol=1e-4)
        np.testing.assert_allclose(score, model.ood_score(x[:rows]), atol=1e-4, rtol=1e-4)
        np.testing.assert_array_equal(flag, score > metadata["ood_threshold"])
        np.testing.assert_array_equal(
            label if kind == "tags" else model.classes_[label], model.predict(x[:rows])
        )


def test_what_cannot_be_exported_is_named(blobs):
    class Wide(Guide):
        def forward(self, features):
            return dist.Laplace(features, 1.0).to_event(1)

    model = VBClassifier(Wide, epochs=1, val_size=50).fit(blobs.x[:200], blobs.y[:200])
    with pytest.raises(InputError, match="'custom:Wide' cannot be exported"):
        to_onnx(model._predictor, Path("model.onnx"))
    assert not Path("model.onnx").exists()


def test_a_saved_run_with_global_latents_exports(cli):
    run = Path(__file__).parents[1] / "fixtures" / "format-7" / "raters-table"
    expected = json.loads((run / "expected.json").read_text())
    cli("export", run, "--onnx", "model.onnx")
    encoded = VBClassifier.load(run, "cpu")._rows(pd.DataFrame(expected["input"])).take(slice(None)).numpy()
    probs = runtime.InferenceSession("model.onnx").run(None, {"input": encoded})[0]
    np.testing.assert_allclose(probs, expected["probs"], atol=1e-4)
