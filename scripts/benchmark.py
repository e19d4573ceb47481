"""Measure the library against outside baselines, which take turns in one run, and print median ratios with quartiles.

    pip install ".[benchmark]"
    python scripts/benchmark.py [--quick] [section ...]

docs/reference/performance.md has the method and the current figures.
"""

import argparse
import logging
import warnings
from pathlib import Path

import local_ranks  # noqa: F401 (it sets one thread for each process, before torch is imported)
from benchmarks import (
    checkpoints,
    engine,
    exporting,
    global_steps,
    growth,
    head,
    loaders,
    memory,
    planning,
    preferences,
    preparing,
    regrouping,
    resume,
    scale,
    schedules,
    yaml_runs,
)

SECTIONS = {
    "step": engine.step_times,
    "tokens": loaders.token_files,
    "loaders": loaders.cheap_dataset,
    "wait": engine.waiting,
    "images": loaders.images,
    "resume": resume.first_batch,
    "save": checkpoints.saving_and_loading,
    "scale": scale.traffic,
    "growth": growth.mixtures_and_streams,
    "shares": global_steps.loads,
    "gpu": engine.on_the_device,
}
# These take minutes, and some download a tokenizer or a model.
ON_REQUEST = {
    "prepare": preparing.time_and_memory,
    "model": memory.loading,
    "export": exporting.peaks,
    "regroup": regrouping.step_times,
    "head": head.memory_and_time,
    "finetune": yaml_runs.finetuning,
    "dpo": preferences.dpo,
    "startup": yaml_runs.start_up,
    "plan": planning.memory,
    "recompute": planning.recomputation,
    "compile": planning.compiling,
    "sleep": schedules.idle_time,
    "schedules": schedules.llama_steps,
}
# The options that name the files which a section reads.
FILES = {"regroup": ["gsm8k", "shakespeare"], "finetune": ["gsm8k"], "dpo": ["gsm8k"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)}; and if named, {', '.join(ON_REQUEST)}")
    parser.add_argument("--quick", action="store_true", help="too few rounds to trust, to see that it runs")
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's test.jsonl, for regroup, finetune and dpo")
    parser.add_argument("--shakespeare", type=Path, help="the text of Tiny Shakespeare, for regroup")
    given = parser.parse_args()
    known = {**SECTIONS, **ON_REQUEST}
    if unknown := set(given.sections) - set(known):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {list(known)}")
    for name in given.sections:
        for option in FILES.get(name, []):
            path = getattr(given, option)
            if path is None or not path.is_file():
                parser.error(f"the section {name} needs a file as --{option}, which is {path}")
    logging.getLogger("ds_pipeline_data").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    for name in given.sections or SECTIONS:
        print(f"\n== {name}", flush=True)
        known[name](given.quick, *(getattr(given, option) for option in FILES.get(name, [])))


if __name__ == "__main__":
    main()
