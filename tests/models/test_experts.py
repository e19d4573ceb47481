"""Mixtures of experts on the real engine: the auxiliary loss, adapters on the experts, and quantized experts."""

import deepspeed
import pytest
import torch
from harness import launch
from peft_oracle import with_adapter
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from toy_families import own_class, save_family

import ds_pipeline_data as dpd
from ds_pipeline_data.models import export_model, model_config, pipeline_module, split_model, trainable_groups
from ds_pipeline_data.models.peft import experts
from ds_pipeline_data.models.tuning import Tuning
from ds_pipeline_data.models.weights.filling import pretrained_weights

_draw = torch.Generator().manual_seed(0)
ROWS = [torch.randint(2, 256, (length,), generator=_draw) for length in [12, 5, 7, 9] * 4]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ON_EXPERTS = {"target_parameters": EXPERTS, "r": 2}
STEPS = 3
# By name: the family, what the model is given, and the options of `pipeline_module`.
CASES = {
    "positions": ("qwen3_moe", ("input_ids", "position_ids"), {}),
    "no_positions": ("qwen3_moe", "input_ids", {"activation_checkpointing": True, "chunked_loss": True}),
    "adapters": ("qwen3_moe", "input_ids", {"lora": ON_EXPERTS}),
    "older_names": ("glm4_moe", "input_ids", {"lora": {"target_modules": "all-linear"}}),
    "nf4": ("qwen3_moe", "input_ids", {"lora": {}, "quantize": "nf4"}),
    "nf4_adapters": ("gpt_oss", "input_ids", {"lora": ON_EXPERTS, "quantize": "nf4", "activation_checkpointing": True}),
    "nf4_dense_experts": ("llama4", "input_ids", {"lora": ON_EXPERTS, "quantize": "nf4"}),
    # Its layers read two weights directly, and one of them only in training.
    "nf4_read_directly": ("gemma3n_text", "input_ids", {"lora": {}, "quantize": "nf4"}),
    "carried": ("gemma3n_text", "input_ids", {"activation_checkpointing": True}),
}
HALF = {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}


def train(root, name, stages, steps, settings=None):
    """Go on from the case's checkpoint, if it has one. Returns each step's loss and measurement, and an evaluation."""
    family, inputs, options = CASES[name]
    base = str(root / family)
    dtype = torch.bfloat16 if settings else torch.float32
    module = pipeline_module(
        split_model(model_config(base)), stages, weights=base, partition="layers", dtype=dtype, **options
    )
    config = {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0, **(settings or {})}
    optimizer = torch.optim.Adam(trainable_groups(module), lr=1e-3)
    engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)
    rows = [{"input_ids": row, "position_ids": torch.arange(len(row)), "labels": row} for row in ROWS]
    pad = {"input_ids": 0, "labels": -100, **({} if inputs == "input_ids" else {"position_ids": 0})}
    feeding = {"inputs": inputs, "labels": "labels", "pad": pad, "loss_terms": dpd.causal_lm_terms}
    folder = root / f"{name}-{dtype}"
    with dpd.wrap(DataLoader(rows, 2), engine, shuffle=False, **feeding) as data:
        data.load_checkpoint(folder, missing_ok=True)
        meter = data.meter()
        found = [(engine.train_batch(data_iter=data).item(), meter.read()) for _ in data.steps(max_steps=steps)]
        data.save_checkpoint(folder)
    return found, dpd.evaluate(engine, DataLoader(rows[:4], 2), progress=False, **feeding).loss


def train_all(root, stages, steps, names, settings=None):
    return {name: train(root, name, stages, steps, settings) for name in names}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each case on three stages, and then one more step on two replicas."""
    root = tmp_path_factory.mktemp("experts")
    for family in {family for family, _, _ in CASES.values()}:
        save_family(family, root / family)
    first = launch(3, train_all, root, 3, STEPS, CASES, timeout=300).results[0]
    moved = launch(2, train_all, root, 1, STEPS + 1, CASES, timeout=300).results[0]
    return root, {name: (first[name][0] + moved[name][0], first[name][1]) for name in CASES}


def outputs_of(model, rows, **options):
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return model(input_ids=labels.clamp(min=0), attention_mask=labels.ge(0).long(), labels=labels, **options)


def step_loss(model, step):
    rows = ROWS[4 * step : 4 * step + 4]
    terms = [len(row) - 1 for row in rows]
    return sum(outputs_of(model, rows[at : at + 2]).loss * sum(terms[at : at + 2]) / sum(terms) for at in (0, 2))


def load(root, name, folder=None):
    family = CASES[name][0]
    return own_class(family).from_pretrained(folder or root / family).train()


def export(root, name, step, **options):
    family, _, own = CASES[name]
    checkpoint = dpd.find_checkpoint(root / f"{name}-torch.float32", f"global_step{step}")
    folder = root / f"{name}-{step}-{len(options)}"
    export_model(checkpoint, model_config(str(root / family)), folder, lora=own.get("lora"), **options)
    return folder


@pytest.mark.parametrize("name", ["positions", "no_positions", "carried"])
def test_losses_and_gradient_norms_are_transformers_across_three_stages_and_a_move(runs, name):
    root, results = runs
    model = load(root, name)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for step, (loss, measurement) in enumerate(results[name][0]):
        expected = step_loss(model, step)
        expected.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.grad is not None])
        assert (loss, measurement.grad_norm) == pytest.approx((expected.item(), norm.item()), rel=2e-5)
        optimizer.step()
        optimizer.zero_grad()


def test_the_balance_is_that_of_the_real_tokens_choices_over_both_replicas(runs):
    root, results = runs
    model = load(root, "positions", export(root, "positions", STEPS))
    by_row = [model(input_ids=row[None]).router_logits for row in ROWS[4 * STEPS :]]
    loads = [torch.cat(logits).topk(2).indices.flatten().bincount(minlength=4) for logits in zip(*by_row, strict=True)]
    expected = torch.stack([load.float().mean() / load.max() for load in loads]).mean()
    assert results["positions"][0][STEPS][1].expert_balance == pytest.approx(expected.item())


def test_an_evaluation_has_no_auxiliary_loss(runs):
    root, results = runs
    model = load(root, "no_positions", export(root, "no_positions", STEPS)).eval()
    expected = outputs_of(model, ROWS[:4], output_router_logits=False).loss.item()
    assert results["no_positions"][1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", ["adapters", "older_names"])
def test_peft_loads_adapters_on_the_experts_and_gives_the_runs_loss(runs, name):
    root, results = runs
    model = with_adapter(load(root, name), export(root, name, STEPS))
    on_experts = [weight for key, weight in model.named_parameters() if ".experts." in key and "lora_B" in key]
    assert on_experts
    assert all(weight.any() for weight in on_experts)
    assert step_loss(model, STEPS).item() == pytest.approx(results[name][0][STEPS][0], abs=1e-5)


@pytest.mark.parametrize(
    "name", ["adapters", "older_names", "nf4", "nf4_adapters", "nf4_dense_experts", "nf4_read_directly"]
)
def test_a_merged_model_gives_the_runs_loss(runs, name):
    root, results = runs
    model = load(root, name, export(root, name, STEPS, merge=True))
    assert step_loss(model, STEPS).item() == pytest.approx(results[name][0][STEPS][0], abs=1e-4)


def test_quantized_experts_have_the_values_that_bitsandbytes_rounds_them_to(runs):
    from bitsandbytes import functional

    root, _ = runs
    name = "model.layers.1.mlp.experts.gate_up_proj"
    whole = load(root, "nf4").get_parameter(name).detach()
    rounded = functional.dequantize_4bit(
        *functional.quantize_4bit(whole.flatten(), quant_type="nf4", compress_statistics=True)
    )
    assert 0 < (rounded.view_as(whole) - whole).norm() < 0.12 * whole.norm()
    merged = load(root, "nf4", export(root, "nf4", STEPS + 1, merge=True))
    torch.testing.assert_close(merged.get_parameter(name), rounded.view_as(whole), atol=0, rtol=0)


def test_they_train_in_half_precision_under_zero(runs):
    root, results = runs
    names = ["no_positions", "nf4_adapters", "carried"]
    for name, (steps, _) in launch(2, train_all, root, 2, 2, names, HALF, timeout=300).results[0].items():
        assert [loss for loss, _ in steps] == pytest.approx([loss for loss, _ in results[name][0][:2]], abs=0.05)


@pytest.mark.parametrize(("kind", "bytes_each"), [("nf4", 0.5), ("int8", 1)])
def test_quantized_experts_take_their_few_bits_and_no_full_copy_is_kept_for_the_backward_pass(runs, kind, bytes_each):
    root, _ = runs
    base = str(root / "qwen3_moe")
    split = split_model(model_config(base))
    tuning = Tuning(split.skeleton, lora=ON_EXPERTS, quantize=kind)
    load_weights = pretrained_weights(split.skeleton, base, torch.float32)

    def fill(name, module):
        load_weights(name, module)
        return tuning.apply(name, module, 0, "cpu")

    embedding, entrance, layer = (split.build(plan, fill) for plan in split.plans[:3])
    stack = split.skeleton.model.get_parameter("model.layers.0.mlp.experts.gate_up_proj")
    (packed,) = (weight for name, weight in layer.named_parameters() if name.endswith("gate_up_proj"))
    assert packed.nbytes == stack.numel() * bytes_each
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.shape) or saved, lambda saved: saved):
        hidden = layer(entrance(embedding(ROWS[0][None])))[0]
    assert kept
    assert not [shape for shape in kept if sorted(shape) == sorted(stack.shape)]
    hidden.square().sum().backward()
    assert all(weight.grad.any() for name, weight in layer.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize(("kind", "error"), [("nf4", 0.12), ("int8", 0.01)])
def test_a_stack_too_large_for_one_call_of_bitsandbytes_is_packed_in_pieces(kind, error, monkeypatch):
    """nf4 is off by 9% of a normal weight's size, and 8 bits by 0.7%."""
    monkeypatch.setattr(experts, "_PIECE_ELEMENTS", 1000)
    stack = torch.randn(5, 24, 96, generator=torch.Generator().manual_seed(0))
    for whole, rounded in zip(stack, experts.PackedStack(stack, kind, "cpu").unpacked(), strict=True):
        assert 0 < (rounded - whole).norm() < error * whole.norm()


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("qwen3_moe", {"target_parameters": ["experts.up_proj", EXPERTS[1]]}, r"experts.up_proj.*experts.gate_up_proj"),
        ("qwen3_moe", {**ON_EXPERTS, "lora_dropout": 0.1}, "lora_dropout"),
        ("llama4", {"modules_to_save": ["multi_modal_projector"]}, "text never runs through"),
    ],
)
def test_adapters_that_would_not_train_are_refused(runs, family, lora, message):
    root, _ = runs
    with pytest.raises(dpd.DataError, match=message):
        Tuning(split_model(model_config(str(root / family))).skeleton, lora=lora)
