"""Every use of another library's private names, except a DeepSpeed engine's, which are in `engines`.

`tests/test_upstream.py` fails when one of them moves.
"""

import itertools
import logging
import os
import queue
import secrets
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import shared_memory
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate as _collate
from torch.utils.data._utils import signal_handling as _signal_handling

# torch


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Assert `condition` without waiting for the device. On a CPU a false one raises `RuntimeError` at once."""
    torch._assert_async(condition, message)


def version_of(tensor: torch.Tensor) -> int:
    """Return autograd's count of in-place changes to a tensor and its views. Changes through `.data` don't count."""
    return 0 if tensor.is_inference() else tensor._version


def fake_tensor_mode() -> Any:
    """Return a context in which new tensors have a shape and a device, but no memory. Real ones may meet them."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def faking(mode: Any) -> Iterator[None]:
    """Enter a `fake_tensor_mode` without its log, which has a traceback for each error that is raised anyway."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with mode:
            yield
    finally:
        logger.disabled = was_disabled


def allow_compiled_variants(count: int) -> None:
    """Let `torch.compile` keep this many variants of one function. Past its limit it runs the function uncompiled."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, count)


def tensor_without_memory(subclass: Any, like: torch.Tensor) -> Any:
    """Return a CPU tensor of a subclass with `__torch_dispatch__`, which has the layout of `like` and no values."""
    return torch.Tensor._make_wrapper_subclass(
        subclass, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=torch.device("cpu")
    )


def collator(by_type: dict[type, Callable[..., Any]]) -> Callable[[Any], Any]:
    """Return a `default_collate` that hands lists of the types in `by_type` to their functions."""
    handlers: dict[Any, Callable[..., Any]] = {**_collate.default_collate_fn_map}
    handlers.update(by_type)
    return lambda samples: _collate.collate(samples, collate_fn_map=handlers)


def copy_loader(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """Return a shallow copy of a loader with other settings, and without the original's running workers."""
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), _iterator=None, **settings)
    if "_initial_iter_for_state_dict" in vars(twin):  # torchdata's StatefulDataLoader
        vars(twin).update(_initial_iter_for_state_dict=False, next_iter_state=None)
    return twin


def as_plain_loader(loader: DataLoader[Any], dataset: Any, collate_fn: Callable[[Any], Any]) -> DataLoader[Any]:
    """Return a plain DataLoader over another IterableDataset, with the settings of `loader`, a subclass's instance."""
    plain = object.__new__(DataLoader)
    vars(plain).update(vars(loader), _iterator=None, dataset=dataset, collate_fn=collate_fn)
    return plain


@contextmanager
def barrier_refused(error: Exception) -> Iterator[None]:
    """Make `torch.distributed.barrier` raise `error` where this thread would wait in it for all ranks."""
    original = dist.barrier
    thread = threading.get_ident()

    def barrier(group: Any = None, *arguments: Any, **options: Any) -> Any:
        if threading.get_ident() == thread and group in (None, dist.group.WORLD):
            raise error
        return original(group, *arguments, **options)

    dist.barrier = barrier
    try:
        yield
    finally:
        dist.barrier = original
        # A module that was first imported meanwhile may keep the replacement, which must then act as torch's.
        thread = -1


def show_dataset_to_worker(unwrap: Callable[[Any], Any]) -> None:
    """Make `get_worker_info().dataset` the user's dataset, where their `worker_init_fn` looks for it."""
    worker = torch.utils.data.get_worker_info()
    if worker is not None:
        object.__setattr__(worker, "dataset", unwrap(worker.dataset))


def stop_workers(iterator: object, fatal_signal: int | None = None) -> None:
    """End the workers of a DataLoader's iterator. A `fatal_signal` spares the wait for those that are stuck."""
    if not hasattr(iterator, "_shutdown_workers"):
        return
    with_workers: Any = iterator
    # Torch reports the end of any worker that it watches as a crash, so it must stop watching these first.
    if with_workers._worker_pids_set:
        _signal_handling._remove_worker_pids(id(iterator))
        with_workers._worker_pids_set = False
    if fatal_signal is not None:
        for worker in filter(lambda worker: worker.is_alive(), with_workers._workers):
            os.kill(worker.pid, fatal_signal)
    with_workers._shutdown_workers()


def stop_persistent_workers(loader: DataLoader[Any]) -> None:
    """End the workers that a loader keeps between passes, so that its next pass starts new ones."""
    if loader.persistent_workers:
        stop_workers(loader._iterator)
        loader._iterator = None


class _WorkerCall:
    """An entry in a worker's queue of indices that calls a function as it is unpickled."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _call_between_batches, (self._function,)


def _call_between_batches(function: Callable[[], None]) -> None:
    function()
    # So the worker takes its queue for empty, and waits for its next indices.
    raise queue.Empty


def call_in_worker(loader: DataLoader[Any], worker: int, function: Callable[[], None]) -> int:
    """Have a persistent worker of `loader` call `function` in its main thread, after the batches it was asked for.

    The loader's batches are unaffected, and the worker may have reached the end of its stream. `function` must be
    picklable. Returns the worker's sentinel, which becomes ready if it dies.
    """
    iterator: Any = loader._iterator
    iterator._index_queues[worker].put(_WorkerCall(function))
    return int(iterator._workers[worker].sentinel)


# torchdata


class StatefulLoaderProgress(NamedTuple):
    """What the state of a StatefulDataLoader with workers says about them."""

    # The batches given since the workers last reported their state. A resume reads these again.
    batches_since_report: int
    # Whether the dataset is a stream with no state of its own, which a resume reads again from its start.
    stream_lacks_state: bool
    # Whether a worker has run out of samples. It is recorded only where the loader does the batching.
    some_worker_ended: bool


def stateful_loader_progress(state: Any) -> StatefulLoaderProgress | None:
    """Parse a StatefulDataLoader's `state_dict()`. Return None if it had no workers, or has other keys."""
    if "_snapshot" not in state:
        return None
    workers = state["_snapshot"]["_worker_snapshots"].values()
    streams = [worker for worker in workers if worker["fetcher_state"] is not None]
    lacks_state = any(
        worker["dataset_state"] is None and worker["fetcher_state"]["dataset_iter_state"] is None for worker in streams
    )
    ended = any(worker["fetcher_state"]["fetcher_ended"] for worker in streams)
    return StatefulLoaderProgress(state["_steps_since_snapshot"], lacks_state, ended)


# LitData


def set_litdata_rank(dataset: Any, rank: int, ranks: int) -> None:
    """Replace the rank and the world size that a StreamingDataset detected when it was made."""
    # As one node, so that the order doesn't depend on the hardware.
    dataset.distributed_env = type(dataset.distributed_env)(world_size=ranks, global_rank=rank, num_nodes=1)


def detach_litdata_combination(combination: Any) -> None:
    """Undo what a combined or parallel dataset has learnt from LitData's loader, and from the job's ranks."""
    # Else each sample comes with counters. LitData's loader asks for them again as its pass begins.
    combination._set_use_streaming_dataloader(False)
    if getattr(combination, "_iterate_over_all", False):
        # The weights were taken from the lengths of the global rank's parts.
        lengths = [len(dataset) for dataset in combination._datasets]
        combination._weights = [max(length, 1) / max(sum(lengths), 1) for length in lengths]


# MosaicML's Streaming


def disown_mosaic_folders(twin: Any) -> None:
    """Keep a StreamingDataset's copy from giving up the original's claim to its folders when it is deleted."""
    vars(twin).pop("_locals_shm", None)


def isolate_mosaic_dataset(dataset: Any, rank: int, ranks: int, nodes: int) -> Callable[[], None]:
    """Make a StreamingDataset read as `rank` of `ranks` for one pass, and wait for no workers but its own.

    It gets a barrier, an epoch and a resume state of its own in shared memory. The record of which files have been
    downloaded stays the one that the node's ranks share.

    Returns:
        A function that stops the pass's threads and frees that memory.
    """
    import numpy as np
    from streaming.base import constant
    from streaming.base.shared import SharedBarrier, SharedScalar, _get_path
    from streaming.base.world import World

    # Streaming counts its own prefixes up from 0.
    prefix = 10**12 + secrets.randbelow(10**12)
    lock_path = os.path.join(tempfile.gettempdir(), _get_path(prefix, constant.BARRIER_FILELOCK))
    barrier = SharedBarrier(lock_path, _get_path(prefix, constant.BARRIER))
    # A lock can't be pickled for a worker. The dataset makes one where it is missing.
    del barrier.lock
    next_epoch = SharedScalar(np.int64, _get_path(prefix, constant.NEXT_EPOCH))
    of_one_pass = ("_iterator", "_executor", "_event", "_resume_shm")
    for name in of_one_pass:
        vars(dataset).pop(name, None)
    dataset._shm_prefix_int = prefix
    dataset._shared_barrier = barrier
    dataset._next_epoch = next_epoch
    dataset._unique_rank_world = World(1, 1, 1, 0)
    dataset._parallel_rank_world = World(nodes, ranks // nodes, 1, rank)
    dataset.replication = None
    dataset.initial_physical_nodes = None

    def end_pass() -> None:
        iterator, executor, _, resume_state = (vars(dataset).pop(name, None) for name in of_one_pass)
        if iterator is not None:
            iterator.non_blocking_exit()
        if executor is not None:
            executor.shutdown(wait=False)
        for memory in (barrier._arr.shm, next_epoch.arr.shm, resume_state):
            if memory is not None:
                memory.cleanup()
        # These blocks are left if a worker was ended while it shared out the epoch.
        for name in (constant.EPOCH_SHAPE, constant.EPOCH_DATA):
            with suppress(FileNotFoundError):
                shared_memory.SharedMemory(_get_path(prefix, name)).unlink()
        with suppress(FileNotFoundError):
            os.remove(lock_path)

    return end_pass


# Grain


def grain_loader_sampler(loader: Any) -> Any:
    """Return the sampler that a Grain DataLoader was given."""
    return loader._sampler


def grain_loader_shards(loader: Any) -> int:
    """Return the number of shards in the options of a Grain DataLoader, or else of its sampler."""
    return loader._shard_options.shard_count


def grain_repeats(repeated: Any) -> int | None:
    """Return the argument of `IterDataset.repeat`."""
    return repeated._num_epochs


def grain_read_options(prefetching: Any) -> Any:
    """Return the `ReadOptions` of what `to_iter_dataset` returned."""
    return prefetching._read_options


def close_grain_iterator(iterator: Any) -> None:
    """End an iterator's threads and processes. A DataLoader's has no `close`, but the one inside it has."""
    closable = iterator if hasattr(iterator, "close") else iterator._iterator
    closable.close()


# datasets and transformers


def node_split(dataset: object) -> tuple[int, int] | None:
    """Return the (rank, world size) that `split_dataset_by_node` gave a Hugging Face stream."""
    split = getattr(dataset, "_distributed", None)
    if split is None or not hasattr(split, "world_size"):
        return None
    return split.rank, split.world_size


def initialise_module(model: Any, module: torch.nn.Module) -> None:
    """Give one module of a transformers model the initial weights that its model family defines."""
    model._init_weights(module)


def attention_of(config: Any) -> str | None:
    """Return the attention implementation that a transformers config names. Building a model fills in the default."""
    return config._attn_implementation


def set_attention(config: Any, attention: str | None) -> None:
    """Name an attention implementation in a config, unchecked. Most families look it up at each forward pass."""
    text_config = config.get_text_config()
    if text_config is config:
        config._attn_implementation = attention
    else:
        # A multimodal model's towers never run, and may not have this implementation.
        config._attn_implementation = {"": attention}
        text_config._attn_implementation = attention


def family_has_attention(family: Any, attention: str) -> bool:
    """Return False if a model class of transformers declares that it doesn't support `attention`."""
    if "flash" in attention:
        return bool(family._supports_flash_attn)
    return bool({"sdpa": family._supports_sdpa, "flex_attention": family._supports_flex_attn}.get(attention, True))


def attention_is_installed(attention: str) -> bool:
    """Return True if the package for a version of flash attention, or for a kernel from the hub, is installed."""
    from transformers.modeling_flash_attention_utils import FLASH_ATTENTION_COMPATIBILITY_MATRIX
    from transformers.utils import is_kernels_available

    for version, facts in FLASH_ATTENTION_COMPATIBILITY_MATRIX.items():
        if attention == f"flash_attention_{version}":
            return bool(facts["pkg_availability_check"]())
    return "/" in attention and is_kernels_available()


@contextmanager
def packing_known(is_packed: bool) -> Iterator[None]:
    """Tell transformers' masks whether rows are packed, which it would find out by reading from the device.

    Transformers has no argument for this, so its function is replaced. Other threads still get the original.
    """
    from transformers import masking_utils

    original = masking_utils.find_packed_sequence_indices
    thread = threading.get_ident()

    def document_numbers(position_ids: torch.Tensor) -> torch.Tensor | None:
        if threading.get_ident() != thread:
            return original(position_ids)
        if not is_packed:
            return None
        return (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)

    masking_utils.find_packed_sequence_indices = document_numbers
    try:
        yield
    finally:
        masking_utils.find_packed_sequence_indices = original


@contextmanager
def flash_rows_unpacked() -> Iterator[None]:
    """Tell transformers' flash attention, which gets no document boundaries, that each row is one document.

    Given a lone row, it would read the positions from the device in every layer, and take each 0 of the padding for
    a document. Some families' layers need the positions, so they can't be withheld. Other threads aren't affected.
    """
    from transformers import modeling_flash_attention_utils as flash_utils

    original = flash_utils._is_packed_sequence
    thread = threading.get_ident()

    def is_packed(position_ids: torch.Tensor | None, batch_size: int) -> Any:
        return threading.get_ident() != thread and original(position_ids, batch_size)

    flash_utils._is_packed_sequence = is_packed
    try:
        yield
    finally:
        flash_utils._is_packed_sequence = original


# DeepSpeed


def skip_shared_memory_op() -> None:
    """Keep DeepSpeed from compiling its CPU collectives, which takes 40 s and a compiler."""
    import deepspeed

    # Not by attribute, which in recent releases would first probe every op, for 1.5 s.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False


@contextmanager
def before_pipeline_collectives(meet: Callable[[], None]) -> Iterator[None]:
    """Have each PipelineModule that is built call `meet` before it makes its groups, and before it ties layers."""
    from deepspeed.pipe import PipelineModule

    def after_meeting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            meet()
            return method(*arguments, **keywords)

        return call

    originals = {name: vars(PipelineModule)[name] for name in ("__init__", "_index_tied_modules")}
    for name, method in originals.items():
        setattr(PipelineModule, name, after_meeting(method))
    try:
        yield
    finally:
        for name, method in originals.items():
            setattr(PipelineModule, name, method)


@contextmanager
def layers_built_under(seed_layer: Callable[[int], object]) -> Iterator[None]:
    """Have each PipelineModule that doesn't seed its own layers call `seed_layer(index)` before it builds one."""
    from deepspeed.pipe import PipelineModule

    original = vars(PipelineModule)["_build"]

    def build(module: Any) -> None:
        if module.seed_layers:
            original(module)
            return
        # Only for now, since with `seed_layers` DeepSpeed also seeds each layer's forward pass.
        own_function = module.seed_fn
        module.seed_layers = True
        module.seed_fn = lambda seed: seed_layer(seed - module.base_seed)
        try:
            original(module)
        finally:
            module.seed_layers = False
            module.seed_fn = own_function

    PipelineModule._build = build
    try:
        yield
    finally:
        PipelineModule._build = original


def bounds_by_costs(costs: list[int], stages: int) -> list[int]:
    """Return DeepSpeed's partition of layers with these costs: each stage's first layer, then the number of layers."""
    from deepspeed.runtime.utils import partition_balanced

    return [int(bound) for bound in partition_balanced(weights=costs, num_parts=stages)]


def costs_for_bounds(bounds: list[int]) -> list[int]:
    """Return layer costs that DeepSpeed partitions at `bounds`.

    It takes no bounds directly, but only at these do all stages cost the same.
    """
    costs = []
    for start, stop in itertools.pairwise(bounds):
        further_layers = stop - start - 1
        costs += [bounds[-1] - further_layers, *[1] * further_layers]
    return costs


def pipeline_module_with_costs(
    costs: list[int],
    run_build: Callable[[range, Callable[[], None]], None],
    may_recompute: Callable[[Any], bool] = lambda _: True,
    **arguments: Any,
) -> Any:
    """Return a PipelineModule partitioned by these costs. To count parameters, DeepSpeed would build every layer.

    Args:
        costs: The cost of each layer.
        run_build: Called with this rank's layer indices and a function that builds those layers, which it must call.
            The build runs between the constructor's collectives, and makes none itself.
        may_recompute: Says of a layer that DeepSpeed would put under activation checkpointing whether it should.
        **arguments: The arguments of `PipelineModule`.
    """
    from deepspeed.pipe import PipelineModule

    class CostedPipelineModule(PipelineModule):
        def _count_layer_params(self) -> list[int]:
            return costs

        def _build(self) -> None:
            run_build(range(self._local_start, self._local_stop), super()._build)

        def _is_checkpointable(self, funcs: list[Any]) -> bool:
            return bool(super()._is_checkpointable(funcs)) and all(map(may_recompute, funcs))

    return CostedPipelineModule(partition_method="parameters", **arguments)
