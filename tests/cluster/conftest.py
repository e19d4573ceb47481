"""One real S3 server on loopback, to which every s3:// URL leads, in the tests and in the ranks that they launch."""

import multiprocessing.forkserver

import pytest
import s3fs
from s3_server import S3Server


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
