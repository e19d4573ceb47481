"""`prepare`: filling the cache with a config's data, and saying what came of each corpus."""

from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType
from rich.padding import Padding

from ..errors import DataError
from ..log import log
from ..storage.store import StorageError
from ..train.config.loading import load_config
from ..train.config.schema import Config
from ..train.job.job import Job
from ..train.run.folder import RunFolder
from .output import Report, plain, table
from .passages import LEGEND, text_of
from .summaries import HEADINGS, summarise


def prepare(path: str, overrides: Sequence[str], read_all: bool = False) -> Report:
    """Tokenize and pack the data of the config at `path`, so that a job can start at once."""
    config = load_config(path, overrides)
    if not config.corpora:
        nothing = plain("There is nothing to prepare: all of the config's data comes from factories.")
        return Report({"sources": {}, "evaluation_sets": {}}, [nothing])
    return summarise_corpora(job_to_launch(config), read_all, with_examples=False)


def job_to_launch(config: Config) -> Job:
    """Return the job that a launch with this config would run, with the defaults of any run that it would resume."""
    # A host that prepares data for others may lack their driver or their credentials.
    unread = "output_dir can't be read from here, so the data is taken as for a new run: %s"
    try:
        folder = RunFolder(config.output_dir)
    except DataError as error:
        log.warning(unread, error)
        return Job(config)
    try:
        return folder.job_for(config)
    except (StorageError, OSError) as error:
        log.warning(unread, error)
        return Job(config)


def summarise_corpora(job: Job, read_all: bool, with_examples: bool) -> Report:
    """Return each corpus's size, and what is trained on, cut and dropped; `with_examples`, a row too."""
    summaries = summarise(job, read_all)
    facts: dict[str, Any] = {"sources": {}, "evaluation_sets": {}}
    title = f"Rows of {job.config.data.sequence_length} tokens"
    display: list[RenderableType] = []
    if summaries:
        display.append(table(title, HEADINGS, [summary.cells() for summary in summaries]))
    if with_examples:
        facts["examples"] = {"sources": {}, "evaluation_sets": {}}
    for summary in summaries:
        group = "evaluation_sets" if summary.use is None else "sources"
        facts[group][summary.name] = summary.facts()
        display += summary.in_words()
        if with_examples:
            text = text_of(summary.example, job.tokenizer)
            facts["examples"][group][summary.name] = text.facts()
            display += [plain(f"  One of its rows. {LEGEND}"), Padding.indent(text.marked(full=False), 4)]
        display.append(plain(""))
    return Report(facts, display)
