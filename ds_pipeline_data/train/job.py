"""What a config stands for, short of the engine: the tokenizer, the model's config, and the data."""

from functools import cached_property
from typing import Any

import ds_pipeline_data as dpd

from ..corpus import Corpus, CorpusSpec, TextStream, load_tokenizer, open_corpus
from ..corpus.rows import PADDING
from ..models import SplitModel, model_config, split_model
from .schema import Config


class Job:
    """Each part is made when it is first needed."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._specs: list[CorpusSpec] = [*config.data.sources.values(), *config.eval.sets.values()]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.config.data.tokenizer or str(self.config.model.name), self.config.data.chat_template)

    @cached_property
    def model_config(self) -> Any:
        model, tokenizer, length = self.config.model, self.tokenizer, self.config.data.sequence_length
        fitted = {
            "vocab_size": len(tokenizer),
            "bos_token_id": tokenizer.bos_token_id,
            "eos_token_id": tokenizer.eos_token_id,
        }
        config = model_config(model.name, {**({} if model.name else fitted), **model.config})
        text = config.get_text_config()
        if len(tokenizer) > text.vocab_size:
            raise dpd.DataError(
                f"data.tokenizer has {len(tokenizer):,} tokens, and the model only {text.vocab_size:,}. Use the "
                "model's own."
            )
        if length > (most := getattr(text, "max_position_embeddings", None) or length):
            raise dpd.DataError(
                f"data.sequence_length is {length}, and the model has {most} positions. Use at most that."
            )
        return config

    @cached_property
    def model(self) -> SplitModel:
        return split_model(self.model_config, packed=any(spec.how_packed == "best_fit" for spec in self._specs))

    def _prepared(self, specs: dict[str, Any]) -> dict[str, Corpus]:
        data, vocabulary = self.config.data, self.model_config.get_text_config().vocab_size
        return {
            name: open_corpus(
                spec, self.tokenizer, data.sequence_length, cache_dir=data.cache_dir, vocabulary=vocabulary
            )
            for name, spec in specs.items()
            if not spec.streaming
        }

    @cached_property
    def corpora(self) -> dict[str, Corpus]:
        """The training sources that aren't streamed."""
        return self._prepared(self.config.data.sources)

    @cached_property
    def evaluation_corpora(self) -> dict[str, Corpus]:
        return self._prepared(self.config.eval.sets)

    def _stream(self, spec: CorpusSpec, **options: Any) -> TextStream:
        return TextStream(spec, self.tokenizer, self.config.data.sequence_length, seed=self.config.seed, **options)

    def part(self, name: str) -> Any:
        spec = self.config.data.sources[name]
        if not spec.streaming:
            return self.corpora[name].train
        if self.config.data.shards is None:
            return lambda: self._stream(spec)
        return lambda shard: self._stream(spec, shard=shard)

    def source(self) -> Any:
        """The training data, for `wrap`."""
        sources = self.config.data.sources
        if len(sources) == 1:
            return self.part(next(iter(sources)))
        return dpd.mix(
            {name: self.part(name) for name in sources}, {name: spec.weight for name, spec in sources.items()}
        )

    def evaluation_sets(self) -> dict[str, Any]:
        """The held-out part of each source under the source's name, and the sets of `eval.sets`."""
        sets: dict[str, Any] = {}
        for name, source in self.config.data.sources.items():
            if source.validation:
                sets[name] = self._stream(source, held_out=True) if source.streaming else self.corpora[name].validation
        for name, spec in self.config.eval.sets.items():
            sets[name] = self._stream(spec) if spec.streaming else self.evaluation_corpora[name].train
        return sets

    def batch_options(self) -> dict[str, Any]:
        """The options that `wrap` and `evaluate` share."""
        data = self.config.data
        options = {
            "inputs": ("input_ids", "position_ids"),
            "labels": "labels",
            "loss_terms": dpd.causal_lm_terms,
            "seed": self.config.seed,
            "stall_warning": data.stall_warning,
            "stall_timeout": data.stall_timeout,
        }
        return {**options, "pad": PADDING} if any(spec.how_packed == "none" for spec in self._specs) else options

    def training_options(self) -> dict[str, Any]:
        shards = self.config.data.shards
        return {**self.batch_options(), **({"sharded": False} if shards is None else {"shards": shards})}

    def steps_per_epoch(self) -> int | None:
        sources = list(self.config.data.sources.values())
        if len(sources) > 1 or sources[0].streaming:
            return None
        return dpd.steps_per_epoch(self.source(), self.config.train.global_batch_size)

    def total_steps(self) -> int | None:
        """None for epochs of a stream."""
        train = self.config.train
        limits = [train.steps] if train.steps else []
        if train.epochs and self.steps_per_epoch():
            limits.append(-(-len(self.source()) * train.epochs // train.global_batch_size))
        return min(limits, default=None)
