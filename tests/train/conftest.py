import pytest


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """The override that gives the runs one cache of their own."""
    return f"data.cache_dir={tmp_path_factory.mktemp('cache')}"
