"""`status` on long runs."""

import contextlib
import json
import os
import tracemalloc

import pytest
from commands import ask

from ds_pipeline_data.cli.curve import Curve
from ds_pipeline_data.cli.main import main as command


def write_metrics(folder, steps):
    folder.mkdir()
    evaluation = {"held_out": {"loss": 1.0, "perplexity": 2.7, "samples": 4}}
    lines = (json.dumps({"step": step, "loss": 1 / step, "eval": evaluation}) for step in range(1, steps + 1))
    (folder / "metrics.jsonl").write_text("\n".join(lines) + "\n")
    return folder


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_memory_does_not_grow_with_the_steps(tmp_path, flags):
    peaks = []
    for steps in (10, 5_000, 20_000):
        folder = write_metrics(tmp_path / str(steps), steps)
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            tracemalloc.start()
            assert command(["status", str(folder), *flags]) == 0
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    # The first run only imports. 8 bytes for each further step would be 120,000.
    assert peaks[2] < peaks[1] + 60_000


def test_every_loss_is_in_the_json(tmp_path, capsys):
    assert ask(capsys, "status", write_metrics(tmp_path / "run", 3))["losses"] == [[1, 1.0], [2, 0.5], [3, 1 / 3]]


def test_one_spike_among_many_steps_is_drawn_in_its_place():
    curve = Curve()
    for step in range(1, 100_001):
        curve.add(step, 9.0 if step == 75_500 else 1.0)
    top, *_, axis = curve.chart().plain.splitlines()
    assert top == "   9.000 |" + " " * 48 + "█" + " " * 15
    assert axis.split() == ["step", "1", "100000"]
