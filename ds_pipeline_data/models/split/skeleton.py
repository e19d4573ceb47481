"""A model without weights, whose own forward does all that happens around the embedding, the layers and the head."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, cast

import torch
from torch import nn

from ... import upstream
from ...engines.tally import StepTally
from .attention import is_flash
from .dataflow import Dataflow, LayerCall, Tokens, split_call
from .documents import RowContents
from .routing import Routing
from .score_head import has_score_head
from .weightless import Parts, UnsplittableError, is_within, weightless
from .zero_weights import NoteUsedWeights, SkipZeroWeights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Tensors by their names in the whole model.
Weights = Mapping[str, torch.Tensor]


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
    # Whether to end the run with the embedding's input.
    ends_at_embedding: bool = False


class _Placement(NamedTuple):
    """Where, and in what precision, a run of the model's forward computes."""

    device: torch.device
    dtype: torch.dtype


@dataclass(frozen=True)
class _RecordedCalls:
    """Every decoder layer's arguments for one micro-batch, which is recognised by the memory of its tokens."""

    # Kept alive, so that their memory can't come to hold other tokens.
    tokens: Tokens
    dtype: torch.dtype
    calls: list[LayerCall]
    # Whether attention is flash attention, and each row is one document.
    is_plain_flash: bool

    def is_for(self, tokens: Tokens, dtype: torch.dtype) -> bool:
        """Return True if the calls were recorded for this micro-batch."""
        return dtype == self.dtype and all(
            given.untyped_storage() is own.untyped_storage()
            and given.storage_offset() == own.storage_offset()
            and given.shape == own.shape
            for given, own in zip(tokens, self.tokens, strict=True)
        )


class Skeleton:
    """Runs the parts of a model's forward that lie around its embedding, decoder layers and head.

    Those parts differ with each family, and are no modules that could be lifted out. So the whole forward is run, on a
    model without weights in which those three are stubs. Each run tells the stubs what to return and where to stop.

    All other modules are called outer modules here. Some have weights, such as a position embedding or the final norm.
    A run is given the weights that its result depends on, and zeros stand in for the rest.

    Args:
        config: The model's config.
        flow: What its decoder layers pass to each other.
        routing: Where they choose experts.
        rows: What is known of the rows that the model will be given.

    Attributes:
        model: The model without weights.
        text_config: The config of its text model.
        embedding_name, layers_name, head_name: Those modules' names in it.
        layer_count: The number of decoder layers.
        tied: Whether the head uses the embedding's weight.
        scores: Whether the head gives one score for each token, and no logits.
        before, after: The names of the outer modules with weights that run before the decoder layers, and after them.
        token_tables: The names of the embeddings among those of `before` that are looked up by token.
        towers: The names of the modules, and of the lone weights, that text never reaches, such as a vision tower.
        changes_logits: Whether the model does anything to the head's output.
        tally: What the layers count of their routing.
    """

    def __init__(self, config: PreTrainedConfig, flow: Dataflow, routing: Routing, rows: RowContents) -> None:
        self.flow = flow
        self.routing = routing
        self.rows = rows
        self.tally = StepTally()
        self.model = weightless(config)
        self.text_config = self.model.config.get_text_config()
        parts = Parts.of(self.model)
        self.embedding_name, self.layers_name, self.head_name = parts.embedding, parts.layers, parts.head
        embedding = self.model.get_submodule(parts.embedding)
        layers = self.model.get_submodule(parts.layers)
        head = self.model.get_submodule(parts.head)
        self.tied = head.weight is embedding.weight
        self.scores = has_score_head(config)
        self.layer_count = len(layers)
        self._embedding_width = embedding.weight.shape[1]
        # A model may look at the weights of its embedding and head, as for their dtype.
        self._ends = {embedding: parts.embedding, head: parts.head}
        stubbed = {*embedding.modules(), *layers.modules(), *head.modules()}
        self._outer_modules = {module: name for name, module in self.model.named_modules() if module not in stubbed}

        # Set only while the model's forward runs.
        self._stubs: _Stubs | None = None
        # Where the outer modules' buffers are, and the zeros that stand in for their weights there.
        self._placement: _Placement | None = None
        self._zero_weights: dict[str, torch.Tensor] = {}
        self._has_outer_matrices = False
        self._recorded: _RecordedCalls | None = None

        _replace_forward(embedding, self._embedding_stub)
        _replace_forward(head, self._head_stub)
        for index, layer in enumerate(layers):
            _replace_forward(layer, partial(self._layer_stub, index))
        for module in self._outer_modules:
            # It would read from the device, to look for padding among the tokens.
            if hasattr(module, "warn_if_padding_and_no_attention_mask"):
                vars(module)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        self.token_tables: list[str] = []
        self.before, self.after = self._find_weighted_modules()
        self.towers = self._find_towers()
        self._outer_modules = {module: name for module, name in self._outer_modules.items() if not self.in_tower(name)}
        self._placement = None
        self.changes_logits = not self.scores and self._changes_logits()

    @property
    def vocabulary_ends(self) -> list[str]:
        """The names of the embedding, and of the head if that has rows of its own for the tokens."""
        return [self.embedding_name] if self.tied or self.scores else [self.embedding_name, self.head_name]

    def in_tower(self, name: str) -> bool:
        """Return True if a module or a tensor is part of one of `towers`."""
        return any(is_within(name, tower) for tower in self.towers)

    def text_name(self, name: str) -> str:
        """Return the name that a multimodal model's module or tensor has in its text model alone, as a causal model."""
        if self.text_config is self.model.config or (self.scores and is_within(name, self.head_name)):
            return name
        for own, usual in ((self.head_name, "lm_head"), (self.layers_name.rpartition(".")[0], "model")):
            if is_within(name, own):
                return usual + name.removeprefix(own)
        return name

    def copy_module(self, name: str) -> nn.Module:
        """Return a copy of the module `name` with its real forward, and still without weights."""
        module = self.model.get_submodule(name)
        stub = vars(module).pop("forward", None)
        # The memo makes the copy share the model's configs.
        duplicate = copy.deepcopy(module, memo={id(config): config for config in (self.model.config, self.text_config)})
        if stub is not None:
            _replace_forward(module, stub)
        return duplicate

    # The parts of the model's forward

    def ids_to_embed(self, tokens: Tokens, dtype: torch.dtype) -> torch.Tensor:
        """Return the embedding's input. A multimodal model may put other tokens in place of an image's placeholders."""
        if self.text_config is self.model.config:
            return tokens.ids
        stubs = _Stubs(_exit_with, _exit_with, self._zero_embeddings(tokens, dtype), ends_at_embedding=True)
        return self._run_without_attention(stubs, tokens, weights={}, training=False)

    def before_layers(
        self, embedded: torch.Tensor, tokens: Tokens, weights: Weights, training: bool
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the first decoder layer's hidden states and carried tensors. `weights` are those of `before`."""
        calls: list[LayerCall] = []
        layer = self._recorder(calls) if self.flow.entering else _exit_with
        hidden = self._run_without_attention(_Stubs(layer, _exit_with, embedded), tokens, weights, training)
        return hidden, self.flow.gather_entering(calls)

    def layer_calls(self, tokens: Tokens, dtype: torch.dtype) -> list[LayerCall]:
        """Return each decoder layer's arguments, but for carried tensors. One run finds all for a micro-batch."""
        if self._recorded is None or not self._recorded.is_for(tokens, dtype):
            self._recorded = self._record_layer_calls(tokens, dtype)
        return self._recorded.calls

    def run_layer(
        self,
        index: int,
        layer: nn.Module,
        hidden: torch.Tensor,
        carried: list[torch.Tensor],
        tokens: Tokens,
        dtype: torch.dtype,
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Call decoder layer `index`, with weights of `dtype`, as the model would. Return what the next one gets."""
        call = self.layer_calls(tokens, dtype)[index]
        assert self._recorded is not None
        with upstream.flash_rows_unpacked() if self._recorded.is_plain_flash else nullcontext():
            return self.flow.run(index, layer, hidden, call, carried)

    def after_layers(
        self, hidden: torch.Tensor, tokens: Tokens, weights: Weights, dtype: torch.dtype, training: bool
    ) -> torch.Tensor:
        """Return the head's input for the last decoder layer's output. `weights` are those of `after`."""
        stubs = _Stubs(layer=lambda *_: hidden, head=_exit_with, embedded=self._zero_embeddings(tokens, dtype))
        return self._run_without_attention(stubs, tokens, weights, training)

    def after_head(self, logits: torch.Tensor) -> torch.Tensor:
        """Apply what the model does to the head's output, such as scaling or capping it, to logits of any shape."""
        if not self.changes_logits:
            return logits
        return self._run_after_head(logits.reshape(1, -1, logits.shape[-1])).view(*logits.shape[:-1], -1)

    def _changes_logits(self) -> bool:
        vocabulary = len(self.model.get_parameter(f"{self.head_name}.weight"))
        given = torch.full((1, 2, vocabulary), 3.0, device="cpu")
        returned = self._run_after_head(given)
        # It may have changed them in place.
        return returned is not given or bool(given.ne(3.0).any())

    def _run_after_head(self, logits: torch.Tensor) -> torch.Tensor:
        # What comes before the head doesn't matter here, so one token stands in for all.
        tokens = Tokens(*torch.zeros(2, 1, 1, dtype=torch.long, device=logits.device))
        embedded = self._zero_embeddings(tokens, logits.dtype)
        stubs = _Stubs(layer=lambda hidden, *_: hidden, head=lambda _: logits, embedded=embedded)
        return self._run_without_attention(stubs, tokens, weights={}, training=False)

    def _recorder(self, calls: list[LayerCall]) -> Callable[[torch.Tensor, int, LayerCall], torch.Tensor]:
        """Return a stub for the layers that adds their arguments to `calls`, and ends the run at the last layer."""

        def record(states: torch.Tensor, index: int, call: LayerCall) -> torch.Tensor:
            calls.append(call)
            if index == self.layer_count - 1:
                _exit_with(states)
            return states

        return record

    def _record_layer_calls(self, tokens: Tokens, dtype: torch.dtype) -> _RecordedCalls:
        calls: list[LayerCall] = []
        stubs = _Stubs(self._recorder(calls), _exit_with, self._zero_embeddings(tokens, dtype))
        uses_flash = is_flash(upstream.attention_of(self.text_config))
        for_attention = self.rows.flash_arguments(tokens.positions) if uses_flash else {}
        needs_mask = not uses_flash and self.rows.need_mask(tokens.positions)
        with torch.no_grad(), upstream.packing_known(needs_mask):
            self._run(stubs, tokens, weights={}, training=False, **for_attention)
        return _RecordedCalls(tokens, dtype, calls, is_plain_flash=uses_flash and not for_attention)

    # Running the model's forward

    def _run_without_attention(self, stubs: _Stubs, tokens: Tokens, weights: Weights, training: bool) -> torch.Tensor:
        """Run the forward when no layer needs its masks, making the cheapest kind, which for most models is none."""
        with ExitStack() as settings:
            settings.enter_context(upstream.packing_known(False))
            # Flex attention always makes a mask, and compiles code to do so.
            if upstream.attention_of(self.text_config) == "flex_attention":
                upstream.set_attention(self.model.config, "sdpa")
                settings.callback(upstream.set_attention, self.model.config, "flex_attention")
            return self._run(stubs, tokens, weights, training)

    def _run(self, stubs: _Stubs, tokens: Tokens, weights: Weights, training: bool, **inputs: Any) -> torch.Tensor:
        """Run the forward until a stub ends it, or else to its logits, on the device and dtype of `stubs.embedded`."""
        self._place(_Placement(stubs.embedded.device, stubs.embedded.dtype))
        # `model.train()` would walk every decoder layer too, and setting a module's attribute is slow.
        for module in self._outer_modules:
            if module.training != training:
                module.training = training
        # With a cache or a mask, transformers wouldn't keep packed documents apart.
        inputs |= {"input_ids": tokens.ids, "position_ids": tokens.positions.expand_as(tokens.ids), "use_cache": False}
        if getattr(self.text_config, "output_router_logits", False):
            # The stubs have no routers.
            inputs["output_router_logits"] = False
        all_weights = {**self._zero_weights, **weights}
        self._stubs = stubs
        try:
            with SkipZeroWeights(self._zero_weights) if self._has_outer_matrices else nullcontext():
                return torch.func.functional_call(self.model, all_weights, (), inputs, tie_weights=False).logits
        except _EarlyExit as early:
            return early.tensor
        finally:
            self._stubs = None

    def _place(self, placement: _Placement) -> None:
        """Move the outer modules' buffers, which keep their precision, and make stand-ins that take no memory."""
        if placement == self._placement:
            return
        from transformers import PreTrainedModel

        self._placement = placement
        self._zero_weights = {}
        for module, module_name in (self._outer_modules | self._ends).items():
            parameters = dict(module.named_parameters(prefix=module_name, recurse=False))
            if isinstance(module, PreTrainedModel):
                # It takes its first parameter's device and dtype for its own, and that may be a tower's.
                parameters.update(itertools.islice(module.named_parameters(prefix=module_name), 1))
            for name, parameter in parameters.items():
                zero = torch.zeros((), device=placement.device, dtype=placement.dtype)
                self._zero_weights[name] = zero.expand(parameter.shape)
        for module in self._outer_modules:
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(placement.device))
        outer = [parameter for module in self._outer_modules for parameter in module.parameters(recurse=False)]
        self._has_outer_matrices = any(parameter.ndim > 1 for parameter in outer)

    def _zero_embeddings(self, tokens: Tokens, dtype: torch.dtype) -> torch.Tensor:
        """Return zeros as the embedding's output, for a run whose result doesn't depend on it."""
        return tokens.ids.new_zeros(*tokens.ids.shape, self._embedding_width, dtype=dtype)

    def _embedding_stub(self, ids: object = None, *_arguments: object, **_keywords: object) -> torch.Tensor:
        assert self._stubs is not None
        if isinstance(ids, torch.Tensor) and ids.numel() != self._stubs.embedded.shape[:2].numel():
            raise UnsplittableError(self.model.config, "it embeds other tokens than those of the row")
        if self._stubs.ends_at_embedding:
            _exit_with(cast(torch.Tensor, ids))
        return self._stubs.embedded

    def _layer_stub(self, index: int, /, *arguments: Any, **keywords: Any) -> Any:
        assert self._stubs is not None
        hidden, call = split_call(arguments, keywords)
        output = self._stubs.layer(hidden, index, call)
        size = self.flow.layers[index].result_size
        return output if size is None else (output, *[None] * (size - 1))

    def _head_stub(self, hidden: torch.Tensor) -> torch.Tensor:
        assert self._stubs is not None
        return self._stubs.head(hidden)

    # Finding out, on a row of two tokens, when each outer module with weights runs

    def _find_weighted_modules(self) -> tuple[list[str], list[str]]:
        """Return `before` and `after`, each in the order in which its modules first run."""
        ran: list[str] = []
        before: list[str] = []
        tokens = Tokens(torch.tensor([[1, 0]]), torch.arange(2))

        def note(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            name = self._outer_modules[module]
            if name not in ran:
                ran.append(name)
            if isinstance(module, nn.Embedding) and inputs and isinstance(inputs[0], torch.Tensor):
                if torch.equal(inputs[0], tokens.ids):
                    self.token_tables.append(name)

        def layer(hidden: torch.Tensor, index: int, _call: LayerCall) -> torch.Tensor:
            if index == 0:
                before.extend(ran)
            return hidden

        stubs = _Stubs(layer, _exit_with, self._zero_embeddings(tokens, torch.float32))
        self._place(_Placement(tokens.ids.device, torch.float32))
        with self._hooks_on_weighted_modules(note), NoteUsedWeights(self._zero_weights) as weights:
            self._run_without_attention(stubs, tokens, weights={}, training=False)
        # A module around the layers is in no stage, so a weight of its own can only be one that text doesn't use.
        parts = (*self._ends.values(), self.layers_name)
        ran[:] = [name for name in ran if name and not any(is_within(part, name) for part in parts)]
        for name in weights.used:
            if not any(is_within(name, module) for module in (*ran, *self._ends.values())):
                raise UnsplittableError(self.model.config, f"its weight {name} belongs to no one stage")
        outermost = [name for name in ran if not any(other != name and is_within(name, other) for other in ran)]
        return [name for name in outermost if name in before], [name for name in outermost if name not in before]

    @contextmanager
    def _hooks_on_weighted_modules(self, hook: Callable[[nn.Module, tuple[Any, ...]], None]) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._outer_modules:
                if list(module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(hook))
            yield

    def _find_towers(self) -> list[str]:
        """Return the outermost modules with weights that are apart from all stages, and the weights between them."""
        staged = [*self._ends.values(), self.layers_name, *self.before, *self.after]
        towers: list[str] = []
        for module, name in self._outer_modules.items():
            is_apart = name and not any(is_within(part, name) or is_within(name, part) for part in [*staged, *towers])
            if is_apart and next(module.parameters(), None) is not None:
                towers.append(name)
            elif not any(is_within(name, part) for part in [*staged, *towers]):
                towers += dict(module.named_parameters(prefix=name, recurse=False))
        return towers


def _replace_forward(module: nn.Module, stub: Callable[..., object]) -> None:
    """Shadow the class's `forward` on this one module. Removing the attribute brings it back."""
    vars(module)["forward"] = stub
