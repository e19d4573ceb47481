"""Dividing a model by its work, and training it with the head and the loss in chunks."""

import itertools

import deepspeed
import pytest
import torch
from harness import launch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode
from toy_models import MODERN, config_of, saved_model
from transformers import AutoModelForCausalLM

import ds_pipeline_data as dpd
from ds_pipeline_data import upstream
from ds_pipeline_data.batches.chunked_loss import DeferredLogits
from ds_pipeline_data.models import Workload, model_config, pipeline_module, split_model
from ds_pipeline_data.models.partition import even_bounds, layer_work, stage_bounds
from ds_pipeline_data.models.tuning import Tuning

EXPERTS = {**MODERN, "num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}


def loads(costs, bounds):
    return [sum(costs[start:stop]) for start, stop in itertools.pairwise(bounds)]


@given(st.lists(st.integers(1, 30), min_size=4, max_size=9), st.integers(1, 4))
def test_no_other_division_has_a_quicker_slowest_stage_and_deepspeed_follows_it(costs, stages):
    bounds = even_bounds(costs, stages)
    every_way = [[0, *inner, len(costs)] for inner in itertools.combinations(range(1, len(costs)), stages - 1)]
    assert bounds in every_way
    assert max(loads(costs, bounds)) == min(max(loads(costs, other)) for other in every_way)
    assert upstream.bounds_by_costs(upstream.costs_for_bounds(bounds), stages) == bounds


@pytest.mark.parametrize(
    ("family", "changes", "freeze"),
    [("llama", {}, []), ("gpt2", {}, []), ("qwen3", {}, ["mlp", "lm_head"]), ("opt", {}, []), ("mixtral", EXPERTS, [])],
)
def test_the_work_is_what_torch_counts_for_the_whole_model(family, changes, freeze):
    config = config_of(family, **changes)
    split = split_model(config)
    tuning = Tuning(split.skeleton, freeze=freeze)
    # At one token attention hardly counts, whose fused kernel torch can't count on a CPU.
    work = layer_work(split, tuning, Workload(row_length=1), is_chunked=False, recomputes=False)
    whole = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    for name, parameter in whole.named_parameters():
        parameter.requires_grad_(name in tuning.trained)
    with FlopCounterMode(display=False) as flops:
        whole(torch.tensor([[5]])).logits.sum().backward()
    assert 2 * sum(work) == pytest.approx(flops.get_total_flops(), rel=0.02)


def test_the_head_counts_by_the_share_of_tokens_that_it_is_run_on():
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    split = split_model(config_of("llama", vocab_size=49152, num_hidden_layers=30, **shape))

    def layers_of_first_stage(partition, trained_share):
        workload = Workload(512, trained_share)
        work = layer_work(split, Tuning(split.skeleton), workload, is_chunked=True, recomputes=False)
        return stage_bounds(split, 2, partition, work)[1] - 2

    # The head has as many weights as 8 decoder layers.
    assert layers_of_first_stage("parameters", 1) == 15
    assert [layers_of_first_stage("compute", share) for share in (None, 1, 0.5, 0.05)] == [19, 19, 17, 15]


def test_an_unknown_partition_is_refused():
    with pytest.raises(dpd.DataError, match=r"'computed'\. Use parameters, layers or compute"):
        stage_bounds(split_model(config_of("llama")), 2, "computed", [])


# On the engine

TOKENS = torch.randint(2, 257, (12, 10), generator=torch.Generator().manual_seed(0))
LABELS = torch.where(torch.arange(10) < torch.arange(12)[:, None], -100, TOKENS)
CASES = {
    "tied": ("llama", {}),
    "capped": ("gemma3_text", {}),
    "with a bias": ("phi", {}),
    "in ZeRO": ("qwen3", {"zero_optimization": {"stage": 1}}),
    "in bf16": ("llama", {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}),
}


def train_each(folders):
    found = {}
    for name, (family, settings) in CASES.items():
        folder = folders[family]
        split = split_model(model_config(folder))
        module = pipeline_module(split, 2, weights=folder, partition="compute", chunked_loss=True)
        outputs = set()
        module.register_forward_hook(lambda _, __, output, seen=outputs: seen.add(type(output)))
        config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": 0.0}
        config.update(settings, zero_allow_untested_optimizer=True)
        engine, *_ = deepspeed.initialize(
            model=module, optimizer=torch.optim.SGD(module.parameters(), 0.3), config=config
        )
        rows = torch.utils.data.TensorDataset(TOKENS, LABELS)
        with dpd.wrap(rows, engine, shuffle=False, loss_terms=dpd.causal_lm_terms) as data:
            found[name] = [engine.train_batch(data_iter=data).item() for _ in data.steps(max_steps=6)]
        assert (outputs == {DeferredLogits}) == engine.is_last_stage()
    return found


def test_a_chunked_head_trains_as_the_whole_model_does_in_one_process(tmp_path):
    folders = {family: str(tmp_path / family) for family, _ in CASES.values()}
    expected = {}
    for family, folder in folders.items():
        model = saved_model(family, folder).requires_grad_()
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for tokens, labels in 2 * list(zip(TOKENS.split(4), LABELS.split(4), strict=True)):
            loss = model(tokens, labels=labels).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.setdefault(family, []).append(loss.item())
    for name, losses in launch(2, train_each, folders).results[0].items():
        assert losses == pytest.approx(expected[CASES[name][0]], abs=0.05 if name == "in bf16" else 1e-5), name
