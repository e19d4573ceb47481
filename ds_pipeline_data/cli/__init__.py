"""The `ds-pipeline-data` commands. All but `train` run in one process, with no launcher and no GPU."""
