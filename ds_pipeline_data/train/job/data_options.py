"""From the config's keys to the keyword arguments of `wrap` and `evaluate`."""

from collections.abc import Mapping
from typing import Any

import ds_pipeline_data as dpd

from ...corpus import CorpusSpec
from ...corpus.packing.rows import PADDING, PAIR_ID
from ..config.errors import ConfigError
from ..config.idle_keys import check_padding_keys
from ..config.keys import fields_of
from ..config.references import FUNCTION_OPTIONS, NO_FUNCTION, SELECTOR_OPTIONS, as_list, is_reference
from ..config.schema import BatchOptions, Config, EvaluationSet
from ..objectives import Objective, protocol
from ..objectives.stage_loss import TermCounter
from .user_code import import_reference

# How the training data is split says nothing about an evaluation set, which has these two only as its own.
_SPLIT_OPTIONS = ("sharded", "shards")
_WITH_POSITIONS = ("input_ids", "position_ids")


def training_options(
    config: Config, objective: Objective, corpora: Mapping[str, CorpusSpec], pads_rows: bool
) -> dict[str, Any]:
    """Return the keyword arguments for `wrap`, with their functions imported.

    Args:
        config: The settings.
        objective: The run's.
        corpora: `Job.source_specs`.
        pads_rows: Whether any corpus of the run has rows of their own lengths.
    """
    data = config.data
    try:
        check_padding_keys(config, [spec.how_packed for spec in corpora.values()], pads_rows)
    except dpd.DataError as error:
        raise ConfigError(str(error)) from None
    # A loader must give positions only to share steps with packed rows.
    has_positions = not data.has_factories or any(spec.how_packed == "best_fit" for spec in corpora.values())
    options = _with_defaults(config, objective, _imported(_batch_keys(config), "data", config), has_positions)
    _complete(
        options,
        objective,
        pads_rows,
        has_ids=all(spec.factory is None or not spec.is_drawn for spec in data.sources.values()),
    )
    options["shuffle"] = data.shuffle
    options["on_error"] = data.on_error
    options["max_skips"] = data.max_skips
    options["sharded"] = _sharded(config)
    options["shards"] = data.shards
    options["digest"] = True
    options["pipeline_schedule"] = config.train.pipeline_schedule
    return options


def evaluation_options(config: Config, objective: Objective, name: str, pads_rows: bool) -> dict[str, Any]:
    """Return the keyword arguments for `evaluate`, on one of `eval.sets` or on a source's held-out part."""
    spec = config.eval.sets.get(name) or config.data.sources[name]
    own: dict[str, Any] = {}
    if isinstance(spec, EvaluationSet):
        own = spec.options
    shared = {key: value for key, value in _batch_keys(config).items() if key not in own}
    options = {
        **_imported(shared, "data", config),
        **_imported(own, f"eval.sets.{name}.options", config),
    }
    options = _with_defaults(config, objective, options, has_positions=spec.factory is None)
    _complete(options, objective, pads_rows, has_ids=spec.factory is None)
    if "regroup" not in own and not options["pad"]:
        options["regroup"] = False
    # That the training data is split says nothing about this set, and a wrong True would count rows twice.
    if "shards" not in options and (spec.factory is None or config.data.sharded is False):
        options.setdefault("sharded", False)
    if isinstance(spec, EvaluationSet) and spec.metrics is not None:
        options.update(_imported({"metrics": spec.metrics}, f"eval.sets.{name}", config))
    else:
        options.update(_imported({"metrics": config.eval.metrics}, "eval", config))
    options["max_samples"] = config.eval.max_samples
    return options


def _batch_keys(config: Config) -> dict[str, Any]:
    return {key: getattr(config.data, key) for key in fields_of(BatchOptions) if key not in _SPLIT_OPTIONS}


def _with_defaults(config: Config, objective: Objective, given: dict[str, Any], has_positions: bool) -> dict[str, Any]:
    """Return the options with the defaults that rows of tokens need, if the run has a language model or a corpus."""
    options = {**given, "seed": config.seed}
    if config.model.factory is None or config.corpora:
        if options["inputs"] is None:
            # Our model can count the positions itself. The user's gets one form from all sources and sets.
            options["inputs"] = _WITH_POSITIONS if has_positions or config.model.factory else "input_ids"
        if options["labels"] is None:
            options["labels"] = "labels" if protocol.takes_labels_alone(objective) else protocol.fields_of(objective)
        if options["loss_terms"] is None:
            options["loss_terms"] = TermCounter(objective)
    if options["loss_terms"] == NO_FUNCTION:
        options["loss_terms"] = None
    return options


def _complete(options: dict[str, Any], objective: Objective, pads_rows: bool, has_ids: bool) -> None:
    """Add what the objective's fields need to be padded, and a corpus's id of each pair, for a stored reference."""
    if objective.needs_reference and has_ids:
        options["labels"] = (*options["labels"], PAIR_ID)
    if pads_rows:
        selected = [*as_list(options["inputs"]), *as_list(options["labels"])]
        fills = {field: fill for field, fill in PADDING.items() if field in selected}
        options["pad"] = {**fills, **(options["pad"] or {})}
    if options["pad"] and objective.columns:
        options["pad"] = {**dict.fromkeys(objective.columns, 0), **options["pad"]}
        # A token's value may have dimensions of its own, which follow that of the tokens.
        options["pad_dim"] = {**dict.fromkeys(objective.columns, int(objective.pairs)), **(options["pad_dim"] or {})}


def _sharded(config: Config) -> Any:
    """Return `data.sharded`, with each streamed corpus marked as giving every replica the same rows."""
    data = config.data
    streams = [name for name, spec in data.sources.items() if spec.streaming]
    if data.shards is not None or not streams or data.sharded is False:
        return data.sharded
    if len(data.sources) == 1:
        return False
    return {**dict.fromkeys(streams, False), **(data.sharded or {})}


def _imported(options: dict[str, Any], section: str, config: Config) -> dict[str, Any]:
    """Return the options with each `module:function` imported, and each list of fields as a tuple."""

    def imported(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(imported(key, single) for single in value)
        if is_reference(value):
            return import_reference(f"{section}.{key}", value, config.python_path)
        return value

    result = dict(options)
    for key in (*SELECTOR_OPTIONS, *FUNCTION_OPTIONS):
        if key in options:
            result[key] = imported(key, options[key])
    for key in ("prepare", "metrics"):
        if result.get(key) == NO_FUNCTION:
            result[key] = None
    return result
