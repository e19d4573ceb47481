"""The command that a launcher starts on every rank."""

import argparse
import gc
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from ..corpus import Corpus, CorpusSpec
from ..corpus.notices import corpus_messages_once
from ..distributed.init.joining import find_launch, join_ranks
from ..distributed.job import connected, on_every_rank, on_rank_zero
from ..errors import DataError
from ..log import log
from .config.checks import accumulation_steps, check_drivers
from .config.errors import report_error
from .config.loading import load_config
from .config.references import complete_python_path
from .config.schema import Config
from .console import keep_output_plain, without_layer_list
from .engine import build_engine, engine_settings
from .generation import tokenized_prompts
from .job.job import Job
from .job.tuning import check_tuning
from .job.user_code import without_traceback
from .run.folder import RunFolder
from .run.starting_point import find_starting_point
from .trainer import train

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as a YAML file and its `key=value` overrides say. `arguments` are by default the command line's.

    Returns the exit code: 0 if the run finished or stopped when told to, 1 for a problem in the data or the run, and 2
    for a wrong config. With `--detailed-exit-codes`, rank 0 of a run that has stopped returns 80 for the stop file, 81
    for a signal, and 82 for the time limit.
    """
    parser = argparse.ArgumentParser(
        "ds_pipeline_data.train", description="Train a model on a pipeline, and resume it from its output_dir."
    )
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument(
        "--detailed-exit-codes",
        action="store_true",
        help="after an early stop, exit with 80 for stop.file, 81 for a signal, 82 for stop.after_minutes",
    )
    # DeepSpeed's launcher passes this. The environment has it too.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parsed = parser.parse_intermixed_args(arguments)
    keep_output_plain()
    try:
        with corpus_messages_once():
            config = load_config(parsed.config, parsed.overrides)
            complete_python_path(config, parsed.config)
            stop_code = run(config)
    except DataError as error:
        is_later_rank = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
        return report_error(without_traceback(error) if is_later_rank else error)
    if parsed.detailed_exit_codes:
        # The run is saved. A launcher answers rank 0's code with SIGTERM, and would report a rank that died of it.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if torch.distributed.is_initialized():
        # Rank 0 holds the others' rendezvous, and writes last.
        torch.distributed.barrier()
    # Rank 0 alone, so that no other rank's exit makes the launcher cut its last writes short.
    if parsed.detailed_exit_codes and stop_code and torch.distributed.get_rank() == 0:
        return stop_code
    return 0


def run(config: Config) -> int:
    """Do this rank's part of a run, from claiming its folder to the last checkpoint. Returns what `train` does."""
    # Before the ranks meet, so that a wrong config is refused at once.
    micro_batches = accumulation_steps(config, find_launch().world_size)
    check_drivers(config)
    folder = RunFolder(config.output_dir)
    with ExitStack() as stack:
        stack.callback(folder.release)
        with _collecting_seldom(), without_layer_list():
            rank = join_ranks().rank
            stack.enter_context(connected())
            job = _prepare(config, folder, rank)
            settings = engine_settings(job, micro_batches)
            engine = build_engine(job, on_every_rank(lambda: folder.redirect_monitors(settings)))
        return train(job, engine, folder)


def _prepare(config: Config, folder: RunFolder, rank: int) -> Job:
    """Claim the folder, and get the code and the data ready."""
    on_rank_zero(folder.claim)
    on_every_rank(lambda: folder.check_usable(rank))
    job = on_every_rank(lambda: folder.job_for(config))
    # Only for its errors, which would otherwise wait until the data is prepared and the model built.
    on_rank_zero(lambda: find_starting_point(job))
    on_every_rank(job.import_code)
    # Hosts with caches of their own finish at different times, and the engine's collectives would time out.
    on_every_rank(lambda: {**job.corpora, **job.evaluation_corpora}, "preparing the data")
    on_rank_zero(lambda: _log_corpora(job))
    if config.eval.generate.prompts:
        # Only for its errors, which would otherwise wait until the model is built.
        on_rank_zero(lambda: tokenized_prompts(job, job.model))
    if config.model.freeze and config.model.factory is None:
        # Only for its errors, which would otherwise wait until the model is built, or never come.
        on_rank_zero(lambda: check_tuning(job, job.model))
    return job


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Collect garbage seldom. Imports make a million objects that stay, and searching them takes a tenth of a start."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _log_corpora(job: Job) -> None:
    """Log each corpus's shape and size. A corpus itself logs what it drops."""
    given = job.config.data.sources
    if any(spec.packing != given[name].packing for name, spec in job.source_specs.items()) and job.why_unpacked:
        advice = "" if job.config.data.regroup else " With data.regroup=true, less of a step is padding."
        log.info("Each row holds one example, since with this model %s.%s", job.why_unpacked, advice)
    for name, spec in job.source_specs.items():
        _log_corpus(job, name, spec, job.corpora.get(name))
    for name, spec in job.evaluation_specs.items():
        _log_corpus(job, name, spec, job.evaluation_corpora.get(name))


def _log_corpus(job: Job, name: str, spec: CorpusSpec, corpus: Corpus | None) -> None:
    """Log one corpus's shape and size. `corpus` is None for a stream."""
    taken_as = f"{name} is taken as {job.record_kind(spec).in_words}"
    if corpus is None:
        log.info("%s, and streamed.", taken_as)
        return
    counts = corpus.counts
    report = corpus.report
    amount = f"{counts['tokens']:,} tokens in {counts['rows']:,} {'pairs' if spec.is_paired else 'rows'}"
    if report.trained_tokens is not None:
        amount += f", with the loss on {report.trained_tokens:,}"
    if report.blank.count:
        amount += f"; {report.blank.count:,} blank records are left out"
    log.info("%s: %s.", taken_as, amount)
    if counts["truncated"]:
        log.warning(
            "%d of the %d examples in %s are cut to data.sequence_length, %d%s",
            *(counts["truncated"], counts["documents"], name, job.config.data.sequence_length, report.cut.where),
        )
