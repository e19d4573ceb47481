"""Ranks on two hosts."""

import ctypes
import os
import shutil
import subprocess

import pytest
from harness import launch
from toys import FIELDS, Rows, error_of, losses, make_engine, train

import ds_pipeline_data as dpd


@pytest.fixture(scope="module")
def two_hosts():
    names = [f"dpd{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"]
    for host, name in enumerate(names, 1):
        commands += [
            f"-n {name} {rest}"
            for rest in (f"addr add 10.77.0.{host}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield OnHost(names)
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


class OnHost:
    """Ranks 0 and 3 on one host, 1 and 2 on the other: both pipelines and the readers' link cross the wire."""

    def __init__(self, names):
        self.names = names

    def __call__(self, rank):
        with open(f"/run/netns/{self.names[rank in (1, 2)]}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "wire"


def across_hosts(folder, until):
    engine = make_engine(2)
    with dpd.wrap(Rows(30, noisy=True), engine, **FIELDS, seed=0) as data:
        data.load_checkpoint(folder, missing_ok=True)
        trace = train(engine, data, max_steps=until)
        data.save_checkpoint(folder)
    return losses(trace)


def test_two_hosts_train_and_resume(tmp_path, two_hosts):
    pieces = [launch(4, across_hosts, tmp_path / "run", until, before=two_hosts).results[0] for until in (2, 5)]
    assert pieces[0] + pieces[1] == launch(4, across_hosts, tmp_path / "whole", 5).results[0]


def wrong_interface():
    engine = make_engine(2)
    # As under NCCL, where the engine is connected and gloo has yet to choose.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return error_of(dpd.wrap, Rows(8), engine)


def test_a_wrong_gloo_interface_fails_within_a_minute_with_the_remedy(two_hosts):
    for error in launch(4, wrong_interface, before=two_hosts, timeout=60).results:
        assert "Set GLOO_SOCKET_IFNAME on every host" in error
        assert "here it is lo" in error
