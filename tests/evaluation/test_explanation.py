import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pyro import distributions as dist
from scipy import sparse

from pyro_vbc import Guide, InputError, VBClassifier
from pyro_vbc.predictor.explain import MAX_WORDS, words_of

shap = pytest.importorskip("shap")
FIXTURES = Path(__file__).parents[1] / "fixtures"
QUICK = {"epochs": 6, "members": 2, "device": "cpu"}


def assert_adds_up(why, model, x):
    totals = np.stack([values.sum(0) for values in why.values]) + why.base_values
    np.testing.assert_allclose(totals, model.predict_proba(x), atol=1e-5)


@pytest.fixture(scope="module")
def reader(notes):
    return VBClassifier(**QUICK).fit(notes.note.tolist(), notes.topic)


def test_the_values_are_those_of_shap_with_every_subset(fitted, blobs):
    x = blobs.x_test[:3]
    background = fitted._predictor.summary.background.rows.numpy()
    # With six columns it tries every subset. shap's ExactExplainer would first compile for ten seconds.
    expected = shap.KernelExplainer(fitted.predict_proba, background)(x, l1_reg=False, silent=True)
    why = fitted.explain(x)
    np.testing.assert_allclose(why.values, expected.values, atol=1e-5)
    np.testing.assert_allclose(why.base_values, expected.base_values, atol=1e-5)
    assert_adds_up(why, fitted, x)


def test_the_background_stands_for_the_training_rows_and_is_none_of_them(fitted, blobs):
    background = fitted._predictor.summary.background.rows.numpy()
    assert (background[:, None] == blobs.x).sum(2).max() <= 2
    np.testing.assert_allclose(background.mean(0), blobs.x.mean(0), atol=0.15)
    np.testing.assert_allclose(fitted.explain(blobs.x[:1]).base_values, 1 / 3, atol=0.08)


def test_a_column_of_several_fields_gets_one_value_and_shaps_plots_work():
    import matplotlib.pyplot as plt

    rng = np.random.default_rng(0)
    x = pd.DataFrame({f"noise {i}": rng.normal(size=400) for i in range(7)})
    x.insert(0, "customer_id", np.arange(400))
    x["opened"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(360, size=400), "D")
    x["shop"] = rng.choice(["north", "south", None], 400)
    x["embedding"] = list(rng.normal(size=(400, 3)))
    y = np.where((x.opened.dt.month > 6) & (x.shop != "north"), "yes", "no")
    model = VBClassifier(**QUICK | {"epochs": 15}).fit(x, y)
    why = model.explain(x[:20])
    assert why.shape == (20, 11, 2) and why.feature_names == list(x)
    assert_adds_up(why, model, x[:20])
    importance = pd.Series(np.abs(why[:, :, "yes"].values).mean(0), x.columns)
    assert set(importance.nlargest(2).index) == {"opened", "shop"} and importance["customer_id"] == 0
    alone = model.explain(x[7:8].drop(columns="customer_id").iloc[:, ::-1])
    np.testing.assert_allclose(alone.values[0], why.values[7], atol=1e-5)

    plt.switch_backend("agg")
    shap.plots.beeswarm(why[:, :, "yes"], show=False)
    plt.close()
    axes = shap.plots.waterfall(why[0, :, "yes"], show=False)
    assert any("opened" in label.get_text() for label in axes.get_yticklabels())
    plt.close()


def test_a_category_with_empty_cells_can_be_plotted(harvest):
    import matplotlib.pyplot as plt

    x = harvest[["width", "region"]].mask(np.arange(180).reshape(90, 2) % 7 == 0)
    why = VBClassifier(**QUICK).fit(x, harvest.grade).explain(x[:20])
    assert why.data[3, 1] == "(empty)" and np.isnan(why.data[0, 0])
    plt.switch_backend("agg")
    shap.plots.scatter(why[:, "region", 0], show=False)
    shap.plots.scatter(why[:, "width", 0], color=why[:, :, 0], show=False)
    plt.close("all")


def test_a_text_is_explained_by_its_words(reader):
    texts = ["hello my parcel again", "", "please help with the refund today thanks again soon hello"]
    why = reader.explain(texts)
    assert_adds_up(why, reader, texts)
    assert ["".join(words) for words in why.data] == texts
    for row, topic, word in ((0, "shipping", "parcel"), (2, "billing", "refund")):
        one = why[row, :, topic]
        assert one.data[one.values.argmax()].strip() == word
    assert "parcel" in shap.plots.text(why[0], display=False)
    assert "refund" in shap.plots.text(why[:, :, "billing"], display=False)


def test_two_words_get_the_closed_form(reader):
    none, first, second, both = reader.predict_proba(["", "refund", "parcel", "refund parcel"])
    expected = np.stack([first - none + both - second, second - none + both - first]) / 2
    np.testing.assert_allclose(reader.explain(["refund parcel"]).values[0], expected, atol=1e-5)


def test_long_and_unspaced_texts_are_cut_into_few_pieces():
    assert words_of("返金 now") == ["返", "金 ", "now"]
    text = "one two three " * 500
    assert len(words_of(text)) <= MAX_WORDS and "".join(words_of(text)) == text


@pytest.mark.parametrize("run", ["text-table", "embedded-table"])
def test_an_old_run_is_explained_once_it_is_recalibrated(run):
    model = VBClassifier.load(FIXTURES / "format-6" / run, "cpu")
    x = pd.DataFrame(json.loads((FIXTURES / "format-6" / run / "expected.json").read_text())["input"])
    with pytest.raises(InputError, match="recalibrate"):
        model.explain(x)
    model = model.recalibrate(x.assign(size=x["size"] + 0.001), model.predict(x))
    assert_adds_up(model.explain(x[:2]), model, x[:2])
    words = model.explain(x[:2], words="note")
    assert_adds_up(words, model, x[:2])
    np.testing.assert_allclose(words.base_values, model.predict_proba(x[:2].assign(note="")), atol=1e-5)
    with pytest.raises(InputError, match="the model has 'note'"):
        model.explain(x, words="size")


def test_label_sets_sparse_rows_and_a_guide_with_draws_of_its_own(chained, tags):
    assert_adds_up(chained.explain(tags.x[:2]), chained, tags.x[:2])

    class Wide(Guide):
        def forward(self, features):
            return dist.Laplace(features, 1.0).to_event(1)

    x = sparse.random_array((200, 300), density=0.02, format="csr", rng=0)
    model = VBClassifier(Wide, epochs=1, members=1).fit(x, np.arange(200) % 2)
    assert_adds_up(model.explain(x[:2]), model, x[:2])


def test_saving_and_swapping_keep_the_background(fitted, blobs):
    fitted.save("run")
    for other in (VBClassifier.load("run", "cpu"), fitted.swap(blobs.x, blobs.y, epochs=1)):
        assert torch.equal(
            other._predictor.summary.background.rows, fitted._predictor.summary.background.rows
        )


def test_the_csv_gives_the_main_reasons(cli, refused, harvest, reader):
    table = harvest.rename(columns={"width": "=width"})
    model = VBClassifier(**QUICK).fit(table.drop(columns="grade"), table.grade)
    model.save("run")
    table[:6].to_csv("new.csv", index=False)
    answers = pd.read_csv(
        io.StringIO(cli("predict", "run", "new.csv", "--explain", 1).out), dtype=str, na_filter=False
    )
    assert answers.columns[-1] == "explanation"
    why = model.explain(table[:6])
    for row, (label, text) in enumerate(zip(answers.label, answers.explanation, strict=True)):
        values = why[row, :, label].values
        name = why.feature_names[values.argmax()]
        escape = "'" if name == "=width" else ""
        assert text == f"{escape}{name} = {table[name][row]} ({values.max():+.3f})"
    assert "1 or more" in refused("predict", "run", "new.csv", "--explain", 0)

    reader.save("reader")
    Path("new.csv").write_text("text\nhello my parcel again\n")
    assert '""parcel"" (+0.' in cli("predict", "reader", "new.csv", "--explain", 2).out


def test_images_are_refused(pictures):
    with pytest.raises(InputError, match="reads images"):
        VBClassifier.load(FIXTURES / "format-6" / "images", "cpu").explain(pictures[0])


def test_the_report_ranks_columns_and_words_and_keeps_them_text(cli, notes, draws_reports):
    markup = "<img/src=x/onerror=alert(1)>$^$"
    table = notes.assign(note=notes.note.str.replace("refund", markup), side=np.resize(["<b>l", "r"], 400))
    table.rename(columns={"note": "<i>note"}).to_csv("t.csv", index=False)
    cli(
        "train",
        "--data",
        "t.csv",
        "--target",
        "topic",
        "--subgroups",
        "side",
        "--members",
        2,
        "--epochs",
        6,
        "--out",
        "run",
    )
    html = Path("run/report.html").read_text("utf-8")
    assert "&lt;img/src=x/onerror" in html and "&lt;i&gt;note" in html and "side = &lt;b&gt;l" in html
    assert "<img/" not in html and "<i>" not in html and "<b>" not in html
    blocks = json.loads(Path("run/report.json").read_text("utf-8"))[""]["importance"]["blocks"]
    assert [block["kind"] for block in blocks] == ["figure", "figure", "table"]
    favoured = {word: topic for word, topic, *_ in blocks[2]["rows"][:12]}
    assert favoured[markup] == "billing" and favoured["parcel"] == "shipping"
