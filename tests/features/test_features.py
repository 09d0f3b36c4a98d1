import torch

from pyro_vbc import VBClassifier
from pyro_vbc.encoders.feature_cache import BackboneCache


def test_the_cache_encodes_a_row_once_and_tells_backbones_apart():
    backbone, seen = torch.nn.Linear(4, 2).requires_grad_(False), []

    def through(batch):
        cache = BackboneCache(backbone, "mean")
        return cache.through(lambda rows: seen.append(len(rows)) or backbone(rows.flatten(1)), batch)

    x = torch.randn(5, 2, 2)
    through(x[:3])
    assert torch.allclose(through(x), backbone(x.flatten(1))) and seen == [3, 2]
    backbone.weight += 1
    assert torch.allclose(through(x), backbone(x.flatten(1))) and seen == [3, 2, 5]


def test_ten_labelled_sentences_are_text_and_not_ten_categories(notes):
    few = notes.drop_duplicates("note").groupby("topic").head(3)[:10]
    model = VBClassifier(encoder="text", members=1, epochs=1).fit(few.note.tolist(), few.topic)
    assert len(model._predictor.schema.texts) == 1


def test_text_alone_takes_the_sentence_model_with_few_labels_or_many(notes, language_model, monkeypatch):
    name = f"hf:{language_model}"
    monkeypatch.setattr("pyro_vbc.features.backbones.SENTENCE_MODELS", (name, name))
    few = VBClassifier(members=1, epochs=1).fit(notes.note[:60].tolist(), notes.topic[:60])
    many = VBClassifier(members=1, epochs=1).fit(notes.note.tolist(), notes.topic)
    assert (few._predictor.config.text_encoder, many._predictor.config.text_encoder) == (name, name)
    grown = few.swap(notes.note[:70].tolist(), [*notes.topic[:60], *["other"] * 10])
    assert "other" in grown.classes_ and grown._predictor.config.text_encoder == name


def test_backbones_that_differ_in_any_one_value_share_no_cache():
    backbone = torch.nn.Sequential(torch.nn.Linear(200, 200), torch.nn.BatchNorm1d(200))
    names = {BackboneCache(backbone, "").name}
    for tensor in (backbone[0].weight.data, backbone[1].running_var):
        tensor.view(-1)[-1] += 1
        names.add(BackboneCache(backbone, "").name)
    assert len(names) == 3
