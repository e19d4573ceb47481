"""Refusing factories and options of `wrap` that are malformed, and keys that would do nothing beside a factory."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from ...corpus import CorpusSpec
from ...errors import DataError
from .errors import invalid
from .references import FUNCTION_OPTIONS, NO_FUNCTION, SELECTOR_OPTIONS, as_list, is_reference
from .schema import Config, Data, EvaluationSet, Model, SourceConfig

_BESIDE_MODEL_FACTORY = ("factory", "arguments", "stages", "freeze")
_TOKENIZER_KEYS = ("tokenizer", "chat_template", "added_tokens", "added_special_tokens", "end_token")


def check_factory_keys(config: Config) -> None:
    """Raise `DataError` for the first malformed factory or option. No code is imported."""
    _check_model(config.model)
    for name, source in config.data.sources.items():
        _check_source(f"data.sources.{name}", source)
    for name, spec in config.eval.sets.items():
        _check_source(f"eval.sets.{name}", spec)
        _check_options(f"eval.sets.{name}", {"metrics": spec.metrics}, config)
        _check_options(f"eval.sets.{name}.options", spec.options, config)
    _check_options("data", vars(config.data), config)
    _check_options("eval", {"metrics": config.eval.metrics}, config)
    _check_sharing(config.data)
    if not config.corpora:
        _refuse_changed(
            "data", config.data, Data(), ["sequence_length"], "it shapes only a corpus's rows, and the run has none"
        )
    if not config.corpora and config.model.factory is not None:
        _refuse_changed("data", config.data, Data(), _TOKENIZER_KEYS, "the run has no corpus to tokenize")


def _check_model(model: Model) -> None:
    _check_factory("model", model.factory, model.arguments)
    if model.factory is None:
        return
    if "stages" in model.arguments:
        raise DataError(
            "model.arguments.stages is set, but the factory gets model.stages as that. Set only the latter."
        )
    others = [key.name for key in dataclasses.fields(Model) if key.name not in _BESIDE_MODEL_FACTORY]
    _refuse_changed("model", model, Model(), others, "model.factory builds the model")


def _check_source(section: str, spec: SourceConfig | EvaluationSet) -> None:
    _check_factory(section, spec.factory, spec.arguments)
    if spec.factory is not None:
        of_corpus = [key.name for key in dataclasses.fields(CorpusSpec)]
        _refuse_changed(section, spec, CorpusSpec(), of_corpus, f"it is for a corpus, and {section} has a factory")


def _check_factory(section: str, factory: str | None, arguments: dict[str, Any]) -> None:
    if factory is None and arguments:
        raise DataError(f"{section}.arguments is set without {section}.factory. Name the function, or leave them out.")
    if factory is not None and not is_reference(factory):
        raise DataError(f"{section}.factory is {factory!r}. Write it as module:function, such as my_code:build.")


def _refuse_changed(section: str, values: object, defaults: object, keys: Iterable[str], reason: str) -> None:
    for key in keys:
        value = getattr(values, key)
        if value != getattr(defaults, key):
            raise DataError(
                f"{section}.{key} is {value!r:.200}, which would do nothing: {reason}. Leave it out, or give it to a "
                "factory among its arguments."
            )


def _check_options(section: str, options: dict[str, Any], config: Config) -> None:
    """Check each option by itself. `wrap` checks how they go together, but only once the model is built."""
    for key, value in options.items():
        remedy = _remedy(key, value)
        if remedy is None and config.model.factory is None:
            remedy = _remedy_for_language_model(key, value)
        if remedy is not None:
            raise invalid(f"{section}.{key}", value, remedy)


def _remedy(key: str, value: Any) -> str | None:
    """Return what to write in place of an option's value, or None if it is right."""
    if value is None:
        return None
    if key in FUNCTION_OPTIONS and value != NO_FUNCTION and not is_reference(value):
        return "Write it as module:function"
    if key in SELECTOR_OPTIONS and (value == [] or not _are_fields(value)):
        return "Give a key, a position or a module:function, or a list of them"
    if key in ("varying", "optional") and not _are_fields(value):
        return "Give a list of selected fields"
    answers = value.values() if isinstance(value, dict) else [value]
    if key == "sharded" and not all(isinstance(answer, bool) for answer in answers):
        return "Give true or false, or one of those for each source by its name"
    return None


def _are_fields(value: Any) -> bool:
    return all(type(single) in (str, int) for single in as_list(value))


def _remedy_for_language_model(key: str, value: Any) -> str | None:
    fields = as_list(value)
    # A mask would pass for positions, and the model would train on without a word.
    if key == "inputs" and (len(fields) > 2 or any("mask" in str(field).split(":")[0] for field in fields[1:])):
        return (
            "The language model takes the tokens, or the tokens and their positions, and no mask. Pad on the right, "
            "with labels of -100"
        )
    if key == "labels" and len(fields) > 1:
        return "The language model takes one field of labels"
    if key == "pad_side" and value == "left":
        return "The language model takes no mask, so it would attend to the padding. Use right"
    if key == "loss_terms" and value == NO_FUNCTION:
        return "The language model's loss needs the count of its terms. Leave it out"
    return None


def _check_sharing(data: Data) -> None:
    if data.sharded is None or data.sharded is False:
        return
    corpora = [name for name, spec in data.sources.items() if spec.factory is None]
    if isinstance(data.sharded, dict):
        concerned = [name for name in corpora if name in data.sharded]
    elif len(corpora) == len(data.sources):
        concerned = corpora
    else:
        concerned = [name for name in corpora if data.sources[name].streaming]
    if concerned:
        raise DataError(
            f"data.sharded is {data.sharded!r}, which would hold for the corpus {concerned[0]}, and the run shares "
            "that out itself. Name only sources that have a factory, as in {NAME: true}, or leave it out."
        )
