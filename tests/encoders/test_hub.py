"""Loading from the hub's cache, and reading a sentence model's pooling. The hub's client is offline."""

import json
import pathlib
from unittest.mock import Mock

import pytest
import transformers

from pyro_vbc import DataWarning, InputError, VBClassifier
from pyro_vbc.encoders import hub
from pyro_vbc.encoders.tables.pooling import pooling_of

POOLING_FILE = "1_Pooling/config.json"


def pools_first_token(name):
    return pooling_of(name, {}) == "cls"


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *classes):
    modules = [
        {"path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(classes)
    ]
    write_json(folder / "modules.json", modules)


@pytest.mark.parametrize(
    ("settings", "first_token"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "include_prompt": True}, False),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, False),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, True),
        ({"pooling_mode": "mean"}, False),
        ({"pooling_mode": "cls"}, True),
        ({"pooling_mode": ["cls"]}, True),
    ],
)
def test_mean_and_first_token_pooling_are_read(tmp_path, settings, first_token):
    write_modules(tmp_path, "Transformer", "Pooling", "Normalize")
    write_json(tmp_path / POOLING_FILE, settings)
    assert pools_first_token(str(tmp_path)) is first_token


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}, "cls and mean"),
        ({"pooling_mode": ["mean", "max"]}, "mean and max"),
    ],
)
def test_other_pooling_is_refused(tmp_path, settings, mode):
    write_json(tmp_path / POOLING_FILE, settings)
    with pytest.raises(InputError, match=f"uses {mode} pooling, which is not supported"):
        pools_first_token(str(tmp_path))


def test_a_fit_refuses_a_model_with_a_dense_module(notes, language_model):
    write_modules(language_model, "Transformer", "Pooling", "Dense", "Normalize")
    write_json(language_model / POOLING_FILE, {"pooling_mode": "mean"})
    with pytest.raises(InputError, match="has a Dense module, which is not supported"):
        VBClassifier(text_encoder=f"hf:{language_model}").fit(notes[["note"]], notes.topic)


def test_the_list_of_modules_says_where_the_pooling_file_is(tmp_path):
    write_json(tmp_path / "modules.json", [{"path": "pool", "type": "sentence_transformers.models.Pooling"}])
    with pytest.raises(InputError, match=r"lacks its file pool/config\.json"):
        pools_first_token(str(tmp_path))
    write_json(tmp_path / "pool/config.json", {"pooling_mode": "cls"})
    assert pools_first_token(str(tmp_path))


@pytest.mark.parametrize("filename", ["modules.json", POOLING_FILE])
@pytest.mark.parametrize("text", ["{", "null", "[1]"])
def test_a_damaged_file_is_an_error(tmp_path, filename, text):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / filename).write_text(text)
    with pytest.raises(InputError, match=f"could not read the file {filename}"):
        pools_first_token(str(tmp_path))


def test_a_folder_with_no_pooling_file_gets_the_mean(language_model):
    assert not pools_first_token(str(language_model))


def test_a_hub_model_with_no_pooling_file_gets_the_mean(language_model, hub_cache, monkeypatch):
    download = Mock(side_effect=lambda *_, **__: hub_cache.list_files("config.json"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    name = hub_cache.add(language_model)
    assert not pools_first_token(name)
    assert not pools_first_token(name)
    assert download.call_count == 1


def test_offline_a_file_that_is_not_cached_is_not_taken_to_be_missing(language_model, hub_cache):
    with pytest.raises(hub.Unavailable, match=r"could not get the file modules\.json of 'owner/model'"):
        pools_first_token(hub_cache.add(language_model))


def test_a_pooling_file_that_cannot_be_fetched_is_an_error(language_model, hub_cache):
    hub_cache.list_files("config.json", POOLING_FILE)
    with pytest.raises(hub.Unavailable, match=f"could not get the file {POOLING_FILE}"):
        pools_first_token(hub_cache.add(language_model))


def test_a_cached_model_is_loaded_without_the_hub(language_model, hub_cache, monkeypatch, capsys):
    load = Mock(wraps=transformers.AutoModel.from_pretrained)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", load)
    name = hub_cache.add(language_model)
    hub.download_weights(name)
    hub.Model.pretrained(name)
    assert [call.kwargs["local_files_only"] for call in load.call_args_list] == [True]
    assert "downloading" not in capsys.readouterr().err


def test_a_hub_name_keeps_its_slash_on_windows(language_model, hub_cache, monkeypatch, capsys):
    class WindowsPath(pathlib.PureWindowsPath):
        def expanduser(self):
            return self

        def is_dir(self):
            return False

    # Any Path that the module makes of the name would now have a backslash.
    monkeypatch.setattr(hub, "Path", WindowsPath, raising=False)
    write_modules(language_model, "Transformer", "Pooling")
    write_json(language_model / POOLING_FILE, {"pooling_mode": "cls"})
    name = hub_cache.add(language_model)
    assert hub.architecture(name, "input_ids")["model_type"] == "bert"
    assert pools_first_token(name)
    assert "downloading" not in capsys.readouterr().err


def test_a_folder_may_start_with_a_tilde(language_model, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(language_model.parent))
    assert hub.architecture("~/bert", "input_ids")["model_type"] == "bert"


def test_offline_a_cache_of_transformers_alone_falls_back_to_ngrams(
    notes, language_model, hub_cache, monkeypatch
):
    name = f"hf:{hub_cache.add(language_model)}"
    monkeypatch.setattr("pyro_vbc.features.backbones.SENTENCE_MODELS", (name, name))
    with pytest.warns(DataWarning, match="Meanwhile the texts are read as n-grams"):
        model = VBClassifier(epochs=1, members=1).fit(notes[["note"]][:60], notes.topic[:60])
    assert model._predictor.plan.encoder == "text"
