"""Each private name of DeepSpeed's engine that we use is where we expect it, and does what we expect."""

import inspect

import pytest
import torch
from harness import launch
from toys import FIELDS, Rows, make_engine, train

import ds_pipeline_data as dpd
from ds_pipeline_data.engines import upstream

CONFIGS = {"fp32": {"zero_optimization": {"stage": 1}}, "bf16": {"bf16": {"enabled": True}}}


def check_flat_optimizer(optimizer):
    """Returns the number of its parameters, and of their elements that this rank has masters for."""
    (parameters,) = upstream.flat_groups(optimizer)
    masters = optimizer.optimizer.param_groups[0]["params"][0]
    elements = 0
    for parameter in parameters:
        stretch = upstream.master_stretch(parameter)
        if stretch is None:
            continue
        own = parameter.flatten().narrow(0, stretch.start_in_parameter, stretch.size)
        assert torch.equal(masters.narrow(0, stretch.start_in_masters, stretch.size).to(own.dtype), own)
        elements += stretch.size
    upstream.relink_optimizer_state(optimizer)
    assert optimizer._hp_optimizer_states_linked
    return len(parameters), elements


def check_saving(engine):
    with upstream.saving_through(engine, "ours"):
        assert engine.checkpoint_engine == "ours"
    assert "_copy_recovery_script" not in vars(engine)
    assert "self._copy_recovery_script(" in inspect.getsource(type(engine)._save_zero_checkpoint)


def engine_facts(precision):
    engine = make_engine(2, config=CONFIGS[precision])
    train(engine, dpd.wrap(Rows(8), engine, **FIELDS), max_steps=1)
    check_saving(engine)
    assert inspect.getsource(type(engine).eval_batch).count("dist.barrier()") == 1
    return {
        "optimizer": check_flat_optimizer(engine.optimizer),
        "layers": list(upstream.local_layers(engine.module)),
        "dual": upstream.is_dual_pipe(engine),
        "layer file": upstream.layer_file(engine.module, 3),
        "stage file": upstream.stage_file(engine),
        "partition file": upstream.partition_file(engine),
    }


@pytest.mark.parametrize(("precision", "prefix"), [("fp32", ""), ("bf16", "bf16_")])
def test_the_engines_private_names(precision, prefix):
    assert launch(4, engine_facts, precision).results[3] == {
        "optimizer": (4, 42),
        "layers": [2, 3],
        "dual": False,
        "layer file": "layer_03-model_states.pt",
        "stage file": "mp_rank_01_model_states.pt",
        "partition file": f"{prefix}zero_pp_rank_1_mp_rank_01_optim_states.pt",
    }
