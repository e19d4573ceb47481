"""What an objective can ask of the model's last layer."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch.nn import functional

import ds_pipeline_data as dpd

from ...corpus.packing.rows import PADDING
from ...models.split.documents import is_padding
from ...structure import kind_of

IGNORED = PADDING["labels"]


class Outputs:
    """The model's result for one micro-batch. Logits are made only as they are asked for, and in chunks.

    A result for each token has the shape of the labels. Its entry at a token is about *predicting that token*, so
    nothing needs to be shifted, and it is 0 where the label is -100.

    Attributes:
        reference: With `needs_reference`: the reference model's log-probability of each answer, as (pairs, 2).
        step: The number of the step that is being trained, from 1. In an evaluation it is that of the last step.
    """

    def __init__(
        self,
        result: Any,
        batch: Mapping[str, torch.Tensor],
        reference: torch.Tensor | None = None,
        pad_token: int | None = None,
        step: int = 1,
    ) -> None:
        self.step = step
        # Logits, whole or deferred, or scores. A pair's two sequences are two rows of them.
        self._result = result
        self._batch = batch
        self._shape = batch["labels"].shape
        self._labels = self._as_sequences(batch["labels"])
        self._reference = reference
        # Set only for a score head.
        self._pad_token = pad_token
        self._cross_entropy: torch.Tensor | None = None
        self._is_for_gradient = torch.is_grad_enabled()

    @property
    def reference(self) -> torch.Tensor:
        if self._reference is None:
            raise AttributeError("there is no reference model. Give the objective needs_reference = True.")
        return self._reference

    @property
    def logits(self) -> NoReturn:
        """Refuse what users of transformers try first."""
        raise AttributeError(
            "the whole logits are never made. Use per_token(function), log_probs() or cross_entropy()."
        )

    def cross_entropy(self) -> torch.Tensor:
        """Return the sum of the trained tokens' cross-entropy. It is quicker than `log_probs`."""
        self._require_logits()
        if self._cross_entropy is None:
            one: Any = 1.0
            # Kept, because deferred logits have only one gradient to give. So it needs its graph even if the first
            # caller is a metric that has turned gradients off, and each caller gets a copy to change as it likes.
            with torch.inference_mode(False), torch.set_grad_enabled(self._is_for_gradient):
                self._cross_entropy = dpd.causal_lm_loss(self._take_result(), (self._labels, one))
        return self._cross_entropy.clone()

    def log_probs(self) -> torch.Tensor:
        """Return each trained token's log-probability."""
        cross_entropy = partial(functional.cross_entropy, reduction="none")
        return -self._per_token(cross_entropy, [self._batch["labels"].long()], is_trusted=True)

    def per_token(self, function: Callable[..., torch.Tensor], *fields: torch.Tensor) -> torch.Tensor:
        """Return `function(logits, *fields)` for each trained token.

        Args:
            function: It gets float32 logits of the shape (tokens, vocabulary) for some of the tokens, or for none, and
                their entries of `fields`. It returns an entry for each, which depends on that token alone. It may run
                again in the backward pass, where it draws the same random numbers and must give the same results.
            *fields: Tensors with an entry for each token, such as the batch's. Gradients flow only through the
                logits and these, so pass here any other tensor that depends on the model.
        """
        return self._per_token(partial(_for_each_token, function), fields, is_trusted=False)

    def _per_token(
        self, function: Callable[..., torch.Tensor], fields: Sequence[torch.Tensor], is_trusted: bool
    ) -> torch.Tensor:
        self._require_logits()
        result = self._take_result()
        # The logits at a position predict the token after it.
        targets = functional.pad(self._labels[:, 1:], (0, 1), value=IGNORED)
        shifted = [self._as_sequences(field).roll(-1, dims=1) for field in fields]
        if isinstance(result, torch.Tensor):
            is_trained = targets != IGNORED
            trained = function(result[is_trained].float(), *(field[is_trained] for field in shifted))
            results = trained.new_zeros(*targets.shape, *trained.shape[1:]).index_put((is_trained,), trained)
        else:
            results = result.per_token(function, targets, *shifted, is_trusted=is_trusted)
        return results.roll(1, dims=1).unflatten(0, self._shape[:-1])

    def scores(self) -> torch.Tensor:
        """Return a score head's score for each example: at its last token, or the last that isn't the pad token."""
        if self._pad_token is None:
            raise TypeError('the model gives logits, and no scores. Give the objective head = "score".')
        tokens, positions = (self._as_sequences(self._batch[name]) for name in ("input_ids", "position_ids"))
        # transformers finds the token in this way, so the export gives the scores that were trained.
        is_candidate = ~is_padding(positions) & (tokens != self._pad_token)
        last = (is_candidate * torch.arange(tokens.shape[1], device=tokens.device)).argmax(1, keepdim=True)
        return self._take_result().squeeze(-1).gather(1, last).float().view(self._shape[:-1])

    def _take_result(self) -> Any:
        """Return the model's result for one use. A trial overrides this, to tell the uses' gradients apart."""
        return self._result

    def _as_sequences(self, field: torch.Tensor) -> torch.Tensor:
        if not isinstance(field, torch.Tensor) or field.shape[: len(self._shape)] != self._shape:
            raise ValueError(
                f"a field is {kind_of(field)}, and the labels have the shape {list(self._shape)}. Give a tensor with "
                "an entry for each token, and bind anything else to the function with functools.partial."
            )
        return field.flatten(0, len(self._shape) - 2)

    def _require_logits(self) -> None:
        if self._pad_token is not None:
            raise TypeError(
                'the model gives scores, and no logits. Use scores(), or give the objective head = "logits".'
            )


def _for_each_token(function: Callable[..., Any], logits: torch.Tensor, *fields: torch.Tensor) -> torch.Tensor:
    results = function(logits, *fields)
    if not isinstance(results, torch.Tensor) or results.shape[:1] != logits.shape[:1]:
        raise ValueError(
            f"the function of per_token gave {kind_of(results)} for {len(logits)} tokens. Return one tensor with an "
            'entry for each token, as reduction="none" does. For several values, stack them along a last dimension.'
        )
    return results
