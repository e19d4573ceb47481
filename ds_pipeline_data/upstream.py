"""Every use of a private name of DeepSpeed, torch or another library.

`tests/test_upstream.py` fails when one of them moves.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate as _collate

# torch and numpy


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def collator(on_tensors: Callable[..., Any]) -> Callable[[Any], Any]:
    """`default_collate`, with lists of tensors handed to `on_tensors`."""
    handlers = {**_collate.default_collate_fn_map, torch.Tensor: on_tensors}
    return lambda samples: _collate.collate(samples, collate_fn_map=handlers)


def copy_loader(loader: DataLoader[Any], **settings: Any) -> DataLoader[Any]:
    """A shallow copy with other settings, and without the original's running workers."""
    twin = object.__new__(type(loader))
    vars(twin).update(vars(loader), _iterator=None, **settings)
    if "_initial_iter_for_state_dict" in vars(twin):  # torchdata's StatefulDataLoader
        vars(twin).update(_initial_iter_for_state_dict=False, next_iter_state=None)
    return twin


def show_dataset_to_worker(unwrap: Callable[[Any], Any]) -> None:
    """Make `get_worker_info().dataset` the user's dataset, where their `worker_init_fn` looks for it."""
    if (worker := torch.utils.data.get_worker_info()) is not None:
        object.__setattr__(worker, "dataset", unwrap(worker.dataset))


def stop_workers(iterator: object, *, kill: bool = False) -> None:
    """End the workers of a DataLoader's iterator. Killing spares the wait for those that are stuck."""
    if kill:
        for worker in getattr(iterator, "_workers", ()):
            worker.kill()
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()


def stop_persistent_workers(loader: DataLoader[Any]) -> None:
    if loader.persistent_workers:
        stop_workers(loader._iterator)
        loader._iterator = None


def mersenne_bytes(generator: np.random.MT19937) -> bytes:
    """The generator's 624 words and cursor, 100 times faster than through `state`."""
    return ctypes.string_at(generator.ctypes.state_address, 625 * 4)


# datasets and transformers


def node_split(dataset: object) -> tuple[int, int] | None:
    """The (rank, world size) that `split_dataset_by_node` gave a Hugging Face stream."""
    split = getattr(dataset, "_distributed", None)
    return (split.rank, split.world_size) if split is not None and hasattr(split, "world_size") else None


def weight_renamer(model: Any) -> Callable[[str], tuple[str, bool]]:
    """Maps a name in a weights file to the model's name for it, and whether the tensor needs converting too."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    expected = model.state_dict()

    def rename(stored: str) -> tuple[str, bool]:
        name, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, expected)
        return (stored, False) if name not in expected and stored in expected else (name, converter is not None)

    return rename


def initialise_module(model: Any, module: torch.nn.Module) -> None:
    """Give one module of a transformers model the first values that its family gives it."""
    model._init_weights(module)


# DeepSpeed


def sit_out_evaluation() -> None:
    """Stand in for one `eval_batch` call, whose only meeting with other replicas is a barrier."""
    from deepspeed import comm

    comm.barrier()


def skip_shared_memory_op() -> None:
    """Keep DeepSpeed from compiling its CPU collectives, which takes 40 s and a compiler."""
    import deepspeed

    # Not by attribute, which in recent releases would first probe every op, for 1.5 s.
    vars(deepspeed.ops).setdefault("__compatible_ops__", {})["deepspeed_shm_comm"] = False


def pipeline_module_with_costs(costs: list[int], **arguments: Any) -> Any:
    """A PipelineModule partitioned by these costs. To count parameters, DeepSpeed would build every layer."""
    from deepspeed.pipe import PipelineModule

    class CostedPipelineModule(PipelineModule):
        def _count_layer_params(self) -> list[int]:
            return costs

    return CostedPipelineModule(partition_method="parameters", **arguments)


def is_dual_pipe(engine: Any) -> bool:
    return hasattr(engine.module, "phase_bounds")


def local_layers(module: Any) -> dict[int, Any]:
    """This rank's entries of the layer list, by their index in the whole model."""
    bounds = getattr(module, "phase_bounds", [(module._local_start, module._local_stop)])
    return {index: module._layer_specs[index] for start, stop in bounds for index in range(start, stop)}


def layer_file(module: Any, index: int) -> str:
    return str(module.ckpt_layer_path("", index - module._local_start))


def stage_file(engine: Any) -> str:
    return str(engine._get_ckpt_name("", ""))


def partition_file(engine: Any) -> str:
    return str(engine._get_zero_ckpt_name("", ""))


@contextmanager
def saving_through(engine: Any, writer: Any) -> Iterator[None]:
    """Route every write of `engine.save_checkpoint` through `writer`, which records errors.

    An error that escaped on one rank would leave the others waiting at the engine's barriers.
    """
    original, copy_scripts = engine.checkpoint_engine, engine._copy_recovery_script
    engine.checkpoint_engine = writer
    engine._copy_recovery_script = lambda folder: writer.attempt(copy_scripts, folder)
    try:
        yield
    finally:
        engine.checkpoint_engine = original
        del engine._copy_recovery_script


class Piece(NamedTuple):
    """The stretch of a parameter that lies in one of the tensors which the optimizer steps."""

    parameter: torch.nn.Parameter
    start_in_parameter: int
    start_in_slot: int
    size: int


def flat_pieces(optimizer: Any) -> list[tuple[list[torch.nn.Parameter], list[Piece]]] | None:
    """For each group of an optimizer that partitions flat fp32 masters: its parameters, and this rank's pieces."""
    groups = getattr(optimizer, "bit16_groups", None) or getattr(optimizer, "bf16_groups", None)
    if groups is None or getattr(optimizer, "elastic_checkpoint", False):
        return None

    def piece(parameter: Any) -> Piece:
        source, target = parameter._hp_mapping.lp_fragment_address, parameter._hp_mapping.hp_fragment_address
        return Piece(parameter, source.start, target.start, target.numel)

    return [(list(group), [piece(p) for p in group if p._hp_mapping is not None]) for group in groups]


def relink_optimizer_state(optimizer: Any) -> None:
    """Point `safe_get_full_optimizer_state` at state that was just loaded."""
    optimizer._hp_optimizer_states_linked = False
    if optimizer.optimizer.state:
        optimizer._lazy_init_hp_params_optimizer_state()
