"""Runs the doctor."""

import os
import sys

from .main import main

if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    # An ordinary exit would wait for a worker that is stuck in a dead mount or a driver.
    os._exit(code)
