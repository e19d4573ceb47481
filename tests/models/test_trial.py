"""The trial that proves a split: what it accepts at real sizes, what it refuses, and whether its verdicts are true."""

import functools
import subprocess
import sys

import pytest
import torch
import transformers
from harness import ROOT
from toy_families import FAMILIES, save_family
from toy_models import FAMILIES as OLDER_FAMILIES
from toy_models import config_of, saved_model
from transformers.models.llama import modeling_llama

import ds_pipeline_data as dpd
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.split.trial import UnpackableError
from ds_pipeline_data.models.split.weightless import weightless
from ds_pipeline_data.models.weights.filling import pretrained_weights

TOKENS = torch.randint(2, 256, (2, 20), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([torch.arange(9), torch.arange(11)]).repeat(2, 1)


def saved(family, folder):
    return save_family(family, folder) if family in FAMILIES else saved_model(family, folder)


@pytest.mark.parametrize("family", [*FAMILIES, *OLDER_FAMILIES])
@torch.no_grad()
def test_the_trials_verdicts_hold_for_real_weights(family, tmp_path):
    whole = saved(family, tmp_path)
    config = model_config(str(tmp_path))
    try:
        split, is_packable = split_model(config, packed=True), True
    except UnpackableError:
        split, is_packable = split_model(config), False
    fill = pretrained_weights(split.skeleton, str(tmp_path), torch.float32)
    torch.testing.assert_close(split.logits(fill, TOKENS), whole(input_ids=TOKENS, use_cache=False).logits)
    apart = torch.cat([whole(input_ids=part, use_cache=False).logits for part in TOKENS.split([9, 11], 1)], 1)
    assert torch.allclose(split.logits(fill, (TOKENS, POSITIONS)), apart, atol=1e-4) == is_packable
    # Buffers that no file holds, such as rotary tables.
    own_buffers = dict(weightless(config).named_buffers())
    computed = {name: buffer for name, buffer in whole.named_buffers() if name not in whole.state_dict()}
    torch.testing.assert_close({name: own_buffers[name] for name in computed}, computed, atol=0, rtol=0)


def test_llama_4_takes_packed_rows_only_as_long_as_its_attention_ignores_their_place(tmp_path):
    text_config = {**FAMILIES["llama4"]["text_config"], "floor_scale": 21, "attention_chunk_size": 21}
    whole = save_family("llama4", tmp_path, {"text_config": text_config})
    config = model_config(str(tmp_path))
    for row_length in (None, 21):
        with pytest.raises(dpd.DataError, match=r"depend on its place in the row. Use `packing: none`"):
            split_model(config, packed=True, row_length=row_length)
    split = split_model(config, packed=True, row_length=20)
    fill = pretrained_weights(split.skeleton, str(tmp_path), torch.float32)
    torch.testing.assert_close(split.logits(fill, (TOKENS, POSITIONS))[:, 9:], whole(input_ids=TOKENS[:, 9:]).logits)
    with pytest.raises(dpd.DataError, match=r"a row has 40 tokens, and the model was split for row_length=20"):
        split.logits(fill, TOKENS.repeat(1, 2))


def scale_between_layers(model):
    for layer in model.layers[1:]:
        layer.register_forward_pre_hook(lambda _layer, arguments: (2 * arguments[0], *arguments[1:]), prepend=True)


def go_back_to_an_earlier_layer(model):
    kept = []
    model.layers[2].register_forward_hook(lambda _layer, _arguments, result: kept.append(result))
    model.norm.register_forward_pre_hook(lambda _norm, arguments: arguments[0] + kept.pop())


def read_a_weight_without_its_module(model):
    model.extra = torch.nn.LayerNorm(model.config.hidden_size)
    model.norm.register_forward_pre_hook(lambda _norm, arguments: arguments[0] + model.extra.weight.to("cpu"))


def share_a_weight(model):
    model.layers[3].mlp = model.layers[1].mlp


def look_ahead(model):
    model.norm.register_forward_pre_hook(lambda _norm, arguments: arguments[0] + arguments[0].roll(-1, 1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (scale_between_layers, "changes the hidden states between its layers 0 and 1"),
        (go_back_to_an_earlier_layer, "earlier results"),
        (read_a_weight_without_its_module, "its weight model.extra.weight belongs to no one stage"),
        (share_a_weight, "its layers 1 and 3 share the weight mlp.gate_proj.weight"),
        (look_ahead, "depend on later tokens"),
    ],
)
def test_a_model_that_does_more_than_stages_can_is_refused_with_what_it_does(change, reason, monkeypatch):
    build = modeling_llama.LlamaModel.__init__

    @functools.wraps(build)
    def build_and_change(model, config):
        build(model, config)
        change(model)

    monkeypatch.setattr(modeling_llama.LlamaModel, "__init__", build_and_change)
    with pytest.raises(dpd.DataError, match=f"llama can't be split.*{reason}"):
        split_model(config_of("llama", num_hidden_layers=6))


def test_an_auxiliary_loss_of_another_form_is_refused_only_if_it_is_on(monkeypatch):
    from transformers.models.mixtral import modeling_mixtral

    usual = modeling_mixtral.load_balancing_loss_func
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *given: usual(*given).square())
    settings = {"model_type": "mixtral", **FAMILIES["mixtral"]}
    with pytest.raises(dpd.DataError, match=r"auxiliary loss isn't the usual one.*output_router_logits=false"):
        split_model(model_config(None, settings))
    assert not split_model(model_config(None, {**settings, "output_router_logits": False})).skeleton.routing.coefficient


def test_an_encoder_decoder_is_refused_with_a_remedy():
    with pytest.raises(dpd.DataError, match=r"t5 can't be split.*no causal language model.*model.factory"):
        split_model(transformers.T5Config())


def test_the_page_of_families_has_every_causal_type_of_this_transformers():
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    page = (ROOT / "docs/reference/families.md").read_text()
    assert [family for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if f"`{family}`" not in page] == []
    assert "Crashed" not in page


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3-27b"])
def test_the_sweep_proves_a_large_model_in_little_memory_with_a_nested_config_too(family):
    done = subprocess.run(
        [sys.executable, ROOT / "scripts/families.py", family], capture_output=True, text=True, timeout=300
    )
    _family, _seconds, _, gigabytes, _, verdict = done.stdout.splitlines()[-3].split()
    assert verdict == "packable"
    assert float(gigabytes) < 1.5
