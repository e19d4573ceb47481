"""A checkpoint that an earlier release saved on two stages and two replicas, with ZeRO-1 and shards, still loads."""

import shutil

import pytest
import stored_cases as cases
from harness import launch
from toys import losses

import ds_pipeline_data as dpd

FOLDER = cases.STORED / "format-1" / "checkpoint"
EXPECTED = cases.read_json(FOLDER / "expected.json")


def assert_goes_on(ranks, expected_losses):
    assert cases.steps_as_text(rank["trace"] for rank in ranks) == EXPECTED["steps"][cases.CHECKPOINT_STOP :]
    for rank in ranks:
        assert losses(rank["trace"]) == pytest.approx(expected_losses[cases.CHECKPOINT_STOP :], abs=1e-5)
        assert rank["client_state"] == cases.CLIENT_STATE
        assert rank["warnings"] == []


def test_it_is_found_and_described_without_an_engine():
    with cases.logged_warnings() as warnings:
        checkpoint = dpd.find_checkpoint(FOLDER)
    assert warnings == []
    assert checkpoint.problem() is None
    assert checkpoint.tag == "global_step3"
    assert checkpoint.step == checkpoint.data_state()["step"] == cases.CHECKPOINT_STOP
    assert checkpoint.layout == {"stages": 2, "replicas": 2, "tensor_ranks": 1}


def test_it_is_found_where_a_killed_save_left_it_aside(tmp_path):
    shutil.copytree(FOLDER / "global_step3", tmp_path / ".replaced-global_step3")
    assert dpd.find_checkpoint(tmp_path, "global_step3").step == cases.CHECKPOINT_STOP


def test_on_the_same_layout_it_goes_on_with_the_same_dropout():
    ranks = launch(4, cases.resume_from_checkpoint, FOLDER, stages=2, dropout=0.25, zero=1).results
    assert_goes_on(ranks, EXPECTED["losses"])


def test_on_another_layout_it_goes_on_with_the_same_rows_and_weights():
    """Dropout's random stream doesn't move between layouts, so this compares with a run that turned it off."""
    ranks = launch(3, cases.resume_from_checkpoint, FOLDER, stages=3, dropout=0.0, zero=0).results
    assert_goes_on(ranks, EXPECTED["losses_without_dropout_after_stop"])
