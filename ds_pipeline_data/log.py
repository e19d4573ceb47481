"""The library's logger, which is heard even when the program has set up no logging."""

import logging
import sys

from tqdm import tqdm


class _UnlessConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            level = "" if record.levelno <= logging.INFO else f"{record.levelname}: "
            # Above any progress bar, not through it.
            tqdm.write(f"[ds_pipeline_data] {level}{record.getMessage()}", file=sys.stderr)


log = logging.getLogger("ds_pipeline_data")
log.setLevel(logging.INFO)
log.addHandler(_UnlessConfigured())
