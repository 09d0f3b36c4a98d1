"""Declared classes, and what their names, descriptions and attributes teach."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from conftest import TOPICS, WORDS, save_tokenizer
from PIL import Image
from sklearn.base import clone

from pyro_vbc import DataWarning, InputError, Prior, VBClassifier
from pyro_vbc.data.readers.class_lists import read_classes
from pyro_vbc.features.names import as_words, named_rows, phrases

pytestmark = pytest.mark.usefixtures("short_rounds")

DESCRIBED = {topic: " ".join(words) for topic, words in TOPICS.items()}
QUICK = {"members": 2, "epochs": 25, "device": "cpu"}


@pytest.mark.parametrize(
    "name", ["card_arrival", "CardArrival", "card-arrival", "CARD ARRIVAL", "cardArrival"]
)
def test_a_name_is_read_as_words(name):
    assert as_words(name) == "card arrival"


def test_codes_say_nothing_unless_they_are_described_or_few():
    assert phrases(dict.fromkeys(["Q17", "Q18"])) == phrases(dict.fromkeys(["class 1", "class 2", 3])) == {}
    assert phrases({"Q17": "Lost card", "Q18": None, "top_up": "Add money"}) == {
        "Q17": "Lost card",
        "top_up": "top up: Add money",
    }
    assert "w2" in phrases(dict.fromkeys(["w2", "taxes", "income", "payday", "insurance", "退款"]))


def test_names_alone_classify_text_and_promise_nothing(notes, reader):
    texts = notes.note.tolist()
    model = VBClassifier(classes=DESCRIBED, text_encoder=reader, **QUICK).fit(texts[:300])
    assert model.score(texts[300:], notes.topic[300:]) > 0.85
    with pytest.warns(DataWarning, match="no row can be accepted"):
        answers = model.decide(texts[300:], 0.2)
    assert not answers.accept.any() and (answers.set.map(len) == 3).all()
    assert np.isnan(model.label_quality_).all() and len(model.label_quality_) == 300
    assert "no accuracy or coverage is known" in repr(model.report(texts))
    assert len(model.suggest(texts[:300], 290)) == 290  # no row counts as labelled
    model.save("run")
    loaded = VBClassifier.load("run", "cpu")
    assert loaded.classes == DESCRIBED == clone(model).classes
    np.testing.assert_allclose(loaded.predict_proba(texts), model.predict_proba(texts), atol=1e-5)
    assert loaded.recalibrate(texts[:300], notes.topic[:300]).accept(texts[300:], 0.2).mean() > 0.5


def test_a_class_without_labelled_rows_is_predicted_from_its_name(notes, reader):
    y = notes.topic.where((notes.index < 40) & (notes.topic != "login"), None)
    rows = {"X": notes.note[:300], "y": y[:300], "train_only": np.ones(300, bool)}
    model = VBClassifier(classes=DESCRIBED, text_encoder=reader, **QUICK).fit(**rows)
    for fitted in (model, model.swap(**rows, guide="fvvc")):
        assert (fitted.predict(notes.note[300:])[notes.topic[300:] == "login"] == "login").mean() > 0.7


def test_codes_change_nothing_with_labels_and_are_refused_without(notes, reader):
    codes = notes.topic.map({"billing": "Q1", "login": "Q2", "shipping": "Q3"})
    settings = QUICK | {"text_encoder": reader, "epochs": 3}
    declared = VBClassifier(classes=["Q1", "Q2", "Q3"], **settings)
    plain = VBClassifier(**settings).fit(notes.note, codes.where(notes.index < 30, None))
    declared.fit(notes.note, codes.where(notes.index < 30, None))
    np.testing.assert_allclose(declared.predict_proba(notes.note), plain.predict_proba(notes.note), atol=1e-5)
    with pytest.raises(InputError, match="'Q1', 'Q2', 'Q3' have no names that say what they are"):
        declared.fit(notes.note)


def test_a_tables_names_only_declare_its_classes(blobs):
    y = np.array(["low", "MID", "top"])[blobs.y]
    model = VBClassifier(classes=["top", "low", "mid", "odd"], members=2, epochs=3).fit(blobs.x, y)
    assert model.classes_.tolist() == ["low", "mid", "odd", "top"]
    assert model.predict_set(blobs.x).shape == (1500, 4) and model.predict_proba(blobs.x)[:, 2].mean() < 0.02
    with pytest.raises(InputError, match="names can teach only"):
        model.fit(blobs.x)
    with pytest.raises(
        InputError, match="label 'lwo', which is not among the declared classes; the nearest is 'low'"
    ):
        model.fit(blobs.x, np.where(y == "low", "lwo", y))
    numbered = VBClassifier(classes=range(4), members=2, epochs=1).fit(blobs.x, blobs.y)
    assert numbered.classes_.tolist() == [0, 1, 2, 3] and numbered.predict(blobs.x).dtype.kind == "i"


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ("names.txt", "classes must be a list"),
        (["a"], "only one class"),
        (["a", "b", "a"], "twice"),
        (["a", None], "text or a whole number"),
        ({"a": [1, 0], "b": [1]}, "same length"),
        ({"a": [1, np.nan], "b": [1, 0]}, "vector of numbers"),
    ],
)
def test_bad_classes_are_refused(blobs, classes, message):
    with pytest.raises(InputError, match=message):
        VBClassifier(classes=classes).fit(blobs.x, blobs.y)


def test_a_class_with_no_rows_is_predicted_from_its_attributes():
    rng = np.random.default_rng(0)
    attributes = np.array(list(itertools.product([0, 1], repeat=4)))
    y = rng.integers(16, size=3000)
    x = 3 * attributes[y] @ np.linalg.qr(rng.normal(size=(6, 4)))[0].T + rng.normal(0, 0.5, (3000, 6))
    is_seen = ~np.isin(y, [5, 10])
    model = VBClassifier(classes=dict(enumerate(attributes)), members=2, epochs=10).fit(
        x[is_seen], y[is_seen]
    )
    assert model.score(x[is_seen], y[is_seen]) > 0.9 and model.score(x[~is_seen], y[~is_seen]) > 0.5
    centred = torch.nn.functional.normalize(torch.tensor(attributes - 0.5).float(), dim=1)
    directions = model.module_.prior.directions()
    torch.testing.assert_close(directions @ directions.T, centred @ centred.T, atol=1e-5, rtol=0)
    model.save("run")
    assert VBClassifier.load("run").predict(x).tolist() == model.predict(x).tolist()


def test_a_prior_of_ones_own_is_told_of_the_classes(notes, reader):
    told = []

    class Listening(Prior):
        def describe(self, classes, vectors):
            told.append((classes, vectors))

        def directions(self):
            return torch.eye(self.num_classes, self.dim, device=self.log_scale.device)

    settings = {"text_encoder": reader, "members": 2, "epochs": 1}
    VBClassifier(prior=Listening, classes=DESCRIBED, **settings).fit(notes.note, notes.topic)
    ((classes, vectors),) = told
    assert classes == list(TOPICS) and vectors.shape == (3, 64) and vectors.any(1).all()
    with pytest.raises(InputError, match="needs a vector for each class"):
        VBClassifier(prior="described", **settings).fit(notes.note, notes.topic)


def test_the_command_trains_from_names_and_shows_typical_rows(notes, reader, cli, refused, draws_reports):
    notes[["note"]].to_csv("pool.csv", index=False)
    pd.DataFrame(DESCRIBED.items(), columns=["Class", "Description"]).to_csv(
        "classes.csv", index=False, sep=";"
    )
    command = [
        "train",
        "--data",
        "pool.csv",
        "--classes",
        "classes.csv",
        "--text-encoder",
        reader,
        "--out",
        "run",
    ]
    said = cli(*command, "--members", 2, "--epochs", 10)
    assert "no accuracy or coverage is known" in said.out and "accuracy " not in said.out.partition("\n")[2]
    for topic, words in TOPICS.items():
        (line,) = (line for line in said.out.splitlines() if line.startswith(topic))
        assert any(word in line for word in words)
    assert "Typical rows" in Path("run/report.html").read_text("utf-8")
    assert "finished already" in cli(*command, "--members", 2, "--epochs", 10, "--resume").err
    assert "Accepted 0 rows" in cli("predict", "run", "pool.csv", "--max-error", 0.1).err
    assert "no column 'label'" in refused(*command, "--overwrite", "--target", "label")
    pytest.importorskip("onnxruntime")
    cli("export", "run", "--onnx", "model.onnx")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("lost card\nrefund, late\ncafé\n", "utf-8"),
        ("\r\nlost card \r\n\r\nrefund, late\r\ncafé", "utf-8-sig"),
        ('lost card\n"refund, late"\ncafé\n', "utf-16"),
        ('class\nlost card\n"refund, late"\ncafé\n', "utf-8"),
        ("id;Class;description\n1;lost card;\n2;refund, late;\n3;café;\n;;\n", "cp1252"),
    ],
)
def test_a_list_of_classes_is_read_however_it_was_saved(text, encoding):
    Path("classes.csv").write_bytes(text.encode(encoding))
    assert read_classes(Path("classes.csv")) == [("lost card", None), ("refund, late", None), ("café", None)]


def test_a_table_of_classes_without_its_header_is_refused():
    Path("classes.csv").write_text("Q1,lost card\nQ2,refund\n")
    with pytest.raises(InputError, match="no column is headed class"):
        read_classes(Path("classes.csv"))


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_photos_meet_their_names_as_in_the_models_own_library(family, pictures, cli):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    text = sizes | {"vocab_size": len(WORDS), "max_position_embeddings": 12, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(
        family, vision_config=sizes | {"patch_size": 16, "image_size": 32}, text_config=text
    )
    peer = transformers.AutoModel.from_config(config).eval()
    peer.save_pretrained(family)
    save_tokenizer(family)
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    processor.save_pretrained(family)
    images = [Image.fromarray(pixels).resize((32, 32)) for pixels in pictures[0]]
    names = ["invoice", "parcel", "password"]
    model = VBClassifier(classes=names, encoder=f"hf:{family}", freeze=True, members=2, epochs=2).fit(images)

    featurizer = model._predictor.featurizer
    ours = featurizer.features(model._rows(images)).take(slice(None))
    ours = ours @ named_rows(featurizer, model._predictor.config, names).vectors(3).T
    tokenizer = transformers.AutoTokenizer.from_pretrained(family)
    tokens = tokenizer([f"a photo of {name}." for name in names], padding="max_length", max_length=12)
    with torch.no_grad():
        theirs = peer(
            torch.tensor(tokens["input_ids"]), **processor(images, return_tensors="pt")
        ).logits_per_image
    for own, other in zip(ours.T, (theirs - theirs.mean(1, keepdim=True)).T, strict=True):
        assert np.corrcoef(own, other)[0, 1] > 0.93  # their features also have a length of 1

    model.save("run")
    shutil.rmtree(family)
    loaded = VBClassifier.load("run", "cpu")
    np.testing.assert_allclose(loaded.predict_proba(images), model.predict_proba(images), atol=1e-5)
    assert not any("text" in name for name in loaded._predictor.state_dict())
    pytest.importorskip("onnxruntime")
    cli("export", "run", "--onnx", "model.onnx")
