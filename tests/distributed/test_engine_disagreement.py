"""Whatever one rank does alone, every rank soon says who did what; and ranks that are only slow are left alone."""

import ctypes
import logging
import os
import re
import signal
import threading
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from harness import launch
from toys import FIELDS, WIDTH, Block, Rows, make_engine, rank

import ds_pipeline_data as dpd

# From the misstep to the end of the last rank, on a machine that is busy with other tests.
SOON = 25


def boom():
    raise ValueError("the first error")


class Tripwire(Block):
    """A layer that calls `action` in its next forward pass, once it has been given one."""

    action = None

    def forward(self, x):
        if Tripwire.action is not None:
            Tripwire.action()
        return super().forward(x)


def wrapped(stages, **options):
    engine = make_engine(stages, layers=[Tripwire(index) for index in range(4)])
    return engine, dpd.wrap(Rows(64), engine, **FIELDS, **options)


def misstep(folder, stages, culprit, what, is_bare):
    """A loop with a save in its `finally`, in whose third step `culprit` alone does `what`."""
    engine, data = wrapped(stages)
    try:
        for number, _ in enumerate(range(6) if is_bare else data.steps(max_steps=6), 1):
            now = what if number == 3 and rank() == culprit else None
            if now:
                (folder / "began").write_text(str(time.time()))
            if now == "raises before the step":
                boom()
            if now == "raises in the step":
                Tripwire.action = boom
            if now == "breaks before the step":
                break
            engine.train_batch(data)
            if now == "raises after the step":
                boom()
            if now == "breaks after the step":
                break
            if now == "calls state_dict":
                data.state_dict()
            if now == "evaluates":
                dpd.evaluate(engine, Rows(8), **FIELDS)
    finally:
        data.save_checkpoint(folder / "run")


def outputs(job):
    """What each rank has printed: its log, and then the traceback that it ended with."""
    return [log + (error or "") for log, error in zip(job.logs, job.errors, strict=True)]


def assert_ended_soon(folder):
    assert time.time() - float((folder / "began").read_text()) < SOON


@pytest.mark.parametrize(
    ("world", "stages", "culprit", "what", "is_bare", "its_call"),
    [
        (4, 2, 0, "raises before the step", False, "save_checkpoint() after step 2"),
        (3, 3, 1, "raises in the step", False, "save_checkpoint() after step 2"),
        (4, 2, 3, "raises after the step", False, "save_checkpoint() after step 3"),
        (3, 3, 2, "raises after the step", True, "save_checkpoint() after step 3"),
        (2, 1, 1, "breaks before the step", False, "save_checkpoint() after step 2"),
        (4, 2, 1, "breaks after the step", False, "save_checkpoint() after step 3"),
        (4, 2, 0, "calls state_dict", False, "state_dict() after step 3"),
        (2, 2, 0, "calls state_dict", True, "state_dict() after step 3"),
        (3, 3, 2, "evaluates", False, "evaluate() after step 3"),
    ],
)
def test_every_rank_says_who_called_what(tmp_path, world, stages, culprit, what, is_bare, its_call):
    job = launch(world, misstep, tmp_path, stages, culprit, what, is_bare, may_fail=True, timeout=90)
    assert_ended_soon(tmp_path)
    assert all(job.exit_codes)
    assert not dpd.list_checkpoints(tmp_path / "run")
    for output in outputs(job):
        assert f"rank {culprit} has called {its_call} (at {__file__}:" in output, output
        if "raises" in what:
            assert output.index("ValueError: the first error") < output.index("collective mismatch")
            assert f"rank {culprit} raised ValueError: the first error" in output


def pids():
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, os.getpid())
    return found


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def leave_and_linger(folder, is_trained):
    """Rank 1 leaves the loop and makes no other call, but lives for as long as rank 0 does."""
    engine, data = wrapped(2)
    first, _ = pids()
    for step in data.steps(max_steps=6):
        if step.number == 3 and rank() == 1 and not is_trained:
            break
        engine.train_batch(data)
        if step.number == 3 and rank() == 1:
            break
    (folder / "began").write_text(str(time.time()))
    while not has_ended(first):
        time.sleep(0.1)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_rank_that_only_leaves_the_loop_is_named(tmp_path, is_trained):
    job = launch(2, leave_and_linger, tmp_path, is_trained, may_fail=True, timeout=60)
    assert_ended_soon(tmp_path)
    assert f"rank 1 has left the loop over steps() after step {2 + is_trained}" in outputs(job)[0]
    assert job.exit_codes == [1, 0]


def fail_in_evaluation(folder):
    engine, data = wrapped(3)
    if rank() == 1:
        (folder / "began").write_text(str(time.time()))
        Tripwire.action = boom
    try:
        dpd.evaluate(engine, Rows(8), **FIELDS)
    finally:
        data.save_checkpoint(folder / "run")


def test_an_error_in_the_model_during_an_evaluation_is_shown_by_all(tmp_path):
    job = launch(3, fail_in_evaluation, tmp_path, may_fail=True, timeout=60)
    assert_ended_soon(tmp_path)
    assert all("rank 1 raised ValueError: the first error" in output for output in outputs(job))


def raise_beside(folder, what):
    """Rank 1 raises, and waits in its `finally`, while the others wait inside the engine."""
    engine, data = wrapped(2)
    for _ in data.steps(max_steps=1):
        engine.train_batch(data)
    (folder / "began").write_text(str(time.time()))
    try:
        if rank() == 1:
            Tripwire.action = refuse if what == "evaluate" else boom
        if what == "evaluate":
            dpd.evaluate(engine, Rows(8), **FIELDS)
        engine.eval_batch(iter([(torch.ones(2, WIDTH), torch.ones(2, WIDTH))] * 2))
    finally:
        if what == "eval_batch, with a barrier":
            dist.barrier()
        data.save_checkpoint(folder / "run")


def refuse():
    raise dpd.DataError("the first error")


@pytest.mark.parametrize("what", ["eval_batch, with a barrier", "evaluate"])
def test_an_error_ends_the_wait_of_ranks_that_are_inside_the_engine(tmp_path, what):
    job = launch(2, raise_beside, tmp_path, what, may_fail=True, timeout=60)
    assert_ended_soon(tmp_path)
    for output in outputs(job):
        assert re.search(r"rank 1 raised \w+: the first error", output)


def raise_beside_own_collective(folder):
    """Nothing proves that rank 0 won't come. It leaves its wait once it has logged rank 1's error."""
    engine, data = wrapped(2)
    heard = threading.Event()
    logging.getLogger("ds_pipeline_data").addFilter(
        lambda record: ("the first" in record.getMessage() and heard.set()) or 1
    )
    (folder / "began").write_text(str(time.time()))
    try:
        if rank() == 1:
            boom()
        heard.wait()
    except ValueError:
        data.state_dict()
    else:
        data.state_dict()
    return engine.global_steps


def test_an_error_is_shown_by_ranks_that_wait_elsewhere_and_ends_nothing(tmp_path):
    job = launch(2, raise_beside_own_collective, tmp_path, timeout=60)
    assert_ended_soon(tmp_path)
    assert all("WARNING: rank 1 raised ValueError: the first error" in log for log in job.logs)


def alike_but_for(folder, what):
    engine, data = wrapped(2)
    _, other_data = wrapped(2)
    if what == "the engine":
        (other_data if rank() else data).state_dict()
    if what == "wait":
        data.save_checkpoint(folder, wait=rank() == 0)
    if what == "eval_batch":
        if rank() == 0:
            engine.eval_batch(iter([]))
        data.state_dict()


@pytest.mark.parametrize(
    ("what", "words"), [("the engine", "for another engine"), ("wait", "wait=False"), ("eval_batch", "state_dict()")]
)
def test_calls_that_differ_only_a_little_are_told_apart(tmp_path, what, words):
    for output in outputs(launch(2, alike_but_for, tmp_path, what, may_fail=True, timeout=60)):
        assert "collective mismatch" in output
        assert words in output


def other_limits():
    engine, data = wrapped(1)
    for _ in data.steps(max_steps=2 + rank()):
        engine.train_batch(data)
    return data.state_dict()


def test_a_message_is_never_taken_for_one_of_another_call():
    job = launch(2, other_limits, may_fail=True, timeout=60)
    for output in outputs(job):
        assert "collective mismatch" in output
        assert "state_dict()" in output
        assert "steps()" in output


def saving_while_others_disagree(folder):
    from ds_pipeline_data.checkpoint.snapshot import Snapshot

    engine, data = wrapped(2)
    write_to = Snapshot.write_to
    # For longer than it takes to find the disagreement and to end a rank that is blocked.
    Snapshot.write_to = lambda self, writer: (time.sleep(10), write_to(self, writer))
    for step in data.steps(max_steps=6):
        if step.number == 2 and rank() == 1:
            data.state_dict()
        engine.train_batch(data)
        data.save_checkpoint(folder, wait=False)


def test_a_save_in_the_background_is_finished_although_the_ranks_disagree(tmp_path):
    job = launch(2, saving_while_others_disagree, tmp_path, may_fail=True, timeout=90)
    assert all("collective mismatch" in output for output in outputs(job))
    assert dpd.find_checkpoint(tmp_path).step == 1


def vanish(folder, culprit, how, where):
    """Rank `culprit` freezes or is killed. One that is frozen is killed once the others have ended."""
    os.environ["DS_PIPELINE_DATA_SILENCE_SECONDS"] = "5"
    ranks = pids()

    def go():
        if rank() != culprit:
            return
        (folder / "began").write_text(str(time.time()))
        if how == signal.SIGSTOP and os.fork() == 0:
            while not all(has_ended(pid) for pid in ranks if pid != ranks[culprit]):
                time.sleep(0.1)
            os.kill(ranks[culprit], signal.SIGKILL)
            os._exit(0)
        os.kill(os.getpid(), how)

    class Vanishing:
        def __reduce__(self):
            go()
            return int, ()

    engine, data = wrapped(2)
    for step in data.steps(max_steps=6):
        if step.number == 3 and where == "in the model":
            Tripwire.action = go
        if step.number == 3 and where == "before the gradients' all-reduce" and rank() == culprit:
            engine.allreduce_gradients = lambda **_: go()
        if step.number == 3 and where == "while the others hold the GIL":
            go()
            # For longer than the limit on silence, so that the survivors could take each other for frozen.
            ctypes.PyDLL(None).sleep(7)
        engine.train_batch(data)
        if step.number == 3 and where == "between steps":
            go()
        if step.number == 3 and where == "before a broadcast":
            go()
            dist.broadcast_object_list([None], src=culprit)
        if step.number == 3 and where == "in a save":
            data.save_checkpoint(folder / "run", client_state={"it": Vanishing()})


@pytest.mark.parametrize(
    ("culprit", "how", "where", "words"),
    [
        (0, signal.SIGSTOP, "in the model", "has not answered for 5 s"),
        (3, signal.SIGSTOP, "between steps", "has not answered for 5 s"),
        (1, signal.SIGSTOP, "before a broadcast", "has not answered for 5 s"),
        (2, signal.SIGSTOP, "in a save", "has not answered for 5 s"),
        (3, signal.SIGKILL, "in the model", "has ended unexpectedly"),
        (3, signal.SIGKILL, "before the gradients' all-reduce", "has ended unexpectedly"),
        (3, signal.SIGKILL, "while the others hold the GIL", "has ended unexpectedly"),
    ],
)
def test_a_frozen_or_killed_rank_is_named_by_all(tmp_path, culprit, how, where, words):
    job = launch(4, vanish, tmp_path, culprit, how, where, may_fail=True, timeout=90)
    assert_ended_soon(tmp_path)
    for number, output in enumerate(outputs(job)):
        assert number == culprit or f"rank {culprit} on {os.uname().nodename} {words}" in output


def merely_slow():
    """Each thing here looks for a while like a rank that is frozen or has gone its own way."""
    os.environ["DS_PIPELINE_DATA_SILENCE_SECONDS"] = "4"
    engine, data = wrapped(2)
    other_engine = make_engine(2)
    other_data = dpd.wrap(Rows(64), other_engine, **FIELDS)
    ranks = pids()
    for step in data.steps(max_steps=3):
        if step.number in (1, 3) and rank() == 1:
            # A native call that keeps the GIL, as `json.load` of a large file does.
            ctypes.PyDLL(None).sleep(7)
        engine.train_batch(data)
        if step.number == 1:
            for _ in other_data.steps():
                other_engine.train_batch(other_data)
                break
            time.sleep(3 * rank())
        if step.number == 2:
            dist.barrier()
            if rank() == 0 and (child := os.fork()) == 0:
                # As a scheduler suspends a job.
                for number in (signal.SIGSTOP, signal.SIGCONT):
                    for pid in ranks:
                        os.kill(pid, number)
                    time.sleep(5 * (number == signal.SIGSTOP))
                os._exit(0)
            if rank() == 0:
                os.waitpid(child, 0)
    if rank() == 0:
        # Work of its own, after the other has ended.
        while not has_ended(ranks[1]):
            time.sleep(0.1)
        time.sleep(1.5)
    return engine.global_steps


def test_ranks_that_are_slow_suspended_or_finished_raise_no_alarm():
    job = launch(2, merely_slow)
    assert job.results == [3, 3]
    assert "ERROR" not in job.log


def own_collectives(folder):
    """Healthy uses of the program's own collectives, each for longer than it takes to believe a deadlock."""
    engine, data = wrapped(2)
    dist.barrier()
    # In step with the heartbeat, so that it finds the ranks at the same lines each time.
    began = time.monotonic()
    for step in data.steps(max_steps=14):
        Tripwire.action = lambda: time.sleep(0.02)
        loss = engine.train_batch(data)
        if rank() == 0:
            time.sleep(max(0, began + step.number / 2 - time.monotonic()))
        dist.all_reduce(loss)

    time.sleep(6.5 * rank())
    dist.barrier()
    dpd.evaluate(engine, Rows(8), **FIELDS)
    data.save_checkpoint(folder)


def fail_on_all_and_go_on(folder):
    engine, data = wrapped(1)
    Tripwire.action = boom
    with pytest.raises(ValueError, match="the first error"):
        engine.train_batch(data)
    Tripwire.action = None
    time.sleep(6.5 * rank())
    engine.eval_batch(iter([(torch.ones(2, WIDTH), torch.ones(2, WIDTH))] * 2))
    data.save_checkpoint(folder)


def inside_an_except_block(folder):
    engine, data = wrapped(2)
    try:
        if rank() == 1:
            boom()
        raise SystemExit
    except (ValueError, SystemExit):
        for step in data.steps(max_steps=3):
            if step.number == 2 and rank() == 0:
                time.sleep(15)
            engine.train_batch(data)
        data.save_checkpoint(folder)


@pytest.mark.parametrize("program", [own_collectives, fail_on_all_and_go_on, inside_an_except_block])
def test_a_healthy_program_that_waits_in_its_own_collectives_raises_no_alarm(tmp_path, program):
    assert "ERROR" not in launch(2, program, tmp_path).log
    assert dpd.find_checkpoint(tmp_path) is not None


def never_coming():
    from ds_pipeline_data.engines.adapter import adapt

    engine, data = wrapped(2)
    first, _ = pids()
    adapt(engine).communicator().allow_silence(2, exactly=True)
    if rank() == 0:
        data.state_dict()
    while not has_ended(first):
        time.sleep(0.1)


def test_a_live_rank_that_never_comes_is_named_with_its_line_at_the_limit():
    error = launch(2, never_coming, may_fail=True, timeout=60).errors[0]
    assert f"while rank 1 is in the program's own code after step 0 (its last call was wrap(), at {__file__}:" in error
    assert "DEEPSPEED_TIMEOUT" in error


def bad_limit():
    os.environ["DS_PIPELINE_DATA_SILENCE_SECONDS"] = "soon"
    wrapped(2)


def test_a_limit_that_is_no_time_is_refused():
    assert all("SILENCE_SECONDS='soon'" in error for error in launch(2, bad_limit, may_fail=True).errors)
