"""A mixture of experts with its auxiliary loss, whole and with adapters on experts in 4 bits, against transformers."""

import devices
import pytest
import torch
from harness import launch
from kernel_models import engine_for, save_model
from peft_oracle import LR, TOKENS, base_model

import ds_pipeline_data as dpd
from ds_pipeline_data.models import export_model, model_config, pipeline_module, split_model

pytestmark = [pytest.mark.accelerator, devices.needs_packages("peft", "bitsandbytes")]
EXPERTS = {"num_local_experts": 4, "num_key_value_heads": 1, "output_router_logits": True, "router_aux_loss_coef": 0.1}
QLORA = {"lora": {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}, "quantize": "nf4"}


def third_loss(root, options):
    """The run's, and that of its export after two steps. Each replica has one row."""
    base = str(root / "base")
    module = pipeline_module(split_model(model_config(base)), devices.STAGES, weights=base, **options)
    replicas = devices.WORLD // devices.STAGES
    engine = engine_for(module, torch.float32, replicas, LR)
    rows = torch.utils.data.TensorDataset(TOKENS, TOKENS)
    with dpd.wrap(rows, engine, loss_terms=dpd.causal_lm_terms, shuffle=False) as data:
        meter = data.meter()
        for step in data.steps(max_steps=3):
            loss, measurement = engine.train_batch(data).item(), meter.read()
            if step.number == 2:
                data.save_checkpoint(root / "checkpoints")
    assert 0 < measurement.auxiliary_loss < loss
    assert 0.5 <= measurement.expert_balance <= 1
    if engine.global_rank:
        return None
    checkpoint = dpd.find_checkpoint(root / "checkpoints")
    export_model(checkpoint, model_config(base), root / "export", lora=options.get("lora"), merge=bool(options))
    model = base_model(root / "export").to(devices.current())
    third = TOKENS[2 * replicas : 3 * replicas].to(devices.current())
    return loss, sum(model(input_ids=row, labels=row).loss.item() for row in third.split(1)) / replicas


@pytest.mark.parametrize("options", [{}, QLORA], ids=["whole", "qlora"])
def test_the_loss_is_that_of_the_export_in_transformers(tmp_path, options):
    save_model(tmp_path / "base", "mixtral", **EXPERTS)
    loss, expected = launch(devices.WORLD, third_loss, tmp_path, options).results[0]
    assert loss == pytest.approx(expected, abs=1e-3)
