"""Each private name that we use is where we expect it, and does what we expect."""

import functools
import importlib.util
import inspect
import itertools
import multiprocessing
import signal

import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from harness import launch
from torch.utils.data import DataLoader, get_worker_info
from toy_models import config_of
from toys import Block, Rows, RowStream, StatefulRowStream, hub_stream, rank

from ds_pipeline_data import upstream
from ds_pipeline_data.distributed.upstream import default_store
from ds_pipeline_data.models.split.weightless import model_classes, weightless


def test_collator_hands_over_every_kind_of_array():
    samples = [{"a": torch.zeros(1), "b": (np.zeros(2), 3)}] * 2
    assert repr(upstream.collator({torch.Tensor: lambda rows, **_: len(rows)})(samples)) == repr(
        {"a": 2, "b": [2, torch.tensor([3, 3])]}
    )


def test_a_tensors_version_counts_the_changes_to_its_views():
    tensor = torch.zeros(2)
    before = upstream.version_of(tensor)
    tensor[:1].add_(0)
    assert upstream.version_of(tensor) == before + 1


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


def note_worker(path):
    path.write_text(str(get_worker_info().id))


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_worker_takes_a_call_between_its_batches(tmp_path, is_stateful):
    from torchdata.stateful_dataloader import StatefulDataLoader

    kind = StatefulDataLoader if is_stateful else DataLoader
    loader = kind(range(12), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    upstream.call_in_worker(loader, 1, functools.partial(note_worker, tmp_path / "worker"))
    assert [batch.item() for batch in batches] == list(range(12))
    upstream.stop_persistent_workers(loader)
    assert (tmp_path / "worker").read_text() == "1"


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


def test_workers_that_we_kill_are_not_reported_as_crashed():
    iterator = iter(DataLoader(Rows(8), num_workers=2))
    workers = list(iterator._workers)
    upstream.stop_workers(iterator, signal.SIGKILL)
    torch._C._error_if_any_worker_fails()
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize(
    ("dataset", "interval", "batches", "expected"),
    [
        (StatefulRowStream(range(40)), 1, 3, (0, False, False)),
        (StatefulRowStream(range(40)), 2, 3, (1, False, False)),
        (RowStream(range(40)), 1, 3, (0, True, False)),
        (StatefulRowStream(range(7)), 1, 4, (0, False, True)),
        (Rows(40), 1, 3, (0, False, False)),
    ],
)
def test_a_stateful_loaders_state_shows_its_workers_progress(dataset, interval, batches, expected):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = StatefulDataLoader(dataset, 2, num_workers=2, snapshot_every_n_steps=interval)
    assert len(list(itertools.islice(loader, batches))) == batches
    assert upstream.stateful_loader_progress(loader.state_dict()) == expected


def test_a_hugging_face_stream_shows_its_split():
    assert upstream.node_split(hub_stream(4, 2)) is None
    assert upstream.node_split(split_dataset_by_node(hub_stream(4, 2), 1, 2)) == (1, 2)


def test_transformers_initialises():
    model = weightless(config_of("gpt2"))
    upstream.initialise_module(model, linear := torch.nn.Linear(4, 4))
    assert not linear.bias.any()


def test_an_assertion_on_the_device_fails_with_its_message():
    upstream.assert_on_device(torch.tensor(True), "fine")
    with pytest.raises(RuntimeError, match="too many"):
        upstream.assert_on_device(torch.tensor(False), "too many")


def test_transformers_says_which_attention_a_model_has_and_could_have():
    config = config_of("llama")
    upstream.set_attention(config, "eager")
    assert upstream.attention_of(weightless(config).config) == "eager"
    assert upstream.attention_of(weightless(config_of("llama")).config) == "sdpa"
    for attention in ("sdpa", "flex_attention", "flash_attention_2"):
        assert upstream.family_has_attention(model_classes(config)[1], attention)
        assert not upstream.family_has_attention(model_classes(config_of("bloom"))[1], attention)
    assert upstream.attention_is_installed("flash_attention_2") == bool(importlib.util.find_spec("flash_attn"))


def job_facts():
    from deepspeed.comm.torch import build_shm_op
    from deepspeed.pipe import LayerSpec

    assert "__compatible_ops__" in inspect.getsource(build_shm_op)
    default_store().set(str(rank()), "there")
    layers = [LayerSpec(Block, index) for index in range(4)]
    own_layers = []

    def run_build(indices, build):
        own_layers.extend(indices)
        build()

    module = upstream.pipeline_module_with_costs([9, 1, 1, 1], run_build, layers=layers, num_stages=2)
    return module.parts, own_layers, len(module.forward_funcs)


def test_the_jobs_store_and_a_partition_by_our_costs():
    assert launch(2, job_facts).results == [([0, 1, 4], [0], 1), ([0, 1, 4], [1, 2, 3], 3)]
