"""The YAML run's way to an accelerator, on the real engine: attention, pinned memory and the side stream."""

import collections
import contextlib
import inspect
import json
import time
import traceback
from unittest import mock

import pytest
import torch
from commands import QUICKSTART, ask
from flash_kernel import flash_attention_2
from harness import launch
from host_syncs import host_syncs
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from toy_pairs import DPO, LORA, REWARD, WHOLE, settings_in
from yaml_runs import by_name, run_config, run_here

from ds_pipeline_data import upstream
from ds_pipeline_data.cli.main import main as command
from ds_pipeline_data.models.split.layers import Layer

BF16 = "deepspeed.bf16.enabled=true"
FLASH = "model.attention=flash_attention_2"
STEPS = 3


class Event:
    """It has the host's time. As with CUDA's, that can be read only after waiting for the device."""

    waited_until = 0.0

    def record(self):
        self.time = time.perf_counter()

    def synchronize(self):
        Event.waited_until = self.time

    def elapsed_time(self, later):
        assert later.time <= Event.waited_until
        return 1000 * (later.time - self.time)


class Streams(TorchFunctionMode):
    """An accelerator whose streams and pinned memory do nothing, but are counted."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.pop("pin_memory", False):
            self.counts["pinned"] += 1
        if function is torch.Tensor.record_stream:
            return None
        return function(*args, **kwargs)

    def Stream(self):
        return self

    def Event(self, enable_timing):
        return Event()

    def current_stream(self):
        return self

    def stream(self, _stream):
        return contextlib.nullcontext()

    def wait_stream(self, _stream):
        self.counts["waits"] += 1


class MetaByDefault(DeviceContext):
    """`torch.set_default_device("meta")`, but not for DeepSpeed, which couldn't train there as it does on a GPU."""

    def __init__(self):
        super().__init__("meta")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        for frame, _line in traceback.walk_stack(inspect.currentframe()):
            package = frame.f_globals.get("__name__", "").split(".")[0]
            if package == "ds_pipeline_data":
                return super().__torch_function__(function, types, args, kwargs)
            if package == "deepspeed":
                break
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def syncs_in_layers():
    """Yields a list that gets the host syncs in the forward pass of every pipeline layer, recomputed or not."""
    found = []

    def counted(layer, *arguments):
        with host_syncs() as syncs:
            output = torch.nn.Module.__call__(layer, *arguments)
        # The splitter's trial, which has a stand-in for the kernel, is always on the CPU.
        if upstream.attention_of(layer.skeleton.model.config) != "flash_stand_in":
            found.extend(syncs)
        return output

    with mock.patch.object(Layer, "__call__", counted):
        yield found


def runs(folder):
    def answers(name, packing):
        return f"data.sources.{name}={{path: {folder / 'pairs.jsonl'}, prompt: q, completion: a, packing: {packing}}}"

    cache = f"data.cache_dir={folder / 'cache'}"
    evaluated = ["data.sources.docs.validation=0.2", "eval.max_samples=3"]
    packed = [answers("docs", "best_fit"), BF16]
    settings = {
        "padded": [answers("docs", "none"), *evaluated],
        "padded, not pinned": [answers("docs", "none"), *evaluated, "data.pin_memory=false"],
        "packed": packed,
        "packed, flash": [*packed, FLASH, "model.activation_checkpointing=true"],
        # The first stage recomputes a micro-batch after it has begun the next.
        "flash, single rows": [*packed, FLASH, "model.activation_checkpointing=true", "train.micro_batch_size=1"],
        "mixed": [answers("more", "best_fit")],
    }
    found = {}
    for name, overrides in settings.items():
        with (
            flash_attention_2() as kernel_calls,
            Streams() as streams,
            mock.patch("ds_pipeline_data.feed.pipeline_data.accelerator_with_streams", return_value=streams),
            mock.patch("ds_pipeline_data.feed.evaluation.evaluate.accelerator_with_streams", return_value=streams),
            syncs_in_layers() as syncs,
        ):
            outcome = run_here(folder / name, f"train.steps={STEPS}", cache, *overrides)
        assert outcome.code == 0, outcome.log
        losses = [line["loss"] for line in outcome.metrics]
        found[name] = {"losses": losses, "kernel": kernel_calls, "streams": streams.counts, "syncs": syncs}
    for steps in (1, STEPS):
        with MetaByDefault():
            outcome = run_here(folder / "default", f"train.steps={steps}", cache, *settings["padded"])
        assert outcome.code == 0, outcome.log
    found["another default device"] = [line["loss"] for line in outcome.metrics]
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    pairs = [{"q": "q" * (1 + row % 3), "a": str(row * 7)} for row in range(60)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return by_name(launch(2, runs, folder))


def test_both_stages_pin_and_use_the_side_stream_unless_told_not_to(found):
    for pinned, unpinned in zip(found["padded"], found["padded, not pinned"], strict=True):
        # One micro-batch in each step, and one in the evaluation.
        assert pinned["streams"]["pinned"] >= pinned["streams"]["waits"] == STEPS + 1
        assert unpinned["streams"] == {}
        assert pinned["losses"] == unpinned["losses"]


def test_flash_attention_gets_the_documents_on_every_stage_and_gives_sdpas_losses(found):
    first, last = found["packed, flash"]
    assert first["kernel"] == last["kernel"]
    # Once forward and once recomputed, with more documents than the three rows.
    assert [len(set(edges)) - 1 > 3 for edges in first["kernel"]] == [True] * 2 * STEPS
    assert found["packed"][0]["kernel"] == []
    for name in ("packed, flash", "flash, single rows"):
        assert found[name][0]["losses"] == pytest.approx(found["packed"][0]["losses"], abs=2e-3)


@pytest.mark.parametrize("name", ["padded", "packed"])
def test_no_layer_makes_the_host_wait(found, name):
    assert [rank["syncs"] for rank in found[name]] == [[], []]


@pytest.mark.parametrize(("name", "micro_batches"), [("mixed", 1), ("packed, flash", 1), ("flash, single rows", 3)])
def test_each_stage_reads_a_micro_batchs_positions_once_even_if_it_recomputes(found, name, micro_batches):
    one_read = ["cpu in _edges_on_host", "numpy in _edges_on_host"]
    assert [rank["syncs"] for rank in found[name]] == [one_read * STEPS * micro_batches] * 2


def test_a_run_trains_evaluates_saves_and_resumes_with_another_default_device(found):
    assert found["another default device"] == [rank["losses"] for rank in found["padded"]]


def test_a_run_with_flash_attention_is_exported_where_there_is_none(found, folder, capsys):
    ask(capsys, "export", folder / "packed, flash", folder / "exported")
    assert "flash" not in (folder / "exported" / "config.json").read_text()


@pytest.mark.parametrize(
    ("overrides", "code", "message"),
    [
        (["model.attention=spda"], 1, "model.attention is 'spda', which transformers doesn't have"),
        ([FLASH], 2, "It needs half precision: set deepspeed.bf16.enabled=true"),
        ([FLASH, BF16], 1, "model.attention is 'flash_attention_2', which can't be loaded here (ImportError"),
    ],
)
def test_check_refuses_an_attention_that_the_run_could_not_use(overrides, code, message, capsys, without_flash):
    assert command(["check", str(QUICKSTART), *overrides]) == code
    assert message in capsys.readouterr().err


def test_check_passes_flash_attention_that_lacks_only_an_accelerator(capsys, monkeypatch, tmp_path, without_flash):
    monkeypatch.setattr(upstream, "attention_is_installed", lambda _: True)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    facts = ask(capsys, "check", QUICKSTART, FLASH, BF16, f"data.cache_dir={tmp_path}", "--steps", 2)
    assert facts["attention"] == {"name": "flash_attention_2", "loaded": False}


@pytest.fixture
def without_flash(monkeypatch):
    """Whatever is installed: no package, and no kernel from the hub in its place."""
    from transformers import modeling_flash_attention_utils, modeling_utils

    monkeypatch.setattr(modeling_utils, "is_kernels_available", lambda: False)
    for check in ("general_availability_check", "pkg_availability_check"):
        monkeypatch.setitem(
            modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX[2], check, lambda: False
        )


def objectives_on_another_device(root, common):
    generate = "eval.generate={prompts: [Hi], max_new_tokens: 2}"
    runs = {"stored": (DPO, WHOLE, generate), "adapters": (DPO, LORA), "reward": (REWARD,)}
    with MetaByDefault():
        return [run_config(config, root / name, *common, *more) for name, (config, *more) in runs.items()]


def test_objectives_make_no_tensor_on_the_default_device(tmp_path):
    common = [*settings_in(tmp_path, f"data.cache_dir={tmp_path / 'cache'}"), "train.steps=2"]
    outcomes = launch(2, objectives_on_another_device, tmp_path, common).results[0]
    assert [outcome.steps for outcome in outcomes] == [[1, 2]] * 3, [outcome.log for outcome in outcomes]
