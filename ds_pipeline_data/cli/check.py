"""`check`: what a config, or the user's own loader, will feed the engine, and whether it resumes exactly."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import yaml
from rich.console import RenderableType

import ds_pipeline_data as dpd

from ..models.attention import AttentionNeedsDeviceError
from ..models.pipeline import layer_costs
from ..storage.locations import as_url
from ..structure import kind_of, leaves
from ..train.config import ConfigError, load_config
from ..train.engine import engine_settings
from ..train.job import Job
from ..train.validation import check_drivers
from .output import Report, plain, table
from .prepare import job_to_launch, summarise_corpora


@dataclass
class _BatchPart:
    """One tensor of a micro-batch. The fields' names are keys of the JSON output."""

    # What selected it from the loader's batch: a key or a position, or None if nothing did.
    field: object
    # Its dtype and shape.
    value: str


def check(target: str, overrides: Sequence[str], steps: int, read_all: bool = False) -> Report:
    """Check a YAML file with its overrides, or a `module:function` with options of `wrap`, over `steps` steps.

    With `read_all`, a config's streams are counted to their ends.
    """
    if ":" in target and as_url(target) is None and not os.path.exists(target):
        return _check_loader(target, overrides, steps)
    config = load_config(target, overrides)
    check_drivers(config)
    return _check_config(job_to_launch(config), steps, read_all)


def _check_config(job: Job, steps: int, read_all: bool) -> Report:
    """Try all of a run that needs no engine: DeepSpeed's settings, the split into stages, the data and a resume."""
    config = job.config
    # This is called only for the errors that it raises.
    engine_settings(job, micro_batches=1)
    notes = []
    try:
        model = job.model
        attention_is_loaded = True
    except AttentionNeedsDeviceError:
        # As on a cluster's login node. All else about it has been checked by now.
        model = job.split_with("eager")
        attention_is_loaded = False
        notes.append(plain(f"{config.model.attention} wasn't loaded, since this host has no accelerator.\n"))
    layer_costs(model, config.model.stages, config.model.partition)

    corpora = summarise_corpora(job, read_all, with_examples=True)
    options = {
        "micro_batch_size": config.train.micro_batch_size,
        "micro_batches": config.train.global_batch_size // config.train.micro_batch_size,
        **job.training_options(),
    }
    rehearsal = _rehearse(job.source, options, steps, job.steps_per_epoch())

    family = job.model_config.model_type
    parameters = sum(parameter.numel() for parameter in model.skeleton.model.parameters())
    stages = config.model.stages
    facts = {
        "model": {"family": family, "parameters": parameters, "stages": stages},
        "attention": {"name": config.model.attention or model.attention, "loaded": attention_is_loaded},
        **corpora.facts,
        **rehearsal.facts,
    }
    verdict = plain(f"The config is valid: {family}, {parameters:,} parameters, splits into {stages} stages.\n")
    return Report(facts, [verdict, *notes, *corpora.display, *rehearsal.display])


def _check_loader(target: str, overrides: Sequence[str], steps: int) -> Report:
    """Rehearse the user's function, which is itself the source: `wrap` calls it, with a shard if it takes one."""
    make_loader = _import_function(target)
    options = dict(map(_parse_option, overrides))
    if "micro_batch_size" not in options:
        options["micro_batch_size"] = _default_micro_batch_size(make_loader, options)
    global_batch_size = options["micro_batch_size"] * options.get("micro_batches", 1)
    try:
        steps_per_epoch = dpd.steps_per_epoch(make_loader, global_batch_size)
    except dpd.DataError:
        # A source that orders itself has no length to go by.
        steps_per_epoch = None
    try:
        return _rehearse(lambda: make_loader, options, steps, steps_per_epoch)
    except TypeError as error:
        # What an option that `wrap` doesn't have gives.
        raise ConfigError(f"{target}: {error}") from None


def _import_function(target: str) -> Callable[..., object]:
    """The function that `package.module:function` or `folder/file.py:function` names, from the working directory."""
    location, _, name = target.rpartition(":")
    module_name = location.removesuffix(".py").replace("/", ".")
    sys.path.insert(0, os.getcwd())
    try:
        return getattr(importlib.import_module(module_name), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"{target} is no file, and no module:function that can be imported from here ({error})."
        ) from None


def _parse_option(option: str) -> tuple[str, Any]:
    """Turn `name=value` into the name and the value, which is read as YAML."""
    malformed = ConfigError(f"{option!r} must be an option of wrap, as in labels=y or 'inputs=[image, input_ids]'.")
    name, equals, text = option.partition("=")
    if not equals:
        raise malformed
    try:
        return name, yaml.safe_load(text)
    except yaml.YAMLError:
        raise malformed from None


def _default_micro_batch_size(make_loader: Callable[..., object], options: dict[str, Any]) -> int:
    """The loader's own batch size, or 1 if it has none, or if it can't be made without a shard."""
    if "shards" in options:
        return 1
    return getattr(make_loader(), "batch_size", None) or 1


def _rehearse(
    make_source: Callable[[], object], options: dict[str, Any], steps: int, steps_per_epoch: int | None
) -> Report:
    """Show a source's first micro-batch, and prove that it resumes. `options` are those of `check_resume`."""
    with closing(dpd.Rehearsal(make_source(), **options)) as rehearsal:
        _step, micro_batches = next(rehearsal.steps(max_steps=1))
    parts = _describe_micro_batch(micro_batches[0], options)
    proof = dpd.check_resume(make_source, max_steps=steps, **options)

    facts = {
        "batch": {path: dataclasses.asdict(part) for path, part in parts.items()},
        "steps_per_epoch": steps_per_epoch,
        "resume": {"exact": True, **dataclasses.asdict(proof)},
    }
    rows = [[path, part.field, part.value] for path, part in parts.items()]
    epoch_length = "not known before reading" if steps_per_epoch is None else f"{steps_per_epoch:,}"
    display: list[RenderableType] = [
        table("A micro-batch", ["place", "field", "value"], rows),
        plain(f"Source: {proof.source}."),
        plain(f"Steps per epoch: {epoch_length}."),
        plain(f"A resume is exact: {proof.resumes} resumes within {proof.steps} steps gave the uninterrupted batches."),
    ]
    return Report(facts, display)


def _describe_micro_batch(micro_batch: tuple[object, object], options: dict[str, Any]) -> dict[str, _BatchPart]:
    """The tensors of an `(inputs, labels)` pair by their place in it, such as "inputs.0"."""
    parts = {}
    for role, half in zip(("inputs", "labels"), micro_batch, strict=True):
        selectors = options.get(role)
        if not isinstance(selectors, list | tuple):
            selectors = [selectors]
        remaining_selectors = iter(selectors)
        for path, leaf in leaves(half, role):
            parts[path] = _BatchPart(field=next(remaining_selectors, None), value=kind_of(leaf))
    # `wrap` puts it after the labels.
    if options.get("loss_terms"):
        last_part = list(parts.values())[-1]
        last_part.field = "the loss scale"
    return parts
