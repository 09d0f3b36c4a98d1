"""A pretrained model gives the features that its own library gives, or is refused."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers

from pyro_vbc import InputError, VBClassifier
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.images.huggingface import HuggingFace
from pyro_vbc.store import onnx

QUICK = {"epochs": 1, "members": 1, "device": "cpu"}
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TEXTS = ["refund", "my Parcel is wrong", "please help with the invoice again today " * 5]


def our_embeddings(folder, notes):
    model = VBClassifier(text_encoder=f"hf:{folder}", **QUICK).fit(notes[["note"]][:60], notes.topic[:60])
    model.save("run")
    model = VBClassifier.load("run", "cpu")
    stem = model.module_.encoder.stem
    return stem.unscaled(model._rows(TEXTS).take(slice(None))).numpy()


def their_embeddings(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu").encode(TEXTS, normalize_embeddings=True)


def as_sentence_model(folder, mode, prompt=None, include_prompt=True):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(folder)), modules.Pooling(8, mode, include_prompt=include_prompt)]
    prompts = {"prompts": {"query": prompt}, "default_prompt_name": "query"} if prompt else {}
    SentenceTransformer(modules=parts, device="cpu", **prompts).save("model", create_model_card=False)
    return folder.parent / "model"


@pytest.mark.parametrize(
    ("mode", "prompt"), [("mean", None), ("cls", None), ("lasttoken", None), ("max", "hello please ")]
)
def test_pooling_and_prompts_equal_sentence_transformers(language_model, notes, mode, prompt):
    folder = as_sentence_model(language_model, mode, prompt)
    np.testing.assert_allclose(our_embeddings(folder, notes), their_embeddings(folder), atol=1e-4)


def test_the_stated_length_and_case_hold(language_model, notes):
    vocabulary = transformers.AutoTokenizer.from_pretrained(language_model).get_vocab()
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(language_model)
    folder = as_sentence_model(language_model, "mean")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 7, "do_lower_case": true}')
    np.testing.assert_allclose(our_embeddings(folder, notes), their_embeddings(folder), atol=1e-4)


def test_a_bare_causal_model_pools_its_last_token(language_model, notes):
    config = transformers.LlamaConfig(vocab_size=40, max_position_embeddings=18, pad_token_id=0, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(language_model)
    np.testing.assert_allclose(
        our_embeddings(language_model, notes), their_embeddings(language_model), atol=1e-4
    )


def test_a_prompt_that_is_left_out_of_the_pooling_is_refused(language_model, notes):
    with pytest.raises(InputError, match="leaves its prompt out"):
        our_embeddings(as_sentence_model(language_model, "mean", "hello ", include_prompt=False), notes)


def test_a_checkpoint_that_lacks_weights_is_refused(language_model):
    path = language_model / "model.safetensors"
    weights = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file({k: v for k, v in weights.items() if "pooler" not in k}, path)
    assert hub.Model.pretrained(str(language_model)).model.config.hidden_size == 8
    safetensors.torch.save_file({k: v for k, v in weights.items() if "position" not in k}, path)
    with pytest.raises(InputError, match=r"lacks the weights 'embeddings\.position_embeddings\.weight'"):
        hub.Model.pretrained(str(language_model))


def test_a_known_model_type_with_code_of_its_own_is_refused(language_model):
    config = json.loads((language_model / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "modeling_mine.MyBertModel"}
    (language_model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="needs code of its own"):
        hub.architecture(str(language_model), "input_ids")


def test_cached_weights_that_are_cut_short_are_named(language_model, hub_cache):
    path = language_model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"snapshots.0{40}.model\.safetensors is cut short") as raised:
        hub.Model.pretrained(hub_cache.add(language_model))
    assert not isinstance(raised.value, hub.Unavailable)


def test_the_revision_is_recorded_and_can_be_pinned(language_model, hub_cache, notes):
    name = hub_cache.add(language_model)
    hub_cache.list_files("config.json")
    older = "1" * 40
    shutil.copytree(language_model, hub_cache.repository / "snapshots" / older)
    shutil.copy(*(hub_cache.repository / "trees" / f"{commit}.json" for commit in (hub_cache.COMMIT, older)))
    for suffix, commit in (("", hub_cache.COMMIT), (f"@{older}", older)):
        model = VBClassifier(text_encoder=f"hf:{name}{suffix}", **QUICK).fit(notes[["note"]], notes.topic)
        model.save("run", overwrite=True)
        assert pd.read_json("run/config.json", typ="series")["plan"]["preprocessing"]["revision"] == commit


def backbone_of(model):
    model.save_pretrained("vision")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vision")
    return HuggingFace("hf:vision").backbone(download=True).eval()


def test_a_masked_autoencoder_sees_every_patch():
    model = transformers.ViTMAEModel(transformers.ViTMAEConfig(image_size=16, patch_size=4, **SIZES)).eval()
    backbone, x = backbone_of(model), torch.randn(3, 3, 16, 16)
    model.config.mask_ratio = 0.0
    tokens = model(x).last_hidden_state
    assert backbone(x).equal(backbone(x))
    torch.testing.assert_close(backbone(x), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


def test_registers_are_pooled_as_transformers_pools_them():
    config = transformers.Dinov2WithRegistersConfig(image_size=16, patch_size=4, **SIZES)
    model = transformers.Dinov2WithRegistersForImageClassification(config).eval()
    model.dinov2_with_registers.embeddings.register_tokens.data.normal_()
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(model.classifier(backbone_of(model)(x)), model(x).logits)


def test_a_graph_too_large_for_onnx_is_refused(fitted, monkeypatch, tmp_path):
    monkeypatch.setattr(onnx, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="an ONNX file holds at most 2 GB"):
        onnx.to_onnx(fitted._predictor, tmp_path / "model.onnx")


@pytest.mark.parametrize("is_sentence_model", [False, True])
def test_a_chat_template_that_sentence_transformers_applies_is_refused(
    language_model, notes, is_sentence_model
):
    template = "hello {% for message in messages %}{{ message['content'] }}{% endfor %} thanks"
    (language_model / "chat_template.jinja").write_text(template)
    folder = as_sentence_model(language_model, "mean") if is_sentence_model else language_model
    with pytest.raises(InputError, match="wraps each text in a chat template"):
        our_embeddings(folder, notes)


def test_an_older_sentence_model_leaves_its_chat_template_unused(language_model, notes):
    folder = as_sentence_model(language_model, "mean")
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 18}')
    (folder / "chat_template.jinja").write_text("hello {{ messages[0]['content'] }}")
    np.testing.assert_allclose(our_embeddings(folder, notes), their_embeddings(folder), atol=1e-4)
