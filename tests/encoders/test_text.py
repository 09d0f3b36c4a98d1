import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.data.examples import ReadOptions
from pyro_vbc.data.groups import group_duplicates
from pyro_vbc.data.readers.memory import as_examples, as_inputs
from pyro_vbc.data.readers.sources import stream_for_prediction
from pyro_vbc.data.tables.columns import detect_column
from pyro_vbc.data.tables.schema import TableSchema
from pyro_vbc.encoders.tables.ngrams import Bag
from pyro_vbc.inference.ensemble import member, stack_members

QUICK = {"members": 4, "epochs": 10, "device": "cpu"}


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"Patient record {i}" for i in range(60)], "ignored"),
        ([f"user{i}@example.org" for i in range(60)], "ignored"),
        ([f"INV {i:05}" for i in range(60)], "ignored"),
        ([f"New {a} and {b}" for a in "abcde" for b in "fghi"] * 3, "category"),
        ([f"New {a} and {b}" for a in "abcdefgh" for b in "ijklmnop"], "text"),
        ([f"we like {a} more than {b}" for a in "abcdefghijkl" for b in "mnopqrstuvw"] * 5, "text"),
        ([f"今日は{a}と{b}です" for a in "山川海空雨雪風花" for b in "犬猫鳥魚馬牛虫羊"], "text"),
    ],
)
def test_free_text_is_told_from_ids_and_categories(cells, kind):
    assert detect_column(as_inputs(pd.DataFrame({"a": cells})), "a").kind == kind


def test_a_repeated_text_is_a_copy_and_an_empty_one_is_not(notes):
    texts = notes.note.drop_duplicates().tolist()[:100]
    frame = pd.DataFrame({"note": [*texts, *texts[:5], "", "", ""]})
    with pytest.warns(DataWarning, match="5 stay with their duplicates in every split, and 2 are so common"):
        units = group_duplicates(as_examples(frame, np.arange(108) % 2)).metadata.unit
    assert units[100:105].tolist() == units[:5].tolist() and len(set(units)) == 103


def test_half_an_emoji_is_a_replacement_character(notes):
    cut, clean = ([f"{note} {end}" for note in notes.note] for end in ("\ud83d", "\ufffd"))
    schema = TableSchema.fit(as_inputs(clean))
    records = [{"text": text} for text in cut]
    Path("cut.json").write_text(json.dumps(records))
    (piece,) = stream_for_prediction("cut.json", ReadOptions())
    expected = schema.encode(as_inputs(clean)).take(slice(None))
    for inputs in (*map(as_inputs, (cut, records, pd.DataFrame(records, dtype=object))), piece.inputs):
        assert torch.equal(schema.encode(inputs).take(slice(None)), expected)


def test_the_weights_are_those_of_tf_idf(notes):
    inputs = as_inputs(notes[["note"]][:40].drop_duplicates())
    schema = TableSchema.fit(inputs)
    codes, weights = schema.encode(inputs).take(slice(None)).chunk(2, 1)
    ours = torch.zeros(len(codes), schema.columns[0].size + 1).scatter_add(1, codes.long(), weights).numpy()
    words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), token_pattern=r"\S+")
    characters = TfidfVectorizer(
        sublinear_tf=True,
        analyzer=lambda text: [
            f" {word} "[i : i + n]
            for word in text.split()
            for n in range(2, 6)
            for i in range(len(word) + 3 - n)
        ],
    )
    theirs = [part.fit_transform(inputs.frame.note).toarray() for part in (words, characters)]
    np.testing.assert_allclose(ours @ ours.T, sum(part @ part.T for part in theirs) / 2, atol=1e-5)


def test_each_member_has_its_own_vectors():
    def bag():
        own = Bag(7, 3, 0.5)
        own.batchable, own.vectors.data = True, torch.randn(8, 3)
        return own

    bags = stack_members(bag, 3).eval()
    codes = torch.randint(8, (3, 5, 4))
    slots = torch.cat([codes, torch.rand(3, 5, 4) * (codes > 0)], -1)
    for i, found in enumerate(bags(slots)):
        expected = (bags.vectors[i][codes[i]] * slots[i, :, 4:, None]).sum(1)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(member(bags, i)(slots[i]), expected)


@pytest.fixture(scope="module")
def both(notes):
    """The label needs the text and the number together."""
    y = notes.topic + np.where(notes["size"] > 0, "-large", "-small")
    return VBClassifier(**QUICK | {"epochs": 25}).fit(notes[["size", "note"]][:300], y[:300]), y


def test_text_beside_other_columns(notes, both):
    model, y = both
    new = notes[300:]
    assert model.score(new, y[300:]) > 0.85
    model.save("run")
    assert "refund" not in Path("run/schema.json").read_text()
    for again in (VBClassifier.load("run", "cpu"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(again.predict_proba(new), model.predict_proba(new))
    shouted = new.assign(note=" " + new.note.str.upper().str.replace(" ", "\n"))
    np.testing.assert_array_equal(model.predict_proba(shouted), model.predict_proba(new))
    with pytest.raises(InputError, match="lacks the columns 'note'"):
        model.predict_proba(new.rename(columns={"note": "body"}))
    assert not model.accept(new.assign(note=None), 0.5).any()
    assert (model.ood_score(new.assign(note="Жёлтый щегол")) > model.ood_threshold_).all()
    assert not model.drift(new)["drifted"] and model.unusual_columns(new.assign(size=99))[0] == ["size"]
    assert model.swap(notes[["size", "note"]][:300], y[:300], guide="fvvc").score(new, y[300:]) > 0.8
    assert model.recalibrate(new, y[300:]).score(new, y[300:]) > 0.85


@pytest.mark.parametrize("form", [list, np.array, pd.Series])
def test_a_list_of_texts_is_a_column(notes, form):
    model = VBClassifier(**QUICK).fit(form(notes.note[:300].tolist()), notes.topic[:300])
    assert model.score(form(notes.note[300:].tolist()), notes.topic[300:]) > 0.95


def test_a_model_of_one_text_takes_any_flat_list_as_that_text(notes):
    model = VBClassifier(**QUICK).fit(notes.note, notes.topic)
    for texts in (["refund"], ["see shot.png"], [""], [None, "a refund"], ["404"]):
        expected = model.predict_proba(pd.DataFrame({"note": texts}))
        for form in (list, np.array, lambda cells: pd.Series(cells, name="query")):
            np.testing.assert_array_equal(model.predict_proba(form(texts)), expected)
    assert model.log_prob(["refund"], ["billing"]) == model.log_prob([{"note": "refund"}], ["billing"])
    with pytest.raises(InputError, match="one text: pass a list"):
        model.predict("a refund")


@pytest.mark.parametrize("form", [pd.array, pd.Index, pd.Categorical, pa.array, pl.Series])
@pytest.mark.parametrize("texts", [["a refund", "no login"], ["我要退款", "打印机坏了"]])
def test_any_librarys_column_of_texts_is_a_list_of_them(form, texts):
    assert as_inputs(form(texts)).frame["text"].tolist() == texts


@pytest.mark.parametrize("first", [None, np.nan, "", "see shot.png"])
def test_the_first_text_does_not_decide_what_a_list_holds(notes, first):
    assert as_inputs([first, *notes.note]).frame["text"].tolist()[1:] == notes.note.tolist()


def test_tags_from_two_text_columns(notes):
    x = pd.DataFrame({"title": notes.note, "body": notes.note[::-1].to_numpy()})
    y = np.stack([notes.topic == "billing", notes.topic[::-1] == "login"], 1).astype(int)
    assert VBClassifier(**QUICK | {"epochs": 20}).fit(x[:300], y[:300]).score(x[300:], y[300:]) > 0.9


def test_another_encoder_leaves_text_out_and_says_so(notes):
    with pytest.warns(DataWarning, match="'note' hold IDs or what this encoder cannot read"):
        model = VBClassifier(encoder="mlp", epochs=1).fit(notes[["size", "note"]], notes.topic)
    assert [column.name for column in model._predictor.schema.used] == ["size"]


def test_the_commands_show_the_text_and_keep_it_text(cli, notes, draws_reports):
    notes[["note", "topic"]].assign(note=notes.note + " <b>").to_csv("t.csv", index=False)
    said = cli(
        "train",
        "--data",
        "t.csv",
        "--target",
        "topic",
        "--encoder",
        "text",
        "--members",
        4,
        "--epochs",
        3,
        "--out",
        "run",
    )
    assert "word and character n-grams: 'note'" in said.err
    page = Path("run/report.html").read_text()
    assert sum(f"{note} &lt;b&gt;" in page for note in notes.note) >= 5
    assert len(cli("predict", "run", "t.csv").out.splitlines()) == 401
    assert json.loads(cli("evaluate", "run", "--json").out)["test"]["rows"] == 80


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_embeddings_are_the_models_own_and_the_run_needs_no_model(notes, language_model, pooling):
    from transformers import AutoModel, AutoTokenizer

    (language_model / "1_Pooling").mkdir()
    (language_model / "1_Pooling/config.json").write_text(
        json.dumps({"pooling_mode_cls_token": pooling == "cls"})
    )
    x = notes[["note", "size"]]
    model = VBClassifier(text_encoder=f"hf:{language_model}", **QUICK | {"epochs": 2}).fit(x, notes.topic)
    tokens = AutoTokenizer.from_pretrained(language_model)(
        x.note[:30].tolist(), padding=True, return_tensors="pt"
    )
    hidden, mask = AutoModel.from_pretrained(language_model)(**tokens)[0], tokens["attention_mask"][..., None]
    expected = torch.nn.functional.normalize(hidden[:, 0] if pooling == "cls" else (hidden * mask).sum(1))
    stem = model.module_.encoder.stem
    found = stem.unscaled(model._rows(x[:30]).take(slice(None)))
    torch.testing.assert_close(found[:, 2:], expected)
    model.save("run")
    shutil.rmtree(language_model)
    np.testing.assert_array_equal(VBClassifier.load("run", "cpu").predict_proba(x), model.predict_proba(x))


@pytest.mark.parametrize(
    ("settings", "columns", "message"),
    [
        ({"text_encoder": "minilm"}, ["note"], "must be hf:NAME"),
        ({"text_encoder": "hf:a", "encoder": "mlp"}, ["note"], "leave encoder and freeze out"),
        ({"text_encoder": "hf:no/such-model"}, ["note"], "could not get the settings of 'no/such-model'"),
        ({"encoder": "text"}, ["size"], "no column of free text"),
    ],
)
def test_what_cannot_work_is_refused(notes, settings, columns, message):
    with pytest.raises(InputError, match=message):
        VBClassifier(**settings).fit(notes[columns], notes.topic)


def test_a_model_without_its_vocabulary_is_refused(notes, language_model):
    for path in language_model.glob("*"):
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()
    with pytest.raises(InputError, match=r"could not read the tokenizer .*no vocabulary"):
        VBClassifier(text_encoder=f"hf:{language_model}").fit(notes[["note"]], notes.topic)


@pytest.mark.parametrize("embedded", [False, True])
def test_onnx_takes_the_slots(cli, notes, both, language_model, embedded):
    runtime = pytest.importorskip("onnxruntime")
    model = both[0]
    if embedded:
        model = VBClassifier(text_encoder=f"hf:{language_model}", members=2, epochs=1)
        model.fit(notes[["note"]], notes.topic)
    model.save("run")
    cli("export", "run", "--onnx", "m.onnx")
    found = runtime.InferenceSession("m.onnx").run(
        None, {"input": model._rows(notes[:9]).take(slice(None)).numpy()}
    )
    np.testing.assert_allclose(found[0], model.predict_proba(notes[:9]), atol=1e-4)
