"""Real servers: S3 on loopback, and two hosts with SSH and SLURM.

Every s3:// URL leads to that S3 server, in the tests and in the ranks that they launch on this host.
"""

import multiprocessing.forkserver

import pytest
import s3fs
from hosts import TwoHosts, can_make_hosts
from s3_server import S3Server
from slurm_cluster import SlurmCluster


def _forget_the_environment():
    """The fork server and the driver's cached clients keep the environment that they began with."""
    multiprocessing.forkserver._forkserver._stop()
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="session")
def _shared_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with server.in_environment(), server:
        _forget_the_environment()
        yield server
    _forget_the_environment()


@pytest.fixture(autouse=True)
def server(_shared_server):
    """Running, even if the last test left it dead. Every test has it, so that none can reach another endpoint."""
    _shared_server.start()
    return _shared_server


@pytest.fixture
def bucket(server):
    """The URL of a new, empty bucket."""
    return server.make_bucket()


@pytest.fixture
def hosts(tmp_path_factory):
    """Two new hosts with empty homes. They end with the test, and so does all that runs on them."""
    if not can_make_hosts():
        pytest.skip("needs the right to make namespaces, which root has")
    with TwoHosts(tmp_path_factory.mktemp("hosts")) as made:
        yield made


@pytest.fixture
def slurm(hosts, tmp_path_factory):
    """SLURM, with the two hosts as its nodes."""
    cluster = SlurmCluster(hosts, tmp_path_factory.mktemp("slurm"))
    cluster.start()
    return cluster
