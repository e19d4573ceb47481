"""The doctor under every real launcher, on two hosts whose homes are their own."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
from hosts import HOME, wait_until
from shell import finished

from ds_pipeline_data.storage.locations import open_store

DOCTOR = "ds_pipeline_data.doctor"
# Only a hang should take this long, however busy the machine.
PATIENCE = 120
DEEPSPEED = f"deepspeed --hostfile hostfile --launcher pdsh --module {DOCTOR}"
TORCHRUN = f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node-0:29400 -m {DOCTOR}"
LAUNCHES = {
    "srun": f"srun -N2 python -m {DOCTOR}",
    "mpirun": f"mpirun -H node-0,node-1 python -m {DOCTOR}",
    "torchrun": f"srun -N2 {TORCHRUN}",
}


def report_in(folder):
    report = json.loads((folder / "report.json").read_text())
    report["checks"] = {check["name"]: check for check in report["checks"]}
    report["failed"] = [name for name, check in report["checks"].items() if check["status"] == "fail"]
    return report


def examine(hosts, folder, command, location="run"):
    """The report of a command that is given on the first host."""
    log = folder / "log"
    line = f"{command} {location} --json-file {folder}/report.json --timeout {PATIENCE}"
    code = hosts.first.start(["bash", "-ec", line], log, cwd=folder).wait(5 * PATIENCE)
    report = report_in(folder)
    assert report["is_complete"], log.read_text()
    assert report["passed"] == (code == 0), log.read_text()
    return report


def start_by_hand(hosts, folder, changes, timeout=PATIENCE):
    """One rank on each host."""
    command = ["python", "-m", DOCTOR, "run", "--json-file=report.json", f"--timeout={timeout}"]
    place = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "node-0", "MASTER_PORT": "29500", **changes}
    return [
        host.start(command, folder / f"{rank}.log", cwd=folder, changes={**place, "RANK": str(rank)})
        for rank, host in enumerate(hosts.all)
    ]


def test_it_passes_on_two_by_two_under_deepspeed_with_a_bucket(tmp_path, environment, bucket):
    store = open_store(f"{bucket}/run")
    store.replace("latest", b"mine")
    launcher = ["deepspeed", "--num_gpus=4", f"--master_port={environment['MASTER_PORT']}", "--module", DOCTOR]
    output = finished([*launcher, store.location, "--json", f"--timeout={PATIENCE}"], environment, tmp_path, 900)
    (report,) = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert {check["status"] for check in report["checks"]} == {"pass"}
    assert [report["setup"][key] for key in ("launcher", "stages", "replicas")] == ["deepspeed", 2, 2]
    assert open_store(bucket).sizes() == {"run/latest": 4}


@pytest.mark.parametrize("launcher", LAUNCHES)
def test_it_passes_on_two_hosts(slurm, hosts, tmp_path, launcher):
    report = examine(hosts, tmp_path, LAUNCHES[launcher])
    assert report["passed"], report
    assert [report["setup"][key] for key in ("launcher", "hosts")] == [launcher, ["node-0", "node-1"]]
    assert not any("across hosts" in subject for subject in report["not_checked"])
    assert not (tmp_path / "run").exists()


def test_with_a_hostfile_it_names_a_home_that_is_not_shared(hosts, tmp_path):
    (tmp_path / "hostfile").write_text("node-0 slots=1\nnode-1 slots=1\n")
    report = examine(hosts, tmp_path, DEEPSPEED, f"{HOME}/runs/a")
    assert report["failed"] == ["folder"]
    assert "For rank 1 on node-1 it is another folder of the same name" in report["checks"]["folder"]["detail"]
    assert report["checks"]["training"]["status"] == "pass"
    assert [(host.home / "runs").exists() for host in hosts.all] == [False, False]


def test_it_names_loopback_as_the_wrong_interface_and_says_which_is_right(hosts, tmp_path):
    ranks = start_by_hand(hosts, tmp_path, {"GLOO_SOCKET_IFNAME": "lo"}, timeout=30)
    assert [rank.wait(5 * PATIENCE) for rank in ranks] == [1, 1]
    report = report_in(tmp_path)
    assert report["failed"] == ["gloo"]
    gloo = report["checks"]["gloo"]
    assert "GLOO_SOCKET_IFNAME is lo; rank 0 is reached through wire" in gloo["detail"]
    assert gloo["seconds"] < 60


@pytest.mark.parametrize("fault", ["cut", "frozen"])
def test_both_hosts_end_with_a_finding_when_one_is_lost_in_the_middle(hosts, tmp_path, fault):
    ranks = start_by_hand(hosts, tmp_path, {}, timeout=20)
    wait_until(lambda: "pass  folder" in (tmp_path / "0.log").read_text(), PATIENCE, (tmp_path / "0.log").read_text)
    if fault == "cut":
        hosts.cut_link()
        assert [rank.wait(5 * PATIENCE) for rank in ranks] == [1, 1]
        assert "rank 1 on node-1 stopped answering" in (tmp_path / "0.log").read_text()
    else:
        for process in ranks[0].children(recursive=True):
            process.send_signal(signal.SIGSTOP)
        assert ranks[1].wait(5 * PATIENCE) == 1
        for process in ranks[0].children(recursive=True):
            process.kill()
        ranks[0].kill()
        psutil.wait_procs(ranks, PATIENCE)
    assert "rank 1 has lost contact with rank 0" in (tmp_path / "1.log").read_text()
    assert not list(tmp_path.glob("run/*"))


def test_it_names_a_real_deepspeed_that_is_too_old(tmp_path, environment):
    old = tmp_path / "old"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", old]
    subprocess.run([*install, "deepspeed==0.18.2"], check=True, capture_output=True)
    environment["PYTHONPATH"] = f"{old}:{environment.get('PYTHONPATH', '')}"
    launcher = ["deepspeed", "--num_gpus=2", f"--master_port={environment['MASTER_PORT']}", "--module", DOCTOR]
    command = [*launcher, "run", "--json-file=report.json", f"--timeout={PATIENCE}"]
    assert subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, timeout=900).returncode == 1
    report = report_in(tmp_path)
    assert report["failed"][0] == "versions"
    assert "deepspeed 0.18.2 is too old" in report["checks"]["versions"]["detail"]
    assert report["checks"]["training"]["status"] == "blocked"
