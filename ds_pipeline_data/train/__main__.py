"""What `deepspeed --module ds_pipeline_data.train` and `python -m ds_pipeline_data.train` run."""

import sys

from .main import main

sys.exit(main())
