"""Damage to a checkpoint never loads: the run goes on from a sound one, and says so."""

import json
import logging
import random
import shutil
from pathlib import Path

import pytest
import torch
from harness import ROOT, launch
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import FIELDS, Rows, error_of, losses, make_engine, rank, train

import ds_pipeline_data as dpd

ZERO = {"zero_optimization": {"stage": 1}}


def fresh(stages=2, per_step=2):
    engine = make_engine(stages, 2, per_step, config=ZERO)
    return engine, dpd.wrap(lambda shard: Rows(32, True, 100 * shard.index), engine, **FIELDS, seed=0, shards=2)


def two_saves(folder):
    engine, data = fresh()
    with data:
        for until in (1, 2):
            train(engine, data, max_steps=until)
            data.save_checkpoint(folder, client_state={"at": until})
        return losses(train(engine, data, max_steps=3))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, launch(4, two_saves, folder).results[0]


@pytest.fixture
def folder(saved, tmp_path):
    return Path(shutil.copytree(saved[0], tmp_path / "run"))


def files_of(checkpoint):
    return sorted(path for path in checkpoint.rglob("*") if path.is_file())


def flip(path, place, bits):
    """Doing it again undoes it."""
    data = bytearray(path.read_bytes())
    data[place % len(data)] ^= bits
    path.write_bytes(data)


def loads_with_a_changed_byte(folder, stages, per_step, rounds):
    engine, data = fresh(stages, per_step)
    chance, found = random.Random(stages), []
    for path in files_of(folder / "global_step2") * rounds:
        change = path, chance.randrange(2**30), 1 << chance.randrange(8)
        if rank() == 0:
            flip(*change)
        torch.distributed.barrier()
        found.append(data.load_checkpoint(folder)["at"])
        torch.distributed.barrier()
        if rank() == 0:
            flip(*change)
    return found, losses(train(engine, data, max_steps=3))[-1:]


@pytest.mark.parametrize(("world", "stages", "per_step", "rounds"), [(4, 2, 2, 2), (3, 3, 4, 1)])
def test_a_changed_byte_in_any_file_is_never_loaded(saved, folder, world, stages, per_step, rounds):
    count = len(files_of(folder / "global_step2")) * rounds
    assert count >= 19
    job = launch(world, loads_with_a_changed_byte, folder, stages, per_step, rounds)
    for found, last_loss in job.results:
        assert found == [1] * count
        assert last_loss == pytest.approx(saved[1], abs=1e-6)
    assert job.logs[0].count("Falling back to the newest complete one, global_step1") == count


def test_verify_finds_a_changed_byte_at_any_place(folder):
    files = files_of(folder / "global_step2")

    @settings(max_examples=300)
    @given(st.sampled_from(files), st.integers(0, 2**30), st.integers(1, 255))
    def check(file, place, bits):
        flip(file, place, bits)
        try:
            assert dpd.Checkpoint.at(folder / "global_step2").verify() is not None
        finally:
            flip(file, place, bits)

    check()
    assert dpd.find_checkpoint(folder, verify=True).tag == "global_step2"


def test_so_it_does_at_every_place_of_the_manifest(folder):
    manifest = folder / "global_step2/ds_pipeline_data/manifest.json"
    for place in range(manifest.stat().st_size):
        flip(manifest, place, 1 << place % 8)
        assert dpd.Checkpoint.at(folder / "global_step2").problem() is not None, place
        assert not dpd.Checkpoint.at(folder / "global_step2").is_newer, place
        flip(manifest, place, 1 << place % 8)


def test_a_changed_format_number_is_damage_and_not_a_newer_release(folder):
    manifest = folder / "global_step2/ds_pipeline_data/manifest.json"
    manifest.write_bytes(manifest.read_bytes().replace(b'"format":1', b'"format":3'))
    assert dpd.find_checkpoint(folder).tag == "global_step1"


def test_a_manifest_that_an_editor_has_saved_is_still_sound(folder):
    manifest = folder / "global_step2/ds_pipeline_data/manifest.json"
    manifest.write_bytes(b"\xef\xbb\xbf" + manifest.read_bytes() + b"\r\n\r\n")
    assert dpd.find_checkpoint(folder, verify=True).tag == "global_step2"


def refused(folder):
    engine, data = fresh()
    before = [parameter.clone() for parameter in engine.module.parameters()]
    errors = error_of(data.load_checkpoint, folder, tag="global_step2"), error_of(data.load_checkpoint, folder)
    is_untouched = all(map(torch.equal, before, engine.module.parameters())) and not engine.optimizer.optimizer.state
    return errors, is_untouched, data.state_dict()["step"]


def test_with_a_tag_or_no_sound_checkpoint_every_rank_refuses_and_nothing_changes(folder):
    for tag in ("global_step1", "global_step2"):
        flip(folder / tag / "zero_pp_rank_1_mp_rank_01_optim_states.pt", 2000, 1)
    for (tagged, latest), is_untouched, step in launch(4, refused, folder).results:
        assert "zero_pp_rank_1_mp_rank_01_optim_states.pt doesn't have the checksum" in tagged
        assert "no other is complete" in latest
        assert (is_untouched, step) == (True, 0)


def loads_without_checksums(folder):
    engine = make_engine(2)
    dpd.wrap(Rows(30, noisy=True), engine, **FIELDS).load_checkpoint(folder)
    return engine.global_steps


def test_a_zeroed_file_in_a_checkpoint_without_checksums_leads_to_an_older_one(tmp_path):
    for tag, name in [("a", "layer_02-model_states.pt"), ("b", "ds_pipeline_data/state.json"), ("c", None)]:
        copy = Path(shutil.copytree(ROOT / "tests/stored/checkpoint-1/global_step2", tmp_path / tag))
        manifest = copy / "ds_pipeline_data/manifest.json"
        manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "sequence": "cba".index(tag) + 1}))
        if name:
            (copy / name).write_bytes(bytes((copy / name).stat().st_size))
    (tmp_path / "latest").write_text("a")
    job = launch(2, loads_without_checksums, tmp_path)
    assert job.results == [2, 2]
    assert f"Loaded {tmp_path / 'c'}" in job.logs[0]
    assert "state.json can't be read" in dpd.Checkpoint.at(tmp_path / "b").problem()


@pytest.mark.parametrize("target", ["global_step1", "../elsewhere"])
def test_latest_may_be_a_link_to_a_folder(folder, target, caplog):
    shutil.copytree(folder / "global_step1", folder.parent / "elsewhere")
    (folder / "latest").unlink()
    (folder / "latest").symlink_to(target)
    assert dpd.find_checkpoint(folder).step == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
