"""`check` and `prepare`: what a config's data, or the user's own loader, will do."""

import dataclasses
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import yaml

import ds_pipeline_data as dpd

from ..structure import kind_of, leaves
from ..train.config import ConfigError, load_config
from ..train.job import Job
from .output import Report, plain, table


def prepare(path: str, overrides: Sequence[str]) -> Report:
    return _sources(Job(load_config(path, overrides)))


def _sources(job: Job) -> Report:
    config = job.config
    total = sum(source.weight for source in config.data.sources.values())
    facts: dict[str, Any] = {"sources": {}, "evaluation_sets": {}}
    rows = []
    for key, specs, corpora in [
        ("sources", config.data.sources, job.corpora),
        ("evaluation_sets", config.eval.sets, job.evaluation_corpora),
    ]:
        for name, spec in specs.items():  # type: ignore[attr-defined]
            found = {"share": spec.weight / total if key == "sources" else None, "packing": spec.how_packed}
            if corpus := corpora.get(name):
                held_out = len(corpus.validation) if corpus.validation else 0  # type: ignore[arg-type]
                found.update(corpus.counts, padding=1 - corpus.fill, validation_rows=held_out)
            facts[key][name] = {**found, "streaming": spec.streaming}
            share = "eval" if found["share"] is None else f"{found['share']:.1%}"
            counts = [found.get(count) for count in ("tokens", "rows", "validation_rows", "truncated")]
            rows.append([name, share, spec.how_packed, *counts, f"{found['padding']:.1%}" if corpus else "streamed"])
    headings = ["source", "share", "packing", "tokens", "rows", "held out", "truncated", "padding"]
    return Report(facts, [table(f"Rows of {config.data.sequence_length} tokens", headings, rows)])


def check(target: str, overrides: Sequence[str], steps: int) -> Report:
    if ":" in target and not os.path.exists(target):
        return _check_loader(target, overrides, steps)
    job = Job(load_config(target, overrides))
    from ..models.pipeline import layer_costs
    from ..train.engine import engine_settings

    config, train = job.config, job.config.train
    engine_settings(job, 1)
    layer_costs(job.model, config.model.stages, config.model.partition)
    sources = _sources(job)
    sizes = {
        "micro_batch_size": train.micro_batch_size,
        "micro_batches": train.global_batch_size // train.micro_batch_size,
    }
    report = _rehearse(job.source, {**sizes, **job.training_options()}, steps, job.steps_per_epoch())
    parameters = sum(parameter.numel() for parameter in job.model.skeleton.model.parameters())
    model = {"family": job.model_config.model_type, "parameters": parameters, "stages": config.model.stages}
    line = plain(
        f"The config is valid: {model['family']}, {parameters:,} parameters, splits into {model['stages']} stages.\n"
    )
    return Report({"model": model, **sources.facts, **report.facts}, [line, *sources.display, *report.display])


def _check_loader(target: str, overrides: Sequence[str], steps: int) -> Report:
    module, _, name = target.rpartition(":")
    sys.path.insert(0, os.getcwd())
    try:
        make = getattr(importlib.import_module(module.removesuffix(".py").replace("/", ".")), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(
            f"{target} is no file, and no module:function that can be imported from here ({error})."
        ) from None
    options = dict(map(_option, overrides))
    if "micro_batch_size" not in options:
        options["micro_batch_size"] = 1 if "shards" in options else getattr(make(), "batch_size", None) or 1
    try:
        per_epoch = dpd.steps_per_epoch(make, options["micro_batch_size"] * options.get("micro_batches", 1))
    except dpd.DataError:
        per_epoch = None
    try:
        return _rehearse(lambda: make, options, steps, per_epoch)
    except TypeError as error:
        raise ConfigError(f"{target}: {error}") from None


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    try:
        if equals:
            return name, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise ConfigError(f"{text!r} must be an option of wrap, as in labels=y or 'inputs=[image, input_ids]'.")


def _rehearse(make: Callable[[], Any], options: dict[str, Any], steps: int, per_epoch: int | None) -> Report:
    with closing(dpd.Rehearsal(make(), **options)) as rehearsal:
        _, batches = next(rehearsal.steps(max_steps=1))
    fields = {}
    for role, half in zip(("inputs", "labels"), batches[0], strict=True):
        selector = options.get(role)
        names = itertools.chain(selector if isinstance(selector, list | tuple) else [selector], itertools.repeat(None))
        for (path, leaf), name in zip(leaves(half, role), names, strict=False):
            fields[path] = {"field": name, "value": kind_of(leaf)}
    if options.get("loss_terms"):
        fields[path]["field"] = "the loss scale"
    proof = dpd.check_resume(make, max_steps=steps, **options)
    display = [
        table(
            "A micro-batch", ["place", "field", "value"], ([path, *field.values()] for path, field in fields.items())
        ),
        plain(f"Source: {proof.source}."),
        plain(f"Steps per epoch: {'not known before reading' if per_epoch is None else f'{per_epoch:,}'}."),
        plain(f"A resume is exact: {proof.resumes} resumes within {proof.steps} steps gave the uninterrupted batches."),
    ]
    return Report(
        {"batch": fields, "steps_per_epoch": per_epoch, "resume": {"exact": True, **dataclasses.asdict(proof)}}, display
    )
