"""Which settings for adapters and freezing are refused, and that each remedy works. No ranks are needed."""

import functools
import json
import sys

import pytest
import torch
from peft_oracle import TOKENS, base_model, logits
from toy_models import config_of, saved_model

from ds_pipeline_data import DataError
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.tuning import Tuning
from ds_pipeline_data.models.weights.filling import FreshWeights, pretrained_weights

MIXTRAL = {"intermediate_size": 8, "num_key_value_heads": 1, "num_local_experts": 2, "router_aux_loss_coef": 0.0}


@functools.cache
def split(family):
    return split_model(config_of(family, **(MIXTRAL if family == "mixtral" else {})))


@pytest.mark.parametrize(
    ("family", "wrong", "words", "right"),
    [
        ("llama", {"rank": 4}, "lora.rank is no setting.* r\\?", {"r": 4}),
        ("llama", {"dropout": 0.1}, "Did you mean lora_dropout", {"lora_dropout": 0.1}),
        ("llama", {"r": "8"}, "lora.r is '8'", {"r": 8}),
        ("llama", {"lora_dropout": 1.0}, "lora_dropout is 1.0", {"lora_dropout": 0}),
        ("llama", {"task_type": "SEQ_CLS"}, "task_type", {"task_type": "CAUSAL_LM"}),
        *[
            ("llama", {"init_lora_weights": how}, f"is '{how}'", {})
            for how in ("eva", "pissa", "olora", "loftq", "corda")
        ],
        ("llama", {"alora_invocation_tokens": [5]}, "alora_invocation_tokens", {}),
        ("llama", {"layer_replication": [[0, 2]]}, "layer_replication", {"layer_replication": None}),
        ("llama", {"inference_mode": True}, "inference_mode", {"inference_mode": False}),
        ("llama", {"target_modules": ["query"]}, "linear layers are .*'q_proj'", {"target_modules": ["q_proj"]}),
        ("llama", {"target_modules": ["q_proj", "vproj"]}, "'vproj'", {"target_modules": ["q_proj", "v_proj"]}),
        ("llama", {"rank_pattern": {"query": 2}}, "rank_pattern", {"rank_pattern": {"q_proj": 2}}),
        ("llama", {"layers_to_transform": [1, 3]}, "layers_to_transform", {"layers_to_transform": [1, 2]}),
        ("llama", {"modules_to_save": ["head"]}, "modules_to_save", {"modules_to_save": ["norm"]}),
        ("llama", {"target_modules": ["lm_head"]}, "lm_head, whose weight is tied", {}),
        ("llama", {"trainable_token_indices": [257]}, "from 0 to 256", {"trainable_token_indices": [256]}),
        (
            "llama",
            {"modules_to_save": ["embed_tokens", "lm_head"]},
            "would untie",
            {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        (
            "opt",
            {"target_modules": "all-linear"},
            "project_.*outside the decoder",
            {"target_modules": "all-linear", "exclude_modules": ["project_in", "project_out"]},
        ),
        (
            "mixtral",
            {"target_parameters": ["experts.w2"]},
            "target_parameters",
            {"target_parameters": ["experts.down_proj"]},
        ),
    ],
)
def test_a_setting_that_cant_work_is_refused_by_name(family, wrong, words, right):
    skeleton = split(family).skeleton
    with pytest.raises(DataError, match=words):
        Tuning(skeleton, lora=wrong)
    assert any("lora_A" in name for name in Tuning(skeleton, lora=right).trained)


def test_a_lora_config_is_taken_as_its_settings_are_and_left_unchanged():
    from peft import LoraConfig

    config = LoraConfig(r=2, task_type="CAUSAL_LM")
    skeleton = split("llama").skeleton
    assert Tuning(skeleton, lora=config).shapes == Tuning(skeleton, lora={"r": 2}).shapes
    assert config.target_modules is None


def test_freezing_goes_by_whole_parts_of_names_and_takes_a_tied_weight_as_one():
    skeleton = split("llama").skeleton
    tuning = Tuning(skeleton, freeze=["lm_head", "layers.[01]", "*_proj", "model.layers.2.input_layernorm.weight"])
    assert tuning.trained == {"model.layers.2.post_attention_layernorm.weight", "model.norm.weight"}
    for options, words in [
        ({"freeze": ["embed"]}, "'embed', which matches no parameter.* model.embed_tokens.weight"),
        ({"freeze": ["*"]}, "nothing to train"),
        ({"freeze": "norm"}, "Give a list"),
        ({"quantize": "nf4"}, "Set model.lora or model.freeze too"),
        ({"quantize": "4bit", "lora": {}}, "Use nf4 or int8"),
    ]:
        with pytest.raises(DataError, match=words):
            Tuning(skeleton, **options)
    assert len(Tuning(skeleton, quantize="nf4", freeze=["layers.0"]).quantized) == 7


@pytest.mark.parametrize(("library", "extra"), [("peft", "lora"), ("bitsandbytes", "qlora")])
def test_a_missing_extra_is_named(monkeypatch, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(DataError, match=rf"needs {library}.*ds_pipeline_data\[{extra}\]"):
        Tuning(split("llama").skeleton, lora={}, quantize="nf4")


def test_nf4_takes_under_three_tenths_of_bfloat16_and_an_evaluation_leaves_it_as_it_was():
    model = split_model(config_of("llama", hidden_size=256, intermediate_size=512, num_hidden_layers=1))
    name = "model.layers.0"
    layer = model.skeleton.copy_module(name)
    FreshWeights(model.skeleton, 0, torch.bfloat16)(name, layer)
    before = sum(parameter.nbytes for parameter in layer.parameters())
    Tuning(model.skeleton, lora={}, quantize="nf4").apply(name, layer, 0, "cpu")
    frozen = [parameter for parameter in layer.parameters() if not parameter.requires_grad]
    scales = [scale for weight in frozen if weight.ndim > 1 for scale in weight.quant_state.as_dict(True).values()]
    assert sum(tensor.nbytes for tensor in [*frozen, *scales]) < 0.3 * before
    packed = layer.mlp.up_proj.weight.data.clone()
    layer.eval().mlp(torch.ones(1, 2, 256, dtype=torch.bfloat16))
    assert torch.equal(layer.mlp.up_proj.weight.data, packed)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "settings", "saving"),
    [
        ("llama", {"use_dora": True, "trainable_token_indices": TOKENS[0, :3].tolist()}, {}),
        ("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, {}),
        ("llama", {}, {"save_embedding_layers": True}),
        ("phi", {"target_modules": ["embed_tokens", "lm_head", "fc1"], "bias": "all"}, {}),
        ("phi", {"modules_to_save": ["lm_head", "final_layernorm"], "bias": "all"}, {}),
        ("phi", {"trainable_token_indices": {"embed_tokens": TOKENS[0, :3].tolist(), "lm_head": [5]}}, {}),
    ],
)
def test_an_adapter_that_peft_saved_gives_its_logits(tmp_path, family, settings, saving):
    from peft import LoraConfig, get_peft_model

    saved_model(family, tmp_path / "base")
    theirs = get_peft_model(base_model(tmp_path / "base"), LoraConfig(r=2, lora_alpha=6, **settings))
    for name, parameter in theirs.named_parameters():
        if parameter.requires_grad or (saving and "embed" in name):
            parameter.data += torch.randn_like(parameter) / 10
    theirs.save_pretrained(tmp_path / "adapter", **saving)
    model = split_model(model_config(str(tmp_path / "base")))
    tuning = Tuning(model.skeleton, adapter=str(tmp_path / "adapter"))
    pretrained = pretrained_weights(model.skeleton, str(tmp_path / "base"), torch.float32)

    def fill(name, module):
        pretrained(name, module)
        return tuning.apply(name, module, 0, "cpu")

    torch.testing.assert_close(model.logits(fill, TOKENS[:2]), logits(theirs))


def test_an_adapter_that_doesnt_fit_is_refused(tmp_path):
    from peft import LoraConfig, get_peft_model

    get_peft_model(saved_model("llama", tmp_path / "base"), LoraConfig(r=2)).save_pretrained(tmp_path / "adapter")
    adapter = str(tmp_path / "adapter")
    for family, options, words in [
        ("llama", {"adapter": str(tmp_path / "base")}, "has no adapter_config.json"),
        ("llama", {"adapter": adapter, "lora": {"r": 4}}, r"as \[2, 24\], not \[4, 24\]"),
        ("llama", {"adapter": adapter, "lora": {"lora_alpha": 3}}, "lora_alpha is 3, but .* 8"),
        ("llama", {"adapter": adapter, "lora": {"target_modules": ["q_proj"]}}, "v_proj.* this model doesn't"),
        ("llama", {"adapter": adapter, "lora": {"target_modules": "all-linear"}}, "lacks .*k_proj"),
        ("qwen3", {"adapter": adapter}, "Use it with the base"),
    ]:
        with pytest.raises(DataError, match=words):
            Tuning(split(family).skeleton, **options)
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "init_lora_weights": "pissa"}))
    with pytest.raises(DataError, match="whose init_lora_weights is 'pissa'"):
        Tuning(split("llama").skeleton, adapter=adapter)


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen2_moe", "qwen3_next"])
def test_default_adapters_go_on_a_shared_expert_and_not_on_the_routed_ones(family):
    skeleton = split_model(model_config(None, {"model_type": family, "num_hidden_layers": 4})).skeleton
    trained = Tuning(skeleton, lora={}).trained
    assert any(".shared_expert" in name and ".down_proj." in name for name in trained)
    assert not any(".experts." in name for name in trained)
