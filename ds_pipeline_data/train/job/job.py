"""What a config stands for, short of the engine: the tokenizer, the model's config, and the data."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import ds_pipeline_data as dpd

from ... import upstream
from ...corpus import Corpus, CorpusSpec, TextStream, load_tokenizer, open_corpus
from ...corpus.chat.stop_tokens import stop_tokens
from ...corpus.chat.template_files import ChatTemplate
from ...corpus.schemas.shapes import recognised
from ...corpus.tokenize.tokenizer import vocabulary_digest
from ...models import SplitModel, model_config, split_model
from ...models.split.attention import for_trial, is_flash
from ...models.split.trial import UnpackableError
from ..config.schema import Config, EvaluationSet, SourceConfig
from ..objectives import Objective
from . import data_options
from .model_settings import config_for, fitted_config
from .objective import adapters_off_gives_start, check_fit, make_objective, spec_for
from .own_model import model_factory
from .packing import split_for_packing
from .record_kinds import RecordKind, record_kind
from .user_code import Factory

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerFast

# Run folders store a digest of the tokens of these, so they must never change.
_PROBE = "The QUICK brown fox's  1234567.89\n\n\tCaf\u00e9 Cafe\u0301 \ufb01 \u65e5\u672c\u8a9e, f(x)=[y]; "
_PROBED_TOKENS = 2000


class Job:
    """A config's tokenizer, model and data, so that the training run and the commands see the very same ones.

    It needs no ranks. Each property is derived from the arguments when first asked for, and then kept, so a command
    pays only for what it uses. Any of them may raise `DataError`. With `model.factory` there is no `model_config` and
    no `model`.

    Args:
        config: The settings.
        chat_template: The template that a past launch had, in place of whatever the files hold now.
        corpus_defaults: As in `Launch`.
        resumes: Whether it goes on from a checkpoint of its own run.
        reference_model: As in the `Launch` that it goes on from.
    """

    def __init__(
        self,
        config: Config,
        *,
        chat_template: ChatTemplate | None = None,
        corpus_defaults: Mapping[str, dict[str, Any]] | None = None,
        resumes: bool = False,
        reference_model: dict[str, Any] | None = None,
    ) -> None:
        self.config = config
        self.reference_model = reference_model
        self.starts_from_base = not resumes and config.checkpoint.start_from is None
        self.corpus_defaults = {path: kept for path, kept in (corpus_defaults or {}).items() if path in config.corpora}
        self._chat_template = chat_template
        # Whether it resumes with settings that give other rows. Those must then not pass for an upgrade's corrections.
        self.has_changed_rows = False
        # By attention implementation.
        self._packed_splits: dict[str | None, SplitModel | UnpackableError] = {}
        # With a factory among the sources: what `learn_length` has found.
        self._learnt_epoch_steps: Fraction | None = None

    def import_code(self) -> None:
        """Import all of the user's code that the config names, and call none, so that what is missing shows early."""
        _ = self.objective
        if self.config.model.factory is not None:
            model_factory(self.config)
        for name, source in self.config.data.sources.items():
            if source.factory is not None:
                self._factory_source(f"data.sources.{name}", source)
        self.training_options()
        for name, spec in self.config.eval.sets.items():
            if spec.factory is not None:
                self._factory_source(f"eval.sets.{name}", spec)
        held_out = [name for name, source in self.config.data.sources.items() if source.validation]
        for name in [*held_out, *self.config.eval.sets]:
            self.evaluation_options(name)

    # The objective

    @cached_property
    def objective(self) -> Objective:
        """What the run optimizes, checked against the other settings. With `model.factory` it only shapes the rows."""
        objective = make_objective(self.config)
        check_fit(objective, self.config, self._stores_reference_for(objective))
        return objective

    @property
    def stores_reference(self) -> bool:
        """Whether a reference model's log-probabilities are computed before training, and kept in the run's folder."""
        return self._stores_reference_for(self.objective)

    def _stores_reference_for(self, objective: Objective) -> bool:
        # `checkpoint.start_from` may have been left out since, which mustn't change the reference.
        has_stored = self.reference_model is not None
        return objective.needs_reference and (has_stored or not adapters_off_gives_start(self.config))

    @property
    def has_reference_pass(self) -> bool:
        """Whether each micro-batch also runs through the model without its adapters, as the reference."""
        return self.objective.needs_reference and not self.stores_reference

    # The model

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerFast:
        """The run's tokenizer. Where nothing needs one, it is the pretrained model's, for `export`; or None."""
        if self._needs_tokenizer:
            return self._load_tokenizer()
        try:
            return self._load_tokenizer()
        except dpd.DataError:
            return None

    @cached_property
    def vocabulary(self) -> str | None:
        """The digest of the tokenizer's vocabulary, or None without a tokenizer."""
        return None if self.tokenizer is None else vocabulary_digest(self.tokenizer)

    @cached_property
    def splitting(self) -> str | None:
        """A digest of how the tokenizer splits a fixed text, which shows other merges or another normalizer."""
        if self.tokenizer is None:
            return None
        vocabulary = sorted(_learnt_tokens(self.tokenizer).items())
        some_tokens = [token for _, token in vocabulary[:: max(1, len(vocabulary) // _PROBED_TOKENS)]]
        text = _PROBE + self.tokenizer.convert_tokens_to_string(some_tokens)
        tokens = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return hashlib.sha256(str(tokens).encode()).hexdigest()[:16]

    def check_tokenizer_fits_base(self) -> None:
        """Raise `DataError` if `data.tokenizer` gives ids another meaning than the pretrained model's own tokenizer."""
        model = self.config.model
        name = self.config.data.tokenizer
        if model.name is None or name in (None, model.name) or model.new_vocabulary:
            return
        try:
            own = _learnt_tokens(load_tokenizer(model.name))
        except dpd.DataError:
            # A model that has no tokenizer must be given one.
            return
        given = _learnt_tokens(self.tokenizer)
        differing = min((token for token in own.keys() & given.keys() if own[token] != given[token]), default=None)
        if differing is not None:
            raise dpd.DataError(
                f"data.tokenizer is {name!r}, whose token {differing} is {given[differing]!r}, but {model.name} was "
                f"trained with {own[differing]!r} there. Leave data.tokenizer out; or, to teach the model another "
                "vocabulary, set model.new_vocabulary=true."
            )

    @property
    def _needs_tokenizer(self) -> bool:
        data = self.config.data
        settings = (data.tokenizer, data.chat_template, data.added_tokens, data.added_special_tokens, data.end_token)
        return bool(self.config.corpora) or any(settings)

    def _load_tokenizer(self) -> PreTrainedTokenizerFast:
        data = self.config.data
        name = data.tokenizer or self.config.model.name
        if name is None:
            raise dpd.DataError("data.tokenizer is None. Give a hub name, a folder, or bytes.")
        tokenizer = load_tokenizer(
            name,
            data.chat_template if self._chat_template is None else None,
            added_tokens=data.added_tokens,
            added_special_tokens=data.added_special_tokens,
            end_token=data.end_token,
        )
        if self._chat_template is not None:
            tokenizer.chat_template = self._chat_template
        return tokenizer

    @cached_property
    def model_config(self) -> PreTrainedConfig:
        """The transformers config, with room for the tokenizer's tokens, and checked to have a row's positions."""
        model = self.config.model
        assert model.factory is None, "the user's model has no transformers config"
        if not self._needs_tokenizer:
            return model_config(model.name, model.config)
        return fitted_config(self.config, self.tokenizer)

    @cached_property
    def training_config(self) -> PreTrainedConfig:
        """`model_config`, with the objective's head and dropout."""
        return config_for(self.objective, self.model_config, self.config)

    @cached_property
    def model(self) -> SplitModel:
        return self.split_with(self.config.model.attention)

    def split_with(self, attention: str | None) -> SplitModel:
        """Return the model with this attention implementation, told what the run's rows hold."""
        if not self._may_get_own_positions() and not self._uses_packing("best_fit"):
            return split_model(self.training_config, documents_per_row=1, attention=attention)
        all_are_packed = all(spec.how_packed == "best_fit" for spec in self.source_specs.values())
        packed = self._split_for_packing(attention)
        if isinstance(packed, UnpackableError):
            if self._uses_packing("best_fit"):
                raise packed
            # The user's positions may then mark padding, but no second document.
            return split_model(self.training_config, documents_per_row=1, attention=attention)
        if is_flash(attention) or (all_are_packed and not self.config.data.has_factories):
            return packed
        # The trial above has shown that packed rows are safe. But many micro-batches won't be packed, and a mask for
        # each of them would cost more than reading the positions does.
        return split_model(self.training_config, row_length=packed.skeleton.rows.row_length, attention=attention)

    def _split_for_packing(self, attention: str | None) -> SplitModel | UnpackableError:
        if attention not in self._packed_splits:
            self._packed_splits[attention] = split_for_packing(self.training_config, self.config.data, attention)
        return self._packed_splits[attention]

    @cached_property
    def why_unpacked(self) -> str | None:
        """Why the model can't take packed rows, or None if it can. It is the same with any attention."""
        if self.config.model.factory is not None:
            return None
        # Flash attention may not load on this host, and a resume may change the attention, but must keep the rows.
        attention = self.config.model.attention or upstream.attention_of(self.model_config)
        packed = self._split_for_packing(for_trial(attention))
        return packed.why if isinstance(packed, UnpackableError) else None

    def _may_get_own_positions(self) -> bool:
        """Return True if the user's code may give the model positions, and so rows with any number of documents."""
        if self.objective.pairs or (not self.config.python_path and not self.config.data.has_factories):
            return False
        all_options = [self.training_options(), *map(self.evaluation_options, self.config.eval.sets)]
        specs: list[list[SourceConfig | EvaluationSet]] = [list(self.config.data.sources.values())]
        specs += [[spec] for spec in self.config.eval.sets.values()]
        for options, own_specs in zip(all_options, specs, strict=True):
            inputs = data_options.as_list(options["inputs"])
            is_own = options["prepare"] is not None or any(spec.factory is not None for spec in own_specs)
            if any(map(callable, inputs)) or (is_own and len(inputs) > 1):
                return True
        return False

    # The data

    @cached_property
    def source_specs(self) -> dict[str, CorpusSpec]:
        """The corpora among `data.sources`, with their columns recognised."""
        sources = self.config.data.sources
        return {name: self._corpus(f"data.sources.{name}") for name, spec in sources.items() if spec.factory is None}

    @cached_property
    def evaluation_specs(self) -> dict[str, CorpusSpec]:
        """The corpora among `eval.sets`, with their columns recognised."""
        sets = self.config.eval.sets
        return {name: self._corpus(f"eval.sets.{name}") for name, spec in sets.items() if spec.factory is None}

    def _corpus(self, path: str) -> CorpusSpec:
        """Return the spec of the corpus at a dotted path, with the defaults that its run has kept."""
        spec = recognised(spec_for(self.objective, self.config, path))
        if spec.packing is None and spec.how_packed == "best_fit" and self.why_unpacked is not None:
            spec = replace(spec, packing="none")
        kept = {key: value for key, value in self.corpus_defaults.get(path, {}).items() if getattr(spec, key) is None}
        if spec.how_packed == "concatenate":
            # No example is too long for that, so the key would be refused.
            kept.pop("on_long", None)
        return replace(spec, **kept)

    def record_kind(self, spec: CorpusSpec) -> RecordKind:
        """Return what the records of a source or an evaluation set are taken as."""
        return record_kind(spec, self.tokenizer)

    def trained_kinds(self) -> list[RecordKind]:
        """Return what the records are taken as, for each corpus that some step trains on."""
        sources = self.config.data.sources
        return [self.record_kind(spec) for name, spec in self.source_specs.items() if sources[name].is_drawn]

    def stop_tokens(self) -> list[int]:
        """Return the tokens that end a turn in the conversations that are trained on, if there are any."""
        if any(kind.is_conversation for kind in self.trained_kinds()):
            return stop_tokens(self.tokenizer)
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
        """The evaluation sets that aren't streamed, by name."""
        return self._open_corpora(self.evaluation_specs)

    def source(self) -> Any:
        """Return the training data, in a form that `wrap` takes: one source, or a mixture of them.

        A factory isn't called here, but by `wrap`, on the ranks that read.
        """
        specs = self.config.data.sources
        sources = {name: self._named_source(name) for name in specs}
        return self._mixed(sources) if self.config.is_mixture else next(iter(sources.values()))

    @cached_property
    def proportions(self) -> Any:
        """For a mixture, how much it draws from each source, as `mix` has worked that out."""
        return self._mixed(self.config.data.sources).proportions

    def _mixed(self, sources: Mapping[str, Any]) -> Any:
        data = self.config.data
        if self.config.passes is not None:
            return dpd.mix(sources, epochs=self.config.passes, per=data.mix_per)
        weights = {name: 1 if spec.weight is None else spec.weight for name, spec in data.sources.items()}
        row_tokens = {name: self._row_tokens(name) for name in sources} if data.weights_count == "tokens" else None
        return dpd.mix(sources, weights, row_tokens=row_tokens, per=data.mix_per)

    def _row_tokens(self, name: str) -> float:
        if not self.config.data.sources[name].is_drawn:
            return 1
        row = self.usual_row(name)
        if row is None or not row[1]:
            raise dpd.DataError(
                f"data.weights_count is 'tokens', but {name} has no count of the tokens that are trained on in a row. "
                "That needs a prepared corpus with such tokens, or packing: concatenate. Or leave weights_count out."
            )
        return row[1]

    def usual_row(self, name: str) -> tuple[float, float] | None:
        """Return the positions in a source's mean row, and how many are trained on; None if that isn't known."""
        length = self.config.data.sequence_length
        spec = self.source_specs.get(name)
        if spec is None:
            return None
        corpus = self.corpora.get(name)
        trained_tokens = None if corpus is None else corpus.report.trained_tokens
        if corpus is None or trained_tokens is None:
            return (length, length) if spec.how_packed == "concatenate" else None
        counts = corpus.counts
        if spec.how_packed == "concatenate":
            return length, length * min(1, trained_tokens / counts["tokens"])
        positions = counts["tokens"] if spec.how_packed == "none" else counts["slots"]
        return positions / counts["rows"], trained_tokens / counts["rows"]

    def evaluation_sets(self) -> dict[str, Any]:
        """Return the held-out part of each source under the source's name, and then the sets of `eval.sets`."""
        sets: dict[str, Any] = {}
        for name, spec in self.source_specs.items():
            if not spec.validation:
                continue
            if spec.streaming:
                sets[name] = self.stream(spec, held_out=True)
            else:
                held_out = self.corpora[name].validation
                assert held_out is not None, "open_corpus refuses an empty validation part"
                sets[name] = held_out
        for name, set_spec in self.config.eval.sets.items():
            if set_spec.factory is not None:
                sets[name] = self._factory_source(f"eval.sets.{name}", set_spec)
            elif set_spec.streaming:
                sets[name] = self.stream(self.evaluation_specs[name])
            else:
                # An evaluation set holds nothing out, so its training part is all of it.
                sets[name] = self.evaluation_corpora[name].train
        return sets

    def training_options(self) -> dict[str, Any]:
        """Return the keyword arguments for `wrap`."""
        options = data_options.training_options(self.config, self.objective, self.source_specs, self._pads_rows)
        self._require_positions("data.inputs", options, self.source_specs)
        return options

    def evaluation_options(self, name: str) -> dict[str, Any]:
        """Return the keyword arguments for `evaluate`, on one of `evaluation_sets`."""
        options = data_options.evaluation_options(self.config, self.objective, name, self._pads_rows)
        if name in self.evaluation_specs:
            self._require_positions(f"eval.sets.{name}.options.inputs", options, {name: self.evaluation_specs[name]})
        return options

    def _require_positions(self, key: str, options: Mapping[str, Any], specs: Mapping[str, CorpusSpec]) -> None:
        """Refuse inputs without positions for packed rows, since only those keep a row's documents apart."""
        inputs = data_options.as_list(options["inputs"])
        if self.config.model.factory is not None or len(inputs) > 1 or callable(inputs[0]):
            return
        for name, spec in specs.items():
            if spec.how_packed == "best_fit":
                raise dpd.DataError(
                    f"the inputs are {inputs}, so the examples that {name} packs into a row would attend to each "
                    f"other. Set {key}=[input_ids,position_ids], or give {name} packing: none."
                )

    @property
    def _pads_rows(self) -> bool:
        """Whether any corpus gives rows of their own lengths. Any other packing gives rows that are padded already."""
        return self._uses_packing("none")

    def _uses_packing(self, packing: str) -> bool:
        return any(spec.how_packed == packing for spec in self._all_specs)

    def _open_corpora(self, specs: Mapping[str, CorpusSpec]) -> dict[str, Corpus]:
        """Open those that aren't streamed, with their tokens checked against the model's vocabulary."""
        data = self.config.data
        vocabulary = None
        if specs and self.config.model.factory is None:
            vocabulary = self.model_config.get_text_config().vocab_size
        corpora = {}
        for name, spec in specs.items():
            if not spec.streaming:
                corpora[name] = open_corpus(
                    spec, self.tokenizer, data.sequence_length, cache_dir=data.cache_dir, vocabulary=vocabulary
                )
        return corpora

    def _named_source(self, name: str) -> Any:
        """Return one of `data.sources`: a dataset, or else a function that `wrap` calls on the ranks that read."""
        source = self.config.data.sources[name]
        if source.factory is not None:
            return self._factory_source(f"data.sources.{name}", source)
        spec = self.source_specs[name]
        if not spec.streaming:
            return self._for_training(self.corpora[name].train)
        if self.config.data.shards is None:
            return lambda: self._for_training(self.stream(spec))
        return lambda shard: self._for_training(self.stream(spec, shard=shard))

    def _for_training(self, rows: Any) -> Any:
        if self.has_changed_rows:
            rows.corrected_rules = frozenset()
        return rows

    def _factory_source(self, section: str, spec: SourceConfig | EvaluationSet) -> Any:
        assert spec.factory is not None
        factory = Factory.find(section, spec.factory, spec.arguments, self.config.python_path)
        return partial(factory.call, self.config.seed)

    def stream(self, spec: CorpusSpec, **options: Any) -> TextStream:
        """Return a new stream of a source's or an evaluation set's rows. `options` are those of `TextStream`."""
        return TextStream(spec, self.tokenizer, self.config.data.sequence_length, seed=self.config.seed, **options)

    # The run's length

    def learn_length(self, epoch_steps: Fraction | None) -> None:
        """Take the steps in an epoch, as the opened source has them. That of a factory's is known no earlier.

        Raises:
            DataError: If it has none, and the run's end or its schedule needs one.
        """
        if not self.config.data.has_factories:
            return
        self._learnt_epoch_steps = epoch_steps
        train = self.config.train
        if epoch_steps is not None or not train.epochs:
            return
        needs = {
            "train.epochs": train.epochs % 1 != 0,
            "train.decay": train.decay != "none" and not (train.steps or train.decay_steps),
            "train.warmup_ratio": train.warmup_ratio and not train.steps,
        }
        for key, is_needed in needs.items():
            if is_needed:
                raise dpd.DataError(
                    f"{key} is {getattr(train, key.removeprefix('train.'))!r}, which needs the length of an epoch, and "
                    "the factory's source has none. Give it a __len__, or set train.steps in place of train.epochs."
                )

    def epoch_steps(self) -> Fraction | None:
        """Return the steps in an epoch, not rounded.

        None for a mixture by weights, which has no epochs, and if the length is unknown.
        """
        data = self.config.data
        if data.has_factories:
            return self._learnt_epoch_steps
        train = self.config.train
        if self.config.passes is not None:
            # Each source fills whole picks.
            pick_rows = train.global_batch_size if data.mix_per == "step" else train.micro_batch_size
            passes = self.proportions.passes or {}
            picks = sum(
                math.ceil(count * self.corpora[name].counts["rows"] / pick_rows) for name, count in passes.items()
            )
            return Fraction(picks * pick_rows, train.global_batch_size)
        if self.config.is_mixture or data.has_streams:
            return None
        return Fraction(len(self.source()), train.global_batch_size)

    def steps_per_epoch(self) -> int | None:
        """Return `epoch_steps`, counting the step that straddles the epoch's end."""
        steps = self.epoch_steps()
        return None if steps is None else math.ceil(steps)

    def total_steps(self) -> int | None:
        """Return the step at which the run ends, or None if only epochs of an unknown length limit it."""
        train = self.config.train
        limits = []
        if train.steps:
            limits.append(train.steps)
        epoch_steps = self.epoch_steps() if train.epochs else None
        if epoch_steps is not None:
            # A step may straddle two epochs, so only the last one is rounded up. Through its text, 0.1 is a tenth.
            limits.append(math.ceil(epoch_steps * Fraction(str(train.epochs))))
        return min(limits, default=None)


def _learnt_tokens(tokenizer: PreTrainedTokenizerFast) -> dict[int, str]:
    """Return a tokenizer's tokens by their ids. Added ones are left out, since reserved ones are often renamed."""
    added = set(tokenizer.get_added_vocab())
    return {token_id: token for token, token_id in tokenizer.get_vocab().items() if token not in added}
