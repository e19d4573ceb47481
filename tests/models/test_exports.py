"""`export_model` and loading go by all that a checkpoint holds, and by the settings that it records."""

import contextlib
import math
import shutil

import pytest
import torch
from harness import launch
from manifests import as_released
from peft_oracle import LR, TOKENS, base_model, logits, with_adapter
from toy_models import config_of, saved_model
from toys import error_of
from transformers import AutoModelForCausalLM

import ds_pipeline_data as dpd
from ds_pipeline_data.models import export_model, model_config, pipeline_module, split_model, trainable_groups

LORA = {"r": 2, "lora_alpha": 4, "trainable_token_indices": TOKENS[0, :2].tolist()}
# For each, the settings of LoRA and of the model with which every tensor has the same name and shape.
OTHER_SETTINGS = {
    "lora_alpha": ({"lora_alpha": 40}, {}),
    "alpha_pattern": ({"alpha_pattern": {"q_proj": 1}}, {}),
    "use_rslora": ({"use_rslora": True}, {}),
    "trainable_token_indices": ({"trainable_token_indices": TOKENS[1, :2].tolist()}, {}),
    "num_attention_heads": ({}, {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 4}),
}
ON_QUERIES = {"target_modules": ["q_proj"]}
# It has a buffer in each router.
WITH_BUFFERS = {
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "num_key_value_heads": 1,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
}


@contextlib.contextmanager
def training(config, **options):
    import deepspeed

    module = pipeline_module(split_model(config), 1, **options)
    optimizer = torch.optim.AdamW(trainable_groups(module), lr=10 * LR)
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config={"train_batch_size": 2})[0]
    rows = torch.utils.data.TensorDataset(TOKENS, TOKENS)
    with dpd.wrap(rows, engine, loss_terms=dpd.causal_lm_terms, shuffle=False) as data:
        yield engine, data


def save_and_load(root):
    """Returns the logits of the model that each checkpoint holds, and each refusal to load one."""
    base, folder = str(root / "base"), root / "checkpoints"
    found = {}
    with training(model_config(base), weights=base, lora=LORA) as (engine, data):

        def save(tag, **options):
            data.save_checkpoint(folder, tag=tag, **options)
            found[tag] = engine.module(TOKENS[:2]).detach()

        def change(ending):
            (parameter,) = [value for name, value in engine.module.named_parameters() if name.endswith(ending)]
            parameter.data.mul_(1.5)

        engine.train_batch(data_iter=data)
        save("adapter")
        save("with_base", exclude_frozen_parameters=False)
        change("embedding.held.0.token_adapter.base_layer.weight")
        save("embedding")
        change("3.held.0.mlp.up_proj.base_layer.weight")
        change("3.held.0.input_layernorm.weight")
        save("decoder")
    for name, (lora, settings) in OTHER_SETTINGS.items():
        with training(model_config(base, settings), weights=base, lora=LORA | lora) as (_, data):
            found[name] = [error_of(load, folder, tag="adapter") for load in (data.load_checkpoint, data.start_from)]
    allowed = model_config(base, {"attention_dropout": 0.1})
    with training(allowed, weights=base, lora=LORA | {"lora_dropout": 0.1, "lora_alpha": 4.0}) as (_, data):
        data.load_checkpoint(folder, tag="adapter")
    with training(model_config(base), weights=base, lora={"lora_bias": True}) as (_, data):
        data.save_checkpoint(root / "lora_bias")
    routed = str(root / "routed")
    with training(model_config(routed), weights=routed, lora=ON_QUERIES) as (engine, data):
        data.save_checkpoint(root / "buffers", tag="as built")
        next(engine.module.buffers())[0] += 1
        data.save_checkpoint(root / "buffers", tag="changed")
    with training(config_of("glm4_moe", **WITH_BUFFERS)) as (engine, data):
        next(engine.module.buffers())[0] = math.nan
        data.save_checkpoint(root / "nan", tag="nan")
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    saved_model("llama", root / "base")
    AutoModelForCausalLM.from_config(config_of("glm4_moe", **WITH_BUFFERS)).save_pretrained(root / "routed")
    return root, launch(1, save_and_load, root).results[0]


def export(root, tag, folder, settings=None, lora=LORA, **options):
    config = model_config(str(root / "base"), settings)
    export_model(dpd.find_checkpoint(root / "checkpoints", tag), config, folder, lora=lora, **options)
    return folder


@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_a_setting_that_no_shape_shows_is_refused_at_a_load_and_at_an_export(saved, tmp_path, name):
    root, found = saved
    assert [f"trained with {name}=" in refusal for refusal in found[name]] == [True, True]
    lora, settings = OTHER_SETTINGS[name]
    for merge in (False, True):
        with pytest.raises(dpd.DataError, match=f"trained with {name}="):
            export(root, "adapter", tmp_path, settings, LORA | lora, merge=merge)


def test_an_export_names_a_language_model_whatever_class_its_base_was(saved, tmp_path):
    config = model_config(str(saved[0] / "base"))
    config.architectures = ["LlamaForSequenceClassification"]
    export_model(dpd.find_checkpoint(saved[0] / "checkpoints", "adapter"), config, tmp_path, lora=LORA, merge=True)
    assert model_config(str(tmp_path)).architectures == ["LlamaForCausalLM"]


def test_a_checkpoint_that_records_no_settings_is_exported(saved, tmp_path):
    root, found = saved
    checkpoint = as_released(dpd.find_checkpoint(root / "checkpoints", "adapter"))
    export_model(checkpoint, model_config(str(root / "base")), tmp_path, lora=LORA, merge=True)
    torch.testing.assert_close(logits(base_model(tmp_path)), found["adapter"])


@pytest.mark.parametrize("tag", ["adapter", "with_base", "embedding", "decoder"])
def test_an_export_has_the_frozen_weights_that_the_checkpoint_holds_or_is_refused(saved, tmp_path, tag):
    root, found = saved
    merged = export(root, tag, tmp_path / "merged", merge=True)
    torch.testing.assert_close(logits(base_model(merged)), found[tag])
    if tag == "decoder":
        with pytest.raises(dpd.DataError, match=r"other values of model.layers.1.input_layernorm.weight .* --merge"):
            export(root, tag, tmp_path / "adapter")
    else:
        adapter = export(root, tag, tmp_path / "adapter")
        torch.testing.assert_close(logits(with_adapter(base_model(root / "base"), adapter)), found[tag])


def test_an_adapter_is_exported_without_the_weights_of_its_base(saved, tmp_path):
    shutil.copytree(saved[0] / "base", tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    export(saved[0], "adapter", tmp_path / "adapter", weights=str(tmp_path / "base"))


def test_an_adapter_alone_is_refused_if_training_has_changed_a_buffer(saved, tmp_path):
    root, _ = saved
    config = model_config(str(root / "routed"))
    with pytest.raises(dpd.DataError, match=r"other values of .*e_score_correction_bias .* --merge"):
        export_model(dpd.find_checkpoint(root / "buffers", "changed"), config, tmp_path, lora=ON_QUERIES)
    shutil.copytree(root / "routed", tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    unchanged = dpd.find_checkpoint(root / "buffers", "as built")
    export_model(unchanged, config, tmp_path / "adapter", lora=ON_QUERIES, weights=str(tmp_path / "base"))


def test_a_lora_bias_that_the_model_has_no_place_for_is_exported_only_as_an_adapter(saved, tmp_path):
    root, _ = saved
    arguments = (dpd.find_checkpoint(root / "lora_bias"), model_config(str(root / "base")), tmp_path)
    with pytest.raises(dpd.DataError, match=r"q_proj has no bias .* leave out --merge"):
        export_model(*arguments, lora={"lora_bias": True}, merge=True)
    export_model(*arguments, lora={"lora_bias": True})


def test_nan_in_a_buffer_isnt_exported(saved, tmp_path):
    checkpoint = as_released(dpd.find_checkpoint(saved[0] / "nan", "nan"))
    with pytest.raises(dpd.DataError, match=r"aren't finite, in .*e_score_correction_bias"):
        export_model(checkpoint, config_of("glm4_moe", **WITH_BUFFERS), tmp_path)
