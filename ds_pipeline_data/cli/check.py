"""`check`: what a config, or the user's own loader, will feed the engine, and whether it resumes exactly."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import torch
import yaml
from rich.console import RenderableType

import ds_pipeline_data as dpd

from ..models import SplitModel
from ..models.split.attention import AttentionNeedsDeviceError
from ..models.weights.filling import check_weights
from ..storage.locations import as_url
from ..train.config.checks import check_drivers
from ..train.config.errors import ConfigError
from ..train.config.host_checks import check_host
from ..train.config.loading import load_config
from ..train.config.references import complete_python_path
from ..train.engine import engine_settings
from ..train.generation import tokenized_prompts
from ..train.job.job import Job
from ..train.job.token_checks import require_tokens
from ..train.job.tuning import check_tuning
from ..train.objective_trial import try_objective
from ..train.objectives.protocol import name_of_terms
from ..train.run.starting_point import find_starting_point
from .micro_batches import describe_micro_batch
from .model_trial import try_step, whole_module
from .output import Report, plain, table
from .prepare import job_to_launch, summarise_corpora
from .stages import describe_stages


def check(target: str, overrides: Sequence[str], steps: int, read_all: bool = False) -> Report:
    """Check a YAML file with its overrides, or a `module:function` with options of `wrap`, over `steps` steps.

    With `read_all`, a config's streams are counted to their ends.
    """
    if ":" in target and as_url(target) is None and not os.path.exists(target):
        return _check_loader(target, overrides, steps)
    config = load_config(target, overrides)
    complete_python_path(config, target)
    check_drivers(config)
    job = job_to_launch(config)
    find_starting_point(job)
    return _check_config(job, steps, read_all)


def _check_config(job: Job, steps: int, read_all: bool) -> Report:
    """Try all of a run that one process can: DeepSpeed's settings, the model, the data and a resume."""
    config = job.config
    # This is called only for the errors that it raises.
    engine_settings(job, micro_batches=1)
    notes = [plain(f"{note}\n") for note in check_host(config)]
    job.import_code()
    module = None
    if config.model.factory is None:
        split, model = _check_language_model(job)
    else:
        module = whole_module(job)
        model = _describe_own_model(job, module)

    corpora = summarise_corpora(job, read_all, with_examples=True)
    options = {
        "micro_batch_size": config.train.micro_batch_size,
        "dynamic_shape": config.regroups if module is None else module.dynamic_shape,
        **job.training_options(),
    }
    options["micro_batches"], first_micro_batch = _try_first_step(job, options)
    # Before the rehearsal, which would blame the data for a `loss_terms` that is random.
    if module is None and not config.has_default_objective:
        _inputs, (*labels, _loss_scale) = first_micro_batch
        objective = _describe_objective(job, try_objective(job, split, labels))
        model.facts.update(objective.facts)
        model.display.extend(objective.display)
    rehearsal = _rehearse(job.source, options, steps, job.steps_per_epoch())
    if module is None:
        _try_own_evaluation_sets(job)
    else:
        loss = try_step(job, module, options["micro_batches"])
        model.facts["model"]["trial_loss"] = loss
        outcome = "wasn't run, since this host has no fp16" if loss is None else f"ran, with a loss of {loss:.4f}"
        model.display.append(plain(f"As one stage, on the run's first data, the model {outcome}.\n"))

    facts = {**model.facts, **corpora.facts, **rehearsal.facts}
    return Report(facts, [*model.display, *notes, *corpora.display, *rehearsal.display])


def _describe_objective(job: Job, metrics: list[str]) -> Report:
    facts = {
        "type": job.config.objective.type,
        "terms": name_of_terms(job.objective),
        "metrics": metrics,
        "reference": None,
    }
    over = "its own terms" if facts["terms"] == "terms" else facts["terms"]
    words = f"The objective is {facts['type']}, a mean over {over}."
    if metrics:
        words += f" Its metrics are {', '.join(metrics)}."
    if job.has_reference_pass:
        facts["reference"] = "without_adapters"
        words += " Its reference is the model without the adapters."
    if job.stores_reference:
        facts["reference"] = "stored"
        words += " Its reference is the model that the run begins with, which scores every pair before the first step."
    return Report({"objective": facts}, [plain(f"{words}\n")])


def _check_language_model(job: Job) -> tuple[SplitModel, Report]:
    """Check that the model splits into the config's stages, and describe them."""
    config = job.config
    notes = []
    try:
        model = job.model
        attention_is_loaded = True
    except AttentionNeedsDeviceError:
        # As on a cluster's login node. All else about it has been checked by now.
        model = job.split_with("eager")
        attention_is_loaded = False
        notes.append(plain(f"{config.model.attention} wasn't loaded, since this host has no accelerator.\n"))
    if config.model.name:
        check_weights(model.skeleton, config.model.name)
    what_is_trained = check_tuning(job, model)
    if what_is_trained is not None:
        notes.append(plain(f"{what_is_trained}.\n"))

    tokenized_prompts(job, model)
    division = describe_stages(job, model)

    family = job.model_config.model_type
    skeleton = model.skeleton
    parameters = sum(held.numel() for name, held in skeleton.model.named_parameters() if not skeleton.in_tower(name))
    if skeleton.towers:
        notes.append(
            plain(f"Text never reaches {', '.join(skeleton.towers)}. They aren't loaded, and an export keeps them.\n")
        )
    stages = config.model.stages
    facts = {
        "model": {"family": family, "parameters": parameters, "stages": stages},
        "attention": {"name": config.model.attention or model.attention, "loaded": attention_is_loaded},
        **division.facts,
    }
    how = "on one stage" if stages == 1 else f"splits into {stages} stages"
    verdict = plain(f"The config is valid: {family}, {parameters:,} parameters, {how}.\n")
    return model, Report(facts, [verdict, *notes, *division.display])


def _describe_own_model(job: Job, module: torch.nn.Module) -> Report:
    model = job.config.model
    parameters = sum(parameter.numel() for parameter in module.parameters())
    trained = sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
    facts = {"factory": model.factory, "parameters": parameters, "trained_parameters": trained, "stages": model.stages}
    verdict = plain(
        f"The config is valid: {model.factory}, {parameters:,} parameters, of which {trained:,} are trained."
    )
    return Report({"model": facts}, [verdict])


def _try_first_step(job: Job, options: dict[str, Any]) -> tuple[int, Any]:
    """Read it, and tell the job the source's length. Returns how many micro-batches one replica takes, and the first.

    A loader of whole steps decides that number, since its items may each be the step of one replica among several.
    """
    train = job.config.train
    of_all = train.global_batch_size // train.micro_batch_size
    counts = [of_all]
    if job.config.data.item in ("step", "replica_step"):
        counts = [count for count in range(of_all, 0, -1) if of_all % count == 0]
    errors = []
    for count in counts:
        try:
            with closing(dpd.Rehearsal(job.source(), micro_batches=count, **options)) as rehearsal:
                _step, pairs = next(rehearsal.steps(max_steps=1))
        except dpd.DataError as error:
            errors.append(error)
            continue
        epoch_steps = rehearsal.epoch_steps
        job.learn_length(None if epoch_steps is None else epoch_steps * count / of_all)
        require_tokens(job, pairs, "the training data")
        return count, pairs[0]
    raise errors[0]


def _try_own_evaluation_sets(job: Job) -> None:
    """Read the beginning of each set that a factory makes, for the language model."""
    sets = job.evaluation_sets()
    for name, spec in job.config.eval.sets.items():
        if spec.factory is None:
            continue
        options = job.evaluation_options(name)
        del options["metrics"], options["max_samples"]
        # Evaluation takes batches of any size, as training does only where they are whole steps.
        if options["item"] != "sample":
            options["item"] = "step"
        try:
            with closing(dpd.Rehearsal(sets[name], 1, dynamic_shape=True, **options)) as rehearsal:
                _step, pairs = next(rehearsal.steps(max_steps=1))
        except dpd.DataError as error:
            raise dpd.DataError(f"the evaluation set {name}: {error}") from None
        require_tokens(job, pairs, f"the evaluation set {name}")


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
    """Return the function that `module:function` or `folder/file.py:function` names, from the working directory."""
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
    """Return the loader's own batch size, or 1 if it has none, or if it can't be made without a shard."""
    if "shards" in options:
        return 1
    return getattr(make_loader(), "batch_size", None) or 1


def _rehearse(
    make_source: Callable[[], object], options: dict[str, Any], steps: int, steps_per_epoch: int | None
) -> Report:
    """Show a source's first micro-batch, and prove that it resumes. `options` are those of `check_resume`."""
    with closing(dpd.Rehearsal(make_source(), **options)) as rehearsal:
        _step, micro_batches = next(rehearsal.steps(max_steps=1))
    parts = describe_micro_batch(micro_batches[0], options)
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
