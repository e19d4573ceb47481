"""`check_weights` on a hub of our own on loopback, which must answer from the files' headers alone."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import HfFileSystem, constants
from safetensors.torch import save_file
from toy_models import config_of
from transformers import AutoModelForCausalLM

from ds_pipeline_data import DataError
from ds_pipeline_data.models import split_model
from ds_pipeline_data.models.weights.filling import check_weights

COMMIT = "a" * 40
NAME = "team/model"


class Hub(BaseHTTPRequestHandler):
    """Serves one repository from the server's folder, and notes the files that are sent whole."""

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        status, body = 200, json.dumps({"id": NAME, "sha": COMMIT}).encode()
        headers = {"X-Repo-Commit": COMMIT}
        path = self.server.folder / self.path.rpartition("/")[2]
        if "/tree/" in self.path:
            files = [file for file in self.server.folder.iterdir() if file.is_file()]
            listed = [{"type": "file", "path": file.name, "size": file.stat().st_size, "oid": COMMIT} for file in files]
            body = json.dumps(listed).encode()
        elif "/resolve/" in self.path and not path.exists():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif "/resolve/" in self.path:
            body = path.read_bytes()
            headers["ETag"] = hashlib.sha256(body).hexdigest()
            if "Range" in self.headers and self.server.gives_ranges:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                status, body = 206, body[first : last + 1]
            elif self.command == "GET":
                self.server.sent_whole.add(path.name)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.gives_ranges, server.sent_whole = tmp_path, True, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        HfFileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def skeleton():
    return split_model(config_of("llama", num_hidden_layers=1)).skeleton


@pytest.fixture
def weights(skeleton):
    """With a second copy of the tied weight."""
    model = AutoModelForCausalLM.from_config(skeleton.model.config)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("gives_ranges", [True, False])
@pytest.mark.parametrize(
    ("name", "change", "refusal"),
    [
        ("lm_head.weight", torch.clone, None),
        ("lm_head.weight", torch.neg, "stores two"),
        ("model.norm.weight", lambda weight: weight[1:], r"stores model.norm.weight as \[23\]"),
        ("model.norm.weight", torch.Tensor.char, "is quantised: .*torch.int8"),
    ],
)
def test_safetensors_are_downloaded_only_if_the_server_gives_no_ranges(
    hub, skeleton, weights, gives_ranges, name, change, refusal
):
    hub.gives_ranges = gives_ranges
    save_file({**weights, name: change(weights[name])}, hub.folder / "model.safetensors")
    if refusal is None:
        check_weights(skeleton, NAME)
    else:
        with pytest.raises(DataError, match=refusal):
            check_weights(skeleton, NAME)
    assert bool(hub.sent_whole) != gives_ranges


def test_a_file_that_is_cut_short_is_refused(hub, skeleton, weights):
    file = hub.folder / "model.safetensors"
    save_file(weights, file)
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    with pytest.raises(DataError, match="If it was cut short"):
        check_weights(skeleton, NAME)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_is_downloaded_only_if_it_has_no_table_of_contents(hub, skeleton, weights, is_zip):
    del weights["lm_head.weight"]
    torch.save(weights, hub.folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    check_weights(skeleton, NAME)
    assert bool(hub.sent_whole) != is_zip
