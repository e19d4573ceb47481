"""Beginning a new run from another run's checkpoint, as `checkpoint.start_from` asks."""

import ds_pipeline_data as dpd

from ...models.checkpoint_settings import SCORE_HEAD
from ...storage.locations import as_url, open_store
from ..job.job import Job
from .adapter_settings import scale_difference
from .best import BEST_TAG
from .continuity import tokenizer_difference
from .folder import RunFolder


def find_starting_point(job: Job) -> dpd.Checkpoint | None:
    """Return the checkpoint that a launch would begin from; or None if it has none, or would resume its own run.

    Raises:
        DataError: If `checkpoint.start_from` leads to no valid checkpoint, or to one with other tokens, or whose
            adapters have another scale.
    """
    config = job.config
    given = config.checkpoint.start_from
    if given is None or dpd.list_checkpoints(RunFolder(config.output_dir).checkpoints):
        return None
    try:
        checkpoint = checkpoint_at(given)
        _require_same_model(job, checkpoint)
    except dpd.DataError as error:
        raise dpd.DataError(f"checkpoint.start_from is {given!r}: {error}") from None
    return checkpoint


def folder_and_tag(checkpoint: dpd.Checkpoint) -> tuple[str, str]:
    """Return a checkpoint's parent folder and its tag, which is what loading it takes."""
    return str(checkpoint.path).rpartition("/")[0] or ".", checkpoint.tag


def checkpoint_at(given: str) -> dpd.Checkpoint:
    """Return the checkpoint at a run's folder, a folder of checkpoints, one of them, or `RUN/checkpoints/best`."""
    run = RunFolder(given)
    location = str(run.path)
    if dpd.Checkpoint.at(run.path).manifest:
        found = dpd.find_checkpoint(*folder_and_tag(dpd.Checkpoint.at(run.path)))
    elif location.endswith(f"/checkpoints/{BEST_TAG}"):
        run = RunFolder(location.removesuffix(f"/checkpoints/{BEST_TAG}"))
        found = dpd.find_checkpoint(run.checkpoints, run.resolve_tag(BEST_TAG))
    else:
        found = dpd.find_checkpoint(run.checkpoints) or dpd.find_checkpoint(run.path)
        divergence = run.divergence()
        if found is not None and divergence is not None and (found.step or 0) >= divergence["last_sound_step"]:
            raise dpd.DataError(
                f"that run diverged, and no good step followed its latest checkpoint. To start from it all the same, "
                f"give {found.path}."
            )
    if found is None:
        is_model = as_url(given) is None and open_store(run.path).stamp("config.json")
        remedy = "It is a model's folder: give it as model.name" if is_model else "Give another run's output_dir"
        raise dpd.DataError(f"there is no checkpoint there. {remedy}.")
    if not found.is_finite:
        raise dpd.DataError(f"the weights of {found.tag} aren't finite. Give an earlier checkpoint's folder.")
    return found


def _require_same_model(job: Job, checkpoint: dpd.Checkpoint) -> None:
    """Refuse what would give the weights another meaning, which no shape shows: other tokens, or another LoRA scale."""
    if bool(checkpoint.model_settings.get(SCORE_HEAD)) != (job.objective.head == "score"):
        raise dpd.DataError(
            "of that model and this run's, one is a reward model and the other isn't. Export that run, and give the "
            "export as model.name."
        )
    checkpoints, _ = folder_and_tag(checkpoint)
    record = RunFolder(checkpoints.removesuffix("/checkpoints")).record_of(checkpoint)
    if record is None:
        return
    launch = record.launch
    for key in ("added_tokens", "added_special_tokens"):
        saved = launch.settings["data"].get(key, [])
        if getattr(job.config.data, key) != saved:
            raise dpd.DataError(
                f"that run has data.{key}={saved!r:.200}. Set the same; or export it, and give that as model.name."
            )
    if not job.config.model.new_vocabulary and (difference := tokenizer_difference(launch, job)):
        raise dpd.DataError(difference)
    if difference := scale_difference(launch.lora, job.config.model):
        raise dpd.DataError(f"{difference}. Set the same; or export it with --merge, and give that as model.name.")
