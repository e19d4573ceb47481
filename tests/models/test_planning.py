"""The predicted peak is the real engine's, as torch's allocator reports it."""

import copy

import pytest
import torch
from benchmarks.planning import LORA, RECOMPUTED, predicted_and_real
from benchmarks.small_runs import BF16, FP32_SUMS, ZERO, llama
from harness import launch
from toy_families import ALL_FAMILIES
from transformers import AutoConfig

from ds_pipeline_data.models import Workload, split_model
from ds_pipeline_data.models.planning.allocations import Allocations
from ds_pipeline_data.models.planning.planner import Layout, Planner
from ds_pipeline_data.models.planning.stand_ins import WeightlessTuning
from ds_pipeline_data.models.planning.state_memory import EngineSetup, OptimizerMemory

# The peak of the first is in a pass, and that of the second in the optimizer's step.
LONG_ROWS = [*llama(128, 4, 256, vocabulary=2000), "model.partition=layers"]
SHORT_ROWS = [*llama(256, 2, 16, vocabulary=2000), "model.partition=layers"]
EXPERTS = [
    "model.config={model_type: mixtral, num_local_experts: 4, num_key_value_heads: 2, output_router_logits: true}"
]
CASES = {
    "fp32": LONG_ROWS,
    "bf16, recomputed": [*LONG_ROWS, BF16, RECOMPUTED],
    "LoRA, half recomputed": [*LONG_ROWS, LORA, "model.activation_checkpointing=[0.5,0.5]"],
    "QLoRA": [*LONG_ROWS, LORA, BF16, "model.quantize=nf4"],
    "zero bubble": [*LONG_ROWS, "train.pipeline_schedule=zero_bubble"],
    "experts": [*LONG_ROWS, *EXPERTS],
    "bf16": [*SHORT_ROWS, BF16],
    "ZeRO-1": [*SHORT_ROWS, BF16, ZERO],
    "ZeRO-1 with float32 sums": [*SHORT_ROWS, BF16, ZERO, FP32_SUMS],
    "SGD": [*SHORT_ROWS, "train.optimizer=sgd", "train.optimizer_arguments={momentum: 0.9, foreach: false}"],
    "foreach": [*SHORT_ROWS, BF16, "train.optimizer_arguments={foreach: true}"],
}


@pytest.fixture(scope="module")
def peaks(tmp_path_factory):
    cache = f"data.cache_dir={tmp_path_factory.mktemp('cache')}"
    return launch(2, predicted_and_real, {name: [*case, cache] for name, case in CASES.items()}, timeout=400).results


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_prediction_is_within_five_percent_on_each_stage(name, peaks):
    for predicted, real in (stage[name] for stage in peaks):
        assert predicted == pytest.approx(real, rel=0.05)


@pytest.mark.slow
def test_full_training_in_bf16_takes_twenty_bytes_a_parameter(peaks):
    layer = 4 * 256 * 256 + 3 * 256 * 768
    for stage in peaks:
        assert stage["bf16"][1] / (layer + 2000 * 256) == pytest.approx(20, abs=0.1)
        assert stage["foreach"][1] / (layer + 2000 * 256) == pytest.approx(24, abs=0.1)


def test_views_and_older_tensors_are_not_counted_and_freed_ones_are_taken_off():
    older = torch.zeros(100)
    with Allocations() as allocations:
        older.add_(1).view(10, 10)
        kept = older[:10].clone()
        older.double()
    assert (allocations.live, allocations.take_peak(), allocations.take_peak()) == (kept.nbytes, 840, 40)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda weights: torch.optim.AdamW(weights, fused=True), OptimizerMemory(8, 0, 0)),
        (lambda weights: torch.optim.AdamW(weights, foreach=True), OptimizerMemory(8, 4, 0)),
        (lambda weights: torch.optim.SGD(weights), OptimizerMemory(0, 0, 0)),
    ],
)
def test_an_optimizers_bytes_are_measured(build, expected):
    assert OptimizerMemory.of(build, is_flat=True) == expected


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_next", "gemma3n_text", "deepseek_v3", "gemma3"])
def test_other_families_run_on_fake_tensors_and_recomputing_saves_memory(family):
    model = split_model(AutoConfig.for_model(family, **copy.deepcopy(ALL_FAMILIES[family])), documents_per_row=1)
    setup = EngineSetup(torch.bfloat16, torch.bfloat16)
    tuning = WeightlessTuning(model.skeleton)
    planner = Planner(model, tuning, Workload(64), 64, model.attention, setup, lambda _: OptimizerMemory(8))
    layers = (model.skeleton.layer_count - 1, 1)
    layout = Layout(layers, (0, 0), 1, micro_batch_size=2, micro_batches=4, schedule="1f1b", zero_stage=0)
    whole, recomputed = (planner.memory(own, 0) for own in (layout, layout.recomputing(0, layers[0])))
    assert 0 < recomputed.activation_memory < whole.activation_memory
    # The model itself is untouched by the fake tensors.
    assert {type(buffer) for buffer in model.skeleton.model.buffers()} <= {torch.Tensor}
