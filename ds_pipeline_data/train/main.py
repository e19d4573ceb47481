"""The command that a launcher starts on every rank."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

from ..errors import DataError
from ..log import log
from .config import ConfigError, load_config
from .engine import build_engine, engine_settings, join_ranks
from .job import Job
from .loop import train
from .run_folder import RunFolder
from .schema import Config
from .validation import accumulation_steps


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "ds_pipeline_data.train", description="Train a language model on a pipeline, and resume it from its output_dir."
    )
    parser.add_argument("config", help="a YAML file")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    given = parser.parse_intermixed_args(arguments)
    try:
        run(load_config(given.config, given.overrides))
    except DataError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return 2 if isinstance(error, ConfigError) else 1
    if torch.distributed.is_initialized():
        # Rank 0 holds the others' rendezvous, and writes last.
        torch.distributed.barrier()
    return 0


def run(config: Config) -> None:
    micro_batches = accumulation_steps(config, int(os.environ.get("WORLD_SIZE", "1")))
    job, folder, leads = Job(config), RunFolder(config.output_dir), os.environ.get("RANK", "0") == "0"
    if leads:
        folder.claim()
    try:
        # Before the ranks meet, so that however long this takes, none of them is waiting under a timeout.
        for name, corpus in {**job.corpora, **job.evaluation_corpora}.items():
            if leads and (cut := corpus.counts["truncated"]):
                total, length = corpus.counts["documents"], config.data.sequence_length
                log.warning(
                    "%d of the %d examples in %s are cut to data.sequence_length, %d.", cut, total, name, length
                )
        join_ranks()
        train(job, build_engine(job, engine_settings(job, micro_batches)), folder)
    finally:
        folder.release()
