"""Each private name that we use is where we expect it, and does what we expect."""

import inspect
import multiprocessing

import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from harness import launch
from test_models import config_of
from torch.utils.data import DataLoader, get_worker_info
from toys import FIELDS, Block, Rows, hub_stream, make_engine, rank, train

import ds_pipeline_data as dpd
from ds_pipeline_data import upstream
from ds_pipeline_data.models.skeleton import weightless


def test_collator_hands_over_every_kind_of_array():
    samples = [{"a": torch.zeros(1), "b": (np.zeros(2), 3)}] * 2
    assert repr(upstream.collator(lambda rows, **_: len(rows))(samples)) == repr(
        {"a": 2, "b": [2, torch.tensor([3, 3])]}
    )


def test_a_copied_loader_has_its_own_workers_and_they_can_be_stopped():
    others, loader = set(multiprocessing.active_children()), DataLoader(Rows(8), num_workers=1, persistent_workers=True)
    next(iter(loader))
    iterator = iter(upstream.copy_loader(loader, num_workers=2))
    assert (loader.num_workers, len(set(multiprocessing.active_children()) - others)) == (1, 3)
    workers = list(iterator._workers)
    upstream.stop_workers(iterator)
    upstream.stop_persistent_workers(loader)
    assert set(multiprocessing.active_children()) == others
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_copied_stateful_loader_starts_afresh():
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(range(4))
    loader.state_dict()
    assert [batch.item() for batch in upstream.copy_loader(loader)] == [0, 1, 2, 3]


def test_a_worker_can_be_shown_another_dataset():
    loader = DataLoader(
        [0],
        num_workers=1,
        worker_init_fn=lambda _: upstream.show_dataset_to_worker(lambda dataset: dataset * 2),
        collate_fn=lambda _: get_worker_info().dataset,
    )
    assert list(loader) == [[0, 0]]


def test_the_mersenne_twisters_memory_is_its_state():
    generator = np.random.MT19937(3)
    generator.random_raw(5)
    state = generator.state["state"]
    assert np.frombuffer(upstream.mersenne_bytes(generator), np.uint32).tolist() == [*state["key"], state["pos"]]


def test_a_hugging_face_stream_shows_its_split():
    assert upstream.node_split(hub_stream(4, 2)) is None
    assert upstream.node_split(split_dataset_by_node(hub_stream(4, 2), 1, 2)) == (1, 2)


def test_transformers_renames_and_initialises():
    model = weightless(config_of("gpt2"))
    assert upstream.weight_renamer(model)("h.0.ln_1.weight") == ("transformer.h.0.ln_1.weight", False)
    upstream.initialise_module(model, linear := torch.nn.Linear(4, 4))
    assert not linear.bias.any()


def engine_facts(precision):
    import deepspeed
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.pipe import LayerSpec

    engine = make_engine(
        2, config={"zero_optimization": {"stage": 1}} if precision == "fp32" else {"bf16": {"enabled": True}}
    )
    train(engine, dpd.wrap(Rows(8), engine, **FIELDS), max_steps=1)
    ((parameters, pieces),) = upstream.flat_pieces(engine.optimizer)
    masters = engine.optimizer.optimizer.param_groups[0]["params"][0]
    for piece in pieces:
        own = piece.parameter.flatten().narrow(0, piece.start_in_parameter, piece.size)
        assert torch.equal(masters.narrow(0, piece.start_in_slot, piece.size).to(own.dtype), own)
    upstream.relink_optimizer_state(engine.optimizer)
    assert engine.optimizer._hp_optimizer_states_linked
    with upstream.saving_through(engine, "ours"):
        assert engine.checkpoint_engine == "ours"
    assert "_copy_recovery_script" not in vars(engine)
    assert "self._copy_recovery_script(" in inspect.getsource(type(engine)._save_zero_checkpoint)
    assert inspect.getsource(deepspeed.PipelineEngine.eval_batch).count("dist.barrier()") == 1
    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    upstream.default_store().set(str(rank()), "there")
    costed = upstream.pipeline_module_with_costs(
        [9, 1, 1, 1], layers=[LayerSpec(Block, n) for n in range(4)], num_stages=2
    )
    files = upstream.layer_file(engine.module, 3), upstream.stage_file(engine), upstream.partition_file(engine)
    return (
        len(parameters),
        sum(piece.size for piece in pieces),
        list(upstream.local_layers(costed)),
        upstream.is_dual_pipe(engine),
        files,
    )


@pytest.mark.parametrize(("precision", "prefix"), [("fp32", ""), ("bf16", "bf16_")])
def test_the_engines_private_names(precision, prefix):
    files = (
        "layer_03-model_states.pt",
        "mp_rank_01_model_states.pt",
        f"{prefix}zero_pp_rank_1_mp_rank_01_optim_states.pt",
    )
    assert launch(4, engine_facts, precision).results[3] == (4, 42, [1, 2, 3], False, files)
