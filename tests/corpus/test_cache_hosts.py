"""Hosts that prepare one cache at once, as real processes whose locks and process ids don't reach each other."""

import errno
import fcntl
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
from toy_corpora import corpus, numbered, write_lines

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus.cache import folders as cache
from ds_pipeline_data.corpus.cache import staging

CONTEXT = multiprocessing.get_context("fork")


class Host:
    """A process that runs `work(pause)`. At `pause()` it waits until the test lets it go on.

    With a name it acts as another host, whose locks reach nobody.
    """

    def __init__(self, name, work):
        self.pipe, other_end = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=self.run, args=(name, work, other_end), daemon=True)
        self.process.start()

    @staticmethod
    def run(name, work, pipe):
        def pause():
            pipe.send("paused")
            pipe.recv()

        if name is not None:
            fcntl.flock = lambda *_: None
            staging.this_machine = lambda: name
        try:
            pipe.send(work(pause))
        except dpd.DataError as error:
            pipe.send(str(error))

    def answer(self):
        assert self.pipe.poll(60)
        return self.pipe.recv()

    def finish(self):
        self.pipe.send("go on")
        answer = self.answer()
        self.process.join(60)
        return answer

    def kill(self):
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.join(60)


def prepare(folder, content=b"rows", pause=int):
    """The result and the file of one cached folder, whose builder pauses when the file is half written."""

    def build(writer):
        with writer.create("data") as file:
            file.write(content)
            file.flush()
            pause()
            file.write(content)
        return content.decode()

    built = cache.build_once(folder, "toy", 1, build)
    return built.result, (built.path / "data").read_bytes()


def paused_host(name, folder, content=b"rows"):
    host = Host(name, lambda pause: prepare(folder, content, pause))
    assert host.answer() == "paused"
    return host


def staged(folder):
    return sorted(folder.glob(".*.partial")) + sorted(folder.glob(".*.discarded"))


def age(folder, seconds):
    then = time.time() - seconds
    for path in (folder, *folder.iterdir()):
        os.utime(path, (then, then))


@pytest.mark.parametrize("is_damaged", [False, True])
def test_each_host_stages_apart_and_the_loser_uses_what_the_winner_published(tmp_path, is_damaged):
    if is_damaged:
        prepare(tmp_path)
        next(tmp_path.glob("toy-*/data")).write_bytes(b"rowsrowz")
    slow = paused_host("a", tmp_path, b"slow")
    quick = paused_host("b", tmp_path, b"fast")
    assert sorted((path / "data").read_bytes() for path in staged(tmp_path)) == [b"fast", b"slow"]
    assert quick.finish() == slow.finish() == prepare(tmp_path) == ("fast", b"fastfast")
    assert not staged(tmp_path)


def test_a_loser_whose_host_remembers_that_the_folder_is_missing_waits_for_it(tmp_path, monkeypatch):
    prepare(tmp_path, b"fast")
    (published,) = tmp_path.glob("toy-*")
    stale_answers = [False] * 4
    is_dir = Path.is_dir
    monkeypatch.setattr(
        Path, "is_dir", lambda path: stale_answers.pop() if path == published and stale_answers else is_dir(path)
    )
    assert prepare(tmp_path, b"slow") == ("fast", b"fastfast")
    assert not stale_answers


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_will_do(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    slow = paused_host(None, tmp_path, b"slow")
    assert prepare(tmp_path) == ("rows", b"rowsrows")
    assert len(staged(tmp_path)) == 1
    assert slow.finish() == ("rows", b"rowsrows")


def test_what_a_killed_builder_left_goes_at_once_on_its_host_and_after_a_day_on_another(tmp_path):
    paused_host("elsewhere", tmp_path).kill()
    (foreign,) = staged(tmp_path)
    paused_host(None, tmp_path).kill()
    assert len(staged(tmp_path)) == 2
    assert Host(None, lambda _: prepare(tmp_path)).answer() == ("rows", b"rowsrows")
    assert set(staged(tmp_path)) == {foreign}
    age(foreign, 25 * 3600)
    assert prepare(tmp_path) == ("rows", b"rowsrows")
    assert not staged(tmp_path)


@pytest.mark.parametrize(("host", "hours"), [("elsewhere", 20), (None, 1000)])
def test_a_builder_that_writes_nothing_for_hours_keeps_its_folder(tmp_path, host, hours):
    slow = paused_host(host, tmp_path)
    age(staged(tmp_path)[0], hours * 3600)
    staging.clear_abandoned(tmp_path)
    assert slow.finish() == ("rows", b"rowsrows")


@pytest.mark.parametrize("another_finishes", [False, True])
def test_a_builder_that_was_taken_for_dead_publishes_nothing(tmp_path, another_finishes):
    frozen = paused_host("a", tmp_path, b"slow")
    age(staged(tmp_path)[0], 25 * 3600)
    staging.clear_abandoned(tmp_path)
    if another_finishes:
        assert prepare(tmp_path) == frozen.finish() == ("rows", b"rowsrows")
    else:
        assert "was deleted while it was being written" in frozen.finish()
        assert not list(tmp_path.glob("toy-*"))


def test_a_file_that_lost_its_end_is_not_published(tmp_path):
    def build(writer):
        with writer.create("data") as file:
            file.write(b"rows")
        os.truncate(writer.path / "data", 2)

    with pytest.raises(dpd.DataError, match="has 2 bytes, not 4"):
        cache.build_once(tmp_path, "toy", 1, build)
    assert not list(tmp_path.glob("toy-*"))


def test_four_hosts_prepare_and_mend_a_corpus_at_the_same_moment(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", numbered(200))

    def rows(folder):
        return [row["input_ids"].tolist() for row in corpus(folder, path, 32, packing="best_fit").train]

    def race(pause):
        pause()
        return rows(tmp_path)

    expected = rows(tmp_path / "alone")
    for damaged in ("train.bin", "plan.spans", "manifest.json", "nothing"):
        hosts = [Host(name, race) for name in "abcd"]
        assert [host.answer() for host in hosts] == ["paused"] * 4
        for host in hosts:
            host.pipe.send("go on")
        assert [host.answer() for host in hosts] == [expected] * 4
        assert not list(tmp_path.glob("cache/**/*.partial"))
        for file in tmp_path.glob(f"cache/*/{damaged}"):
            os.truncate(file, 5)
