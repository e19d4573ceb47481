"""Weights from a hub of our own on loopback, for ranks that each have their own cache."""

import collections
import contextlib
import errno
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import launch
from safetensors.torch import load_file, save_file
from toy_models import config_of, saved_model

import ds_pipeline_data as dpd
from ds_pipeline_data.models import pipeline_module, split_model
from ds_pipeline_data.models.split.layers import Layer

INDEX = "model.safetensors.index.json"
COMMIT = "a" * 40
NEWER_COMMIT = "b" * 40
# The first decoder layer with the embedding, and the second with the tied head.
OWN_MODULES = [("model.embed_tokens.", "model.layers.0."), ("model.embed_tokens.", "model.layers.1.", "model.norm.")]


class Hub(BaseHTTPRequestHandler):
    """Serves `/rank<N>/team/<repository>/resolve/<revision>/<file>` from the folder of the repository's name."""

    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        _, rank, _comm, repository, _resolve, revision, file_name = self.path.split("/")
        path = self.server.root / repository / file_name
        headers = {"X-Repo-Commit": NEWER_COMMIT if (repository, rank) == ("updated", "rank1") else COMMIT}
        status, body = 200, b""
        if repository == "gated" and rank == "rank1":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif repository == "blocked":
            status, headers = 403, {"X-Error-Message": "the proxy forbids it"}
        elif not path.parent.exists():
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif not path.exists():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            body = path.read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
            if with_body:
                self.server.downloads[repository, rank].append((file_name, revision))
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if with_body else b"")

    def log_message(self, *_):
        pass


def small_config():
    return config_of("llama", num_hidden_layers=2)


def make_repositories(root):
    """Returns the weights, and the file of each."""
    with mock.patch("toy_models.config_of", return_value=small_config()):
        model = saved_model("llama", root / "single")
    for name in ("sharded", "gated", "updated", "incomplete", "cut"):
        model.save_pretrained(root / name, max_shard_size="6KB")
    file_of = json.loads((root / "sharded" / INDEX).read_text())["weight_map"]
    (root / "incomplete" / file_of["model.layers.1.mlp.up_proj.weight"]).unlink()
    (root / "cut" / file_of["model.layers.1.mlp.up_proj.weight"]).write_bytes(b"x" * 99)
    (root / "pickled").mkdir()
    (root / "pickled" / "pytorch_model.bin").touch()
    (root / "untied").mkdir()
    weights = load_file(root / "single" / "model.safetensors")
    save_file({**weights, "lm_head.weight": -model.lm_head.weight}, root / "untied" / "model.safetensors")
    return weights, file_of


def load_each(endpoint, caches):
    from huggingface_hub import constants, file_download

    rank = dist.get_rank()
    constants.HUGGINGFACE_CO_URL_TEMPLATE = f"{endpoint}/rank{rank}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    constants.HF_HUB_OFFLINE = False
    split = split_model(small_config())

    def load(name, cache="usual", on_rank_1=None):
        constants.HF_HUB_CACHE = str(caches / cache / str(rank))
        with on_rank_1 if on_rank_1 and rank == 1 else contextlib.nullcontext():
            try:
                module = pipeline_module(split, 2, weights=name, partition="layers")
            except dpd.DataError as error:
                return str(error)
        layers = [layer for layer in module.modules() if isinstance(layer, Layer)]
        return {name: weight.detach() for layer in layers for name, weight in layer.weights().items()}

    offline = mock.patch.object(constants, "HF_HUB_OFFLINE", True)
    disk_full = mock.patch.object(file_download, "http_get", side_effect=OSError(errno.ENOSPC, "No space left"))
    repositories = ["sharded", "single", "gated", "missing", "blocked", "updated", "incomplete", "cut", "pickled"]
    found = {name: load(f"team/{name}") for name in [*repositories, "untied"]}
    found["offline, with a cache"] = load("team/sharded", on_rank_1=offline)
    found["offline"] = load("team/single", "empty", offline)
    found["disk full"] = load("team/single", "small", disk_full)
    found["no folder"] = load(str(caches / "nothing"))
    return found


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root = tmp_path_factory.mktemp("hub")
        server.downloads = collections.defaultdict(list)
        server.weights, server.file_of = make_repositories(server.root)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            server.ranks = launch(2, load_each, endpoint, tmp_path_factory.mktemp("caches")).results
        finally:
            server.shutdown()
    return server


@pytest.mark.parametrize("case", ["sharded", "single", "offline, with a cache"])
def test_each_rank_gets_the_weights_of_its_own_layers(hub, case):
    for found, modules in zip(hub.ranks, OWN_MODULES, strict=True):
        expected = {name: weight for name, weight in hub.weights.items() if name.startswith(modules)}
        torch.testing.assert_close(found[case], expected, atol=0, rtol=0)


def test_each_rank_downloads_only_its_own_shards_and_all_of_the_indexs_commit(hub):
    for rank, modules in enumerate(OWN_MODULES):
        own = {file_name for name, file_name in hub.file_of.items() if name.startswith(modules)}
        assert own < set(hub.file_of.values())
        expected = [(INDEX, "main"), *((file_name, COMMIT) for file_name in own)]
        assert sorted(hub.downloads["sharded", f"rank{rank}"]) == sorted(expected)


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("gated", ["rank 1", "while downloading the weights", "team/gated is gated", "HF_TOKEN"]),
        ("missing", ["team/missing", "the hub has no such repository"]),
        ("blocked", ["isn't in this host's cache", "the proxy forbids it"]),
        ("offline", ["rank 1", "isn't in this host's cache", "HF_HUB_OFFLINE is set"]),
        ("disk full", ["rank 1", "the disk is full", "model.safetensors", "HF_HUB_CACHE"]),
        ("updated", ["different versions of team/updated", COMMIT, NEWER_COMMIT]),
        ("incomplete", ["rank 1", "its index lists model-0", "which isn't there"]),
        ("cut", ["rank 1", "can't be read", "download it again"]),
        ("pickled", ["pytorch_model.bin can't be read", "download it again"]),
        ("untied", ["rank 1", "stores two"]),
        ("no folder", ["nothing is no folder on this host"]),
    ],
)
def test_every_rank_is_told_the_true_cause(hub, case, parts):
    for found in hub.ranks:
        assert [part for part in parts if part not in found[case]] == [], found[case]
