"""One writer at a time, where the other writer is on another host and only its file can be seen."""

import json
import os
import threading
import time

import pytest

from ds_pipeline_data.storage import lease
from ds_pipeline_data.storage.lease import LEASE_FILE, FolderInUseError, Lease
from ds_pipeline_data.storage.locations import open_store

ELSEWHERE = json.dumps({"host": "node7", "pid": 1, "machine": "another", "started": "1", "token": "t"}).encode()


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 1.0)
    monkeypatch.setattr(lease, "_TOUCH_SECONDS", 0.05)
    return open_store(tmp_path)


def test_a_writer_that_keeps_touching_its_file_is_named(store):
    store.create(LEASE_FILE, ELSEWHERE)
    done = threading.Event()

    def keep_touching():
        while not done.wait(0.05):
            store.touch(LEASE_FILE, ELSEWHERE)

    threading.Thread(target=keep_touching, daemon=True).start()
    with pytest.raises(FolderInUseError, match="process 1 on node7"):
        Lease.acquire(store, grace_seconds=0)
    done.set()
    assert store.read(LEASE_FILE) == ELSEWHERE


@pytest.mark.parametrize("left", [ELSEWHERE, b"", ELSEWHERE[:20]])
def test_the_file_of_one_that_has_stopped_expires(store, left):
    store.create(LEASE_FILE, left)
    held = Lease.acquire(store, grace_seconds=0)
    held.confirm()
    held.release()
    assert store.sizes() == {}


def test_our_own_file_is_touched_until_the_last_holder_lets_go(store):
    one, other = Lease.acquire(store), Lease.acquire(open_store(store.location / "below" / ".."))
    one.release()
    stamp, deadline = store.stamp(LEASE_FILE), time.monotonic() + 20
    while store.stamp(LEASE_FILE) == stamp:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    other.release()
    assert store.stamp(LEASE_FILE) is None


def test_a_writer_whose_folder_was_taken_while_it_was_frozen_is_told_and_takes_nothing(store):
    held = Lease.acquire(store)
    store.replace(LEASE_FILE, ELSEWHERE)
    with pytest.raises(FolderInUseError, match="node7"):
        held.confirm()
    held.release()
    assert store.read(LEASE_FILE) == ELSEWHERE


def test_a_copy_of_a_live_writers_folder_is_free(store):
    parent = os.getppid()
    writer = {"host": "here", "pid": parent, "machine": lease.this_machine(), "started": lease.start_time(parent)}
    store.create(LEASE_FILE, json.dumps({**writer, "token": "t", "folder": "/the/original"}).encode())
    Lease.acquire(store, grace_seconds=0).release()
    assert store.sizes() == {}
