"""Answering `eval.generate.prompts` through the pipeline, greedily.

The stages keep no cache of keys and values. Each new token takes one evaluation of all the answers so far, which works
for every family and leaves training exactly as it was.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import Subset

import ds_pipeline_data as dpd

from ..corpus.tokenize.prompts import prompt_tokens
from ..distributed.job import from_every_rank, on_every_rank, on_rank_zero
from ..models import SplitModel
from ..models.export.generation import base_generation_settings
from .config.errors import ConfigError
from .job.job import Job
from .objectives.outputs import IGNORED, Outputs
from .run.metrics import Generated

if TYPE_CHECKING:
    from deepspeed.runtime.pipe.engine import PipelineEngine


def tokenized_prompts(job: Job, model: SplitModel) -> list[list[int]]:
    """Return each prompt's tokens. Raises `ConfigError` for one that can't be tokenized, or that leaves no room."""
    settings = job.config.eval.generate
    if not settings.prompts:
        return []
    if job.tokenizer is None:
        raise ConfigError("eval.generate needs a tokenizer, and the run has none. Set data.tokenizer.")
    kinds = job.trained_kinds()
    is_chat = bool(kinds) and all(kind.is_conversation for kind in kinds)
    skeleton = model.skeleton
    limits = [skeleton.rows.row_length, getattr(skeleton.text_config, "max_position_embeddings", None)]
    limit = min(filter(None, limits), default=None)
    tokenized = []
    for prompt in settings.prompts:
        where = f"eval.generate.prompts has {prompt!r:.80}"
        try:
            is_message = is_chat and isinstance(prompt, str)
            tokens = prompt_tokens(job.tokenizer, [{"role": "user", "content": prompt}] if is_message else prompt)
        except dpd.DataError as error:
            raise ConfigError(f"{where}: {error}") from None
        if not tokens:
            raise ConfigError(f"{where}, which has no tokens. Give some text.")
        if limit is not None and len(tokens) + settings.max_new_tokens > limit:
            raise ConfigError(
                f"{where}, of {len(tokens):,} tokens. With eval.generate.max_new_tokens, {settings.max_new_tokens:,}, "
                f"that is more than the model's {limit:,} positions. Shorten one of them."
            )
        tokenized.append(tokens)
    return tokenized


class Generator:
    """Answers a run's prompts with the model as it is. Every rank makes one, and the same calls."""

    def __init__(self, job: Job, engine: PipelineEngine) -> None:
        self._job = job
        self._engine = engine
        self._prompts = on_every_rank(lambda: tokenized_prompts(job, job.model))
        self._stop_tokens = on_rank_zero(lambda: _stop_tokens(job))

    def answers(self) -> list[Generated]:
        """Return an answer to each prompt. One ends where the export's would, or at `max_new_tokens`."""
        settings = self._job.config.eval.generate
        answers: list[list[int]] = [[] for _ in self._prompts]
        unfinished = list(range(len(answers)))
        while unfinished and len(answers[unfinished[0]]) < settings.max_new_tokens:
            tokens = self._next_tokens([self._prompts[number] + answers[number] for number in unfinished])
            for number, token in zip(unfinished, tokens, strict=True):
                answers[number].append(token)
            unfinished = [number for number in unfinished if answers[number][-1] not in self._stop_tokens]
        generated = []
        for prompt, answer in zip(settings.prompts, answers, strict=True):
            text = self._job.tokenizer.decode([token for token in answer if token not in self._stop_tokens])
            generated.append(Generated(prompt=prompt, text=text, token_ids=answer))
        return generated

    def _next_tokens(self, texts: list[list[int]]) -> list[int]:
        """Return the likeliest token after each text."""
        # One more token is each row's only label, so that the head runs at the text's end alone.
        rows: Any = [
            {
                "input_ids": torch.tensor([*text, 0], device="cpu"),
                "labels": torch.tensor([IGNORED] * len(text) + [0], device="cpu"),
                "number": number,
            }
            for number, text in enumerate(texts)
        ]
        found: dict[int, int] = {}

        def observe(result: Any, fields: tuple[torch.Tensor, ...]) -> None:
            labels, numbers = fields
            likeliest = Outputs(result, {"labels": labels}).per_token(lambda logits: logits.argmax(-1)).sum(-1)
            found.update(zip(numbers.tolist(), likeliest.tolist(), strict=True))

        padding = {"input_ids": 0, "labels": IGNORED}
        with self._engine.module.loss_fn.observing(observe):
            dpd.evaluate(
                self._engine,
                Subset(rows, range(len(rows))),
                inputs="input_ids",
                labels=("labels", "number"),
                pad=padding,
                progress=False,
            )
        by_number = {number: token for own in from_every_rank(lambda: found) for number, token in own.items()}
        return [by_number[number] for number in range(len(texts))]


def _stop_tokens(job: Job) -> list[int]:
    """Return the tokens at which the export's generation_config.json stops."""
    own = (base_generation_settings(job.config.model.name or "") or {}).get("eos_token_id")
    if own is None:
        own = getattr(job.model_config.get_text_config(), "eos_token_id", None)
    tokens = [*(own if isinstance(own, list) else [own]), job.tokenizer.eos_token_id, *job.stop_tokens()]
    return [token for token in tokens if token is not None]
