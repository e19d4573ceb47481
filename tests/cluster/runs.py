"""A small YAML run that is started by a command on the two hosts, and watched from outside."""

import contextlib
import json

import psutil
import yaml
from commands import QUICKSTART
from harness import launch
from hosts import wait_until

import ds_pipeline_data as dpd
from ds_pipeline_data.train.main import main

# Only a hang should take this long, however busy the machine.
PATIENCE = 300
ENDLESS = 1_000_000


def _train(*arguments):
    return main([*map(str, arguments)])


class Run:
    """It has no end until `end_at` gives it one, so that no test depends on speed. The learning rate is constant."""

    def __init__(self, folder):
        self.config = folder / "config.yaml"
        self.output = folder / "run"
        self.log = folder / "log"
        self.log.touch()
        self._settings = yaml.safe_load(QUICKSTART.read_text())
        self._settings["model"]["config"].update(num_hidden_layers=2, attention_dropout=0.1)
        self._settings["train"].update(global_batch_size=6, lr=1e-3)
        self._settings["checkpoint"]["every"] = None
        self.end_at(ENDLESS)

    def end_at(self, step):
        """It holds from the next start."""
        self._settings["train"]["steps"] = step
        self.config.write_text(yaml.safe_dump(self._settings))

    def text(self):
        return self.log.read_text(errors="replace")

    def wait_until(self, condition):
        return wait_until(condition, PATIENCE, lambda: f"it didn't happen. The log ends with:\n{self.text()[-5000:]}")

    def wait_for_step(self, step):
        self.wait_until(lambda: len(self.losses()) >= step)

    def losses(self):
        return losses_in(self.output)

    def saved_step(self):
        return dpd.find_checkpoint(self.output / "checkpoints").step

    def uninterrupted_losses(self, ranks, *overrides):
        """Of the same run in one go, on one host and with no launcher."""
        folder = self.config.parent
        settings = [f"output_dir={folder / 'whole'}", f"data.cache_dir={folder / 'cache'}", *overrides]
        assert launch(ranks, _train, self.config, *settings, timeout=PATIENCE).results == [0] * ranks
        return losses_in(folder / "whole")


def ranks_on(hosts):
    """The living processes that run `--module ds_pipeline_data.train`."""
    found = []
    for host in hosts.all:
        for process in host.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.cmdline()[1:4] == ["-u", "-m", "ds_pipeline_data.train"]:
                    found.append(process)
    return found


def losses_in(output):
    metrics = output / "metrics.jsonl"
    return parse_losses(metrics.read_text() if metrics.exists() else "")


def parse_losses(text):
    """Fails if a step is missing or repeated. The last line may be in the middle of being written."""
    lines = [json.loads(line) for line in text.split("\n")[:-1]]
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    return [line["loss"] for line in lines]
