"""Making a past launch's tokenizer, model and data again, for `show` and `export`."""

import glob
from pathlib import Path

from ..config.changes import changes_between
from ..config.schema import Config
from ..config.settings import Settings, config_from, with_environment
from ..job.job import Job
from .launches import Launch


def job_of(launch: Launch, last: Launch, *, reads_data: bool) -> Job:
    """Return the job that a launch ran, with paths that hold from any working directory.

    Args:
        launch: The launch.
        last: The run's last launch. It knows where the model's and the tokenizer's files have moved.
        reads_data: Whether the factories of its sources will be called, and so need their environment variables.

    Raises:
        DataError: If such a variable isn't set.
    """
    config = _config_of(launch, with_environment(launch.settings, "data" if reads_data else None))
    moved = _config_of(last, last.settings)
    keys = {change.key for change in changes_between(launch.settings, last.settings)}
    if launch.working_directory != last.working_directory or keys & {"model.name", "model.adapter", "data.tokenizer"}:
        config.model.name = moved.model.name
        config.model.adapter = moved.model.adapter
        config.data.tokenizer = moved.data.tokenizer
    return Job(config, chat_template=launch.chat_template, corpus_defaults=launch.corpus_defaults, resumes=True)


def _config_of(launch: Launch, settings: Settings) -> Config:
    config = config_from(settings)
    origin = Path(launch.working_directory or ".").absolute()
    for spec in config.corpora.values():
        spec.path = [_resolved(given, origin) for given in spec.paths]
    config.model.name = _resolved(config.model.name, origin)
    config.model.adapter = _resolved(config.model.adapter, origin)
    config.data.tokenizer = _resolved(config.data.tokenizer, origin)
    config.data.cache_dir = _resolved(config.data.cache_dir, origin)
    return config


def _resolved(given: str | None, origin: Path) -> str | None:
    """Make a path absolute if it matches something under `origin`. Anything else may be a hub name, and is kept."""
    if not given:
        return given
    literal = glob.escape(given)
    token_file_prefix = f"{literal}.idx"
    for pattern in (literal, token_file_prefix, given):
        if any(glob.iglob(pattern, root_dir=origin, recursive=True)):
            return str(origin / given)
    return given
