"""What one pipeline layer allocates for a micro-batch, found by running the real layer on fake tensors."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge

from ... import upstream
from ...batches.chunked_loss import Chunking, DeferredLogits
from ...engines.rollback import SMALL_ELEMENTS
from ...engines.weight_gradients import WeightGradients
from ...errors import DataError, in_one_line
from ..pipeline import head_can_be_chunked
from ..split.attention import is_flash, without_warnings
from ..split.dataflow import Tokens, tensors_in
from ..split.documents import RowContents
from ..split.layer_plans import SplitModel
from ..split.layers import DecoderLayer, Head, deferred_tied_head, tied_head
from ..split.routing import RoutedLogits
from ..split.skeleton import Skeleton
from . import stand_ins
from .allocations import Allocations


class UnplannableError(DataError):
    """A run's memory can't be predicted, though it may train."""


@dataclass(frozen=True)
class LayerMemory:
    """The bytes that one layer takes for one micro-batch, beyond its weights and the sums of their gradients.

    Attributes:
        kept: From its forward pass until its backward pass.
        forward_peak, backward_peak: The most at any time in each pass, with what is kept.
        deferred: From its backward pass until its weight pass, if it has one.
        output: The size of what it gives the next layer. Of the head: its logits, unless they are deferred.
        gives_gradient: Whether a backward pass reaches it.
    """

    kept: int
    forward_peak: int
    backward_peak: int
    deferred: int
    output: int
    gives_gradient: bool


class _FloatInput(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class LayerProbe:
    """Measures a model's layers for micro-batches of one shape. Layers that are alike are run only once.

    Args:
        model: The split model.
        tuning: What is trained, adapted and quantized.
        attention: The run's attention implementation, which needn't be the one that `model` was split with.
        dtype: The weights' dtype.
        autocast: The dtype of `torch_autocast`, if that is on.
        by_token: As in `Workload`.
        shape: A micro-batch's sequences, and their length.

    Raises:
        UnplannableError: Here or later, if a layer can't run without values.
    """

    def __init__(
        self,
        model: SplitModel,
        tuning: stand_ins.WeightlessTuning,
        attention: str | None,
        dtype: torch.dtype,
        autocast: torch.dtype | None,
        by_token: bool,
        shape: tuple[int, int],
    ) -> None:
        self._plans = model.plans
        self._tuning = tuning
        self._dtype = dtype
        self._autocast = autocast
        self._by_token = by_token
        self._skeleton = _skeleton_for_fakes(model.skeleton, attention)
        self._chunking = None
        if head_can_be_chunked(model, tuning):
            # Finding the labelled positions needs values. A chunk is at its largest when all have a label.
            after_head = self._skeleton.after_head if self._skeleton.changes_logits else None
            self._chunking = Chunking(after_head, skips_ignored=False)
        self._fake_mode = upstream.fake_tensor_mode()
        self._measured: dict[Hashable, tuple[LayerMemory, list[_FloatInput]]] = {}
        self._kinds: dict[int, Hashable] = {}
        # By layer, the float tensors that it is given. Each is known once the layer before has been run.
        self._inputs: list[list[_FloatInput]] = [[]]

        with self._faking():
            self._tokens = Tokens(*(torch.zeros(shape, dtype=torch.long) for _ in range(2)))
            with Allocations() as allocations:
                self._calls = self._skeleton.layer_calls(self._tokens, dtype)
        # Masks and rotary tables, which all of a stage's layers share.
        self.shared_bytes = allocations.live

    def layer(self, index: int, *, needs_gradient: bool, is_recomputed: bool, defers: bool) -> LayerMemory:
        """Return the memory of the layer at `index` of the model's plans.

        Args:
            index: Which layer.
            needs_gradient: Whether its input needs a gradient.
            is_recomputed: Whether it is under activation checkpointing.
            defers: Whether its weights' gradients are left to a weight pass.
        """
        while len(self._inputs) <= index:
            self._inputs.append(self._measurement(len(self._inputs) - 1, True, False, False)[1])
        memory, _ = self._measurement(index, needs_gradient, is_recomputed, defers)
        if not is_recomputed or not memory.gives_gradient:
            return memory
        # Of a small input there is a copy too, in case it is changed in place.
        given = sum(
            shape.numel() * dtype.itemsize * (2 if shape.numel() <= SMALL_ELEMENTS else 1)
            for shape, dtype in self._inputs[index]
        )
        # The second forward pass runs while the output's gradient waits, and its own output stays to the end.
        peak = max(memory.forward_peak, memory.backward_peak) + memory.output + given
        return LayerMemory(given, memory.forward_peak, peak, memory.deferred, memory.output, gives_gradient=True)

    def _measurement(
        self, index: int, needs_gradient: bool, is_recomputed: bool, defers: bool
    ) -> tuple[LayerMemory, list[_FloatInput]]:
        if index not in self._kinds:
            self._kinds[index] = self._kind(index)
        key = (self._kinds[index], needs_gradient, is_recomputed, defers)
        if key not in self._measured:
            layer, run = self._build(index, is_recomputed)
            with self._faking():
                _give_fake_weights(layer)
                self._measured[key] = self._measure(layer, run, self._inputs[index], needs_gradient, defers)
        return self._measured[key]

    def _kind(self, index: int) -> Hashable:
        """Return a value that is equal for layers which take the same memory."""
        plan = self._plans[index]
        if plan.kind is not DecoderLayer:
            return index
        (name,) = plan.names
        tuning = self._tuning
        modules = [type(module).__name__ for module in self._skeleton.model.get_submodule(name).modules()]
        weights = [
            (inner, tuning.shapes[f"{name}.{inner}"], f"{name}.{inner}" in tuning.trained)
            for inner in tuning.parameter_names(name)
        ]
        arguments = [tensor.shape for tensor in tensors_in(self._calls[plan.decoder_index].by_slot())]
        return repr((modules, weights, arguments, self._inputs[index], self._skeleton.flow.layers[plan.decoder_index]))

    def _build(self, index: int, is_recomputed: bool) -> tuple[nn.Module, Callable[[Any], Any]]:
        """Return a layer on the meta device, and the function that runs it."""

        def fill(name: str, module: nn.Module) -> nn.Module:
            for parameter in module.parameters():
                parameter.data = parameter.data.to(self._dtype)
            return self._tuning.apply(name, module, 0, "meta", is_recomputed)

        plan = self._plans[index]
        if plan.kind is not Head:
            layer = plan.kind(self._skeleton, plan.names, fill, plan.decoder_index)
            return layer, layer
        if not self._skeleton.tied:
            head = Head(self._skeleton, plan.names, fill, chunking=self._chunking)
            return head, head
        embedding, _ = self._build(0, is_recomputed=False)
        as_head: Any = tied_head if self._chunking is None else functools.partial(deferred_tied_head, self._chunking)
        return embedding, functools.partial(as_head, embedding)

    def _measure(
        self, layer: nn.Module, run: Callable[[Any], Any], given: list[_FloatInput], needs_gradient: bool, defers: bool
    ) -> tuple[LayerMemory, list[_FloatInput]]:
        leaves = [torch.empty(shape, dtype=dtype, requires_grad=needs_gradient) for shape, dtype in given]
        weight_gradients = WeightGradients()
        with ExitStack() as stack:
            if defers:
                stack.enter_context(weight_gradients.deferring(layer))
            allocations = stack.enter_context(Allocations())

            # The input counts as this layer's, since whether it outlives the pass depends on what this layer saves.
            with torch.autocast("cpu", self._autocast, enabled=self._autocast is not None), stand_ins.FusedSdpa():
                result = run((*(leaf.clone() for leaf in leaves), *self._tokens))
            outputs, output_bytes = self._outputs(result)
            passed_on = [_FloatInput(output.shape, output.dtype) for output in outputs]
            edges = {
                get_gradient_edge(output): form
                for output, form in zip(outputs, passed_on, strict=True)
                if output.requires_grad
            }
            del result, outputs
            kept = allocations.live
            forward_peak = allocations.take_peak()

            gives_gradient = bool(edges)
            weight_gradients.begin_backward()
            if gives_gradient:
                torch.autograd.backward(
                    list(edges), [torch.empty(shape, dtype=dtype) for shape, dtype in edges.values()]
                )
            del edges
            for leaf in leaves:
                leaf.grad = None
            deferred = allocations.live if defers else 0
            memory = LayerMemory(kept, forward_peak, allocations.take_peak(), deferred, output_bytes, gives_gradient)
        return memory, passed_on

    def _outputs(self, result: Any) -> tuple[list[torch.Tensor], int]:
        """Return the float tensors that a backward pass starts from, and the bytes of `LayerMemory.output`."""
        # Only the head gives anything but a plain tuple.
        if type(result) is tuple:
            floats = [tensor for tensor in result if tensor.is_floating_point()]
            return floats, sum(tensor.nbytes for tensor in floats)
        return [self._loss(result)], tensors_in(result)[0].nbytes if self._chunking is None else 0

    def _loss(self, result: Any) -> torch.Tensor:
        ids = self._tokens.ids
        logits: Any = result.logits if isinstance(result, RoutedLogits) else result
        if self._skeleton.scores:
            return logits.sum()
        if self._by_token and isinstance(logits, DeferredLogits):
            cross_entropy = functools.partial(nn.functional.cross_entropy, reduction="none")
            return logits.per_token(cross_entropy, ids, ids, is_trusted=True).sum()
        return self._skeleton.routing.loss(self._skeleton.tally, result, (ids, torch.ones(())))

    @contextmanager
    def _faking(self) -> Iterator[None]:
        try:
            with torch.device("cpu"), torch.enable_grad(), without_warnings(), upstream.faking(self._fake_mode):
                with stand_ins.GroupedProducts():
                    yield
        except Exception as error:
            raise UnplannableError(
                f"the memory of {self._skeleton.model.config.model_type} can't be predicted, since its layers don't "
                f"run on fake tensors ({in_one_line(error)}). Train a few steps, and read peak_memory in the metrics."
            ) from error


def _skeleton_for_fakes(skeleton: Skeleton, attention: str | None) -> Skeleton:
    """Return a skeleton of its own, since a run leaves fake tensors in it. It never reads the rows' positions."""
    takes_mask = not is_flash(attention) and attention != "flex_attention"
    is_packed = takes_mask and skeleton.rows.documents_per_row != 1
    rows = RowContents(packed=True) if is_packed else _SingleDocuments(documents_per_row=1)
    with torch.device("cpu"), torch.no_grad(), without_warnings():
        own = Skeleton(copy.deepcopy(skeleton.model.config), skeleton.flow, skeleton.routing, rows)
    if not takes_mask:
        stand_ins.register_flash()
        upstream.set_attention(own.model.config, stand_ins.FLASH)
    return own


class _SingleDocuments(RowContents):
    """Rows of one document each, which are taken on trust."""

    def check(self, positions: torch.Tensor) -> None:
        pass


def _give_fake_weights(layer: nn.Module) -> None:
    """Replace each parameter by a fake one. Its gradient is freed as soon as it is made, as if added to a sum."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for module in layer.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in replacements:
                fake = nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype), parameter.requires_grad)
                if fake.requires_grad:
                    fake.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
                replacements[parameter] = fake
            setattr(module, name, replacements[parameter])
