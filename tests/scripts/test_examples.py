"""Each example, stopped on 2x2 and resumed on 3x1, against an uninterrupted run in one process."""

import importlib
import re

import pytest
from harness import ROOT, launch

EXAMPLES = [
    "examples.token_budget",
    "examples.preference_pairs",
    "examples.resolution_buckets",
    "examples.vision_language",
    "examples.audio_classifier",
]
STEPS = 12


def run_all(folder, stages, steps):
    found = {}
    for name in EXAMPLES:
        arguments = ["--stages", str(stages), "--steps", str(steps), "--output", str(folder / name)]
        returned = importlib.import_module(name).main(arguments)
        found[name] = returned if isinstance(returned, tuple) else (returned, None)
    return found


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The uninterrupted run, the one that is stopped, the one that resumes it, and one process up to the stop."""
    whole, moved, short = map(tmp_path_factory.mktemp, ("whole", "moved", "short"))
    jobs = [launch(1, run_all, whole, 1, STEPS), launch(4, run_all, moved, 2, 5), launch(3, run_all, moved, 3, STEPS)]
    jobs.append(launch(1, run_all, short, 1, 5))
    for job in jobs:
        assert all(result == job.results[0] for result in job.results)
    return [job.results[0] for job in jobs]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_learns_and_resumes_on_another_layout_with_the_same_steps(runs, name):
    whole, stopped, resumed, _ = (run[name][0] for run in runs)
    assert (len(stopped), len(whole)) == (5, STEPS)
    assert stopped + resumed == pytest.approx(whole, abs=1e-4)
    assert sum(whole[-3:]) < 0.7 * sum(whole[:3])


def test_every_held_out_pair_is_scored_once(runs):
    whole, stopped, resumed, short = (run["examples.preference_pairs"][1] for run in runs)
    assert [result.loss_terms for result in (whole, stopped, resumed)] == [53] * 3
    assert resumed.metrics == pytest.approx(whole.metrics, abs=1e-4)
    assert stopped.metrics == pytest.approx(short.metrics, abs=1e-4)
    assert whole.metrics["accuracy"] > 0.8
    assert whole.metrics["margin"] > stopped.metrics["margin"] > 0


def test_fixed_timesteps_give_the_same_losses_on_another_layout(runs):
    whole, stopped, resumed, short = (run["examples.resolution_buckets"][1] for run in runs)
    assert len({result.loss for result in whole.values()}) == 3
    for timestep, result in whole.items():
        assert resumed[timestep].loss == pytest.approx(result.loss, abs=1e-4)
        assert stopped[timestep].loss == pytest.approx(short[timestep].loss, abs=1e-4)
        assert [run[timestep].samples for run in (whole, stopped, resumed)] == [14 + 8 + 5] * 3


def test_the_moving_average_moves_between_layouts(runs):
    whole, stopped, resumed, short = (run["examples.audio_classifier"][1] for run in runs)
    assert len(whole["scores"]) == 37
    assert resumed["scores"] == pytest.approx(whole["scores"], abs=1e-3)
    assert stopped["scores"] == pytest.approx(short["scores"], abs=1e-3)
    assert resumed["auc"] == whole["auc"] > 0.8


def test_every_example_is_listed_and_tested():
    scripts = {f"examples/{path.name}" for path in ROOT.glob("scripts/examples/*.py")}
    listed = re.findall(r"\]\(\.\./\.\./scripts/(.*?)\)", (ROOT / "docs/guides/sources.md").read_text())
    assert set(listed) == scripts
    assert {f"{name.replace('.', '/')}.py" for name in EXAMPLES} == scripts
