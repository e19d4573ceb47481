import contextlib
import gc
import os
from unittest import mock

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", HF_DATASETS_DISABLE_PROGRESS_BARS="1")

import devices
import local_ranks
import pytest

devices.configure_environment()

# A host that runs only scripts/test_gpu.sh needn't have Hypothesis.
with contextlib.suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=40,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="run the quick selection; see docs/internals/testing.md")
    parser.addoption("--histories", type=int, default=16, help="how many histories test_histories.py generates")
    parser.addoption("--model-histories", type=int, default=5, help="the same for test_model_histories.py")
    parser.addoption("--all-families", action="store_true", help="train every family of toy_families.py, not a few")
    parser.addoption("--history-seed", type=int, default=0, help="the seed that they are generated from")


def pytest_configure(config):
    if config.getoption("fast"):
        settings.register_profile("fast", settings.get_profile("seeded"), max_examples=10)
        settings.load_profile("fast")
        config.pluginmanager.register(FastSelection())


class FastSelection:
    """The plugin behind `--fast`. It selects tests by what they do, so that a new test needs no entry anywhere."""

    def __init__(self):
        self._make_rank = local_ranks.context.Process
        # By folder, the one test that may start ranks.
        self._engine_tests = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, config, items):
        """Keep the first case of each test, unless it is marked `slow` or runs a command."""
        first_cases = {}
        for item in items:
            if not item.get_closest_marker("slow") and "environment" not in item.fixturenames:
                first_cases.setdefault((item.parent, item.originalname), item)
                # A folder stays in one xdist worker, so that every run picks the same engine test.
                item.add_marker(pytest.mark.xdist_group(item.path.parent.name))
        selected = list(first_cases.values())
        config.hook.pytest_deselected(items=list(set(items) - set(selected)))
        items[:] = selected

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item):
        """Skip a test as it starts a rank, unless it is the first of its package's tests to do so."""
        folder = item.path.parent
        tests_a_package = (item.config.rootpath / "ds_pipeline_data" / folder.name).is_dir()

        def make_rank(*arguments, **options):
            if not tests_a_package or self._engine_tests.setdefault(folder, item) is not item:
                pytest.skip("--fast starts ranks for only one test of each package")
            return self._make_rank(*arguments, **options)

        with mock.patch.object(local_ranks.context, "Process", make_rank):
            return (yield)


@pytest.fixture
def environment(tmp_path):
    """For a command: this virtual environment, a free port, and a cache of its own."""
    from shell import environment_in

    return environment_in(tmp_path)


@pytest.fixture
def quick_refusals(monkeypatch):
    """Changed data is refused without the many reads, and the wait, that rule out rare noise and the clock."""
    monkeypatch.setattr("ds_pipeline_data.sources.changed_data._MOST_REREADS", 2)
    monkeypatch.setattr("ds_pipeline_data.sources.changed_data._CLOCK_TICK_SECONDS", 1e-4)


def pytest_collection_modifyitems(items):
    """The folders with the longest files go first, so that no process is left with one of them at the end."""
    first = ["scripts", "distributed", "train", "checkpoint", "docs", "feed"]
    items.sort(key=lambda item: first.index(item.path.parent.name) if item.path.parent.name in first else len(first))


def pytest_collection_finish():
    """Or every collection of garbage, here and in the workers that loaders fork, would go through all imports."""
    gc.freeze()
