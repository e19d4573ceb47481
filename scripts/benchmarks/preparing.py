"""Preparing a corpus: its time against `datasets.map`, and its peak memory at two sizes."""

import json
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import datasets
import local_ranks

from ds_pipeline_data.corpus import CorpusSpec, load_tokenizer, open_corpus

from .measure import peak_memory, report, reset_peak_memory
from .memory import MODEL

ROUNDS = 3
SIZE = 10**8
ROW_LENGTH = 2048
_WORDS = " ".join(topics.values()).split(" ")
Batch = dict[str, list[Any]]


class Workload(NamedTuple):
    """A kind of corpus, and how each contender reads it."""

    file_name: str
    # Makes the next stretch of the file.
    write: Callable[[random.Random], str]
    settings: dict[str, Any]
    # The arguments of `load_dataset`, and the function for `map`.
    loading: dict[str, Any]
    tokenize: Callable[[Batch, Any], Batch]


class Measurement(NamedTuple):
    """The result of preparing a corpus once."""

    tokens: int
    seconds: float
    # The CPU time of the process and its children.
    cpu_seconds: float
    # In bytes, above the start. Children aren't counted, so it says nothing of `datasets`.
    peak: int


def _prose(chance: random.Random, fewest: int, most: int) -> str:
    start = chance.randrange(len(_WORDS) - most)
    return " ".join(_WORDS[start : start + chance.randrange(fewest, most)]).strip() or "."


def _document(chance: random.Random) -> str:
    return json.dumps({"text": _prose(chance, 50, 1200)}) + "\n"


def _paragraphs(chance: random.Random) -> str:
    return _prose(chance, 50, 1200) + "\n\n"


def _pair(chance: random.Random) -> str:
    return json.dumps({"prompt": _prose(chance, 10, 150), "completion": _prose(chance, 10, 300)}) + "\n"


def _tokenize_texts(batch: Batch, tokenizer: Any) -> Batch:
    return {"input_ids": tokenizer(batch["text"], return_attention_mask=False, verbose=False)["input_ids"]}


def _tokenize_pairs(batch: Batch, tokenizer: Any) -> Batch:
    """Return the least that a mask can be made from later: each pair's tokens, and where its completion begins."""
    texts = [prompt + completion for prompt, completion in zip(batch["prompt"], batch["completion"], strict=True)]
    encoded = tokenizer(texts, return_attention_mask=False, verbose=False)
    starts = [encoded.char_to_token(index, len(prompt)) for index, prompt in enumerate(batch["prompt"])]
    return {"input_ids": encoded["input_ids"], "completion_start": starts}


WORKLOADS = {
    "JSON Lines": Workload(
        "corpus.jsonl", _document, {"packing": "best_fit", "on_long": "cut"}, {"path": "json"}, _tokenize_texts
    ),
    "one text file": Workload(
        "corpus.txt", _paragraphs, {}, {"path": "text", "sample_by": "paragraph"}, _tokenize_texts
    ),
    "pairs": Workload(
        "corpus.jsonl",
        _pair,
        {"prompt": "prompt", "completion": "completion", "on_long": "cut"},
        {"path": "json"},
        _tokenize_pairs,
    ),
}


def _ours(workload: Workload, path: Path, tokenizer: Any, cache: Path, _: int) -> Callable[[], int]:
    corpus = open_corpus(CorpusSpec(str(path), **workload.settings), tokenizer, ROW_LENGTH, cache_dir=cache)
    return lambda: corpus.counts["tokens"] + corpus.report.cut_tokens


def _theirs(workload: Workload, path: Path, tokenizer: Any, cache: Path, processes: int) -> Callable[[], int]:
    loaded = datasets.load_dataset(**workload.loading, data_files=str(path), split="train", cache_dir=str(cache))
    mapped = loaded.map(
        workload.tokenize,
        batched=True,
        fn_kwargs={"tokenizer": tokenizer},
        remove_columns=loaded.column_names,
        num_proc=processes if processes > 1 else None,
    )
    return lambda: sum(len(chunk.values) for chunk in mapped.data["input_ids"].chunks)


def _measure(contender: Any, workload: Workload, path: Path, tokenizer_name: str, processes: int) -> Measurement:
    """Measure a contender from an empty cache. It prepares the corpus, and returns a function to count the tokens."""
    # One process uses all cores through the tokenizer's threads, and several use one each.
    os.environ["TOKENIZERS_PARALLELISM"] = "true" if processes == 1 else "false"
    multiprocessing.set_start_method("fork", force=True)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # Or `load_dataset` would wait for a request that counts it as a download.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = load_tokenizer(tokenizer_name)
    cache = path.with_name("cache")
    memory_before = reset_peak_memory()
    cpu_before = sum(os.times()[:4])
    began = time.perf_counter()
    count_tokens = contender(workload, path, tokenizer, cache, processes)
    seconds = time.perf_counter() - began
    cpu_seconds = sum(os.times()[:4]) - cpu_before
    peak = peak_memory() - memory_before
    tokens = count_tokens()
    shutil.rmtree(cache)
    return Measurement(tokens, seconds, cpu_seconds, peak)


def _in_new_process(contender: Any, workload: Workload, path: Path, quick: bool, processes: int = 1) -> Measurement:
    with ProcessPoolExecutor(1, local_ranks.context) as pool:
        return pool.submit(_measure, contender, workload, path, "bytes" if quick else MODEL, processes).result()


def _corpora(names: Iterable[str], size: int) -> Iterator[tuple[str, Workload, Path]]:
    """Yield each of these workloads with a file of `size` bytes, which lasts until the next is asked for."""
    for name in names:
        workload = WORKLOADS[name]
        chance = random.Random(0)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, workload.file_name)
            with path.open("wb") as file:
                while file.tell() < size:
                    file.write(workload.write(chance).encode())
            yield name, workload, path


def _summary(runs: list[Measurement]) -> str:
    seconds = statistics.median(run.seconds for run in runs)
    cpu_seconds = statistics.median(run.cpu_seconds for run in runs)
    return f"{runs[0].tokens:,} tokens in {seconds:.1f} s, {cpu_seconds:.1f} s of CPU"


def _against_datasets(name: str, workload: Workload, path: Path, quick: bool) -> list[Measurement]:
    """Print the ratio of our time to that of `datasets.map` at its best setting, and return our runs."""
    cores = len(os.sched_getaffinity(0))
    # The first round tries each setting, and the others keep to the best.
    trials = {count: _in_new_process(_theirs, workload, path, quick, count) for count in {1, cores}}
    for count, trial in trials.items():
        print(f"  {name}, datasets.map in {count} process(es): {_summary([trial])}", flush=True)
    processes = min(trials, key=lambda count: trials[count].seconds)
    theirs = [trials[processes]]
    ours = [_in_new_process(_ours, workload, path, quick)]
    for _ in range(1 if quick else ROUNDS - 1):
        theirs.append(_in_new_process(_theirs, workload, path, quick, processes))
        ours.append(_in_new_process(_ours, workload, path, quick))
    print(f"  {name}, datasets.map at its best: {_summary(theirs)}")
    print(f"  {name}, ours: {_summary(ours)}")
    report(f"{name}, time: ours / datasets.map", [run.seconds for run in ours], [run.seconds for run in theirs])
    return ours


def time_and_memory(quick: bool) -> None:
    """Print each workload's time against `datasets.map`, and then our peak memory at ten times the size."""
    size = 10**5 if quick else SIZE
    peaks = {}
    for name, workload, path in _corpora(WORKLOADS, size):
        peaks[name] = statistics.median(run.peak for run in _against_datasets(name, workload, path, quick))
    # Pairs take all that other JSON Lines do, and a mask and more examples besides.
    for name, workload, path in _corpora(["one text file", "pairs"], 10 * size):
        run = _in_new_process(_ours, workload, path, quick)
        label = f"{name}, peak memory: {10 * size / 1e6:,g} MB / {size / 1e6:,g} MB"
        note = f"{run.peak / 1e6:.0f} MB / {peaks[name] / 1e6:.0f} MB above the start; {_summary([run])}"
        print(f"{label:58} {run.peak / peaks[name]:7.3f}  {note}", flush=True)
