"""The command that a launcher starts on every rank."""

import argparse
from collections.abc import Sequence

import torch

from ..corpus import Corpus
from ..errors import DataError
from ..launch import find_launch, join_ranks, on_every_rank, on_rank_zero
from ..log import log
from .config import load_config, report_error
from .engine import build_engine, engine_settings
from .job import Job
from .loop import train
from .run_folder import RunFolder
from .schema import Config
from .validation import accumulation_steps, check_drivers


def main(arguments: Sequence[str] | None = None) -> int:
    """Train as a YAML file and its `key=value` overrides say. `arguments` are by default the command line's.

    Returns the exit code: 0 if the run finished or stopped when told to, 1 for a problem in the data or the run, and 2
    for a wrong config.
    """
    parser = argparse.ArgumentParser(
        "ds_pipeline_data.train", description="Train a language model on a pipeline, and resume it from its output_dir."
    )
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    # DeepSpeed's launcher passes this. The environment has it too.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parsed = parser.parse_intermixed_args(arguments)
    try:
        run(load_config(parsed.config, parsed.overrides))
    except DataError as error:
        return report_error(error)
    if torch.distributed.is_initialized():
        # Rank 0 holds the others' rendezvous, and writes last.
        torch.distributed.barrier()
    return 0


def run(config: Config) -> None:
    """This rank's part of a run, from claiming its folder to the last checkpoint."""
    # Before the ranks meet, so that a wrong config is refused at once.
    micro_batches = accumulation_steps(config, find_launch().world_size)
    check_drivers(config)
    job = Job(config)
    folder = RunFolder(config.output_dir)
    rank = join_ranks().rank
    try:
        on_rank_zero(folder.claim)
        on_every_rank(lambda: folder.check_usable(rank))
        on_every_rank(lambda: folder.continue_rows(config))
        # Hosts with caches of their own finish at different times, and the engine's collectives would time out.
        corpora = on_every_rank(lambda: {**job.corpora, **job.evaluation_corpora}, "preparing the data")
        if rank == 0:
            _warn_of_truncation(corpora, config.data.sequence_length)
        engine = build_engine(job, engine_settings(job, micro_batches))
        train(job, engine, folder)
    finally:
        folder.release()


def _warn_of_truncation(corpora: dict[str, Corpus], length: int) -> None:
    for name, corpus in corpora.items():
        truncated = corpus.counts["truncated"]
        if truncated:
            total = corpus.counts["documents"]
            log.warning(
                "%d of the %d examples in %s are cut to data.sequence_length, %d%s",
                *(truncated, total, name, length, corpus.report.cut.where),
            )
