"""The doctor on real ranks: it passes a sound setup, and names each fault without hiding the other checks."""

import ctypes
import json
import os
import resource
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import local_ranks
import psutil
import pytest
import torch
from harness import ROOT

import ds_pipeline_data as dpd
from ds_pipeline_data.doctor import runner, timeouts, tiny_model, training, transfers, versions
from ds_pipeline_data.doctor.main import main
from ds_pipeline_data.engines import adapter
from ds_pipeline_data.storage.lease import Lease
from ds_pipeline_data.storage.locations import open_store

CHECKS = "launch versions folder gloo devices backend training timeouts transfers resume bf16".split()
CHECKS += ["zero_bubble", "cleanup"]
ENGINE_CHECKS = CHECKS[6:12]
# Only a hang should take this long, however busy the machine.
PATIENCE = 120


def _rank(rank, environment, folder, arguments, before):
    os.setsid()
    os.chdir(folder)
    for descriptor, suffix in ((1, "out"), (2, "err")):
        os.dup2(os.open(f"{rank}.{suffix}", os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.update(environment, DS_ACCELERATOR="cpu")
    before(rank)
    sys.exit(main(arguments))


class Doctor:
    """Starts ranks as a launcher does that only sets torch's variables; or with `world=None`, one without any."""

    def __init__(self, folder, world, *arguments, before=int, only=None, timeout=PATIENCE):
        self.folder = folder
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        arguments = ["--json", f"--json-file={folder / 'report.json'}", f"--timeout={timeout}", *map(str, arguments)]
        self.ranks = []
        for rank in only or range(world or 1):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1"}
            environment = {name: str(value) for name, value in {**place, "MASTER_PORT": port}.items() if world}
            self.ranks.append(
                local_ranks.context.Process(target=_rank, args=(rank, environment, folder, arguments, before))
            )
            self.ranks[-1].start()

    def exit_codes(self):
        deadline = time.monotonic() + 5 * PATIENCE
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        codes = [rank.exitcode for rank in self.ranks]
        for rank in self.ranks:
            rank.kill()
        return codes

    def finish(self, code):
        """Each check by its name. The standard output must be the JSON and nothing else."""
        assert self.exit_codes() == [code] * len(self.ranks), self.text()
        self.report = json.loads("".join(path.read_text() for path in self.folder.glob("*.out")))
        assert self.report == json.loads((self.folder / "report.json").read_text())
        assert self.report["passed"] == (code == 0)
        assert [check["name"] for check in self.report["checks"]] == CHECKS
        assert all(bool(check["remedy"]) == (check["status"] == "fail") for check in self.report["checks"])
        return {check["name"]: check for check in self.report["checks"]}

    def not_passed(self):
        return {check["name"]: check["status"] for check in self.report["checks"] if check["status"] != "pass"}

    def text(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.err")))


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.name != ".writer"]
    return {path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in paths}


def test_it_passes_on_two_stages_and_two_replicas_beside_a_live_run(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format-1/checkpoint", tmp_path / "run")
    before = files_in(run)
    lease = Lease.acquire(open_store(run))
    doctor = Doctor(tmp_path, 4, "--local_rank=0", run)
    seen_by_the_run = set()
    while doctor.ranks[0].is_alive():
        seen_by_the_run.update(checkpoint.tag for checkpoint in dpd.list_checkpoints(run))
        doctor.ranks[0].join(0.3)
    doctor.finish(0)
    lease.confirm()
    lease.release()
    assert doctor.not_passed() == {}
    assert files_in(run) == before
    assert seen_by_the_run == {"global_step3"}
    setup = doctor.report["setup"]
    assert [setup[key] for key in ("stages", "replicas", "accelerator", "backend")] == [2, 2, "cpu", "gloo"]
    for words in ("Ran on cpu", "Not checked: anything on a GPU", "Not checked: pinned memory", "PASSED"):
        assert words in doctor.text()
    assert not doctor.report["is_single_rank"]


def test_a_pass_on_one_rank_is_no_plain_pass(tmp_path):
    # As `deepspeed` starts it on a host with one device when it doesn't find the hostfile.
    doctor = Doctor(tmp_path, 1, "run")
    doctor.finish(0)
    assert doctor.text().splitlines()[-1].startswith("ONLY ONE RANK RAN, and it passed")
    assert "hostfile" in doctor.text()
    assert "PASSED" not in doctor.text()
    assert doctor.report["is_single_rank"]


def in_a_folder_of_its_own(rank):
    os.mkdir(f"host-{rank}")
    os.chdir(f"host-{rank}")


def badly_set_up(rank):
    in_a_folder_of_its_own(rank)
    if rank == 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
        metadata = Path("../old/deepspeed-0.18.2.dist-info/METADATA").resolve()
        metadata.parent.mkdir(parents=True)
        metadata.write_text("Metadata-Version: 2.1\nName: deepspeed\nVersion: 0.18.2\n")
        sys.path.insert(0, str(metadata.parents[1]))


def test_one_run_names_an_old_deepspeed_a_folder_that_is_not_shared_and_a_wrong_interface(tmp_path):
    doctor = Doctor(tmp_path, 2, "runs/a", before=badly_set_up)
    checks = doctor.finish(1)
    failed = dict.fromkeys(["versions", "folder", "gloo"], "fail")
    assert doctor.not_passed() == failed | dict.fromkeys(["backend", *ENGINE_CHECKS], "blocked")
    rank_1 = f"rank 1 on {socket.gethostname()}"
    assert f"{rank_1}: deepspeed 0.18.2 is too old" in checks["versions"]["detail"]
    assert 'pip install "deepspeed' in checks["versions"]["remedy"]
    assert "runs/a isn't shared" in checks["folder"]["detail"]
    assert checks["folder"]["detail"].splitlines()[1:] == [f"For {rank_1} it is {tmp_path}/host-1/runs/a."]
    assert f"{rank_1}: there is no interface 'nosuch0'" in checks["gloo"]["detail"]
    assert "rank 0 is reached through lo" in checks["gloo"]["detail"]
    assert "Set GLOO_SOCKET_IFNAME" in checks["gloo"]["remedy"]
    assert list(tmp_path.glob("host-*/*")) == []


def with_faults_in_training(rank):
    """Gradients of the wrong size, and labels of which a part is stale."""
    in_a_folder_of_its_own(rank)
    engine_for = tiny_model.engine_for
    take = transfers._DeviceTap.__next__

    def clipping(*arguments):
        *others, settings = arguments
        return engine_for(*others, settings or {"gradient_clipping": 0.01})

    def stale(tap):
        inputs, labels = take(tap)
        if labels is not None:
            labels[0, -1] += 1
        return inputs, labels

    tiny_model.engine_for = clipping
    transfers._DeviceTap.__next__ = stale


def test_wrong_numbers_are_named_and_the_later_checks_still_run(tmp_path):
    doctor = Doctor(tmp_path, 2, "run", before=with_faults_in_training)
    checks = doctor.finish(1)
    failed = dict.fromkeys(["folder", "training", "transfers"], "fail")
    assert doctor.not_passed() == {**failed, "resume": "blocked"}
    assert "Plain torch gives" in checks["training"]["detail"]
    assert "the labels on the device aren't the loader's" in checks["transfers"]["detail"]
    assert "resumes" not in checks["bf16"]["detail"]


def crash_on_rank_1():
    if torch.distributed.get_rank() == 1:
        print("the watchdog has fired", file=sys.stderr, flush=True)
        os.abort()
    torch.distributed.barrier()


def crashing(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    timeouts.outwait_a_timeout = crash_on_rank_1


def test_a_crash_is_named_by_its_rank_and_by_rank_0_which_cleans_up(tmp_path):
    doctor = Doctor(tmp_path, 2, "run", before=crashing, timeout=20)
    assert doctor.exit_codes() == [1, -signal.SIGABRT], doctor.text()
    for words in ("the watchdog has fired", "in _check_timeouts", "in crash_on_rank_1"):
        assert words in (tmp_path / "1.err").read_text()
    report = json.loads((tmp_path / "report.json").read_text())
    (failed,) = [check for check in report["checks"] if check["status"] == "fail"]
    assert (report["passed"], failed["name"]) == (False, "timeouts")
    assert failed["detail"] == f"rank 1 on {socket.gethostname()} stopped answering."
    assert not (tmp_path / "run").exists()


def raise_on_rank_1():
    if torch.distributed.get_rank() == 1:
        raise MemoryError("the device is full")
    torch.distributed.barrier()


def leaving_rank_0_waiting(_):
    training.train_in_fp32 = raise_on_rank_1


def test_an_error_that_leaves_another_rank_waiting_is_named_long_before_the_deadline(tmp_path):
    doctor = Doctor(tmp_path, 2, "run", before=leaving_rank_0_waiting)
    checks = doctor.finish(1)
    assert doctor.not_passed() == {"training": "fail"} | dict.fromkeys(ENGINE_CHECKS[1:], "blocked")
    assert checks["training"]["detail"] == f"rank 1 on {socket.gethostname()}: MemoryError: the device is full"
    assert checks["training"]["seconds"] < PATIENCE
    assert not (tmp_path / "run").exists()


def raise_on_rank_1_inside_wrap():
    engine = tiny_model.make_engine(tiny_model.Recipe(tiny_model.sgd))
    with dpd.wrap(tiny_model.make_loader(), engine, heartbeat=False) as data:
        if torch.distributed.get_rank() == 1:
            raise MemoryError("the device is full")
        data.state_dict()


def closing_on_rank_0(_):
    training.train_in_fp32 = raise_on_rank_1_inside_wrap
    timeouts.outwait_a_timeout = lambda: 3600.0


def test_an_error_is_named_and_not_the_lost_contact_that_it_causes(tmp_path):
    checks = Doctor(tmp_path, 2, "run", before=closing_on_rank_0).finish(1)
    assert checks["training"]["detail"] == f"rank 1 on {socket.gethostname()}: MemoryError: the device is full"


def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(10 * PATIENCE)


def freezing_python(_):
    versions.installed_versions = hang_with_the_gil
    runner.MARGIN_SECONDS = 1


def test_a_hang_that_stops_every_thread_still_ends_with_its_check_and_its_place(tmp_path):
    doctor = Doctor(tmp_path, None, "run", before=freezing_python, timeout=1)
    assert doctor.exit_codes() == [1]
    for words in ("in _check_versions", "in hang_with_the_gil"):
        assert words in doctor.text()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], report["running"]) == (False, "versions")


def forgetting_the_generators(_):
    adapter.restore_generators = lambda _module, _states: None
    # As if `wrap` had left the engine's timeouts alone.
    timeouts.group_timeouts = lambda: [600.0]


def test_without_a_launcher_it_notices_lost_dropout_and_short_timeouts(tmp_path):
    doctor = Doctor(tmp_path, None, f"file://{tmp_path}/new/run", before=forgetting_the_generators)
    checks = doctor.finish(1)
    assert doctor.not_passed() == {"timeouts": "fail", "resume": "fail", "zero_bubble": "not_applicable"}
    assert "times out after 600 s" in checks["timeouts"]["detail"]
    assert "Without the interruption" in checks["resume"]["detail"]
    assert "anything between ranks, since there is only one" in doctor.report["not_checked"]
    assert not (tmp_path / "new").exists()


def test_ranks_that_never_arrive_are_named(tmp_path):
    doctor = Doctor(tmp_path, 4, "run", only=[0], timeout=2)
    checks = doctor.finish(1)
    assert "ranks 1-3 of 4 didn't arrive within 2 s" in checks["launch"]["detail"]
    assert checks["training"]["detail"] == "needs all ranks"


def test_a_rank_that_finds_no_rank_0_says_so_itself(tmp_path):
    doctor = Doctor(tmp_path, 2, "run", only=[1], timeout=1)
    assert doctor.exit_codes() == [1]
    assert "didn't find rank 0 within 1 s, at 127.0.0.1 (Connection refused)" in " ".join(doctor.text().split())


def save_and_hang():
    Path("started").write_text(str(os.getpid()))
    time.sleep(10 * PATIENCE)


def hanging(_):
    training.train_in_fp32 = save_and_hang


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_it_tidies_up_when_it_is_stopped(tmp_path, number):
    doctor = Doctor(tmp_path, None, "new/run", before=hanging)
    started = tmp_path / "started"
    while not (started.exists() and started.read_text()):
        assert doctor.ranks[0].is_alive(), doctor.text()
        time.sleep(0.05)
    assert list(tmp_path.glob("new/run/.doctor-*"))
    os.kill(doctor.ranks[0].pid, number)
    assert doctor.exit_codes() == [130]
    assert "STOPPED by a signal during the check 'training'" in doctor.text()
    assert not (tmp_path / "new").exists()
    assert not psutil.pid_exists(int(started.read_text()))
    assert not json.loads((tmp_path / "report.json").read_text())["passed"]


def test_the_manual_describes_every_check():
    page = (ROOT / "docs/reference/commands.md").read_text()
    assert [name for name in CHECKS if f"| `{name}` |" not in page] == []
