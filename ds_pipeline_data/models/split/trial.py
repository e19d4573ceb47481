"""The proof of a split: the model at its real size, with virtual weights, run on a few tokens whole and in pieces."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING, Any

import torch

from ...errors import in_one_line
from ..weights.filling import assign_weights
from .attention import FlashStandIn
from .dataflow import Tokens
from .documents import RowContents
from .experts import stacked_weights
from .layer_plans import SplitModel
from .repeats import Repeats
from .routing import Routing
from .score_head import has_score_head
from .skeleton import Skeleton
from .tracing import Trace
from .virtual_weights import give_virtual_weights
from .weightless import Parts, UnsplittableError, layer_config, weightless

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The tokens of the two documents in each of the trial's rows.
_FIRST, _SECOND = 3, 5
_LENGTH = _FIRST + _SECOND
# The endings of the settings that count tokens, and that change what a layer does only in a row of that length.
_SPANS = ("sliding_window", "window_size", "chunk_size", "floor_scale")
_SHORT_SPAN = 4
# Layers of these kinds see exactly what their mask shows. Others may pool or pick tokens only in a long row.
_MASKED_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
# Logits are the same if they differ by at most this share of the largest.
_TOLERANCE = 2e-5
_BY_PLACE = "a packed document's logits would depend on its place in the row"


class UnpackableError(UnsplittableError):
    """The model can be split, but it doesn't treat the documents of a packed row as it treats each alone.

    Attributes:
        may_take_short_rows: Whether the documents stay apart, so that the fault may show only in long rows.
    """

    def __init__(
        self, config: PreTrainedConfig, why: str, remedy: str = "Use `packing: none`", *, may_take_short_rows: bool
    ) -> None:
        super().__init__(config, f"{why}. {remedy}")
        self.why = why
        self.may_take_short_rows = may_take_short_rows


class Trial:
    """One model both whole and split, with the same weights. The constructor and each check raise `UnsplittableError`.

    Args:
        config: The model's config, with an attention implementation that runs on a CPU.
        row_length: The most tokens that a row will have, if that is known.

    Attributes:
        flow: What the decoder layers pass to each other.
        routing: Where they choose experts.
    """

    def __init__(self, config: PreTrainedConfig, row_length: int | None) -> None:
        self._named = config
        self._config = _with_short_spans(config, row_length)
        whole = weightless(copy.deepcopy(self._config)).eval()
        parts = Parts.of(whole)
        give_virtual_weights(whole)
        self._repeats = Repeats(whole.get_submodule(parts.layers))
        # Its default, which it would otherwise announce.
        whole.loss_type = whole.loss_type or "ForCausalLM"
        self._weights = whole.state_dict()
        self._rows = _rows_of_tokens(config, len(self._weights[f"{parts.embedding}.weight"]))
        inputs: dict[str, Any] = {"input_ids": self._rows, "labels": self._rows, "use_cache": False}
        # Even where the config asks for no auxiliary loss, this shows the routers, and whether there could be one.
        if hasattr(whole.config.get_text_config(), "output_router_logits") and any(
            map(stacked_weights, whole.modules())
        ):
            inputs["output_router_logits"] = True
        token_scores: list[torch.Tensor] = []
        if has_score_head(config):
            inputs = {"input_ids": self._rows, "use_cache": False}
            # No token is padding, so a row's score is that of its last.
            whole.config.get_text_config().pad_token_id = -1
            whole.get_submodule(parts.head).register_forward_hook(lambda *call: token_scores.append(call[-1]))
        try:
            trace = Trace(whole, parts, **inputs)
        except UnsplittableError:
            raise
        except Exception as error:
            raise UnsplittableError(
                config, f"it can't be run on text alone with this config, on a CPU ({in_one_line(error)})"
            ) from error
        self._expected = trace.output
        if token_scores:
            if token_scores[0].ndim != 3 or not _agree(token_scores[0][:, -1], self._expected.logits):
                raise UnsplittableError(config, "its classifier doesn't score a text by its last token")
            self._expected.logits = token_scores[0]
        self.routing = _routing(whole, trace, self._repeats)
        self.flow = trace.plain_dataflow()
        self._split = self._new_split()
        calls = self._split.skeleton.layer_calls(Tokens(self._rows, torch.arange(_LENGTH)), torch.float32)
        self.flow = self._split.skeleton.flow = trace.dataflow(calls)

    def _new_split(self) -> SplitModel:
        """Split the model with a config of its own, so that its attention can be changed alone."""
        return SplitModel.of(Skeleton(copy.deepcopy(self._config), self.flow, self.routing, RowContents(packed=True)))

    def check_split(self) -> None:
        """Check that the model is causal, and that split it gives the logits and the loss that it gives whole."""
        expected = self._expected.logits
        if not expected.isfinite().all():
            raise UnsplittableError(self._named, "with this config its logits aren't finite")
        if not _agree(expected[0, :_SECOND], expected[1, :_SECOND]):
            raise UnsplittableError(
                self._named, "with this config a token's logits depend on later tokens, as an encoder's do"
            )
        logits, totals = self._outputs(self._split, self._rows)
        if not _agree(logits, expected):
            raise UnsplittableError(
                self._named, "its forward uses weights or earlier results in a way that no stage could repeat"
            )
        if not self._split.skeleton.scores:
            self._check_loss(totals)

    def _check_loss(self, totals: torch.Tensor | None) -> None:
        expected = self._expected
        auxiliary = getattr(expected, "aux_loss", None)
        loss = torch.nn.functional.cross_entropy(expected.logits[:, :-1].flatten(0, 1), self._rows[:, 1:].flatten())
        if auxiliary is not None:
            loss = loss + _coefficient(self._split.skeleton.model) * auxiliary
        if expected.loss is None or not torch.allclose(loss, expected.loss, rtol=1e-6, atol=1e-5):
            raise UnsplittableError(self._named, "its loss isn't next-token cross-entropy")
        if totals is not None and not (
            self.routing.top_k and _agree(self.routing.auxiliary_loss(totals, self._rows), auxiliary)
        ):
            raise UnsplittableError(
                self._named,
                "its auxiliary loss isn't the usual one for balancing experts. To train without it, set "
                "model.config.output_router_logits=false",
            )

    def check_packing(self) -> None:
        """Check that each document of a packed row gets the logits that it gets alone."""
        problem = self._packing_problem(self._split)
        other_kinds = set(getattr(self._config.get_text_config(), "layer_types", None) or ()) - _MASKED_LAYER_TYPES
        if problem is None and other_kinds:
            problem = f"its {min(other_kinds)} layers may mix the documents of a long packed row"
        if problem is not None:
            raise UnpackableError(self._named, problem, may_take_short_rows=problem is _BY_PLACE)

    def check_flash_is_told_enough(self, packed: bool) -> None:
        """Check that all which the family's masks say reaches flash attention as arguments, since it gets no mask."""
        split = self._new_split()
        stand_in = FlashStandIn()
        stand_in.install(split.skeleton.model.config)
        logits, _ = self._outputs(split, self._rows)
        if stand_in.was_called and not _agree(logits, self._expected.logits):
            raise UnsplittableError(
                self._named, "flash attention wouldn't be told all that its masks say. Leave model.attention out"
            )
        problem = self._packing_problem(split) if packed else None
        if problem is not None:
            raise UnpackableError(
                self._named,
                f"with flash attention, {problem}",
                "Leave model.attention out, or use `packing: none`",
                may_take_short_rows=problem is _BY_PLACE,
            )

    def _packing_problem(self, split: SplitModel) -> str | None:
        """Put another document before the beginning of each row, and say how that changes its logits, if it does."""
        packed = torch.cat([self._rows[:, _SECOND:], self._rows[:, :_SECOND]], dim=1)
        positions = torch.cat([torch.arange(_FIRST), torch.arange(_SECOND)]).repeat(len(packed), 1)
        logits = self._outputs(split, (packed, positions))[0][:, _FIRST:]
        if not _agree(logits[0], logits[1]):
            return "packed documents would attend to each other, or pass on a state"
        if not _agree(logits, self._expected.logits[:, :_SECOND]):
            return _BY_PLACE
        return None

    def _outputs(self, split: SplitModel, inputs: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        skipped = {f"{split.skeleton.layers_name}.{index}": index for index in self._repeats.originals}

        def fill(name: str, module: torch.nn.Module) -> None:
            if name in skipped:
                self._repeats.skip_in(skipped[name], module)
            else:
                assign_weights(name, module, self._weights.__getitem__)

        return split.outputs(fill, inputs)


def _with_short_spans(config: PreTrainedConfig, row_length: int | None) -> PreTrainedConfig:
    """Return a copy of `config` whose windows and chunks act on the trial's rows just if they act on the real ones."""
    short = copy.deepcopy(config)
    text_config = short.get_text_config()
    for name, span in list(vars(text_config).items()):
        if name.endswith(_SPANS) and type(span) is int and span > _SHORT_SPAN:
            setattr(text_config, name, _SHORT_SPAN if row_length is None or span <= row_length else 2 * _LENGTH)
    return short


def _rows_of_tokens(config: PreTrainedConfig, vocabulary: int) -> torch.Tensor:
    """Return two rows that begin with the same `_SECOND` tokens, and end with different ones."""
    # Any number in the config may be a token with a meaning of its own, such as an image's placeholder.
    settings = [*vars(config).values(), *vars(config.get_text_config()).values()]
    numbers = {value for value in settings if type(value) is int}
    candidates = range(min(vocabulary, 1000))
    ordinary = torch.tensor([token for token in candidates if token not in numbers] or list(candidates))
    rows = ordinary[torch.randperm(len(ordinary))][torch.arange(2 * _LENGTH) % len(ordinary)].view(2, _LENGTH)
    rows[1, :_SECOND] = rows[0, :_SECOND]
    return rows


def _routing(whole: Any, trace: Trace, repeats: Repeats) -> Routing:
    text_config = whole.config.get_text_config()
    routers, experts = trace.routers(), dict(trace.experts)
    for index, original in repeats.originals.items():
        if original in routers:
            routers[index] = routers[original]
        if original in experts:
            experts[index] = experts[original]
    routing = Routing(routers, experts)
    if routing.routers:
        top_k = getattr(whole, "num_experts_per_tok", None) or getattr(
            layer_config(whole.config), "num_experts_per_tok", 0
        )
        logits = next(logits for logits in trace.output.router_logits if isinstance(logits, torch.Tensor))
        routing = dataclasses.replace(routing, expert_count=logits.shape[-1], top_k=top_k)
    if getattr(trace.output, "aux_loss", None) is None:
        return routing
    if getattr(text_config, "output_router_logits", True):
        return dataclasses.replace(routing, coefficient=_coefficient(whole))
    return dataclasses.replace(routing, unused_coefficient=_coefficient(whole))


def _coefficient(model: Any) -> float:
    """Return the factor of a model's auxiliary loss, by the names that transformers has for it. The trial checks it."""
    for holder in (model, model.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if getattr(holder, name, None) is not None:
                return float(getattr(holder, name))
    return 0.0


def _agree(found: torch.Tensor, expected: Any) -> bool:
    return found.shape == expected.shape and bool((found - expected).abs().max() <= _TOLERANCE * expected.abs().max())
