"""`wrap`: the library's main entry point."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

from ..batches.selectors import Field, Selector
from ..distributed.init.tasks import refuse_lone_rank
from .options import Options
from .pipeline_data import PipelineData


def wrap(
    source: Any,
    engine: Any,
    *,
    inputs: Selector | None = None,
    labels: Selector | None = None,
    seed: int | None = None,
    shuffle: bool | None = None,
    prepare: Callable[..., Any] | None = None,
    item: Literal["sample", "micro_batch", "step", "replica_step", "global_step"] | None = None,
    group_rows: int = 1,
    sharded: bool | Mapping[str, bool] | None = None,
    shards: int | None = None,
    pad: Mapping[Field, Any] | None = None,
    pad_dim: Mapping[Field, int] | None = None,
    pad_side: Literal["right", "left"] = "right",
    pad_multiple: int = 1,
    varying: Collection[Field] = (),
    optional: Collection[Field] = (),
    loss_terms: Callable[[Any], Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    max_skips: int = Options.max_skips,
    stall_warning: float | None = Options.stall_warning,
    stall_timeout: float | None = Options.stall_timeout,
    pin_memory: bool | None = None,
    digest: bool = False,
    regroup: bool = False,
    heartbeat: bool = True,
    pipeline_schedule: Literal["1f1b", "zero_bubble"] = "1f1b",
) -> PipelineData:
    """Make `source` the iterator for `engine.train_batch(data_iter=...)`. Call it on every rank.

    One rank of each pipeline, its reader, loads the data and sends the other stages their part.

    Args:
        source: A Dataset, a DataLoader, any iterable of batches, a `mix(...)`, or a function that returns one of
            these, with no argument or with a `Shard`. It is ignored, and may be None, on ranks that don't read.
        engine: What `deepspeed.initialize` returns first, for a PipelineModule.
        inputs: The batch's fields for the first layer: a key, a position or a dotted path; a tuple of them; or a
            function of the batch. With neither this nor `labels`, a batch must be an `(inputs, labels)` pair.
        labels: The batch's fields for the loss function, selected in the same way as `inputs`.
        seed: The seed of the order and of augmentation. By default the sampler's or the generator's, else replica 0's
            `torch.initial_seed()`. A resume uses the saved one.
        shuffle: Whether to shuffle a bare Dataset; true by default.
        prepare: `fn(batch) -> batch`, run seeded on the reader before fields are selected. If it has a parameter
            `step`, that is the number of the step that will train on the batch.
        item: What the source's items are. By default they are micro-batches, or for a bare dataset samples. A stream
            that could be either needs "sample" or "micro_batch". A whole step at a time, which is then split, is
            "replica_step" for one replica's or "global_step" for all replicas'; "step" goes by the loader's
            `batch_size`, and without one means all replicas' under `dynamic_shape=True`, and else one replica's.
        group_rows: For whole steps: keep each this many rows in one micro-batch, such as 2 for preference pairs.
        sharded: For a source with its own order: whether each replica holds its own data. For a mixture it may be a
            dict by part.
        shards: With a `fn(shard)`: a fixed number of shards, so that the number of replicas may change.
        pad: `{field: fill}`: pad the last dimension of these fields to the longest in the step.
        pad_dim: `{field: dim}`: pad this dimension of the field's rows, counted within one row, in place of the last.
        pad_side: Where the padding goes.
        pad_multiple: Round the padded length up to a multiple of this.
        varying: Inputs whose shape may change because the activations' doesn't.
        optional: Selected fields that a batch may lack or have as None. The model then gets an empty bool tensor.
        loss_terms: `fn(labels)`: the number of terms in a micro-batch's loss. The loss function then gets
            `(*labels, scale)` and returns `sum_of_terms * scale`, which makes a step's loss that of one big batch.
        on_error: "skip" replaces a sample of map-style data that raises or is None, and logs it.
        max_skips: The run raises once it has skipped more samples than this.
        stall_warning: Seconds that a reader may wait for one item before it logs its stacks; None for no limit.
        stall_timeout: Seconds that a reader may wait for one item before it fails; None for no limit.
        pin_memory: Whether to pin batches, and copy the next one to the accelerator while the engine computes. By
            default, whether a DataLoader in the source has `pin_memory`. Without an accelerator it does nothing.
        digest: Whether to hash all that the engine is given, for `step.digest`.
        regroup: Whether to cut each step's rows into micro-batches of similar length, each padded only to its own
            longest. It needs `pad`, and `dynamic_shape=True` or one stage. Without `loss_terms` they keep their number
            of rows, and the loss must be a mean over rows.
        heartbeat: Whether threads monitor the other ranks and this rank's reads. With False no thread is started, and
            the process is never ended; a rank that is frozen, or in another call, is left to torch's timeouts.
        pipeline_schedule: "zero_bubble" computes the gradients of linear layers' weights where a stage would otherwise
            wait. The results are the same within rounding, and later stages need more memory.

    Raises:
        DataError: On every rank, if an option is wrong or any reader can't open the source.

    Example:
        >>> data = wrap(loader, engine, inputs=("input_ids", "attention_mask"), labels="labels")
        >>> for step in data.steps(epochs=3):
        ...     loss = engine.train_batch(data_iter=data)
    """
    refuse_lone_rank()
    options = Options(
        inputs=inputs,
        labels=labels,
        seed=seed,
        shuffle=shuffle,
        prepare=prepare,
        item=item,
        group_rows=group_rows,
        sharded=sharded,
        shards=shards,
        pad=pad,
        pad_dim=pad_dim,
        pad_side=pad_side,
        pad_multiple=pad_multiple,
        varying=varying,
        optional=optional,
        loss_terms=loss_terms,
        on_error=on_error,
        max_skips=max_skips,
        stall_warning=stall_warning,
        stall_timeout=stall_timeout,
        pin_memory=pin_memory,
        digest=digest,
        regroup=regroup,
        heartbeat=heartbeat,
        pipeline_schedule=pipeline_schedule,
    )
    return PipelineData(source, engine, options)
