"""The examples in the corpus room's docstrings run."""

import pytest
from docstrings import run_docstring_example

import ds_pipeline_data.corpus


@pytest.mark.parametrize("name", ds_pipeline_data.corpus.__all__)
def test_the_example_of_each_public_name_runs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    run_docstring_example(ds_pipeline_data.corpus, name)
