"""Split every causal language model that transformers has, at its default size, and write the table of the results.

    python scripts/families.py [--write] [family ...]

Each family gets a new process, which is timed and whose peak memory is read. With --write the table goes to
docs/reference/families.md. The exit code is 1 if a family crashes or passes a bound.
"""

import argparse
import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import local_ranks  # noqa: F401 (it sets one thread for each process, before torch is imported)
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ds_pipeline_data import DataError
from ds_pipeline_data.models import model_config, split_model
from ds_pipeline_data.models.split.trial import UnpackableError
from ds_pipeline_data.models.split.weightless import UnsplittableError

PAGE = Path(__file__).parents[1] / "docs/reference/families.md"
MOST_SECONDS = 20
MOST_BYTES = 1.5e9
PACKABLE, UNPACKED, REFUSED, CRASHED = "packable", "unpacked", "refused", "crashed"
# The beginning of the reason for a refusal that no check has foreseen.
UNFORESEEN = "its forward fails"

# A family's default is often a small member. These have the sizes of the largest ones.
LARGE: dict[str, dict[str, Any]] = {
    "llama-405b": {
        "model_type": "llama",
        "num_hidden_layers": 126,
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "vocab_size": 128256,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
    },
    "llama4-400b": {"model_type": "llama4", "num_local_experts": 128, "interleave_moe_layer_step": 2},
    "deepseek_v3-1t": {"model_type": "deepseek_v3", "n_routed_experts": 384, "first_k_dense_replace": 1},
    "qwen3_5_moe-397b": {
        "model_type": "qwen3_5_moe",
        "num_hidden_layers": 60,
        "hidden_size": 4096,
        "num_experts": 512,
        "moe_intermediate_size": 1024,
        "num_attention_heads": 32,
        "linear_num_value_heads": 64,
        "output_router_logits": True,
    },
    "gemma3-27b": {
        "model_type": "gemma3",
        "num_hidden_layers": 62,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
    },
}


@dataclass(frozen=True)
class Result:
    """One family's verdict, with the time that it took and the whole process's peak memory."""

    family: str
    verdict: str
    reason: str
    seconds: float
    peak_bytes: int

    @property
    def is_fault(self) -> bool:
        return self.verdict == CRASHED or self.seconds > MOST_SECONDS or self.peak_bytes > MOST_BYTES


def try_family(family: str) -> Result:
    """Split a family for packed rows, which makes every check that unpacked rows need first."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    began = time.perf_counter()
    try:
        split_model(model_config(None, LARGE.get(family, {"model_type": family})), packed=True)
        verdict, reason = PACKABLE, ""
    except UnpackableError as error:
        verdict, reason = UNPACKED, error.why
    except UnsplittableError as error:
        verdict, reason = CRASHED if error.why.startswith(UNFORESEEN) else REFUSED, error.why
    except DataError:
        verdict, reason = REFUSED, "transformers has no default config for it"
    seconds = time.perf_counter() - began
    return Result(family, verdict, reason, seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def sweep(families: list[str]) -> list[Result]:
    """Try each family in a process of its own, and print its result."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "transformers.modeling_utils", "transformers.generation.utils"])
    results = []
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        for result in pool.map(try_family, families):
            figures = f"{result.seconds:5.1f} s {result.peak_bytes / 1e9:5.2f} GB"
            print(f"{result.family:28} {figures}  {result.verdict:9} {result.reason}", flush=True)
            results.append(result)
    return results


def summary(results: list[Result]) -> str:
    """Return the counts and the worst figures, in words."""
    defaults = [result for result in results if result.family not in LARGE]
    packable, unpacked = (sum(result.verdict == verdict for result in defaults) for verdict in (PACKABLE, UNPACKED))
    slowest = max(results, key=lambda result: result.seconds)
    largest = max(results, key=lambda result: result.peak_bytes)
    return (
        f"Of the {len(defaults)} causal types in transformers {transformers.__version__}, **{packable + unpacked} are "
        f"accepted**, and {packable} of those take packed rows.\nThe slowest trial took {slowest.seconds:.1f} s "
        f"(`{slowest.family}`), and the largest process {largest.peak_bytes / 1e9:.2f} GB (`{largest.family}`), on one "
        "CPU core."
    )


def page(results: list[Result]) -> str:
    """Return the reference page, with one row for each verdict and reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for result in results:
        # transformers' own words, in brackets, would give each family a row.
        reason = result.reason.partition(" (")[0]
        groups.setdefault((result.verdict, reason), []).append(f"`{result.family}`")
    titles = {PACKABLE: "Accepted, packable", UNPACKED: "Accepted, unpacked", REFUSED: "Refused", CRASHED: "Crashed"}
    order = sorted(groups, key=lambda group: (list(titles).index(group[0]), -len(groups[group])))
    rows = [f"| {titles[verdict]} | {why} | {', '.join(groups[verdict, why])} |" for verdict, why in order]
    return "\n".join(
        [
            "# Families",
            "",
            "`python scripts/families.py --write` makes this page. It puts each family through",
            "[the trial](models.md#families) at its default config. Your model's own config decides, so `check` may",
            "accept a model whose family is refused here.",
            "A name with a size is a family at its largest, and isn't counted.",
            "",
            summary(results),
            "",
            "| Verdict | Why | Families |",
            "|---|---|---|",
            *rows,
            "",
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help="by default all")
    parser.add_argument("--write", action="store_true", help=f"write {PAGE.name}")
    given = parser.parse_args()
    if given.write and given.families:
        parser.error("--write needs all families, so name none")
    results = sweep(given.families or [*sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), *LARGE])
    print(summary(results))
    if given.write:
        PAGE.write_text(page(results))
    faults = [result.family for result in results if result.is_fault]
    if faults:
        sys.exit(f"These crashed, or took over {MOST_SECONDS} s or {MOST_BYTES / 1e9} GB: {', '.join(faults)}")


if __name__ == "__main__":
    main()
