"""`model.config` against a config.json that was edited by hand."""

import json

import pytest
import torch
from toy_families import FAMILIES
from transformers import AutoConfig

import ds_pipeline_data as dpd
from ds_pipeline_data.models import model_config, split_model

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 6, "max_position_embeddings": 256}
# In the form that published models have, with the rotary settings as keys of their own.
PUBLISHED = {
    "llama": {"rope_theta": 500000.0, "rope_scaling": YARN},
    "qwen2": {"rope_theta": 1e6, "sliding_window": 8, "max_window_layers": 3},
    "gpt_neox": {"rotary_emb_base": 500, "rotary_pct": 0.5},
    "phi": {"rope_theta": 500.0, "partial_rotary_factor": 0.5},
    "gemma3_text": {"rope_theta": 500.0, "rope_local_base_freq": 50.0, "rope_scaling": {**LINEAR, "factor": 8.0}},
}
EDITS = [
    ("llama", {"rope_theta": 100.0}),
    ("llama", {"rope_scaling": LINEAR}),
    ("llama", {"rope_scaling": None}),
    ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 7.0}),
    ("qwen2", {"rope_scaling": YARN}),
    ("gpt_neox", {"rotary_emb_base": 100}),
    ("gpt_neox", {"rotary_pct": 1.0}),
    ("phi", {"partial_rotary_factor": 1.0}),
    ("phi", {"rope_scaling": LINEAR}),
    ("gemma3_text", {"rope_theta": 100.0}),
    ("gemma3_text", {"rope_local_base_freq": 5.0}),
    ("gemma3_text", {"rope_scaling": LINEAR}),
    ("gemma3_text", {"rope_scaling": None}),
]


def folder_with(folder, content):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(content))
    return str(folder)


def published(family, **changes):
    return {"model_type": family, **SIZES, **PUBLISHED[family], **changes}


@pytest.mark.parametrize("is_saved_again", [False, True], ids=["as_published", "as_transformers_saves_it"])
@pytest.mark.parametrize(("family", "edit"), EDITS)
def test_a_rotary_setting_means_what_it_does_in_a_published_config(tmp_path, family, edit, is_saved_again):
    base = folder_with(tmp_path / "base", published(family))
    if is_saved_again:
        AutoConfig.from_pretrained(base).save_pretrained(base)
    by_hand = AutoConfig.from_pretrained(folder_with(tmp_path / "edited", published(family, **edit)))
    assert by_hand.rope_parameters != AutoConfig.from_pretrained(base).rope_parameters
    model_config(base, edit).save_pretrained(tmp_path / "saved")
    assert AutoConfig.from_pretrained(tmp_path / "saved").rope_parameters == by_hand.rope_parameters


def test_settings_that_follow_from_an_edited_one_follow_it(tmp_path):
    edit = {"use_sliding_window": True, "num_hidden_layers": 4}
    config = model_config(folder_with(tmp_path / "base", published("qwen2")), edit)
    assert config.layer_types == [*["full_attention"] * 3, "sliding_attention"]


def test_one_rotary_parameter_can_be_edited_and_null_is_the_familys_default(tmp_path):
    base = folder_with(tmp_path / "base", published("llama"))
    assert model_config(base, {"rope_parameters": {"factor": 8.0}}).rope_parameters == {
        **YARN,
        "factor": 8.0,
        "rope_theta": 500000.0,
    }
    assert model_config(base, {"rope_theta": None}).rope_parameters["rope_theta"] == 10000.0


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_multimodal_models_text_settings_are_edited_and_the_others_stay(tmp_path, is_nested):
    AutoConfig.for_model("qwen3_vl", **FAMILIES["qwen3_vl"]).save_pretrained(tmp_path)
    edit = {"rope_theta": 100, "attention_dropout": 0, "rms_norm_eps": 0.5}
    expected = AutoConfig.from_pretrained(tmp_path)
    expected.text_config.rope_parameters["rope_theta"] = 100
    expected.text_config.rms_norm_eps = 0.5
    assert model_config(str(tmp_path), {"text_config": edit} if is_nested else edit).to_dict() == expected.to_dict()


@pytest.mark.parametrize(
    ("family", "edit", "message"),
    [
        ("gpt2", {"rope_theta": 100}, "rope_theta isn't a setting of gpt2"),
        ("llama", {"temperature": 0.5}, "temperature isn't a setting of llama"),
        ("llama", {"rope_scaling": {"factor": 2.0}}, "factor has no effect without a scaling"),
        ("nemotron_h", {"num_hidden_layers": 2}, "num_hidden_layers has no effect"),
        ("llama", {"rope_scaling": 2}, "rope_scaling is 2. Give a mapping"),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": LINEAR}, "Give only one"),
        ("llama", {"rope_parameters": {"factr": 2.0}}, "factr"),
        ("llama", {"rope_scaling": {"rope_type": "yran", "factor": 2.0}}, "yran"),
        ("gemma3", {"text_config": {"hiden_size": 8}}, "text_config.hiden_size isn't a setting.*hidden_size"),
        ("gemma3", {"head_dim": 8, "text_config": {"head_dim": 4}}, "the same setting"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(family, edit, message):
    with pytest.raises(dpd.DataError, match=message):
        model_config(None, {"model_type": family, **edit})


@pytest.mark.parametrize("edit", [{"attention_dropout": 0.5}, {"rope_theta": 7.0}])
def test_a_file_with_its_text_settings_among_its_own_keeps_them(tmp_path, edit):
    flat = {"model_type": "qwen2_5_vl", **SIZES, "rms_norm_eps": 0.25, "tie_word_embeddings": True, "rope_theta": 500.0}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 1, 1]}
    by_hand = AutoConfig.from_pretrained(folder_with(tmp_path / "edited", {**flat, **edit}))
    config = model_config(folder_with(tmp_path / "base", flat), edit)
    assert config.to_json_string() == by_hand.to_json_string()


def test_another_scaling_keeps_what_the_familys_attention_reads():
    config = model_config(None, {"model_type": "ministral3", "num_hidden_layers": 1, "rope_scaling": None})
    assert "factor" not in config.rope_parameters
    assert len(split_model(config).plans) == 5


def test_fewer_layers_are_refused_with_the_lists_that_must_follow(tmp_path):
    AutoConfig.for_model("gemma3", **FAMILIES["gemma3"]).save_pretrained(tmp_path)
    with pytest.raises(dpd.DataError, match="edit layer_types too"):
        model_config(str(tmp_path), {"num_hidden_layers": 2})


def test_an_older_spelling_is_taken():
    assert model_config(None, {"model_type": "llama", "torch_dtype": "bfloat16"}).dtype == torch.bfloat16
