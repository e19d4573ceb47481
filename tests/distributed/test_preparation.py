"""The YAML run's ranks prepare their corpora each at its own pace, and in touch with each other."""

import time
from unittest import mock

from harness import launch
from toys import rank
from yaml_runs import run_here

import ds_pipeline_data as dpd
from ds_pipeline_data.train import main
from ds_pipeline_data.train.job import job


def run_with_rank_1_preparing(folder, name, delay_or_fail):
    """Returns the outcome, and when this rank had its corpus and when it began on the engine."""
    times = {}

    def open_corpus(*arguments, real=job.open_corpus, **options):
        if rank() == 1:
            delay_or_fail()
        corpus = real(*arguments, **options)
        times["prepared"] = time.monotonic()
        return corpus

    def build_engine(*arguments, real=main.build_engine, **options):
        times["building"] = time.monotonic()
        return real(*arguments, **options)

    with mock.patch.object(job, "open_corpus", open_corpus), mock.patch.object(main, "build_engine", build_engine):
        return run_here(folder / name, "train.steps=1", f"data.cache_dir={folder / 'cache'}"), times


def fail():
    raise dpd.DataError("this host's disk is full")


def slow_and_failing(folder):
    slow = run_with_rank_1_preparing(folder, "slow", lambda: time.sleep(2))
    return slow, run_with_rank_1_preparing(folder, "failing", fail)[0]


def test_no_rank_enters_the_engine_before_all_have_their_data_and_all_hear_of_a_failure(tmp_path):
    slow, failing = zip(*launch(2, slow_and_failing, tmp_path).results, strict=True)
    (first, first_times), (second, second_times) = slow
    assert (first.code, second.code, first.steps) == (0, 0, [1])
    assert first_times["building"] > second_times["prepared"]
    for outcome in failing:
        assert outcome.code == 1
        assert "rank 1" in outcome.log
        assert "while preparing the data: this host's disk is full" in outcome.log
