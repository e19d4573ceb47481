"""The quickstart, which starts the real launcher several times."""

import sys
from pathlib import Path

import pytest
from shell import finished

import ds_pipeline_data as dpd


@pytest.mark.skipif(not Path(sys.prefix, ".installed").exists(), reason="needs the environment of scripts/test.sh")
def test_the_quickstart_script(tmp_path, environment):
    output = finished(["scripts/quickstart.sh"], {**environment, "DPD_VENV": sys.prefix, "DPD_RUNS": str(tmp_path)})
    assert "Steps 1 to 40 are equal bit for bit" in output
    (run,) = tmp_path.glob("quickstart-*/resumed/checkpoints")
    assert dpd.find_checkpoint(run).layout == {"stages": 1, "replicas": 2, "tensor_ranks": 1}
