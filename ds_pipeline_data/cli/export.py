"""`export`: a run's model, or its adapter, as a folder that transformers or peft loads; or any weights by name."""

import contextlib
from collections.abc import Sequence

import ds_pipeline_data as dpd

from ..corpus.chat.stop_tokens import stop_tokens
from ..log import log
from ..models import export_model, split_model
from ..models.export.folder import BASE_CONFIG_FOLDER, DTYPES, config_as_saved
from ..models.split.score_head import has_score_head
from ..models.split.weightless import model_classes
from ..storage.locations import open_store
from ..train.config.errors import ConfigError
from ..train.config.schema import Model
from ..train.job.job import Job
from ..train.job.model_settings import pad_token_of_scores
from ..train.job.tuning import lora_settings
from ..train.run.adapter_settings import lora_in_force
from ..train.run.continuity import base_config_difference, note_unchecked_tokenizer, tokenizer_difference
from ..train.run.folder import RunFolder
from ..train.run.launches import Launch
from ..train.run.stored_job import job_of
from .named_weights import export_named_weights
from .output import Report, plain

_MOVABLE_KEYS = ("model.name", "model.adapter", "data.tokenizer")


def export(
    run: str,
    destination: str,
    tag: str | None,
    merge: bool = False,
    dtype: str | None = None,
    overrides: Sequence[str] = (),
) -> Report:
    """Write the run's model and tokenizer for `from_pretrained`, from the checkpoint `tag` or else the latest.

    Their settings are those that the checkpoint was saved under, whatever later launches have changed.
    Of a run with adapters it writes those alone, unless `merge` is set. `dtype` is a key of `DTYPES`.
    `overrides` say where the pretrained model, the adapter or the tokenizer is now.

    `run` may also be a folder of checkpoints, or one checkpoint. Where a checkpoint has no record of a YAML run, its
    weights are written by name.
    """
    for override in overrides:
        if override.partition("=")[0] not in _MOVABLE_KEYS:
            raise ConfigError(
                f"{override!r} would change what was trained. export takes only {', '.join(_MOVABLE_KEYS)}."
            )
    folder, checkpoint = _find(run, tag)
    launches = folder.launches()
    export_dtype = None if dtype is None else DTYPES[dtype]
    record = folder.record_of(checkpoint)
    if record is None:
        if merge or overrides:
            raise dpd.DataError(
                f"{checkpoint.tag} has no record of a YAML run, so its weights can only be written by name. Leave out "
                f"{'--merge' if merge else overrides[0]}, or call ds_pipeline_data.models.export_model."
            )
        return export_named_weights(checkpoint, destination, export_dtype)
    divergence = folder.divergence() if tag is None else None
    if divergence is not None and (checkpoint.step or 0) >= divergence["last_sound_step"]:
        raise dpd.DataError(
            f"{run} diverged, and no good step followed {checkpoint.tag}, its latest checkpoint. To export that all "
            f"the same, pass --tag {checkpoint.tag}."
        )
    launch = record.launch
    job = job_of(launch, launches[-1] if launches else launch, reads_data=False, overrides=overrides)
    model = job.config.model
    has_adapters = model.lora is not None or model.adapter is not None
    if merge and not has_adapters:
        raise dpd.DataError(f"{run} has no adapters to merge. Leave out --merge.")
    if model.factory is not None:
        return export_named_weights(checkpoint, destination, export_dtype)
    if model.adapter is not None:
        _replace_lost_adapter(model, launch)
    # First, since it downloads the config.json that is compared.
    model_config = job.model_config
    difference = tokenizer_difference(launch, job) or base_config_difference(launch, job)
    if launch.end_token is not None and job.tokenizer is not None and job.tokenizer.eos_token != launch.end_token:
        difference = difference or (
            f"the tokenizer's end token is {job.tokenizer.eos_token!r}, but the run was trained with "
            f"{launch.end_token!r}. Put back the tokenizer that the run had."
        )
    note_unchecked_tokenizer(launch, job)
    if difference is not None:
        raise dpd.DataError(f"{checkpoint.tag} can't be exported: {difference}")
    saved_config = config_as_saved(checkpoint, model_config)
    pad_token = pad_token_of_scores(job.config, job.tokenizer) if has_score_head(saved_config) else None
    export_model(
        checkpoint,
        model_config,
        destination,
        job.tokenizer,
        stop_tokens=_stop_tokens(launch, job),
        dtype=export_dtype,
        lora=lora_settings(job, split_model(saved_config, attention="eager")) if has_adapters else None,
        adapter=model.adapter,
        merge=merge,
        weights=model.name,
        seed=job.config.seed,
        pad_token_id=pad_token,
    )
    kind = "adapter" if has_adapters and not merge else "model"
    facts: dict[str, object] = {"checkpoint": checkpoint.tag, "step": checkpoint.step, "folder": destination}
    message = f"Exported the {kind} of {checkpoint.tag} to {destination}."
    base_class = model_classes(saved_config)[1].__name__
    if kind == "adapter" and pad_token is not None:
        message += f" Load it on a {base_class} with num_labels=1 and pad_token_id={pad_token}."
    elif kind == "adapter" and model_config.get_text_config() is not model_config:
        message += f" Load it on a {base_class}, and not on the text model alone."
    if kind == "adapter" and model.config and open_store(destination).child(BASE_CONFIG_FOLDER).sizes():
        facts["base_settings"] = model.config
        message += (
            f" It was trained with model.config={model.config}, which an adapter's files can't hold. Load the base "
            f"with the config in {destination}/{BASE_CONFIG_FOLDER}, or export with --merge."
        )
    return Report(facts, [plain(message)])


def _find(run: str, tag: str | None) -> tuple[RunFolder, dpd.Checkpoint]:
    """Return the checkpoint that `run` and `tag` name, and the folder that tells of its run, if anything does."""
    folder = RunFolder(run)
    alone = dpd.Checkpoint.at(folder.path)
    if alone.manifest:
        if tag not in (None, alone.tag):
            raise dpd.DataError(f"{run} is one checkpoint, and --tag {tag} names another. Leave one of the two out.")
        problem = alone.problem()
        if problem is not None:
            raise dpd.DataError(f"{run} can't be exported: {problem}")
        return folder, alone
    if not dpd.list_checkpoints(folder.checkpoints) and dpd.list_checkpoints(folder.path):
        folder = RunFolder(run, is_checkpoints=True)
    found = dpd.list_checkpoints(folder.checkpoints)
    if found and not any(checkpoint.is_ours for checkpoint in found):
        raise dpd.DataError(
            f"the checkpoints in {folder.checkpoints} are DeepSpeed's alone, with no index of their weights. Load one "
            "with engine.load_checkpoint, call data.restart(), and export what data.save_checkpoint then writes."
        )
    checkpoint = dpd.find_checkpoint(folder.checkpoints, folder.resolve_tag(tag))
    if checkpoint is None and folder.launches():
        raise dpd.DataError(f"{run} has no checkpoint yet. Export once it has saved one.")
    if checkpoint is None:
        raise dpd.DataError(folder.why_no_run())
    return folder, checkpoint


def _replace_lost_adapter(model: Model, launch: Launch) -> None:
    """If the adapter that the run began from is gone or is another now, go by the settings that were recorded."""
    if launch.lora is None:
        return
    with contextlib.suppress(dpd.DataError):
        if lora_in_force(model) == launch.lora:
            return
    model.lora = launch.lora
    model.adapter = None


def _stop_tokens(launch: Launch, job: Job) -> list[int]:
    if launch.stop_tokens is not None:
        return launch.stop_tokens
    try:
        return stop_tokens(job.tokenizer)
    except dpd.DataError as error:
        log.warning("The export will stop only at the end token, unless you edit its generation_config.json: %s", error)
        return []
