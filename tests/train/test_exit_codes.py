"""The YAML run's exit codes, which tell the kinds of stop apart only when asked to."""

import os
import signal

import torch.distributed as dist
from commands import QUICKSTART
from harness import launch

import ds_pipeline_data as dpd
from ds_pipeline_data.train.main import main

DETAILED = "--detailed-exit-codes"


def exit_codes(folder):
    def train(*arguments):
        settings = [f"output_dir={folder / 'run'}", f"data.cache_dir={folder / 'cache'}", "train.steps=5"]
        return main([str(QUICKSTART), *settings, "model.config.num_hidden_layers=2", *arguments])

    def train_until_file(*arguments):
        if dist.get_rank() == 0:
            (folder / "STOP").touch()
        return train(f"stop.file={folder / 'STOP'}", *arguments)

    def signal_rank_1(data, stop_on=dpd.PipelineData.stop_on, **triggers):
        stop_on(data, **triggers)
        if "signals" not in triggers:
            return
        dpd.PipelineData.stop_on = stop_on
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    codes = {"by default": train_until_file()}
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    codes["file"] = train_until_file(DETAILED)
    codes["time limit"] = train(DETAILED, "stop.after_minutes=1e-9")
    dpd.PipelineData.stop_on = signal_rank_1
    codes["signal"] = train(DETAILED)
    codes["stopped at the last step"] = train_until_file(DETAILED)
    codes["nothing left"] = train(DETAILED)
    return codes


def test_rank_0_alone_exits_with_the_code_of_a_stop_and_only_on_request(tmp_path):
    first, second = launch(2, exit_codes, tmp_path, timeout=300).results
    assert {case: code for case, code in first.items() if code} == {"file": 80, "signal": 81, "time limit": 82}
    assert set(second.values()) == {0}
    assert dpd.find_checkpoint(tmp_path / "run/checkpoints").step == 5
