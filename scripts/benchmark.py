"""Us and the peers, interleaved in one run, as median ratios with their quartiles.

    pip install ".[benchmark]"
    python scripts/benchmark.py [--quick] [section ...]

docs/performance.md has the method and the current figures.
"""

import argparse
import logging
import warnings

import local_ranks  # noqa: F401 (it sets one thread for each process, before torch is imported)
from benchmarks import checkpoints, engine, loaders, memory, preparing, resume, scale

SECTIONS = {
    "step": engine.step_times,
    "tokens": loaders.token_files,
    "loaders": loaders.cheap_dataset,
    "wait": engine.waiting,
    "images": loaders.images,
    "resume": resume.first_batch,
    "save": checkpoints.saving_and_loading,
    "scale": scale.traffic,
    "gpu": engine.on_the_device,
}
# These take minutes, and download a tokenizer or a model.
ON_REQUEST = {"tokenize": preparing.against_datasets, "prepare": preparing.peak_by_size, "model": memory.loading}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"{', '.join(SECTIONS)}; and if named, {', '.join(ON_REQUEST)}")
    parser.add_argument("--quick", action="store_true", help="too few rounds to trust, to see that it runs")
    given = parser.parse_args()
    known = {**SECTIONS, **ON_REQUEST}
    if unknown := set(given.sections) - set(known):
        parser.error(f"unknown sections {sorted(unknown)}; choose from {list(known)}")
    logging.getLogger("ds_pipeline_data").setLevel(logging.WARNING)
    warnings.simplefilter("ignore")
    for name in given.sections or SECTIONS:
        print(f"\n== {name}", flush=True)
        known[name](given.quick)


if __name__ == "__main__":
    main()
