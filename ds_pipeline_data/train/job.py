"""What a config stands for, short of the engine: the tokenizer, the model's config, and the data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch.utils.data import Dataset

import ds_pipeline_data as dpd

from ..corpus import Corpus, CorpusSpec, TextStream, load_tokenizer, open_corpus
from ..corpus.rows import PADDING, TokenRow, documents_per_row
from ..corpus.shapes import recognised
from ..corpus.spec import ROW_VERSION
from ..corpus.template_files import ChatTemplate
from ..models import SplitModel, model_config, split_model
from ..models.attention import is_flash
from .record_kinds import RecordKind, record_kind
from .schema import Config
from .stop_tokens import ends_of_turn

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast


class Job:
    """A config's tokenizer, model and data, so that the training run and the commands see the very same ones.

    It needs no ranks. Each property is derived from the arguments when first asked for, and then kept, so a command
    pays only for what it uses. Any of them may raise `DataError`.

    Args:
        config: The settings.
        chat_template: What `data.chat_template` held when a run read it, if it isn't to be read again.
        cached_weights: As from `RunFolder.cached_weights`.
    """

    def __init__(
        self,
        config: Config,
        *,
        chat_template: ChatTemplate | None = None,
        cached_weights: Mapping[str, float] | None = None,
    ) -> None:
        self.config = config
        self._cached_weights = cached_weights or {}
        self._chat_template = config.data.chat_template if chat_template is None else chat_template

    # The model

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        data = self.config.data
        name = data.tokenizer or self.config.model.name
        assert name is not None, "a config with neither is refused when it is loaded"
        return load_tokenizer(
            name,
            self._chat_template,
            added_tokens=data.added_tokens,
            added_special_tokens=data.added_special_tokens,
            end_token=data.end_token,
        )

    @cached_property
    def model_config(self) -> PreTrainedConfig:
        """The transformers config, with room for the tokenizer's tokens, and checked to have a row's positions."""
        model = self.config.model
        tokenizer = self.tokenizer
        settings = {}
        # A new model is fitted to the tokenizer, unless the user's settings say otherwise.
        if not model.name:
            settings["vocab_size"] = len(tokenizer)
            settings["bos_token_id"] = tokenizer.bos_token_id
            settings["eos_token_id"] = tokenizer.eos_token_id
        settings.update(model.config)
        config = model_config(model.name, settings)

        text_config = config.get_text_config()
        text_config.vocab_size = self._vocabulary_size(text_config.vocab_size)
        length = self.config.data.sequence_length
        positions = getattr(text_config, "max_position_embeddings", None)
        if positions and length > positions:
            raise dpd.DataError(
                f"data.sequence_length is {length}, and the model has {positions} positions. Use at most that."
            )
        return config

    def _vocabulary_size(self, rows: int) -> int:
        """The model's `rows`, or more if the added tokens need them. Other tokens without a row are refused."""
        tokenizer = self.tokenizer
        data = self.config.data
        added = tokenizer.convert_tokens_to_ids([*data.added_tokens, *data.added_special_tokens])
        without_row = {token for token in added if token >= rows}
        needed = max(len(tokenizer), max(added, default=0) + 1)
        if len(tokenizer) - len(without_row) > rows:
            raise dpd.DataError(
                f"data.tokenizer has {len(tokenizer):,} tokens, and the model only {rows:,}. Use the model's own; or, "
                f"if it is that with tokens added, set model.config.vocab_size={needed}."
            )
        if without_row and "vocab_size" in self.config.model.config:
            raise dpd.DataError(
                f"model.config.vocab_size is {rows}, and with its added tokens the tokenizer needs {needed}. Set it to "
                "that or more, or leave it out."
            )
        return max(rows, needed)

    @cached_property
    def model(self) -> SplitModel:
        return self.split_with(self.config.model.attention)

    def split_with(self, attention: str | None) -> SplitModel:
        """The model with this attention implementation, told what the run's rows hold."""
        if not self._uses_packing("best_fit"):
            return split_model(self.model_config, documents_per_row=1, attention=attention)
        if is_flash(attention):
            most = self._documents_per_row()
            return split_model(self.model_config, packed=True, documents_per_row=most, attention=attention)
        packed = split_model(self.model_config, packed=True, attention=attention)
        if all(spec.how_packed == "best_fit" for spec in self.source_specs.values()):
            return packed
        # The trial above has shown that packed rows are safe. But many micro-batches won't be packed, and a mask for
        # each of them would cost more than reading the positions does.
        return split_model(self.model_config, attention=attention)

    def _documents_per_row(self) -> int | None:
        """The most in any row of the run. None if a stream is packed, whose rows aren't known beforehand."""
        if any(spec.streaming and spec.how_packed == "best_fit" for spec in self._all_specs):
            return None
        corpora = [*self.corpora.values(), *self.evaluation_corpora.values()]
        parts = [part for corpus in corpora for part in (corpus.train, corpus.validation) if part is not None]
        return max(map(documents_per_row, parts))

    # The data

    @cached_property
    def source_specs(self) -> dict[str, CorpusSpec]:
        """`data.sources`, with their row versions chosen and the columns of their records recognised."""
        specs = {}
        for name, spec in self.config.data.sources.items():
            # The cache's key is all that this copy's weight decides. The mixture takes the config's.
            specs[name] = _settled(replace(spec, weight=self._cached_weights.get(name, spec.weight)))
        return specs

    @cached_property
    def evaluation_specs(self) -> dict[str, CorpusSpec]:
        """The same for `eval.sets`."""
        return {name: _settled(spec) for name, spec in self.config.eval.sets.items()}

    def record_kind(self, spec: CorpusSpec) -> RecordKind:
        """What the records of one of those specs are taken as."""
        return record_kind(spec, self.tokenizer)

    def stop_tokens(self) -> list[int]:
        """The tokens that end a turn in the conversations that are trained on, if there are any."""
        sources = self.config.data.sources
        trained = [spec for name, spec in self.source_specs.items() if sources[name].weight]
        if any(self.record_kind(spec).is_conversation for spec in trained):
            return ends_of_turn(self.tokenizer)
        return []

    @property
    def _all_specs(self) -> list[CorpusSpec]:
        return [*self.source_specs.values(), *self.evaluation_specs.values()]

    @cached_property
    def corpora(self) -> dict[str, Corpus]:
        """The training sources that aren't streamed, by name. They are prepared if the cache lacks them."""
        return self._open_corpora(self.source_specs)

    @cached_property
    def evaluation_corpora(self) -> dict[str, Corpus]:
        """The same for `eval.sets`."""
        return self._open_corpora(self.evaluation_specs)

    def source(self) -> Any:
        """The training data, in a form that `wrap` takes: one source, or a mixture of them by weight."""
        specs = self.config.data.sources
        sources = {name: self._named_source(name) for name in specs}
        if len(sources) == 1:
            return next(iter(sources.values()))
        weights = {name: spec.weight for name, spec in specs.items()}
        return dpd.mix(sources, weights)

    def evaluation_sets(self) -> dict[str, Dataset[TokenRow]]:
        """The held-out part of each source under the source's name, and then the sets of `eval.sets`."""
        sets: dict[str, Dataset[TokenRow]] = {}
        for name, spec in self.source_specs.items():
            if not spec.validation:
                continue
            if spec.streaming:
                sets[name] = self.stream(spec, held_out=True)
            else:
                held_out = self.corpora[name].validation
                assert held_out is not None, "open_corpus refuses an empty validation part"
                sets[name] = held_out
        for name, set_spec in self.evaluation_specs.items():
            if set_spec.streaming:
                sets[name] = self.stream(set_spec)
            else:
                # An evaluation set holds nothing out, so its training part is all of it.
                sets[name] = self.evaluation_corpora[name].train
        return sets

    def batch_options(self) -> dict[str, Any]:
        """The keyword arguments that `wrap` and `evaluate` share."""
        options: dict[str, Any] = {
            "inputs": ("input_ids", "position_ids"),
            "labels": "labels",
            "loss_terms": dpd.causal_lm_terms,
            "seed": self.config.seed,
            "stall_warning": self.config.data.stall_warning,
            "stall_timeout": self.config.data.stall_timeout,
            "pin_memory": self.config.data.pin_memory,
        }
        # Any other packing gives rows that are padded already.
        if self._uses_packing("none"):
            options["pad"] = PADDING
        return options

    def training_options(self) -> dict[str, Any]:
        """The keyword arguments for `wrap`."""
        options = self.batch_options()
        if self.config.data.shards is None:
            options["sharded"] = False
        else:
            options["shards"] = self.config.data.shards
        return options

    def _uses_packing(self, packing: str) -> bool:
        return any(spec.how_packed == packing for spec in self._all_specs)

    def _open_corpora(self, specs: Mapping[str, CorpusSpec]) -> dict[str, Corpus]:
        """Open those that aren't streamed, with their tokens checked against the model's vocabulary."""
        data = self.config.data
        vocabulary = self.model_config.get_text_config().vocab_size
        corpora = {}
        for name, spec in specs.items():
            if not spec.streaming:
                corpora[name] = open_corpus(
                    spec, self.tokenizer, data.sequence_length, cache_dir=data.cache_dir, vocabulary=vocabulary
                )
        return corpora

    def _named_source(self, name: str) -> Any:
        """One of `data.sources`: a dataset, or for a stream a function that `wrap` calls on the ranks that read."""
        spec = self.source_specs[name]
        if not spec.streaming:
            return self.corpora[name].train
        if self.config.data.shards is None:
            return lambda: self.stream(spec)
        return lambda shard: self.stream(spec, shard=shard)

    def stream(self, spec: CorpusSpec, **options: Any) -> TextStream:
        """A new stream of a source's or an evaluation set's rows. `options` are those of `TextStream`."""
        return TextStream(spec, self.tokenizer, self.config.data.sequence_length, seed=self.config.seed, **options)

    # The run's length

    def steps_per_epoch(self) -> int | None:
        """None for a mixture, which has no epochs, and for a stream, whose length isn't known."""
        if len(self.config.data.sources) > 1 or self.config.data.has_streams:
            return None
        return dpd.steps_per_epoch(self.source(), self.config.train.global_batch_size)

    def total_steps(self) -> int | None:
        """The step at which the run ends, or None if only the epochs of a stream limit it."""
        train = self.config.train
        limits = []
        if train.steps:
            limits.append(train.steps)
        if train.epochs and self.steps_per_epoch():
            # A step may straddle two epochs, so only the last one is rounded up.
            rows = len(self.source()) * train.epochs
            limits.append((rows + train.global_batch_size - 1) // train.global_batch_size)
        return min(limits, default=None)


def _settled(spec: CorpusSpec) -> CorpusSpec:
    """A run records its row versions itself, so it leaves nothing to what the cache happens to hold."""
    return recognised(replace(spec, row_version=spec.row_version or ROW_VERSION))
