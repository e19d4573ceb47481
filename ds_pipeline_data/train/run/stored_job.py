"""Making a past launch's tokenizer, model and data again, for `show` and `export`."""

import glob
from collections.abc import Sequence
from pathlib import Path

from ...credentials import ENVIRONMENT_REFERENCE
from ...errors import DataError
from ..config.errors import ConfigError
from ..config.loading import parse_override
from ..config.settings import Settings, config_from, with_environment
from ..job.job import Job
from .launches import Launch


def job_of(launch: Launch, last: Launch, *, reads_data: bool, overrides: Sequence[str] = ()) -> Job:
    """Return the job that a launch ran, with paths that hold from any working directory.

    Args:
        launch: The launch.
        last: The run's last launch. It knows where the model's and the tokenizer's files have moved.
        reads_data: Whether the factories of its sources will be called, and so need their environment variables.
        overrides: `key=value` words that take the place of the launch's settings.

    Raises:
        DataError: If such a variable isn't set, or an override is wrong.
    """
    settings = with_environment(launch.settings, "data" if reads_data else None)
    origin = Path(launch.working_directory or ".").absolute()
    for section, group in (("data", "sources"), ("eval", "sets")):
        for spec in settings[section][group].values():
            paths = [spec["path"]] if isinstance(spec["path"], str) else spec["path"]
            spec["path"] = paths and [_resolved(given, origin) for given in paths]
    settings["data"]["cache_dir"] = _resolved(settings["data"]["cache_dir"], origin)
    last_origin = Path(last.working_directory or ".").absolute()
    for section, key in (("model", "name"), ("model", "adapter"), ("data", "tokenizer")):
        settings[section][key] = _resolved(last.settings[section].get(key), last_origin)
    end_token = str(settings["data"].get("end_token"))
    if ENVIRONMENT_REFERENCE in end_token and not any(word.startswith("data.end_token=") for word in overrides):
        raise DataError(f"the run stored data.end_token as {end_token}. Set that variable to the run's end token.")
    try:
        for override in overrides:
            _overlay(settings, parse_override(override))
        config = config_from(settings)
    except DataError as error:
        raise ConfigError(str(error)) from None
    return Job(
        config,
        chat_template=launch.chat_template,
        corpus_defaults=launch.corpus_defaults,
        resumes=True,
        reference_model=launch.reference_model,
    )


def _overlay(settings: Settings, override: Settings) -> None:
    """Merge nested keys into `settings`. OmegaConf would take the `${` in a stored text for a reference."""
    for name, value in override.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            _overlay(settings[name], value)
        else:
            settings[name] = value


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
