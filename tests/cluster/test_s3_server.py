"""What the other tests here take for granted."""

import os

import psutil
from harness import launch

from ds_pipeline_data.storage.locations import open_store


def test_the_server_listens_on_one_loopback_port_and_keeps_its_data_through_a_kill(server, bucket):
    sockets = psutil.Process(server._process.pid).net_connections()
    addresses = {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}
    # MinIO adds IPv6's loopback by itself, where there is one.
    assert addresses - {("::1", server.port)} == {("127.0.0.1", server.port)}
    open_store(bucket).replace("a", b"kept")
    server.kill()
    server.start()
    assert open_store(bucket).read("a") == b"kept"


def _settings():
    return os.environ.get("AWS_ENDPOINT_URL"), os.environ.get("AWS_EC2_METADATA_DISABLED")


def test_ranks_are_led_to_the_server(server):
    assert launch(1, _settings).results == [(server.endpoint, "true")]
