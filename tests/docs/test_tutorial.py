"""The tutorial's scripts, taken from the page, do what the page says."""

import contextlib
import io
import os
import re
import runpy
import shutil
import socket
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from harness import ROOT, launch
from torch import nn

import ds_pipeline_data as dpd

PAGE = (ROOT / "docs/guides/tutorial.md").read_text()
# Each script follows the command that starts it, which gives its name.
SCRIPTS = dict(re.findall(r"deepspeed --num_gpus 2 (\w+\.py)\n\n```python\n(.*?)```", PAGE, re.DOTALL))
ROWS = 128
MICRO_BATCH = 4
STEP = 16
STEPS_PER_EPOCH = ROWS // STEP


@dataclass
class Rank:
    """What one rank did while it ran a script."""

    printed: str
    input_rows: list[int]
    label_rows: list[int]
    held_out_errors: list[float]
    evaluation_loss: float | None


def printed_losses(printed):
    return {int(step): float(loss) for step, loss in re.findall(r"^step (\d+): loss (\S+)$", printed, re.MULTILINE)}


def row_numbers(batches, column):
    """Where in a column of the dataset each row of these batches is."""
    return [column.tolist().index(row) for batch in batches for row in batch.tolist()]


def run_as_main(path, arguments):
    """Runs a script on this rank, and notes what reaches its first layer and its loss function."""
    inputs = []
    labels = []
    held_out_errors = []

    def note(module, given):
        training = torch.is_grad_enabled()
        if training and isinstance(module, nn.Linear) and module.in_features == 8:
            inputs.append(given[0].detach().clone())
        elif training and isinstance(module, nn.MSELoss):
            labels.append(given[1].clone())
        elif isinstance(module, nn.MSELoss):
            held_out_errors.extend((given[0] - given[1]).square().flatten().tolist())

    nn.modules.module.register_module_forward_pre_hook(note)
    os.chdir(path.parent)
    sys.argv = [path.name, f"--local_rank={os.environ['LOCAL_RANK']}", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        names = runpy.run_path(path.name, run_name="__main__")
    points, sums = names["dataset"].tensors
    return Rank(
        printed=output.getvalue(),
        input_rows=row_numbers(inputs, points),
        label_rows=row_numbers(labels, sums),
        held_out_errors=held_out_errors,
        evaluation_loss=names["result"].loss if "result" in names else None,
    )


class Run:
    """One start of a script on two fresh ranks. `edits` make a variant, for what the page says in words."""

    def __init__(self, folder, name, *arguments, edits=None):
        code = SCRIPTS[name]
        for old, new in (edits or {}).items():
            assert code.count(old) == 1, old
            code = code.replace(old, new)
        (folder / name).write_text(code)
        job = launch(2, run_as_main, folder / name, arguments, timeout=60)
        self.folder = folder
        self.log = job.log
        self.first, self.last = job.results
        self.losses = printed_losses(self.first.printed)

    def last_epochs_loss(self):
        return statistics.mean(list(self.losses.values())[-STEPS_PER_EPOCH:])


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("plain"), "plain.py")


@pytest.fixture(scope="module")
def wrapped(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("wrapped"), "wrapped.py")


@pytest.fixture(scope="module")
def attached(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("attached"), "attached.py")


@pytest.fixture(scope="module")
def first_half(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("first_half"), "wrapped.py", "--steps", "20")


@pytest.fixture
def stopped_at_20(first_half, tmp_path):
    """A folder of the test's own, in which wrapped.py has run for 20 steps."""
    return shutil.copytree(first_half.folder, tmp_path / "stopped")


def test_every_python_block_is_a_script_that_is_run_here():
    assert list(SCRIPTS) == ["plain.py", "wrapped.py", "attached.py"]
    assert PAGE.count("```") == 2 * len(SCRIPTS)


def test_the_plain_script_pairs_inputs_with_other_rows_labels_and_learns_nothing(plain):
    pairs = list(zip(plain.first.input_rows, plain.last.label_rows, strict=True))
    assert len(pairs) == 40 * STEP
    assert sum(inputs == labels for inputs, labels in pairs) < len(pairs) / 20
    assert plain.last_epochs_loss() == pytest.approx(8, abs=1)


def test_the_orders_differ_because_each_rank_initialises_only_its_own_layers(tmp_path):
    edits = {"module = ": "layers = [spec.build() for spec in layers]\nmodule = "}
    all_built = Run(tmp_path, "plain.py", "--steps", "2", edits=edits)
    assert all_built.first.input_rows == all_built.last.label_rows


def table_row(title, run, step):
    start = list(run.losses).index(step) * STEP
    sides = (run.first.input_rows, run.last.label_rows)
    cells = [", ".join(map(str, rows[start : start + MICRO_BATCH])) for rows in sides]
    return f"| {title} | {cells[0]} | {cells[1]} |"


def test_the_plain_script_repeats_rows_after_a_resume(plain, tmp_path):
    before = Run(tmp_path, "plain.py", "--steps", "20")
    after = Run(tmp_path, "plain.py")
    assert list(after.losses) == list(range(21, 41))
    assert after.first.input_rows == before.first.input_rows
    assert after.last.label_rows == before.last.label_rows
    assert re.findall(r"^\| step .*", PAGE, re.MULTILINE) == [
        table_row("step 1", plain, 1),
        table_row("step 21, uninterrupted", plain, 21),
        table_row("step 21, resumed", after, 21),
    ]


def test_a_generator_mends_the_pairs_but_not_the_resume(tmp_path):
    edits = {"shuffle=True": "shuffle=True, generator=torch.Generator().manual_seed(0)"}
    before = Run(tmp_path, "plain.py", "--steps", "2", edits=edits)
    after = Run(tmp_path, "plain.py", "--steps", "4", edits=edits)
    assert before.first.input_rows == before.last.label_rows
    assert list(after.losses) == [3, 4]
    assert after.first.input_rows == before.first.input_rows


def test_the_wrapped_script_pairs_its_rows_and_learns(wrapped):
    rows = wrapped.first.input_rows
    assert wrapped.last.label_rows == rows
    epochs = [tuple(rows[start : start + ROWS]) for start in range(0, len(rows), ROWS)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(ROWS))] * 5
    assert len(set(epochs)) == 5
    assert wrapped.last_epochs_loss() == pytest.approx(0.1, abs=0.05)
    assert sorted(saved.step for saved in dpd.list_checkpoints(wrapped.folder / "runs/wrapped")) == [30, 40]


def test_only_the_first_stage_needs_the_loader(wrapped, tmp_path):
    edits = {"wrap(loader,": "wrap(loader if engine.is_first_stage() else None,"}
    assert Run(tmp_path, "wrapped.py", edits=edits).losses == wrapped.losses


def test_the_wrapped_script_resumes_bit_for_bit(wrapped, first_half, stopped_at_20):
    resumed = Run(stopped_at_20, "wrapped.py")
    assert list(resumed.losses) == list(range(21, 41))
    assert first_half.losses | resumed.losses == wrapped.losses


def test_a_plain_checkpoint_is_refused_and_restart_goes_on_from_it(plain, wrapped, tmp_path):
    shutil.copytree(plain.folder / "runs/plain", tmp_path / "runs/wrapped")
    (tmp_path / "wrapped.py").write_text(SCRIPTS["wrapped.py"])
    for error in launch(2, run_as_main, tmp_path / "wrapped.py", (), timeout=60, may_fail=True).errors:
        assert "ResumeError" in error
    edits = {"data.load_checkpoint": "engine.load_checkpoint", ", missing_ok=True)": ")\ndata.restart()"}
    restarted = Run(tmp_path, "wrapped.py", "--steps", "42", edits=edits)
    assert list(restarted.losses) == [41, 42]
    assert restarted.first.input_rows == wrapped.first.input_rows[: 2 * STEP]


def test_set_dataiterator_and_evaluation_leave_the_losses_as_they_were(wrapped, attached):
    assert attached.losses == wrapped.losses


def test_checkpoints_work_the_same_with_set_dataiterator(wrapped, stopped_at_20):
    edits = {"for step in": 'data.load_checkpoint("runs/wrapped")\nfor step in'}
    resumed = Run(stopped_at_20, "attached.py", edits=edits)
    assert resumed.losses == {step: wrapped.losses[step] for step in range(21, 41)}


def test_shuffle_false_keeps_the_order_of_training_data(tmp_path):
    edits = {"config=config": "config=config, training_data=dataset", "data_iter=data": ""}
    theirs = Run(tmp_path, "plain.py", "--steps", "10", edits=edits)
    edits = {"wrap(dataset, engine)": "wrap(dataset, engine, shuffle=False)", "epochs=5": "max_steps=10"}
    ours = Run(tmp_path, "attached.py", edits=edits)
    assert ours.first.input_rows == theirs.first.input_rows == [row % ROWS for row in range(10 * STEP)]


def test_the_wrapped_script_resumes_on_another_layout(wrapped, stopped_at_20):
    moved = Run(stopped_at_20, "wrapped.py", "--stages", "1")
    assert re.search(r"`(Moved from .*?)`", PAGE)[1] in moved.log
    assert moved.losses == pytest.approx({step: wrapped.losses[step] for step in range(21, 41)}, rel=1e-4)
    expected = torch.tensor(wrapped.first.input_rows[20 * STEP :]).view(20, STEP)
    shares = [torch.tensor(replica.input_rows).view(20, STEP // 2) for replica in (moved.first, moved.last)]
    assert torch.equal(torch.cat(shares, dim=1).sort().values, expected.sort().values)


def test_the_stop_file_saves_and_ends_the_run(wrapped, stopped_at_20):
    (stopped_at_20 / "STOP").touch()
    stopped = Run(stopped_at_20, "wrapped.py")
    assert list(stopped.losses) == [21]
    (stopped_at_20 / "STOP").unlink()
    assert Run(stopped_at_20, "wrapped.py").losses == {step: wrapped.losses[step] for step in range(22, 41)}


def test_evaluation_is_the_mean_over_every_held_out_row(attached):
    reports = re.findall(r"^epoch (\d): held-out loss (\S+) over 30 rows$", attached.first.printed, re.MULTILINE)
    assert [int(epoch) for epoch, _ in reports] == list(range(5))
    means = torch.tensor(attached.last.held_out_errors).view(5, 30).mean(dim=1)
    assert [float(loss) for _, loss in reports] == pytest.approx(means.tolist(), rel=1e-5)
    assert attached.first.evaluation_loss == attached.last.evaluation_loss


def test_deepspeeds_launcher_runs_the_wrapped_script_and_compiles_nothing(wrapped, tmp_path):
    (tmp_path / "wrapped.py").write_text(SCRIPTS["wrapped.py"])
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    environment = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "DS_ACCELERATOR": "cpu",
        "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions"),
    }
    command = ["deepspeed", "--num_gpus", "2", "--master_port", port, "wrapped.py"]
    job = psutil.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
    try:
        printed, _ = job.communicate(timeout=120)
    except subprocess.TimeoutExpired:
        # The ranks would outlive the launcher.
        for process in [*job.children(recursive=True), job]:
            process.kill()
        raise
    assert job.returncode == 0, printed
    assert printed_losses(printed) == wrapped.losses
    assert not (tmp_path / "extensions").exists()
