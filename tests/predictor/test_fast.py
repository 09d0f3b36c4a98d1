"""The short ways of a table's prediction give what the plain ways give."""

import subprocess
import sys
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.data.readers.memory import as_inputs
from pyro_vbc.data.schema import Missing
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.predictor.fast.lookup import Lookup

QUICK = {"epochs": 1, "members": 3, "device": "cpu"}


@pytest.fixture(scope="module")
def shop():
    rng, rows = np.random.default_rng(0), 900
    table = pd.DataFrame(
        {
            "town": rng.choice([f"t{i}" for i in range(70)], rows),
            "price": rng.lognormal(size=rows),
            "colour": rng.choice(["red", "007", "Äpfel", None], rows),
            "weight": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows)),
            "seller": rng.choice([f"s{i}" for i in range(90)], rows),
            "visits": rng.integers(9, size=rows),
            "stamp": 1.7e9 + rng.random(rows),
            "gift": rng.random(rows) < 0.3,
        }
    )
    return table, rng.integers(3, size=rows)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("columns", [slice(None), ["price", "weight"], ["town", "colour"], ["visits"]])
def test_the_lookup_gives_the_encoders_features_and_follows_its_weights(shop, columns):
    table = shop[0].loc[:, columns]
    run = VBClassifier(**QUICK).fit(table, shop[1])._predictor
    encoder, x = run.network.encoder, run.schema.encode(as_inputs(table)).take(slice(None)).clone()
    x[:200, : encoder.stem.numbers] *= 1e4 * torch.randn(200, 1)
    x[200, : encoder.stem.numbers], x[201, : encoder.stem.numbers] = 3e38, -3e38
    x[torch.rand(x.shape) < 0.1] = torch.nan
    for _ in range(2):
        for parameter in encoder.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        assert isinstance(run.fast_encoder(), Lookup)
        for rows in (x, x[-1:]):
            found = run(rows)
            torch.testing.assert_close(
                (found.features, found.low_level_features), encoder.encode(rows), atol=1e-4, rtol=1e-4
            )


@pytest.mark.parametrize("kind", ["ensemble", "one member", "dates", "label sets"])
def test_a_few_rows_get_the_ood_score_of_a_batch(shop, kind):
    table, y = shop
    if kind == "dates":
        days = np.random.default_rng(0).integers(700, size=len(y))
        table = table.assign(day=pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D"))
    if kind == "label sets":
        y = np.stack([y == 0, y < 2], 1).astype(int)
    model = VBClassifier(**QUICK | {"members": 1 if kind == "one member" else 3}).fit(table, y)
    new = table[:30].assign(price=table.price[:30] * np.geomspace(1, 1e4, 30))
    new.loc[::7, ["town", "visits"]] = ["new", np.nan]
    answers = pd.concat(
        model.decide(new[start:end], 0.5) for start, end in pairwise([*range(0, 30, 3), 29, 30])
    )
    np.testing.assert_allclose(answers.ood_score, model.ood_score(new), rtol=1e-3, atol=1e-3)
    pd.testing.assert_frame_equal(answers, model.decide(new, 0.5), rtol=1e-3, atol=1e-3)
    assert answers.ood.any() and not answers.ood.all()


def test_a_table_too_large_to_tabulate_keeps_its_encoder(shop, monkeypatch):
    model = VBClassifier(**QUICK).fit(*shop)
    probs = model.predict_proba(shop[0])
    monkeypatch.setattr("pyro_vbc.predictor.fast.lookup._MOST_VALUES", 0)
    assert model._predictor.cpu().fast_encoder() is model.module_.encoder
    np.testing.assert_allclose(model.predict_proba(shop[0]), probs, atol=1e-6)


def test_the_distance_guide_gets_its_early_features_without_the_ood_score(shop):
    model, far = VBClassifier("distance", **QUICK).fit(*shop), shop[0][:50].assign(price=1e3)
    model.module_.stretch.power.fill_(1.0)
    model.module_.stretch.most.fill_(9.0)
    expected = model._predictor.outputs(model._rows(far), lambda batch: [batch.probs, batch.ood_score])[0]
    np.testing.assert_array_equal(model.predict_proba(far), expected)


def outcome(schema, frame):
    try:
        return schema.encode(as_inputs(frame), missing := Missing()).take(slice(None)).tolist(), +missing
    except InputError as error:
        return str(error)


def test_a_few_rows_are_read_as_many_are(shop, monkeypatch):
    table, rng = shop[0], np.random.default_rng(0)
    schema = TableSchema.fit(as_inputs(table))
    odd = [None, np.nan, pd.NA, "", " red ", "RED", "7", 7, 7.0, "#N/A", True, np.inf, 1e39, 10**400, "1,5"]
    odd += [np.float32(0.1), np.int64(3), pd.Timedelta(1), [1]]
    forms = [lambda t: t, lambda t: t.convert_dtypes(), lambda t: t.astype(object), lambda t: t.iloc[:, ::-1]]
    forms += [
        lambda t: t.astype({"colour": "category", "price": "float32"}),
        lambda t: t.rename(columns=str.upper),
    ]
    frames = [form(table.sample(size, random_state=rng)) for form in forms for size in (1, 1, 1, 6)]
    for cell in odd:
        for name in ("colour", "stamp", "gift"):
            frames.append(table[:1].assign(**{name: pd.Series([cell], dtype=object)}))
    short = [repr(outcome(schema, frame)) for frame in frames]
    monkeypatch.setattr("pyro_vbc.data.tables.schema._FEW_CELLS", 0)
    assert short == [repr(outcome(schema, frame)) for frame in frames]


def test_one_row_keeps_a_code_that_a_float_cannot_hold():
    table = pd.DataFrame({"code": 2**53 + np.arange(40) % 2, "size": np.linspace(0, 1, 40)})
    schema = TableSchema.fit(as_inputs(table.astype({"code": "category"})))
    assert outcome(schema, table[1:2])[0][0][1] == 1


def test_the_command_predicts_a_table_without_importing_scikit_learn(shop):
    VBClassifier(**QUICK).fit(*shop).save("run")
    shop[0][:5].to_csv("rows.csv", index=False)
    code = "import sys, pyro_vbc.cli as cli; print(cli.main(['predict', 'run', 'rows.csv']), *sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    status, *modules = done.stdout.splitlines()[-1].split()
    assert status == "0" and not {"sklearn", "scipy.stats", "matplotlib", "transformers"} & set(modules)
