"""A model without weights, whose own forward does all that happens around the embedding, the layers and the head."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
from torch import nn

from ... import upstream
from ...errors import DataError
from .attention import is_flash
from .documents import RowContents

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

# Tensors by their names in the whole model.
Weights = Mapping[str, torch.Tensor]


class UnsplittableError(DataError):
    """Split into stages, this model would compute something other than it does whole."""

    def __init__(self, config: PreTrainedConfig, why: str) -> None:
        super().__init__(f"{config.model_type} can't be split into stages faithfully: {why}.")


def weightless(config: PreTrainedConfig) -> PreTrainedModel:
    """Build the model with its parameters on the meta device. Its buffers are real: no file holds a rotary table."""
    from transformers import AutoModelForCausalLM

    # torch uses the parameter that a hook returns, though its annotation allows only None.
    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> Any:
        # Replacing one that is there already would undo the tie between the embedding and the head.
        if parameter.is_meta:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def count_parameters(module: nn.Module) -> int:
    """Return the number of elements in a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def decoder_layers_name(model: PreTrainedModel) -> str:
    """Return the name of the list of decoder layers: the largest list with as many modules as the config says."""
    count = model.config.get_text_config().num_hidden_layers
    sizes = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            sizes[name] = count_parameters(module)
    if not sizes:
        raise UnsplittableError(model.config, f"it has no list of {count} decoder layers")
    return max(sizes, key=lambda name: sizes[name])


class LayerCall(NamedTuple):
    """What the model gives a decoder layer besides the hidden states, such as its mask and rotary tables."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class _EarlyExit(BaseException):
    """Ends the model's forward with the tensor that it had come to. Not an `Exception`, so the model can't catch it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__()
        self.tensor = tensor


def _exit_with(tensor: torch.Tensor, *_: object) -> NoReturn:
    raise _EarlyExit(tensor)


@dataclass(frozen=True)
class _Stubs:
    """What stands in for the embedding, the decoder layers and the head during one run of the model's forward."""

    # Takes the hidden states, the layer's index and the rest of its arguments.
    layer: Callable[[torch.Tensor, int, LayerCall], torch.Tensor]
    head: Callable[[torch.Tensor], torch.Tensor]
    # The embedding's output.
    embedded: torch.Tensor


class _Placement(NamedTuple):
    """Where, and in what precision, a run of the model's forward computes."""

    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class _RecordedCalls:
    """Every decoder layer's arguments for one micro-batch, which is recognised by the memory of its positions."""

    # Kept alive, so that their memory can't come to hold other positions.
    positions: torch.Tensor
    dtype: torch.dtype
    calls: list[LayerCall]
    # Whether attention is flash attention, and each row is one document.
    is_plain_flash: bool

    def is_for(self, hidden: torch.Tensor, positions: torch.Tensor) -> bool:
        """Return True if the calls were recorded for this micro-batch."""
        return (
            positions.untyped_storage() is self.positions.untyped_storage()
            and positions.storage_offset() == self.positions.storage_offset()
            and positions.shape == self.positions.shape
            and hidden.dtype == self.dtype
        )


class Skeleton:
    """Runs the parts of a model's forward that lie around its embedding, decoder layers and head.

    Those parts differ with each family, and are no modules that could be lifted out. So the whole forward is run, on a
    model without weights in which those three are stubs. Each run tells the stubs what to return and where to stop.

    All other modules are called outer modules here. Some have weights, such as a position embedding or the final norm.
    A run is given the weights that its result depends on, and zeros stand in for the rest.

    Args:
        config: The model's config.
        layers_return_tuples: Whether the family's decoder layers return a tuple, as their stubs then must.
        rows: What is known of the rows that the model will be given.

    Attributes:
        model: The model without weights.
        embedding_name, layers_name, head_name: Those modules' names in it.
        layer_count: The number of decoder layers.
        tied: Whether the head uses the embedding's weight.
        before, after: The names of the outer modules with weights that run before the decoder layers, and after them.
    """

    def __init__(self, config: PreTrainedConfig, layers_return_tuples: bool, rows: RowContents) -> None:
        self.rows = rows
        self.model = weightless(config)
        self.layers_name = decoder_layers_name(self.model)
        layers = self.model.get_submodule(self.layers_name)
        embedding = self.model.get_input_embeddings()
        head = self.model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise UnsplittableError(config, "its head isn't one linear layer")
        self.tied = head.weight is embedding.weight
        if self.tied and head.bias is not None:
            raise UnsplittableError(config, "its head is tied to the embedding, but has a bias")

        names = {module: name for name, module in self.model.named_modules()}
        self.embedding_name = names[embedding]
        self.head_name = names[head]
        self.layer_count = len(layers)
        self._layers_return_tuples = layers_return_tuples
        # They differ where the model projects its embeddings, as OPT does.
        self._embedding_width = embedding.weight.shape[1]
        self._hidden_width = config.get_text_config().hidden_size
        stubbed = {*embedding.modules(), *layers.modules(), *head.modules()}
        self._outer_modules = {module: name for module, name in names.items() if module not in stubbed}

        # Set only while the model's forward runs.
        self._stubs: _Stubs | None = None
        # Where the outer modules' buffers are, and the zeros that stand in for their weights there.
        self._placement: _Placement | None = None
        self._zero_weights: dict[str, torch.Tensor] = {}
        self._recorded: _RecordedCalls | None = None

        _replace_forward(embedding, self._embedding_stub)
        _replace_forward(head, self._head_stub)
        for index, layer in enumerate(layers):
            _replace_forward(layer, partial(self._layer_stub, index))
        for module in self._outer_modules:
            # It would read from the device, to look for padding among tokens that only stand in for the real ones.
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        self.before = self._find_modules_before_layers()
        self.after = self._find_modules_after_layers(self.before)

    def copy_module(self, name: str) -> nn.Module:
        """Return a copy of the module `name` with its real forward, and still without weights."""
        module = self.model.get_submodule(name)
        stub = vars(module).pop("forward", None)
        # The memo makes the copy share the model's config.
        duplicate = copy.deepcopy(module, memo={id(self.model.config): self.model.config})
        if stub is not None:
            _replace_forward(module, stub)
        return duplicate

    # The parts of the model's forward

    def before_layers(
        self, embedded: torch.Tensor, positions: torch.Tensor, weights: Weights, training: bool
    ) -> torch.Tensor:
        """Return the first decoder layer's input for the embedding's output. `weights` are those of `before`."""
        stubs = _Stubs(layer=_exit_with, head=_exit_with, embedded=embedded)
        return self._run_without_attention(stubs, positions, weights, training)

    def run_layer(self, index: int, layer: nn.Module, hidden: torch.Tensor, positions: torch.Tensor) -> Any:
        """Call decoder layer `index` as the model would. One run finds all layers' arguments for a micro-batch."""
        if self._recorded is None or not self._recorded.is_for(hidden, positions):
            self._recorded = self._record_layer_calls(hidden, positions)
        call = self._recorded.calls[index]
        with upstream.flash_rows_unpacked() if self._recorded.is_plain_flash else nullcontext():
            return layer(hidden, *call.arguments, **call.keywords)

    def after_layers(
        self, hidden: torch.Tensor, positions: torch.Tensor, weights: Weights, training: bool
    ) -> torch.Tensor:
        """Return the head's input for the last decoder layer's output. `weights` are those of `after`."""
        stubs = _Stubs(layer=lambda *_: hidden, head=_exit_with, embedded=self._zero_embeddings(hidden))
        return self._run_without_attention(stubs, positions, weights, training)

    def after_head(self, logits: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Apply what the model does to the head's output, such as scaling or capping it."""
        stubs = _Stubs(
            layer=lambda hidden, *_: hidden,
            head=lambda _: logits,
            embedded=self._zero_embeddings(logits),
        )
        return self._run_without_attention(stubs, positions, weights={}, training=False)

    def after_head_by_token(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply `after_head` to logits of the shape (tokens, vocabulary), taking each token as a row of its own."""
        return self.after_head(logits[:, None], torch.zeros(1, dtype=torch.long, device=logits.device))[:, 0]

    @cached_property
    def changes_logits(self) -> bool:
        """Whether the model does anything to the head's output."""
        vocabulary = len(self.model.get_parameter(f"{self.head_name}.weight"))
        given = torch.full((1, 2, vocabulary), 3.0, device="cpu")
        returned = self.after_head(given, torch.arange(2, device="cpu"))
        # It may have changed them in place.
        return returned is not given or bool(given.ne(3.0).any())

    def _record_layer_calls(self, hidden: torch.Tensor, positions: torch.Tensor) -> _RecordedCalls:
        """Run the forward as far as the last decoder layer, with stubs that note their arguments."""
        calls: list[LayerCall] = []

        def record(states: torch.Tensor, index: int, call: LayerCall) -> torch.Tensor:
            calls.append(call)
            if index == self.layer_count - 1:
                _exit_with(states)
            return states

        stubs = _Stubs(layer=record, head=_exit_with, embedded=self._zero_embeddings(hidden))
        uses_flash = is_flash(upstream.attention_of(self.model.config))
        for_attention = self.rows.flash_arguments(positions) if uses_flash else {}
        needs_mask = not uses_flash and self.rows.need_mask(positions)
        with torch.no_grad(), upstream.packing_known(needs_mask):
            self._run(stubs, positions, weights={}, training=False, **for_attention)
        return _RecordedCalls(positions, hidden.dtype, calls, is_plain_flash=uses_flash and not for_attention)

    # Running the model's forward

    def _run_without_attention(
        self, stubs: _Stubs, positions: torch.Tensor, weights: Weights, training: bool
    ) -> torch.Tensor:
        """Run the forward when no layer needs its masks, making the cheapest kind, which for most models is none."""
        with ExitStack() as settings:
            settings.enter_context(upstream.packing_known(False))
            # Flex attention always makes a mask, and compiles code to do so.
            if upstream.attention_of(self.model.config) == "flex_attention":
                upstream.set_attention(self.model.config, "sdpa")
                settings.callback(upstream.set_attention, self.model.config, "flex_attention")
            return self._run(stubs, positions, weights, training)

    def _run(
        self, stubs: _Stubs, positions: torch.Tensor, weights: Weights, training: bool, **for_attention: Any
    ) -> torch.Tensor:
        """Run the forward until a stub ends it, or else to its logits, on the device and dtype of `stubs.embedded`."""
        self._place(_Placement(stubs.embedded.device, stubs.embedded.dtype))
        # `model.train()` would walk every decoder layer too, and setting a module's attribute is slow.
        for module in self._outer_modules:
            if module.training != training:
                module.training = training
        positions = positions.expand(len(stubs.embedded), -1)
        # With a cache or a mask, transformers wouldn't keep packed documents apart.
        inputs = {
            "input_ids": torch.ones_like(positions),
            "position_ids": positions,
            "use_cache": False,
            **for_attention,
        }
        all_weights = {**self._zero_weights, **weights}
        self._stubs = stubs
        try:
            return torch.func.functional_call(self.model, all_weights, (), inputs, tie_weights=False).logits
        except _EarlyExit as early:
            return early.tensor
        finally:
            self._stubs = None

    def _place(self, placement: _Placement) -> None:
        """Move the outer modules' buffers, which keep their precision, and make stand-ins that take no memory."""
        if placement == self._placement:
            return
        self._placement = placement
        for module, module_name in self._outer_modules.items():
            for name, parameter in module.named_parameters(recurse=False):
                zero = torch.zeros((), device=placement.device, dtype=placement.dtype)
                self._zero_weights[f"{module_name}.{name}"] = zero.expand(parameter.shape)
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(placement.device))

    def _zero_embeddings(self, like: torch.Tensor) -> torch.Tensor:
        """Return zeros as the embedding's output, for a run whose result doesn't depend on it."""
        return like.new_zeros(*like.shape[:2], self._embedding_width)

    def _embedding_stub(self, *_arguments: object, **_keywords: object) -> torch.Tensor:
        assert self._stubs is not None
        return self._stubs.embedded

    def _layer_stub(
        self, index: int, hidden_states: torch.Tensor, *arguments: Any, **keywords: Any
    ) -> torch.Tensor | tuple[torch.Tensor, None]:
        # Some families pass `hidden_states` by that name.
        assert self._stubs is not None
        output = self._stubs.layer(hidden_states, index, LayerCall(arguments, keywords))
        if self._layers_return_tuples:
            return output, None
        return output

    def _head_stub(self, hidden: torch.Tensor) -> torch.Tensor:
        assert self._stubs is not None
        return self._stubs.head(hidden)

    # Finding out, on a row of two tokens, when each outer module with weights runs

    def _find_modules_before_layers(self) -> list[str]:
        with self._trace_weighted_modules() as ran:
            self.before_layers(torch.zeros(1, 2, self._embedding_width), torch.arange(2)[None], {}, training=False)
        return ran

    def _find_modules_after_layers(self, before: list[str]) -> list[str]:
        """Return the names of the outer modules with weights that run after the decoder layers.

        Raises `UnsplittableError` for weights that no stage could hold: of a module that never runs, or holds others.
        """
        with self._trace_weighted_modules() as ran:
            self.after_layers(torch.zeros(1, 2, self._hidden_width), torch.arange(2)[None], {}, training=False)
        for module, name in self._weighted_modules().items():
            outer_children = [child for child in module.children() if child in self._outer_modules]
            if name not in ran or any(list(child.parameters()) for child in outer_children):
                raise UnsplittableError(
                    self.model.config, f"the weights of {name or 'the model'} belong to no one stage"
                )
        return [name for name in ran if name not in before]

    def _weighted_modules(self) -> dict[nn.Module, str]:
        """Return the outer modules that have parameters of their own, with their names."""
        return {module: name for module, name in self._outer_modules.items() if list(module.parameters(recurse=False))}

    @contextmanager
    def _trace_weighted_modules(self) -> Iterator[list[str]]:
        """Yield a list that gets the name of each outer module with weights as it first runs."""
        ran: list[str] = []

        def note(module: nn.Module, _inputs: object) -> None:
            name = self._outer_modules[module]
            if name not in ran:
                ran.append(name)

        with ExitStack() as hooks:
            for module in self._weighted_modules():
                hooks.enter_context(module.register_forward_pre_hook(note))
            yield ran


def _replace_forward(module: nn.Module, stub: Callable[..., object]) -> None:
    """Shadow the class's `forward` on this one module. Removing the attribute brings it back."""
    vars(module)["forward"] = stub
