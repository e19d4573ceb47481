"""The YAML run as a script: `deepspeed --num_gpus 2 scripts/train.py configs/quickstart.yaml key=value`."""

import sys

from ds_pipeline_data.train.main import main

if __name__ == "__main__":
    sys.exit(main())
