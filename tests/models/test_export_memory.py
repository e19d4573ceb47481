"""An export holds a shard, and not the model."""

import pytest
from benchmarks.exporting import export_peak, save_base, save_checkpoint
from harness import launch


@pytest.mark.slow
@pytest.mark.parametrize("lora", [{}, None], ids=["merged", "whole"])
def test_exporting_ten_shards_takes_less_memory_than_three(tmp_path, lora):
    shard_bytes = save_base(tmp_path / "base", layers=20, width=768)
    launch(1, save_checkpoint, tmp_path, lora)
    (peak,) = launch(1, export_peak, tmp_path, lora).results
    assert peak < 3 * shard_bytes
