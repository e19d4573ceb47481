"""Record what the present code stores, and what comes after it, for the tests in tests/formats.

    python scripts/record_formats.py 2 'optional_keys/*' corpus_states.json

The number is that of the data state's format which the code writes, and the patterns choose among the records. Only
what isn't in tests/stored yet is written: a new case of tests/helpers/stored_cases.py, a new release's model, or
samples of a new format. To record a release, put it first on PYTHONPATH. Never delete a stored file to make a test
pass, because users hold files like it.
"""

import argparse
import fnmatch
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))

import stored_cases as cases
import stored_corpora
import stored_models
from harness import launch
from toys import losses

from ds_pipeline_data import __version__
from ds_pipeline_data.state.codec import FORMAT


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def record_case(case: cases.Case, target: Path) -> None:
    write_json(target, cases.run_case(case))


def record_engine_case(name: str, target: Path) -> None:
    ranks = [results[name] for results in launch(2, cases.run_engine_cases).results]
    record = {"steps": cases.steps_as_text(rank["trace"] for rank in ranks), "state": ranks[0]["state"]}
    if cases.ENGINE_CASES[name].has_lookup:
        record["rows_of_step"] = cases.looked_up_rows(record["state"], cases.ENGINE_STEPS)
    write_json(target, record)


def record_checkpoint(target: Path) -> None:
    traces = launch(4, cases.run_with_checkpoint, target).results
    without_dropout = launch(4, cases.run_with_checkpoint, dropout_after_stop=False).results
    expected = {
        "steps": cases.steps_as_text(traces),
        "losses": losses(traces[0]),
        "losses_without_dropout_after_stop": losses(without_dropout[0]),
    }
    write_json(target / "expected.json", expected)
    remove(target, "*.py")  # DeepSpeed's recovery script


def record_model(target: Path) -> None:
    ranks = launch(4, stored_models.train_and_save, target).results
    write_json(target / "expected.json", stored_models.joined(ranks))
    remove(target, "*.py")


def record_run(target: Path) -> None:
    """Record the run `mixed`, stopped early, with what its uninterrupted twin did; and `packed`, for `show`."""
    target.mkdir()
    cases.write_run_inputs(target)
    whole = launch(2, cases.run_yaml, target, "mixed.yaml", "output_dir=whole").results
    for config in ("mixed.yaml", "packed.yaml"):
        launch(2, cases.run_yaml, target, config, f"train.steps={cases.RUN_STOP}")
    expected = {
        "rows": whole[0]["rows"],
        "metrics": cases.run_metrics(target / "whole"),
        "torch_seeds": [rank["torch_seed"] for rank in whole],
        "shown": cases.show_step(target / "packed"),
    }
    write_json(target / "expected.json", expected)

    # Leave out what no test needs, and whatever names the folder in which this was recorded.
    remove(target, "whole", "packed/checkpoints", "cache/digests", "**/*.lock", "**/*.py")
    for origin in target.glob("*/origin.json"):
        write_json(origin, {**cases.read_json(origin), "working_directory": "."})
    for file in target.glob("*/launches.jsonl"):
        file.write_text(file.read_text(encoding="utf-8").replace(json.dumps(str(target)), '"."'), encoding="utf-8")


def record_generated_corpus(name: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_json(target, cases.GENERATED_CORPORA[name](Path(folder)))


def record_stream_of_two_windows(target: Path) -> None:
    """Record a stream's state well into the second window, and the rows before and after that."""
    with tempfile.TemporaryDirectory() as folder:
        stream = cases.stream_of_two_windows(Path(folder))
        rows = iter(stream)
        before = cases.hash_of_rows(itertools.islice(rows, cases.ROWS_BEFORE_STATE))
        state = cases.as_stored(stream.state_dict())
        write_json(target, {"before": before, "state": state, "after": cases.hash_of_rows(rows)})


def record_corpus_states(target: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        runs = stored_corpora.record(Path(folder), with_test_splits=FORMAT == 1)
    # A line for each run, since the rows would take thousands otherwise.
    lines = [f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items()]
    target.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


def remove(folder: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in list(folder.glob(pattern)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


def recorders(release: str) -> dict[str, Callable[[Path], None]]:
    """Return the function that writes each file or folder of a format, by its name."""
    return {
        **{f"states/{name}.json": partial(record_case, case) for name, case in cases.CASES.items()},
        **{f"optional_keys/{name}.json": partial(record_case, case) for name, case in cases.OPTIONAL_KEY_CASES.items()},
        **{f"engine_states/{name}.json": partial(record_engine_case, name) for name in cases.ENGINE_CASES},
        **{f"corpora/{name}.json": partial(record_generated_corpus, name) for name in cases.GENERATED_CORPORA},
        "corpora/stream_of_two_windows.json": record_stream_of_two_windows,
        "corpus_states.json": record_corpus_states,
        "checkpoint": record_checkpoint,
        "run": record_run,
        f"models/{release}": record_model,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("format", type=int, help="the number of the format that the present code writes")
    parser.add_argument("patterns", nargs="*", default=["*"], help="the records to write, by their names")
    parser.add_argument("--release", default=__version__, help="the name of this release's checkpoint of a model")
    given = parser.parse_args()
    folder = cases.STORED / f"format-{given.format}"
    for name, record in recorders(given.release).items():
        target = folder / name
        if target.exists() or not any(fnmatch.fnmatch(name, pattern) for pattern in given.patterns):
            continue
        # Elsewhere first, so that a failure leaves nothing that would pass for a finished record.
        with tempfile.TemporaryDirectory() as staging:
            staged = Path(staging, target.name)
            record(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged, target)
        print(f"Recorded {name}.")


if __name__ == "__main__":
    main()
