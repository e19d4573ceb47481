"""Checkpoints in a bucket, on the real engine and a real S3 server."""

import os
import random
import re
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from chaos import leftovers
from harness import launch
from toys import FIELDS, Block, Rows, error_of, losses, make_engine, rank, train

import ds_pipeline_data as dpd
from ds_pipeline_data.storage import remote
from ds_pipeline_data.storage.locations import open_store


def build(stages):
    per_step = 4 * stages // torch.distributed.get_world_size()
    layers = [Block(index) for index in range(6)]
    engine = make_engine(stages, 2, per_step, layers=layers, config={"zero_optimization": {"stage": 1}})
    return engine, dpd.wrap(Rows(50, noisy=True), engine, **FIELDS, seed=0)


def give_up_soon():
    os.environ["AWS_MAX_ATTEMPTS"] = "1"
    remote._FIRST_PAUSE_SECONDS = 0.001


def keep_to_itself(scratch):
    """As on a host of its own, this rank has no working or temporary folder in common with another."""
    folder = tempfile.mkdtemp(dir=scratch)
    os.chdir(folder)
    tempfile.tempdir = os.environ["TMPDIR"] = folder


def tags(url):
    return [checkpoint.tag for checkpoint in dpd.list_checkpoints(url)]


def saved_as_2x2(url, scratch):
    keep_to_itself(scratch)
    engine, data = build(2)
    with data:
        train(engine, data, max_steps=3)
        data.save_checkpoint(url, wait=False)
        return losses(train(engine, data, max_steps=7))


def resumed_as_3x1(url, scratch):
    keep_to_itself(scratch)
    engine, data = build(3)
    fetched = []
    client = open_store(url)._fs.s3
    client.meta.events.register("provide-client-params.s3.GetObject", lambda params, **_: fetched.append(params["Key"]))
    with data:
        data.load_checkpoint(url)
        return losses(train(engine, data, max_steps=7)), fetched


def test_2x2_goes_on_as_3x1_and_each_rank_downloads_only_what_it_needs(bucket, tmp_path):
    url = f"{bucket}/run"
    expected = launch(4, saved_as_2x2, url, tmp_path).results[0]
    results = launch(3, resumed_as_3x1, url, tmp_path).results
    assert len(expected) == 4
    # Of 6 layers, the old stages had 3 each and the new have 2, so only the middle one needs both.
    for stage, old_stages in enumerate([{0}, {0, 1}, {1}]):
        found, fetched = results[stage]
        assert found == pytest.approx(expected, rel=1e-5)
        tensors = [name for name in fetched if name.endswith(".pt")]
        assert len(tensors) == len(set(tensors)), "nothing is downloaded twice"
        assert {int(n) for name in tensors for n in re.findall(r"layer_(\d+)", name)} == {2 * stage, 2 * stage + 1}
        assert {int(n) for name in tensors for n in re.findall(r"mp_rank_(\d+)_optim", name)} == old_stages
    assert not [path for path in tmp_path.rglob("*") if path.is_file()], "no download is left"


def saved_often(bucket):
    engine, data = build(2)
    with data:
        for step in range(1, 5):
            train(engine, data, max_steps=step)
            data.save_checkpoint(f"{bucket}/kept", keep=2, wait=step % 2 == 0)
            if step > 2:
                data.save_checkpoint(f"{bucket}/tagged", tag="best", client_state={"at": step}, wait=step % 2 == 1)
        expected = losses(train(engine, data, max_steps=6))
    engine, data = build(2)
    with data:
        data.load_checkpoint(f"{bucket}/tagged", tag="best")
        return expected, losses(train(engine, data, max_steps=6))


def test_keep_deletes_the_oldest_and_a_tag_is_replaced(bucket):
    for expected, found in launch(2, saved_often, bucket).results:
        assert found == expected
    assert tags(f"{bucket}/kept") == ["global_step3", "global_step4"]
    assert leftovers(f"{bucket}/kept") == []
    (best,) = dpd.list_checkpoints(f"{bucket}/tagged")
    assert (best.path, best.step, best.verify()) == (f"{bucket}/tagged/best", 4, None)
    assert open_store(f"{bucket}/tagged").folders() == ["best"]
    assert set(open_store(best.path).sizes()) == {*best.manifest["files"], "ds_pipeline_data/manifest.json"}


def loaded_after_damage(url):
    engine, data = build(2)
    with data:
        for step in (1, 2):
            expected = losses(train(engine, data, max_steps=step))
            data.save_checkpoint(url)
    newest, chance, found = open_store(f"{url}/global_step2"), random.Random(0), {}
    names = sorted(newest.sizes())
    for kind in ("layer_05", "01_optim_states", "state.json", "manifest.json"):
        name = next(name for name in names if kind in name)
        if rank() == 0:
            sound = newest.read(name)
            changed = bytearray(sound)
            changed[chance.randrange(len(sound))] ^= 1
            newest.replace(name, bytes(changed))
            assert dpd.Checkpoint.at(newest.location).verify()
        torch.distributed.barrier()
        engine, data = build(2)
        with data:
            data.load_checkpoint(url)
            found[name] = losses(train(engine, data, max_steps=2))
        if rank() == 0:
            newest.replace(name, sound)
    return expected, found


def test_a_changed_byte_in_an_object_falls_back_loudly(bucket):
    job = launch(2, loaded_after_damage, f"{bucket}/run")
    for expected, found in job.results:
        assert list(found.values()) == [expected] * 4
    assert job.log.count("Falling back to the newest complete one, global_step1") >= 4


def ask(signals, wish):
    """On a rank: have the test do something to its server, and wait until it has."""
    (signals / wish).touch()
    while not (signals / f"{wish}.done").exists():
        time.sleep(0.01)


def launch_with_outages(server, signals, function, *arguments):
    """Two ranks, which may `ask` for "kill" and "start", each with a suffix of their choice."""
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(launch, 2, function, signals, *arguments)
        while not job.done():
            for wish in signals.iterdir():
                done = signals / f"{wish.name}.done"
                if wish.suffix != ".done" and not done.exists():
                    getattr(server, wish.name.partition("-")[0])()
                    done.touch()
            time.sleep(0.01)
    return job.result()


def saved_through_an_outage(signals, url, wait):
    give_up_soon()
    engine, data = build(2)
    write, is_armed = remote.RemoteStore.write, threading.Event()

    def write_then_kill(store, name, content):
        write(store, name, content)
        if is_armed.is_set() and rank() == 1:
            is_armed.clear()
            ask(signals, "kill")

    def save_and_take_steps():
        data.save_checkpoint(url, keep=2, wait=wait)
        for _ in data.steps(max_steps=5000):
            engine.train_batch(data_iter=data)

    remote.RemoteStore.write = write_then_kill
    with data:
        train(engine, data, max_steps=1)
        data.save_checkpoint(url, keep=2)
        train(engine, data, max_steps=2)
        is_armed.set()
        error = error_of(save_and_take_steps)
        failed_at = engine.global_steps
        later = train(engine, data, max_steps=failed_at + 2)
        ask(signals, "start")
        after_the_outage = [(each.tag, each.verify()) for each in dpd.list_checkpoints(url)]
        unfinished = open_store(f"{url}/global_step2").sizes()
        torch.distributed.barrier()
        data.save_checkpoint(url, keep=2, wait=wait)
    return error, failed_at, [each["step"].number for each in later], after_the_outage, bool(unfinished)


@pytest.mark.parametrize("wait", [False, True], ids=["in the background", "waiting"])
def test_a_server_killed_in_mid_save_costs_only_that_save(server, bucket, tmp_path, wait):
    url = f"{bucket}/run"
    job = launch_with_outages(server, tmp_path, saved_through_an_outage, url, wait)
    step = job.results[0][1]
    for error, *rest in job.results:
        assert re.match(rf"SaveError: .*{url}/global_step2", error, re.DOTALL)
        assert rest == [step, [step + 1, step + 2], [("global_step1", None)], True]
    assert tags(url) == ["global_step1", f"global_step{step + 2}"]
    assert dpd.find_checkpoint(url, verify=True).step == step + 2
    assert leftovers(url) == []
    assert server.secret not in job.log + repr(job.results)


def loaded_through_outages(signals, url):
    give_up_soon()
    engine, data = build(2)
    with data:
        for step in (1, 2):
            train(engine, data, max_steps=step)
            data.save_checkpoint(url)
    engine, data = build(2)
    stream, errors = remote.RemoteStore.stream, {}
    before = [parameter.clone() for parameter in engine.module.parameters()]

    def stream_in_an_outage(store, name, take):
        """The server is back in time to serve the older checkpoint, should anything try to fall back on it."""
        if rank() == 0 or not name.endswith(".pt"):
            return stream(store, name, take)
        remote.RemoteStore.stream = stream
        ask(signals, "kill-2")
        try:
            return stream(store, name, take)
        finally:
            ask(signals, "start-2")

    with data:
        errors["missing bucket"] = error_of(data.load_checkpoint, "s3://missing-bucket/run", missing_ok=True)
        torch.distributed.barrier()
        ask(signals, "kill-1")
        errors["from the start"] = error_of(data.load_checkpoint, url, missing_ok=True)
        torch.distributed.barrier()
        ask(signals, "start-1")
        remote.RemoteStore.stream = stream_in_an_outage
        errors["in mid-load"] = error_of(data.load_checkpoint, url, missing_ok=True)
        is_unchanged = engine.global_steps == 0 and all(map(torch.equal, before, engine.module.parameters()))
        data.load_checkpoint(url, missing_ok=True)
    return errors, is_unchanged, engine.global_steps


def test_storage_that_is_out_of_reach_is_never_a_fresh_start_or_a_fallback(server, bucket, tmp_path):
    job = launch_with_outages(server, tmp_path, loaded_through_outages, f"{bucket}/run")
    for errors, is_unchanged, step in job.results:
        assert "its bucket doesn't exist" in errors["missing bucket"]
        assert "could not be read" in errors["from the start"]
        assert "could not be read" in errors["in mid-load"]
        assert (is_unchanged, step) == (True, 2)
    assert "Falling back" not in job.log
