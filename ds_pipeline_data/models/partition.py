"""Which layers each stage gets: by a list, or evening out their parameters, their number or their work."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from .. import upstream
from ..errors import DataError
from .split.layer_plans import LayerPlan, SplitModel
from .split.layers import DecoderLayer, Embedding, Head
from .split.weightless import layer_config
from .tuning import Tuning

# From this share on, leaving out the other positions isn't worth making the host wait for an accelerator.
_NEARLY_ALL = 0.9
# The names that transformers' configs have for the experts that one token goes through, and for all of a layer's.
_ACTIVE_EXPERTS = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
_ALL_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class Workload:
    """What the rows are like, which decides how a model's work is spread over its layers. It changes no result.

    Attributes:
        row_length: The tokens in a usual row.
        trained_share: The share of the positions that have a label, if that is known.
        pairs: Whether each row is a preference pair, and so two sequences of `row_length`.
        by_token: Whether the loss is made of a result for each token, as DPO's is, and isn't just cross-entropy.
        reference_pass: Whether each micro-batch also runs forward without the adapters.

    Example:
        >>> Workload(row_length=512, trained_share=0.6).skips_ignored
        True
    """

    row_length: int = 1024
    trained_share: float | None = None
    pairs: bool = False
    by_token: bool = False
    reference_pass: bool = False

    def __post_init__(self) -> None:
        if not self.row_length >= 1:
            raise DataError(f"row_length is {self.row_length!r}. Give the tokens in a usual row, 1 or more.")
        if self.trained_share is not None and not 0 <= self.trained_share <= 1:
            raise DataError(f"trained_share is {self.trained_share!r}. Give a share from 0 to 1, or None.")

    @property
    def skips_ignored(self) -> bool:
        """Whether a chunked loss is to leave out the positions that have no label."""
        return self.by_token or self.trained_share is None or self.trained_share < _NEARLY_ALL


class Passes(NamedTuple):
    """The multiplications that one layer makes for one token.

    Attributes:
        forward: In its forward pass.
        backward: In its backward pass, without any recomputation.
        deferrable: The part of `backward` that `zero_bubble` leaves to a weight pass.
        reference: In the forward pass without adapters, which runs just before its own.
    """

    forward: float
    backward: float
    deferrable: float = 0.0
    reference: float = 0.0


def layer_passes(model: SplitModel, tuning: Tuning, workload: Workload, *, is_chunked: bool) -> list[Passes]:
    """Return each layer's work.

    Args:
        model: The split model.
        tuning: What is trained. A frozen matrix gets no gradient, which saves a third of its work.
        workload: What the rows are like.
        is_chunked: Whether the head and the loss are computed in chunks.
    """
    passes = []
    for plan in model.plans:
        config = layer_config(model.skeleton.model.config, plan.decoder_index)
        forward = backward = deferrable = 0.0
        for name, size in _matrices(model, plan, tuning).items():
            is_stack = len(tuning.shapes[name]) == 3
            product = size * (_active_share(config) if is_stack or ".experts." in name else 1)
            # The backward pass multiplies once for the input's gradient, and once for the matrix's own.
            own_gradient = product if name in tuning.trained else 0
            forward += product
            backward += product + own_gradient
            deferrable += 0 if is_stack else own_gradient
        if plan.kind is DecoderLayer:
            heads = getattr(config, "num_attention_heads", None) or 0
            width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1))
            # A token's query meets half of the row's keys, and then as many values.
            forward += width * workload.row_length
            backward += 2 * width * workload.row_length
        reference = forward if workload.reference_pass else 0.0
        if plan.kind is Head and is_chunked:
            share = workload.trained_share if workload.skips_ignored and workload.trained_share is not None else 1
            # Each chunk's gradients are computed with its loss.
            passes.append(Passes((forward + backward) * share, 0.0, reference=reference * share))
        else:
            passes.append(Passes(forward, backward, deferrable, reference))
    return passes


def layer_work(
    model: SplitModel, tuning: Tuning, workload: Workload, *, is_chunked: bool, recomputes: float
) -> list[int]:
    """Return the multiplications that each layer makes for one token, in all its passes together.

    `recomputes` is the share of the decoder layers whose forward pass runs twice. The rest is as in `layer_passes`.
    """
    passes = layer_passes(model, tuning, workload, is_chunked=is_chunked)
    return [
        round(layer.forward * (1 + (recomputes if plan.kind is DecoderLayer else 0)) + layer.backward + layer.reference)
        for plan, layer in zip(model.plans, passes, strict=True)
    ]


@dataclass(frozen=True)
class FlopCounter:
    """Returns the floating-point operations that the whole model needs to train on a micro-batch, given its inputs.

    Padding counts, and attention as if each row were one document. Recomputation doesn't count.
    """

    for_token: float
    # What each further position in a token's row adds, through attention.
    for_position: float

    @staticmethod
    def of(model: SplitModel, tuning: Tuning, workload: Workload, *, is_chunked: bool) -> "FlopCounter":
        """Return the counter for a model. The arguments are those of `layer_passes`."""

        def flops(row_length: int) -> int:
            rows = replace(workload, row_length=row_length)
            return 2 * sum(layer_work(model, tuning, rows, is_chunked=is_chunked, recomputes=0))

        at_one, at_two = flops(1), flops(2)
        return FlopCounter(2 * at_one - at_two, at_two - at_one)

    def __call__(self, inputs: torch.Tensor | tuple[torch.Tensor, ...]) -> float:
        ids = inputs if isinstance(inputs, torch.Tensor) else inputs[0]
        return ids.numel() * (self.for_token + self.for_position * ids.shape[-1])


def _matrices(model: SplitModel, plan: LayerPlan, tuning: Tuning) -> dict[str, int]:
    """Return the sizes of the matrices that a layer multiplies by. An embedding only looks rows up, and has none."""
    if plan.kind is Embedding:
        return {}
    sizes = {}
    for module in plan.names:
        if type(model.skeleton.model.get_submodule(module)).__name__.endswith("Embedding"):
            continue
        for name in tuning.parameter_names(module):
            shape = tuning.shapes[f"{module}.{name}"]
            if len(shape) > 1:
                sizes[f"{module}.{name}"] = math.prod(shape)
    return sizes


def _active_share(config: object) -> float:
    """Return the share of a layer's experts that one token goes through; 1 if it has none."""

    def first_of(names: tuple[str, ...]) -> int | None:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), None)

    active = first_of(_ACTIVE_EXPERTS)
    experts = first_of(_ALL_EXPERTS)
    return active / experts if active and experts else 1.0


def stage_bounds(model: SplitModel, stages: int, partition: str | Sequence[int], work: list[int]) -> list[int]:
    """Return the first layer of each stage, and then the number of layers. `work` is from `layer_work`."""
    if isinstance(partition, list | tuple):
        _check_counts(partition, stages, len(_decoders(model, stages)))
        return bounds_of_counts(model, partition)
    if partition not in ("parameters", "layers", "compute"):
        raise DataError(
            f"model.partition is {partition!r}. Use parameters, layers or compute; or list each stage's number of "
            "decoder layers."
        )
    if partition != "compute":
        return upstream.bounds_by_costs(layer_costs(model, stages, str(partition)), stages)
    decoders = _decoders(model, stages)
    costs = _charged_to_decoders(work, decoders)
    firsts = even_bounds([costs[index] for index in decoders], stages)
    return [0, *(decoders[first] for first in firsts[1:-1]), len(work)]


def _check_counts(counts: Sequence[int], stages: int, layers: int) -> None:
    if len(counts) != stages or not all(type(count) is int and count > 0 for count in counts) or sum(counts) != layers:
        example = [layers // stages + (stage >= stages - layers % stages) for stage in range(stages)]
        raise DataError(
            f"model.partition is {list(counts)}. Give each of the {stages} stages 1 or more of the model's {layers} "
            f"decoder layers, as in {example}."
        )


def bounds_of_counts(model: SplitModel, counts: Sequence[int]) -> list[int]:
    """Return the stage bounds for stages with these numbers of decoder layers."""
    decoders = _decoders(model, len(counts))
    return [0, *(decoders[first] for first in itertools.accumulate(counts[:-1])), len(model.plans)]


def decoder_counts(model: SplitModel, bounds: Sequence[int]) -> tuple[int, ...]:
    """Return the number of decoder layers in each stage, given the stage bounds."""
    stages = itertools.pairwise(bounds)
    return tuple(sum(plan.kind is DecoderLayer for plan in model.plans[start:stop]) for start, stop in stages)


def even_bounds(costs: list[int], stages: int) -> list[int]:
    """Return the stage bounds for which the slowest stage costs least, then the next slowest, and so on.

    DeepSpeed's own search narrows the gap between the slowest stage and the quickest, which isn't the same. Among
    equals the earlier stages get less, since they hold the activations of more micro-batches.

    Example:
        >>> even_bounds([1, 1, 1, 1, 1, 3], stages=2)
        [0, 4, 6]
    """
    sums = [0, *itertools.accumulate(costs)]
    # By the number of layers that some stages cover: their costs, largest first, and their bounds.
    best: dict[int, tuple[list[int], list[int]]] = {0: ([], [0])}
    for stage in range(stages):
        extended = {}
        for stop in range(stage + 1, len(costs) + 1):
            extended[stop] = min(
                (sorted([*loads, sums[stop] - sums[start]], reverse=True), [*bounds, stop])
                for start, (loads, bounds) in best.items()
                if start < stop
            )
        best = extended
    return best[len(costs)][1]


def layer_costs(model: SplitModel, stages: int, partition: str) -> list[int]:
    """Return each layer's cost for partitioning: its parameters, or with "layers" 1 for each decoder layer."""
    costs = _charged_to_decoders(model.sizes(), _decoders(model, stages))
    if partition == "parameters":
        return costs
    return [min(cost, 1) for cost in costs]


def _decoders(model: SplitModel, stages: int) -> list[int]:
    """Return the indices of the decoder layers. Raise `DataError` unless there is one for each stage."""
    decoders = [index for index, plan in enumerate(model.plans) if plan.kind is DecoderLayer]
    if stages > len(decoders):
        raise DataError(
            f"model.stages is {stages}, but each stage needs one of the model's {len(decoders)} decoder layers. "
            "Use fewer stages."
        )
    return decoders


def _charged_to_decoders(amounts: list[int], decoders: list[int]) -> list[int]:
    """Return `amounts` with the model's ends charged to the nearest decoder layer, so that every stage gets one.

    A stage with only an embedding would lack a parameter group, and ZeRO hangs unless all stages have as many.
    """
    costs = [0] * len(amounts)
    for index, amount in enumerate(amounts):
        nearest_decoder = min(max(index, decoders[0]), decoders[-1])
        costs[nearest_decoder] += amount
    return costs
