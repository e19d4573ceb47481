"""Three epochs of one source and one of another, killed on 2x2 and finished on 3x1; and the export of that loop."""

import json
import os
import signal
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from harness import launch
from safetensors.torch import load_file
from toys import FIELDS, Rows, make_engine, rank, train_step

import ds_pipeline_data as dpd
from ds_pipeline_data.cli.main import main

SMALL, LARGE, APART = 24, 120, 1000


def train(folder, stages, per_step, killed_after=None):
    engine = make_engine(stages, per_step=per_step)
    mixture = dpd.mix({"small": Rows(SMALL), "large": Rows(LARGE, first=APART)}, epochs={"small": 3, "large": 1})
    with dpd.wrap(mixture, engine, seed=3, **FIELDS) as data:
        data.load_checkpoint(folder / "saved", missing_ok=True)
        for step in data.steps(epochs=1):
            trace = train_step(engine, data)
            (folder / f"step {step.number} on {stages} stages, rank {rank()}").write_text(json.dumps(trace["inputs"]))
            if step.number % 5 == 0 or step.is_last:
                data.save_checkpoint(folder / "saved", keep=2)
            if step.number == killed_after:
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        return step, data.steps_per_epoch, engine.module.state_dict()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("epochs")
    assert launch(4, train, folder, 2, 2, killed_after=12, may_fail=True).exit_codes == [-signal.SIGKILL] * 4
    return folder, launch(3, train, folder, 3, 4).results


def test_each_row_is_trained_on_exactly_that_often_and_evenly_spread(finished):
    folder, results = finished
    for step, steps_per_epoch, _ in results:
        assert (step.number, steps_per_epoch, step.ends_epoch, step.is_last) == (24, 24, True, True)
    rows = []
    for number in range(1, 25):
        # Steps 11 and 12 were lost with the job.
        for path in folder.glob(f"step {number} on {2 if number <= 10 else 3} stages*"):
            rows += json.loads(path.read_text())
        assert sum(row < APART for row in rows) == pytest.approx(3 * number, abs=2)
    assert Counter(rows) == dict.fromkeys(range(SMALL), 3) | dict.fromkeys(range(APART, APART + LARGE), 1)


@pytest.mark.parametrize("place", ["saved", "saved/global_step24"])
def test_export_writes_a_loops_weights_by_name(finished, place, tmp_path):
    folder, results = finished
    assert main(["export", str(folder / place), str(tmp_path / "model")]) == 0
    trained = {name: weight for _, _, weights in results for name, weight in weights.items()}
    torch.testing.assert_close(load_file(tmp_path / "model/model.safetensors"), trained, rtol=0, atol=0)


def test_export_of_a_loop_takes_a_tag_and_refuses_what_needs_a_run(finished, tmp_path, capsys):
    saved = str(finished[0] / "saved")
    assert main(["export", saved, str(tmp_path / "earlier"), "--tag", "global_step20", "--dtype", "bfloat16"]) == 0
    assert "global_step20" in capsys.readouterr().out
    assert {weight.dtype for weight in load_file(tmp_path / "earlier/model.safetensors").values()} == {torch.bfloat16}
    assert main(["export", saved, str(tmp_path / "merged"), "--merge"]) == 1
    assert "Leave out --merge" in capsys.readouterr().err
