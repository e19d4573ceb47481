"""Kill a 2x2 job at random instants, restart it, and compare every step with an uninterrupted run.

    python scripts/chaos.py --kills 200 --seed 0

Only the ranks that this script starts, and their workers, are ever signalled.
"""

import argparse
import contextlib
import faulthandler
import json
import os
import random
import signal
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import local_ranks
import numpy as np
import psutil
import torch
from torch import nn

import ds_pipeline_data as dpd

WORLD, WIDTH, SAVE_EVERY, PATIENCE = 4, 128, 3, 60
STARTING, WORKING, SAVING = range(3)


class Noisy(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 101

    def __getitem__(self, row: int) -> dict[str, Any]:
        x = torch.randn(WIDTH) * random.random() + np.random.random()
        return {"x": x, "y": x.roll(row), "row": row}


def train(rank: int, meeting: str, folder: Path, phases: Any, handles_term: bool, until: int | None) -> None:
    import deepspeed

    os.dup2(os.open(f"{meeting}/{rank}.log", os.O_WRONLY | os.O_CREAT), 2)
    faulthandler.register(signal.SIGWINCH, 2, all_threads=False)
    local_ranks.join(rank, WORLD, meeting)
    torch.manual_seed(rank)
    rows: list[int] = []

    def loss_fn(output: torch.Tensor, labels: tuple[torch.Tensor, ...]) -> torch.Tensor:
        rows.extend(labels[1].tolist())
        return nn.functional.mse_loss(output, labels[0])

    layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.Tanh()) for _ in range(4)]
    module = deepspeed.pipe.PipelineModule(layers, 2, loss_fn=loss_fn)
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}}
    engine = deepspeed.initialize(model=module, optimizer=torch.optim.AdamW(module.parameters()), config=config)[0]
    loader = torch.utils.data.DataLoader(Noisy(), batch_size=2, shuffle=True, num_workers=1)
    trace = (folder / f"{Path(meeting).name}.{rank}.jsonl").open("w", buffering=1)
    with trace, dpd.wrap(loader, engine, inputs="x", labels=("y", "row"), seed=0) as data:
        data.stop_on(signals=[signal.SIGTERM] * handles_term)
        phases[rank] = WORKING
        data.load_checkpoint(folder / "checkpoints", missing_ok=True)
        for step in data.steps(max_steps=until):
            loss = engine.train_batch(data_iter=data).item()
            weights = zlib.crc32(b"".join(p.detach().numpy().tobytes() for p in module.parameters()))
            print(json.dumps({"step": step.number, "loss": loss, "rows": rows, "weights": weights}), file=trace)
            rows.clear()
            if step.number % SAVE_EVERY == 0 or step.is_last:
                phases[rank] = SAVING
                data.save_checkpoint(folder / "checkpoints", keep=2)
                phases[rank] = WORKING
                print(json.dumps({"saved": step.number}), file=trace)


class Life:
    """The job, from one start to its end."""

    def __init__(self, folder: Path, number: int, handles_term: bool = False, until: int | None = None) -> None:
        self._folder, self._meeting = folder, folder / f"life{number}"
        self._meeting.mkdir(parents=True)
        self.blow = "before any kill"
        self.phases = local_ranks.context.RawArray("i", WORLD)
        arguments = str(self._meeting), folder, self.phases, handles_term, until
        self.ranks = [local_ranks.context.Process(target=train, args=(rank, *arguments)) for rank in range(WORLD)]
        for rank in self.ranks:
            rank.start()

    def wait_for(self, condition: Any) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            if time.monotonic() > deadline or not all(rank.is_alive() for rank in self.ranks):
                self.fail("the job stopped making progress by itself")
            time.sleep(0.001)
        return found

    def workers(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [worker for rank in self.ranks for worker in psutil.Process(rank.pid).children()]
        return []

    def end(self, patience: float = PATIENCE) -> list[list[dict[str, Any]]]:
        """Each rank's trace, once all have ended by themselves."""
        deadline = time.monotonic() + patience
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        if any(rank.is_alive() for rank in self.ranks):
            self.fail("the job hung")
        files = [self._folder / f"{self._meeting.name}.{rank}.jsonl" for rank in range(WORLD)]
        return [[json.loads(line) for line in file.read_text().split("\n")[:-1]] for file in files]

    def fail(self, why: str) -> None:
        print(f"{self._meeting.name}, {self.blow}; exit codes {[rank.exitcode for rank in self.ranks]}")
        for rank in self.ranks:
            if rank.is_alive():
                os.kill(rank.pid, signal.SIGWINCH)  # For its stack.
                rank.join(0.5)
                rank.kill()
        logs = "".join(path.read_text()[-2000:] for path in sorted(self._meeting.glob("*.log")))
        raise SystemExit(f"{why}\n{logs}")


def live_and_die(folder: Path, number: int, chance: random.Random, tally: Counter[str]) -> list[list[dict[str, Any]]]:
    in_save, at_worker = number % 3 == 0, chance.random() < 0.3
    sent, victim = chance.choice([signal.SIGKILL, signal.SIGTERM]), chance.randrange(WORLD)
    handled = sent == signal.SIGTERM and not at_worker and chance.random() < 0.5
    delay, delay_in_save = chance.uniform(0, 0.8), chance.uniform(0, 0.03)
    life = Life(folder, number, handled)
    life.wait_for(lambda: STARTING not in life.phases)
    time.sleep(delay)
    workers = life.wait_for(life.workers) if at_worker else life.workers()
    target = workers[victim % len(workers)] if at_worker else psutil.Process(life.ranks[victim].pid)
    while in_save:
        life.wait_for(lambda: set(life.phases) == {SAVING})
        time.sleep(delay_in_save)
        if set(life.phases) == {SAVING}:
            break
        delay_in_save /= 2
    life.wait_for(lambda: in_save or SAVING not in life.phases)
    tally["inside a save"] += SAVING in life.phases
    with contextlib.suppress(psutil.NoSuchProcess):
        target.send_signal(sent)
    life.blow = f"{sent.name} to a {'worker' if at_worker else 'rank'}{' that handles it' * handled}"
    tally[life.blow] += 1
    if at_worker and not psutil.wait_procs([psutil.Process(life.ranks[0].pid)], 5)[0]:
        # The worker that checks the dataset at the start had already done its job.
        tally["that the job outlived, and was then killed"] += 1
        life.ranks[victim].kill()
    traces = life.end()
    if handled and any(rank.exitcode for rank in life.ranks):
        life.fail("a handled SIGTERM didn't end the job cleanly")
    if [worker for worker in psutil.wait_procs(workers, 2)[1] if worker.status() != psutil.STATUS_ZOMBIE]:
        life.fail("a worker outlived the job")
    return traces


def differences(lives: list[list[list[dict[str, Any]]]], whole: list[list[dict[str, Any]]]) -> list[str]:
    expected = [{line["step"]: line for line in trace if "step" in line} for trace in whole]
    problems, saved, reached = [], 0, 0
    for number, traces in enumerate(lives):
        for rank, trace in enumerate(traces):
            steps = [line for line in trace if "step" in line]
            if steps and not saved < steps[0]["step"] <= reached + 1:
                problems.append(
                    f"life {number} began at step {steps[0]['step']}, with {saved} saved and {reached} reached"
                )
            problems += [
                f"life {number}, rank {rank}: {line}" for line in steps if line != expected[rank][line["step"]]
            ]
        saved = max([saved, *(line.get("saved", 0) for trace in traces for line in trace)])
        reached = max([reached, *(line.get("step", 0) for trace in traces for line in trace)])
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, tally = random.Random(given.seed), Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "killed")
        lives = [live_and_die(folder, number, chance, tally) for number in range(given.kills)]
        last = 5 + max(line.get("step", 0) for traces in lives for trace in traces for line in [{}, *trace])
        lives.append(Life(folder, given.kills, until=last).end())
        problems = differences(lives, Life(Path(scratch, "whole"), 0, until=last).end(PATIENCE + last))
        if not all(trace and trace[-1] == {"saved": last} for trace in lives[-1]):
            problems.append("the last life didn't finish")
    print(f"{given.kills} kills: " + "; ".join(f"{count} {kind}" for kind, count in sorted(tally.items())))
    print("\n".join(problems[:20]) or f"All {last} steps have the rows, losses and weights of the uninterrupted run.")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
