"""The `ds-pipeline-data` commands. Each runs in one process, with no launcher and no GPU."""
