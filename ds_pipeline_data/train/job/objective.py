"""Making the objective that a config names, and checking that the rest of the config fits it."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import fields, replace
from typing import Any

import numpy as np
import torch

from ...corpus import CorpusSpec
from ...corpus.packing.rows import PADDING, PAIR_ID
from ...corpus.spec import SpecWithValues
from ...errors import DataError
from ..config.errors import ConfigError
from ..config.schema import NAMED_OBJECTIVES, Config
from ..objectives import Objective
from ..objectives.protocol import takes_labels_alone
from ..run.best import split_figure
from .user_code import failure, import_reference

# The options of `wrap` that say what a batch is, which an objective with batches of its own decides.
_DECIDED_OPTIONS = ("inputs", "labels", "loss_terms")
_ROUTER_LOSS_SETTINGS = ("output_router_logits", "router_aux_loss_coef", "aux_loss_coef")
_COLUMN_TYPES = ("int32", "int64", "float16", "float32")


def make_objective(config: Config) -> Objective:
    """Return the run's objective. Raises `DataError` if it can't be made, or declares what can't be."""
    settings = config.objective
    reference, own_keys = NAMED_OBJECTIVES.get(settings.type, (settings.type, ()))
    arguments = {**{key: getattr(settings, key) for key in own_keys}, **deepcopy(settings.arguments)}
    kind: Any = import_reference("objective.type", reference, config.python_path)
    subject = f"objective.type is {settings.type}"
    if not isinstance(kind, type) or not issubclass(kind, Objective) or kind.loss is Objective.loss:
        raise ConfigError(
            f"{subject}. Make that a subclass of ds_pipeline_data.train.objectives.Objective, with a method `loss`."
        )
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"{subject}, which can't be made with {list(arguments)}: {error}. Change objective.arguments, or the class."
        ) from None
    try:
        objective: Objective = kind(**arguments)
    except Exception as error:
        raise failure(f"{subject}, and making it", error) from None
    problem = _wrong_declaration(objective)
    if problem is not None:
        raise ConfigError(f"{subject}, {problem}.")
    return objective


def _wrong_declaration(objective: Objective) -> str | None:
    if objective.head not in ("logits", "score"):
        return f"whose head is {objective.head!r}. Use logits or score"
    if objective.needs_reference and (not objective.pairs or objective.head != "logits"):
        return "which needs a reference. That is only for pairs and a head of logits"
    for name, held in vars(objective).items():
        weights = list(held.parameters()) if isinstance(held, torch.nn.Module) else [held]
        if any(isinstance(weight, torch.Tensor) and weight.requires_grad for weight in weights):
            return f"whose {name} has weights that nothing would train or save. Freeze them, or use model.factory"
    if not hasattr(objective.columns, "items"):
        return f'whose columns are {objective.columns!r}. Give each with its type, as in {{"weight": "float32"}}'
    for column, given in objective.columns.items():
        if column in (*PADDING, PAIR_ID):
            return f"whose columns have {column!r}, which is a field of every row. Use another name"
        try:
            base_type = np.dtype(given).base.name
        except (TypeError, ValueError):
            base_type = None
        if base_type not in _COLUMN_TYPES:
            return f"whose column {column!r} has the type {given!r}. Use one of {_COLUMN_TYPES}, or (type, shape)"
    return None


def spec_for(objective: Objective, config: Config, path: str) -> CorpusSpec:
    """Return the spec of the corpus at a dotted path, with the columns that the objective reads. No file is opened."""
    given = {key.name: getattr(config.corpora[path], key.name) for key in fields(CorpusSpec)}
    spec = SpecWithValues(**given, values=dict(objective.columns)) if objective.columns else CorpusSpec(**given)
    if objective.pairs:
        spec = replace(spec, chosen=spec.chosen or "chosen", rejected=spec.rejected or "rejected")
    elif objective.head == "score":
        if spec.packing not in (None, "none"):
            raise ConfigError(f"{path}.packing is {spec.packing}, but a score head scores a whole row. Leave it out.")
        spec = replace(spec, packing="none")
    if spec.is_paired and not objective.pairs:
        raise ConfigError(
            f"{path} names the columns of preference pairs, but objective.type is {config.objective.type}, which takes "
            "none. Set it to dpo or reward, or to a class with pairs = True; or, to train on the better answers alone, "
            "name theirs as `completion`."
        )
    try:
        spec.check(f"{path}.")
    except DataError as error:
        raise ConfigError(str(error)) from None
    return spec


def adapters_off_gives_start(config: Config) -> bool:
    """Return True if the model without its adapters is, at every step, the model that the run began with."""
    lora = config.model.lora
    if lora is None or config.model.adapter is not None or config.checkpoint.start_from is not None:
        return False
    adds_tokens = config.data.added_tokens or config.data.added_special_tokens
    trains_base = (
        lora.get("modules_to_save") or lora.get("trainable_token_indices") or lora.get("bias") not in (None, "none")
    )
    return not adds_tokens and not trains_base


def check_fit(objective: Objective, config: Config, stores_reference: bool) -> None:
    """Raise `ConfigError` for the first setting that the objective can't work with."""
    problem = next(_misfits(objective, config, stores_reference), None)
    if problem is not None:
        raise ConfigError(problem)


def _misfits(objective: Objective, config: Config, stores_reference: bool) -> Iterator[str]:
    under = f"objective.type is {config.objective.type}"
    sections = {"data": vars(config.data)}
    sections |= {f"eval.sets.{name}.options": spec.options for name, spec in config.eval.sets.items()}
    if not takes_labels_alone(objective):
        for section, options in sections.items():
            for key in filter(options.get, _DECIDED_OPTIONS):
                yield f"{section}.{key} is {options[key]!r}, but {under}, which decides that. Leave it out."
        own_metrics = {f"eval.sets.{name}.metrics": spec.metrics for name, spec in config.eval.sets.items()}
        for key, value in {"eval.metrics": config.eval.metrics, **own_metrics}.items():
            if value is not None:
                yield f"{key} is {value!r}, but {under}. Return metrics from the `loss` of an objective of your own."
    for section, options in sections.items():
        if objective.pairs and options.get("group_rows", 1) != 1:
            yield f"{section}.group_rows is {options['group_rows']}, but a pair is one row already. Leave it out."
    if objective.head == "score":
        if config.eval.generate.prompts:
            yield f"eval.generate is set, but {under}, whose model gives scores and no text. Leave it out."
        for key in filter(config.model.config.get, _ROUTER_LOSS_SETTINGS):
            yield f"model.config.{key} is set, but {under}, which has no routers' loss. Leave it out."
    if stores_reference:
        remedy = "Or train new LoRA adapters and nothing else, for which no reference is stored."
        because = f"but {under}, whose reference scores every pair once, before the first step."
        specs = {f"data.sources.{name}": spec for name, spec in config.data.sources.items() if spec.is_drawn}
        for path, spec in {**specs, **{f"eval.sets.{name}": spec for name, spec in config.eval.sets.items()}}.items():
            for key in filter(vars(spec).get, ("streaming", "factory")):
                yield f"{path}.{key} is {getattr(spec, key)!r}, {because} Give files of pairs, not streamed. {remedy}"
        for section, options in sections.items():
            if options.get("prepare") not in (None, "none"):
                yield f"{section}.prepare is {options['prepare']!r}, {because} Leave it out. {remedy}"
    best = split_figure(config.checkpoint.best or "", config.evaluated_sets)
    if best is not None and objective.metrics is not None:
        name, metric = best
        known = [f"{name}.{known}" for known in ("loss", *objective.metrics)]
        if f"{name}.{metric}" not in known and not config.has_metrics_function(name):
            choices = ", ".join(known)
            yield f"checkpoint.best is {config.checkpoint.best!r}. By the objective's `metrics`, use one of {choices}."
