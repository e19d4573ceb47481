"""A multimodal checkpoint trains as its text model, and its exports fit the class that the base names."""

import json
import re

import deepspeed
import pytest
import torch
from harness import launch
from peft_oracle import TOKENS, logits, with_adapter
from toy_families import ALL_FAMILIES, save_family
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import ds_pipeline_data as dpd
from ds_pipeline_data.models import export_model, model_config, pipeline_module, split_model, trainable_groups
from ds_pipeline_data.models.tuning import Tuning
from ds_pipeline_data.models.weights.filling import pretrained_weights

ROWS = TOKENS.clamp(min=2)
PROCESSOR = {"processor_config.json": {"image_seq_length": 1}, "preprocessor_config.json": {"size": 28}}
LARGER = {"vocab_size": 300, "vocab_size_per_layer_input": 300}
# By name: the family, whether it is pretrained, the config's edits, and the options of `pipeline_module`.
CASES = {
    # The vision tower has a `q_proj` too.
    "named": (
        "gemma3",
        True,
        {"rope_theta": 3.0},
        {"lora": {"target_modules": ["q_proj"], "init_lora_weights": False}},
    ),
    "all_linear": ("gemma3", True, {}, {"lora": {"target_modules": "all-linear", "exclude_modules": ["o_proj"]}}),
    "frozen": ("qwen3_5", True, {}, {"freeze": ["model.embed_tokens", "model.layers.0", "visual"]}),
    "grown": ("gemma4", True, LARGER, {"resize_embeddings": True}),
    "lone_weight": ("llava_next", True, {}, {"lora": {}}),
    "new_lone_weight": ("llava_next", False, {}, {}),
    "own_device": ("idefics3", True, {}, {"lora": {}}),
    "new": ("gemma3", False, {}, {"freeze": ["layers.1"]}),
}


def config_of(root, name):
    family, is_pretrained, edits, _ = CASES[name]
    if is_pretrained:
        return model_config(str(root / family), edits)
    return model_config(None, {"model_type": family, **ALL_FAMILIES[family]})


def train_all(root):
    """Returns each case's logits after a step."""
    found = {}
    for name, (family, is_pretrained, _, options) in CASES.items():
        weights = str(root / family) if is_pretrained else None
        module = pipeline_module(split_model(config_of(root, name)), 1, weights=weights, **options)
        assert not [held for held, _ in module.named_parameters() if "vis" in held]
        optimizer = torch.optim.Adam(trainable_groups(module), lr=0.01)
        engine = deepspeed.initialize(model=module, optimizer=optimizer, config={"train_batch_size": 2})[0]
        with dpd.wrap(torch.utils.data.TensorDataset(ROWS, ROWS), engine, loss_terms=dpd.causal_lm_terms) as data:
            engine.train_batch(data_iter=data)
            data.save_checkpoint(root / name)
        found[name] = module(ROWS[:2]).detach()
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("multimodal")
    for family in {case[0] for case in CASES.values()}:
        save_family(family, root / family, max_shard_size="40KB")
        for file_name, content in PROCESSOR.items():
            (root / family / file_name).write_text(json.dumps(content))
    return root, launch(1, train_all, root).results[0]


def export(root, name, folder, **options):
    export_model(
        dpd.find_checkpoint(root / name), config_of(root, name), folder, lora=CASES[name][3].get("lora"), **options
    )
    return folder


@pytest.mark.parametrize("name", CASES)
def test_a_whole_export_has_the_trained_text_model_the_towers_and_the_processor(runs, name, tmp_path):
    root, expected = runs
    family, is_pretrained, *_ = CASES[name]
    folder = export(root, name, tmp_path / "whole", merge="lora" in CASES[name][3])
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(logits(model, ROWS[:2]), expected[name], atol=1e-4, rtol=0)
    if is_pretrained:
        base = AutoModelForImageTextToText.from_pretrained(root / family).state_dict()
        towers = [weight for weight in base if not re.search("language_model|text_model|lm_head", weight)]
        assert towers
        assert all(torch.equal(model.state_dict()[weight], base[weight]) for weight in towers)
        assert {file_name: json.loads((folder / file_name).read_text()) for file_name in PROCESSOR} == PROCESSOR
        assert len(list(folder.glob("*.safetensors"))) > 2


@pytest.mark.parametrize("name", ["named", "all_linear"])
def test_an_adapter_acts_on_the_bases_class_and_leaves_its_tower_alone(runs, name, tmp_path):
    root, expected = runs
    folder = export(root, name, tmp_path / "adapter")
    assert (folder / "base_config").exists() == bool(CASES[name][2])
    config = {"config": AutoConfig.from_pretrained(folder / "base_config")} if CASES[name][2] else {}
    model = with_adapter(AutoModelForImageTextToText.from_pretrained(root / "gemma3", **config), folder)
    adapted = [weight for weight, _ in model.named_parameters() if "lora_" in weight]
    assert all("language_model" in weight and "o_proj" not in weight for weight in adapted)
    torch.testing.assert_close(logits(model, ROWS[:2]), expected[name], atol=1e-4, rtol=0)
    # A run can begin from it.
    torch.testing.assert_close(logits_from(config_of(root, name), folder), expected[name], atol=1e-4, rtol=0)


def logits_from(config, adapter):
    split = split_model(config)
    tuning = Tuning(split.skeleton, adapter=str(adapter))
    load = pretrained_weights(split.skeleton, config.name_or_path, torch.float32)

    def fill(name, module):
        load(name, module)
        return tuning.apply(name, module, 0, "cpu")

    return split.logits(fill, ROWS[:2])


def test_a_run_can_begin_from_an_adapter_of_the_text_model_alone(runs, tmp_path):
    from peft import LoraConfig, get_peft_model

    root, _ = runs
    settings = LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(root / "qwen3_5"), settings)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(logits_from(model_config(str(root / "qwen3_5")), tmp_path), logits(model, ROWS[:2]))


def test_pefts_auto_class_loads_an_adapter_on_the_bases_class(runs, tmp_path):
    from peft import AutoPeftModel

    root, expected = runs
    model = AutoPeftModel.from_pretrained(export(root, "lone_weight", tmp_path / "adapter"))
    torch.testing.assert_close(logits(model, ROWS[:2]), expected["lone_weight"], atol=1e-4, rtol=0)


def test_a_run_can_begin_from_an_adapter_of_pefts_unless_it_has_trained_the_tower(runs, tmp_path):
    from peft import LoraConfig, get_peft_model

    root, _ = runs
    base = AutoModelForImageTextToText.from_pretrained(root / "gemma3")
    model = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    config = model_config(str(root / "gemma3"))
    model.save_pretrained(tmp_path / "both")
    with pytest.raises(dpd.DataError, match=r"has trained .*vision_tower.*Merge the adapter with peft"):
        logits_from(config, tmp_path / "both")
    for name, weight in model.named_parameters():
        if "vision_tower" in name and "lora_B" in name:
            weight.data.zero_()
    model.save_pretrained(tmp_path / "text")
    torch.testing.assert_close(logits_from(config, tmp_path / "text"), logits(model, ROWS[:2]))


def test_a_placeholder_without_its_image_is_embedded_as_the_model_embeds_it(runs):
    root, _ = runs
    base = str(root / "gemma4")
    split = split_model(model_config(base))
    tokens = ROWS[:2].index_fill(1, torch.tensor([3]), ALL_FAMILIES["gemma4"]["image_token_id"])
    found = split.logits(pretrained_weights(split.skeleton, base, torch.float32), tokens)
    torch.testing.assert_close(found, logits(AutoModelForImageTextToText.from_pretrained(base), tokens))
