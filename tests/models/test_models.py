"""A Hugging Face model, split, against the same model whole."""

import pytest
import torch
from docstrings import run_docstring_example
from safetensors.torch import load_file, save_file
from toy_models import FAMILIES, config_of, saved_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import ds_pipeline_data as dpd
from ds_pipeline_data import models
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.split.score_head import with_score_head
from ds_pipeline_data.models.weights.filling import FreshWeights, pretrained_weights

KEEP_DOCUMENTS_APART = ["gpt2", "llama", "qwen3", "mistral", "gpt_neox", "gemma3_text", "phi"]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_equal_the_unsplit_models_on_plain_padded_and_packed_rows(family, tmp_path):
    whole = saved_model(family, tmp_path, max_shard_size="20KB")
    split = split_model(model_config(str(tmp_path)), packed=family in KEEP_DOCUMENTS_APART)
    fill = pretrained_weights(split.skeleton, str(tmp_path), torch.float32)
    tokens = torch.randint(2, 257, (2, 12))
    torch.testing.assert_close(split.logits(fill, tokens), whole(tokens, use_cache=False).logits, atol=0, rtol=0)

    mask = (torch.arange(12) < 8).long().repeat(2, 1)
    padded = split.logits(fill, (tokens * mask, torch.arange(12) * mask))
    torch.testing.assert_close(padded[:, :8], whole(tokens * mask, attention_mask=mask).logits[:, :8])
    if family in KEEP_DOCUMENTS_APART:
        positions = torch.cat([torch.arange(5), torch.arange(7)]).repeat(2, 1)
        apart = torch.cat([whole(document).logits for document in tokens.split([5, 7], 1)], 1)
        torch.testing.assert_close(split.logits(fill, (tokens, positions)), apart)


@pytest.mark.parametrize(
    ("family", "changes", "packed", "message"),
    [
        ("bloom", {}, True, "bloom can't be split.*attend to each other.*packing: none"),
        ("bert", {"is_decoder": True}, False, "bert can't be split"),
    ],
)
def test_a_model_that_cannot_be_split_faithfully_is_refused_by_name(family, changes, packed, message):
    with pytest.raises(dpd.DataError, match=message):
        split_model(config_of(family, **changes), packed=packed)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
def test_fresh_weights_follow_the_familys_own_rules(family):
    config = config_of(family, hidden_size=128)
    whole, split = AutoModelForCausalLM.from_config(config).state_dict(), split_model(config)
    for plan in split.plans:
        for name, weight in split.build(plan, FreshWeights(split.skeleton, 0, torch.float32)).weights().items():
            torch.testing.assert_close(
                [weight.mean(), weight.std()], [whole[name].mean(), whole[name].std()], atol=3e-3, rtol=0.1
            )


def test_wrong_settings_and_weights_are_refused(tmp_path):
    with pytest.raises(dpd.DataError, match=r"hiden_size isn't a setting of llama.*hidden_size"):
        config_of("llama", hiden_size=8)
    with pytest.raises(dpd.DataError, match=r"'lama'.*such as llama"):
        config_of("lama")
    saved_model("llama", tmp_path)
    file = tmp_path / "model.safetensors"
    skeleton = split_model(model_config(str(tmp_path))).skeleton
    with pytest.raises(dpd.DataError, match=r"stores model.embed_tokens.weight as \[257, 24\]"):
        pretrained_weights(
            split_model(model_config(str(tmp_path), {"vocab_size": 300})).skeleton, str(tmp_path), torch.float32
        )
    save_file({name: weight.clone() for name, weight in load_file(file).items() if "1.mlp" not in name}, file)
    for damage, message in [
        (int, r"lacks the weights.*layers.1.mlp"),
        (lambda: file.write_bytes(b"x" * 99), "can't be read"),
        (file.unlink, "safetensors"),
    ]:
        damage()
        with pytest.raises(dpd.DataError, match=message):
            pretrained_weights(skeleton, str(tmp_path), torch.float32)


@pytest.mark.parametrize(
    "setting", [{"architectures": ["LlamaForSequenceClassification"]}, {"architectures": ["Mine"]}, {"num_labels": 3}]
)
def test_a_setting_for_another_task_is_refused(setting):
    with pytest.raises(dpd.DataError, match=rf"model.config.{next(iter(setting))} is .*model.factory"):
        model_config(None, {"model_type": "llama", **setting})


@pytest.mark.parametrize("architectures", [None, ["LlamaForCausalLM"]])
def test_a_stored_classifier_is_refused_unless_a_language_model_is_asked_for(tmp_path, architectures):
    AutoModelForSequenceClassification.from_config(config_of("llama")).save_pretrained(tmp_path)
    with pytest.raises(dpd.DataError, match=r"LlamaForSequenceClassification.*model.config.architectures=null"):
        split_model(model_config(str(tmp_path)))
    split = split_model(model_config(str(tmp_path), {"architectures": architectures}))
    tokens = torch.randint(2, 257, (2, 12))
    logits = split.logits(pretrained_weights(split.skeleton, str(tmp_path), torch.float32), tokens)
    torch.testing.assert_close(logits, AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits)


def test_a_reward_model_needs_a_loss_function():
    with pytest.raises(dpd.DataError, match=r"is a reward model.*loss_fn="):
        models.pipeline_module(split_model(with_score_head(config_of("llama"))), 1)


@pytest.mark.parametrize("name", ["model_config", "split_model", "SplitModel"])
def test_the_examples_that_need_no_ranks_run(name):
    run_docstring_example(models, name)
