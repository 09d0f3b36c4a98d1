import json

import numpy as np
import pandas as pd
import pytest

from pyro_vbc import VBClassifier

runtime = pytest.importorskip("onnxruntime")


def exported(cli, model, *flags):
    model.save("run")
    assert "malformed rows" in cli("export", "run", "--onnx", "model.onnx", *flags).out
    session = runtime.InferenceSession("model.onnx")
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    return session, about


def test_accept_passes_the_gates_of_decide_within_subgroups(cli, notes):
    rng = np.random.default_rng(0)
    topics = np.where(rng.random(400) < 0.1, "login", notes.topic)
    x = notes[["note", "size"]].assign(shop=rng.choice(["a", "b"], 400), site=np.resize(["l", "r"], 400))
    model = VBClassifier(epochs=6, members=2, false_alarm_rate=0.003).fit(
        x[:200].drop(columns="site"), topics[:200]
    )
    model = model.set_params(subgroups=["site"]).recalibrate(x[200:], topics[200:])
    changes = [
        {},
        {"note": ""},
        {"size": np.nan},
        {"size": 12.0},
        {"shop": "c"},
        {"site": "new"},
        {"size": np.inf},
    ]
    new = pd.concat([x[:150].assign(**change) for change in changes], ignore_index=True)
    # Without this, the flag would stop most rows with an odd cell before their own gate does.
    model._predictor.steps.ood.threshold.fill_(float(np.quantile(model.ood_score(new[:900]), 0.97)))
    session, about = exported(cli, model, "--max-error", 0.2, "--coverage", 0.85)

    encoded = model._rows(new.replace(np.inf, 0.0)).take(slice(None)).numpy()
    encoded[900:, 0] = np.inf
    values = about["subgroups"]["values"]
    subgroup = np.array([values.index([site]) if [site] in values else -1 for site in new.site])
    *_, sets, accept = session.run(None, {"input": encoded, "subgroup": subgroup})
    answers = model.decide(new, 0.2, 0.85, check_batch=False)
    np.testing.assert_array_equal(accept, answers.accept)
    np.testing.assert_array_equal(sets[:900], model.predict_set(new[:900], 0.85))
    reasons = " ".join(answers.reason.unique())
    for gate in ("malformed", "unfamiliar", "is empty", "category", "far outside", "subgroup", "ambiguous"):
        assert gate in reasons
    assert accept.any() and about["max_error"] == 0.2 and about["input"]["new_category"] == -1


def test_accept_alone_is_the_fifth_output(cli, chained, tags):
    session, _ = exported(cli, chained, "--max-error", 0.6)
    *others, accept = session.run(None, {"input": tags.x_test})
    assert len(others) == 4
    np.testing.assert_array_equal(accept, chained.accept(tags.x_test, 0.6))
    assert 0 < accept.mean() < 1
