"""What an objective can ask of the model's last layer."""

from collections.abc import Callable, Mapping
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
    """

    def __init__(
        self,
        result: Any,
        batch: Mapping[str, torch.Tensor],
        reference: torch.Tensor | None = None,
        pad_token: int | None = None,
    ) -> None:
        # Logits, whole or deferred, or scores. A pair's two sequences are two rows of them.
        self._result = result
        self._batch = batch
        self._shape = batch["labels"].shape
        self._labels = self._as_sequences(batch["labels"])
        self._reference = reference
        # Set only for a score head.
        self._pad_token = pad_token
        self._cross_entropy: torch.Tensor | None = None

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
            # Kept, because deferred logits have only one gradient to give.
            self._cross_entropy = dpd.causal_lm_loss(self._result, (self._labels, one))
        return self._cross_entropy

    def log_probs(self) -> torch.Tensor:
        """Return each trained token's log-probability."""
        return -self.per_token(partial(functional.cross_entropy, reduction="none"), self._batch["labels"].long())

    def per_token(self, function: Callable[..., torch.Tensor], *fields: torch.Tensor) -> torch.Tensor:
        """Return `function(logits, *fields)` for each trained token.

        Args:
            function: It gets float32 logits of the shape (tokens, vocabulary) for some of the tokens, and their entries
                of `fields`. It returns an entry for each, which depends on that token alone. It may run twice,
                and then draws the same numbers from the global generators.
            *fields: Tensors with an entry for each token, such as the batch's.
        """
        self._require_logits()
        function = partial(_for_each_token, function)
        # The logits at a position predict the token after it.
        targets = functional.pad(self._labels[:, 1:], (0, 1), value=IGNORED)
        shifted = [self._as_sequences(field).roll(-1, dims=1) for field in fields]
        if isinstance(self._result, torch.Tensor):
            is_trained = targets != IGNORED
            trained = function(self._result[is_trained].float(), *(field[is_trained] for field in shifted))
            results = trained.new_zeros(*targets.shape, *trained.shape[1:]).index_put((is_trained,), trained)
        else:
            results = self._result.per_token(function, targets, *shifted)
        return results.roll(1, dims=1).unflatten(0, self._shape[:-1])

    def scores(self) -> torch.Tensor:
        """Return a score head's score for each example: at its last token, or the last that isn't the pad token."""
        if self._pad_token is None:
            raise TypeError('the model gives logits, and no scores. Give the objective head = "score".')
        tokens, positions = (self._as_sequences(self._batch[name]) for name in ("input_ids", "position_ids"))
        # transformers finds the token in this way, so the export gives the scores that were trained.
        is_candidate = ~is_padding(positions) & (tokens != self._pad_token)
        last = (is_candidate * torch.arange(tokens.shape[1], device=tokens.device)).argmax(1, keepdim=True)
        return self._result.squeeze(-1).gather(1, last).float().view(self._shape[:-1])

    def _as_sequences(self, field: torch.Tensor) -> torch.Tensor:
        if field.shape[: len(self._shape)] != self._shape:
            raise ValueError(
                f"a field has the shape {list(field.shape)}, and the labels {list(self._shape)}. Give an entry for "
                "each token."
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
            f"the function of per_token gave {kind_of(results)} for {len(logits)} tokens. Return an entry for each "
            'token, as reduction="none" does.'
        )
    return results
