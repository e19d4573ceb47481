"""Weights as the hub has them, against what `from_pretrained` makes of the same files."""

import itertools
import json

import manual
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy_models import MODERN, config_of
from transformers import AutoModelForCausalLM

import ds_pipeline_data as dpd
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.weights.filling import check_weights, pretrained_weights

# More than ten, so that an order by text would differ.
EXPERTS = {**MODERN, "num_experts": 12, "num_experts_per_tok": 2, "router_aux_loss_coef": 0}
LOCAL_EXPERTS = {**MODERN, "num_local_experts": 12, "num_experts_per_tok": 2, "router_aux_loss_coef": 0}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 6}
# Families whose stored names or tensors differ from the model's.
CONVERTED = {
    "mixtral": LOCAL_EXPERTS,
    "qwen3_moe": {**EXPERTS, "moe_intermediate_size": 8},
    "qwen2_moe": {**EXPERTS, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
    "olmoe": EXPERTS,
    "phimoe": LOCAL_EXPERTS,
    "granitemoe": LOCAL_EXPERTS,
    "glm4_moe": {**MODERN, **ROUTED},
    "deepseek_v3": {**MODERN, **ROUTED, **LATENT, "num_key_value_heads": 2, "first_k_dense_replace": 1},
    "gpt_neox": {},
}
TOKENS = torch.arange(2, 242, 10).view(2, 12)
EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"
UP = "model.layers.1.mlp.up_proj.weight"


def save(family, folder, **options):
    torch.manual_seed(0)
    config = config_of(family, num_hidden_layers=2, **CONVERTED.get(family, {}))
    model = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        tensor.add_(torch.randn_like(tensor) / 10)
    model.save_pretrained(folder, **options)
    return model


def edit(folder, add=(), drop=(), **settings):
    """Change the stored tensors and config.json."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in drop:
        del tensors[name]
    save_file({**tensors, **dict(add)}, folder / "model.safetensors", {"format": "pt"})
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**stored, **settings}))


def to_pickles(folder, shards=1, **options):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    if shards == 1:
        torch.save(tensors, folder / "pytorch_model.bin", **options)
        return
    file_of = dict(zip(tensors, itertools.cycle(f"pytorch_model-{shard}.bin" for shard in range(shards))))
    for file in set(file_of.values()):
        torch.save({name: tensors[name] for name in tensors if file_of[name] == file}, folder / file, **options)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": file_of}))


def ours(folder, **settings):
    split = split_model(model_config(str(folder), settings))
    check_weights(split.skeleton, str(folder))
    return split.logits(pretrained_weights(split.skeleton, str(folder), torch.float32, resize_embeddings=True), TOKENS)


def theirs(folder, **settings):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **settings)(TOKENS, use_cache=False).logits


def assert_as_transformers(folder, **settings):
    torch.testing.assert_close(ours(folder, **settings), theirs(folder, **settings), atol=0, rtol=0)


@pytest.mark.parametrize("family", CONVERTED)
def test_renamed_and_converted_weights_give_transformers_logits(family, tmp_path):
    model = save(family, tmp_path, max_shard_size="20KB")
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert set(stored) - set(model.state_dict())
    assert_as_transformers(tmp_path)


def test_a_stage_reads_only_the_shards_of_its_own_experts_in_its_own_dtype(tmp_path):
    model = save("mixtral", tmp_path, max_shard_size="8KB")
    file_of = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    others = set(file_of.values()) - {file for name, file in file_of.items() if ".layers.1." in name}
    assert len(others) > 5
    for file in others:
        (tmp_path / file).unlink()
    split = split_model(model_config(str(tmp_path)))
    fill = pretrained_weights(split.skeleton, str(tmp_path), torch.bfloat16, ["model.layers.1"])
    expected = model.model.layers[1].bfloat16().state_dict(prefix="model.layers.1.")
    torch.testing.assert_close(dict(split.build(split.plans[3], fill).weights()), dict(expected), atol=0, rtol=0)


def test_a_tensor_that_transformers_splits_fills_each_of_its_parts(tmp_path, monkeypatch):
    from transformers import conversion_mapping, core_model_loading

    def rules(name):
        parts = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
        if name == "llama":
            return [core_model_loading.WeightConverter("mlp.both.weight", parts, [core_model_loading.Chunk(0)])]
        return [] if name == "legacy" else None

    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", rules)
    save("llama", tmp_path)
    assert "model.layers.0.mlp.both.weight" in load_file(tmp_path / "model.safetensors")
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(("family", "shards", "is_zip"), [("gpt2", 1, True), ("qwen3_moe", 3, True), ("opt", 2, False)])
def test_pickled_weights_load(family, shards, is_zip, tmp_path):
    save(family, tmp_path)
    to_pickles(tmp_path, shards, _use_new_zipfile_serialization=is_zip)
    assert_as_transformers(tmp_path)


class WritesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("is_zip", [True, False])
def test_no_code_in_a_pickle_is_run(is_zip, tmp_path):
    config_of("gpt2").save_pretrained(tmp_path)
    content = {"wte.weight": WritesAFile(tmp_path / "ran")}
    torch.save(content, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(dpd.DataError, match="holds more than tensors"):
        ours(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_smaller_vocabulary_keeps_the_first_rows(tmp_path):
    whole = save("phi", tmp_path)
    whole.resize_token_embeddings(250)
    torch.testing.assert_close(ours(tmp_path, vocab_size=250), whole(TOKENS).logits)


@pytest.mark.parametrize(
    ("family", "extra", "settings", "warning"),
    [
        ("gpt2", "transformer.h.0.attn.bias", {}, None),
        ("gpt2", "h.0.attn.masked_bias", {}, None),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", {}, None),
        ("llama", "v_head.summary.weight", {}, "also stores v_head.summary.weight"),
        ("llama", None, {"num_hidden_layers": 1}, "also stores model.layers.1."),
    ],
)
def test_tensors_that_change_nothing_are_left_out(family, extra, settings, warning, tmp_path, caplog):
    save(family, tmp_path)
    edit(tmp_path, add={extra: torch.ones(3)} if extra else {})
    assert_as_transformers(tmp_path, **settings)
    said = "".join(record.message for record in caplog.records if record.name == "ds_pipeline_data")
    assert warning in said if warning else not said


def test_a_tensor_that_the_family_excuses_starts_as_in_transformers(tmp_path, monkeypatch):
    model = save("gpt2", tmp_path)
    edit(tmp_path, drop=["transformer.h.1.ln_2.weight"])
    monkeypatch.setattr(type(model), "_keys_to_ignore_on_load_missing", ["ln_2.weight"])
    assert_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"add": {"extra.weight": torch.ones(3)}}, "stores extra.weight, which llama has no place for"),
        ("llama", {"add": {UP.replace("weight", "bias"): torch.ones(40)}}, "up_proj.bias, which llama has no place"),
        ("llama", {"add": {"norm.weight": torch.ones(24)}}, "stores model.norm.weight more than once"),
        ("llama", {"add": {UP: torch.ones(40, 24, dtype=torch.int8)}}, "is quantised: .*torch.int8"),
        ("llama", {"add": {f"{UP}_scale": torch.ones(1)}}, "is quantised: .*weight_scale"),
        ("llama", {"add": {f"{UP}.absmax": torch.ones(1)}}, "is quantised: .*absmax"),
        ("llama", {"add": {UP.replace("weight", "qweight"): torch.ones(1)}, "drop": [UP]}, "is quantised: .*qweight"),
        ("llama", {"intermediate_size": 48}, r"gate_proj.weight as \[40, 24\].*of \[48, 24\]"),
        ("qwen3_moe", {"drop": [EXPERT.format(3)]}, f"lacks the weights {EXPERT.format(3)}"),
        ("qwen3_moe", {"drop": [EXPERT.format(11)]}, "can't make model.layers.1.mlp.experts.gate_up_proj"),
        ("qwen3_moe", {"drop": [EXPERT.format(number) for number in range(12)]}, "can't make .*gate_up_proj"),
        ("qwen3_moe", {"add": {f"{EXPERT.format(0)}_scale_inv": torch.ones(1)}}, "is quantised: .*scale_inv"),
    ],
)
def test_what_isnt_understood_is_refused_by_name(family, change, message, tmp_path):
    save(family, tmp_path)
    edit(tmp_path, **change)
    with pytest.raises(dpd.DataError, match=message):
        ours(tmp_path)


def test_the_remedies_for_an_extra_tensor_and_a_stale_quantization_config_work(tmp_path):
    expected = save("llama", tmp_path / "base")(TOKENS).logits
    edit(tmp_path / "base", add={"extra.weight": torch.ones(3)})
    AutoModelForCausalLM.from_pretrained(tmp_path / "base").save_pretrained(tmp_path / "clean")
    edit(tmp_path / "clean", quantization_config={"quant_method": "fp8"})
    with pytest.raises(dpd.DataError, match=r"model\.config\.quantization_config=null"):
        ours(tmp_path / "clean")
    torch.testing.assert_close(ours(tmp_path / "clean", quantization_config=None), expected)


def test_fp8_is_refused_and_the_documented_copy_is_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "Qwen/Qwen3-8B-FP8"
    model = save("llama", folder)
    quantised = {}
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            scale = weight.abs().max() / 448
            quantised[name] = (weight / scale).to(torch.float8_e4m3fn)
            quantised[f"{name}_scale_inv"] = scale.view(1, 1)
            weight.copy_(quantised[name].float() * scale)
    edit(folder, add=quantised, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    with pytest.raises(dpd.DataError, match=r"is quantised: it stores .*weight_scale_inv.*dequantize=True"):
        ours(folder)
    (recipe,) = manual.examples("models.md", "Pretrained weights")
    exec(recipe, {})
    torch.testing.assert_close(ours(tmp_path / "dequantised"), model(TOKENS).logits)


@pytest.mark.parametrize("family", ["gpt2", "llama", "mixtral", "qwen3_moe", "gemma3_text", "deepseek_v3", "phi"])
def test_every_float_setting_takes_a_whole_number(family):
    defaults = vars(model_config(None, {"model_type": family}))
    floats = [name for name, value in defaults.items() if isinstance(value, float)]
    config = model_config(None, {"model_type": family, **dict.fromkeys(floats, 1)})
    assert {getattr(config, name) for name in floats} == {1}
