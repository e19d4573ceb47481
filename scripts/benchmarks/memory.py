"""Peak memory while a corpus is prepared, and while a model is loaded."""

import json
import os
import random
import tempfile
import time
from pydoc_data.topics import topics

import local_ranks
import torch.distributed as dist

from ds_pipeline_data.corpus import CorpusSpec, load_tokenizer, open_corpus
from ds_pipeline_data.models import model_config, pipeline_module, split_model

from .measure import peak_memory, reset_peak_memory

MODEL = "HuggingFaceTB/SmolLM2-135M"


def _prepare(folder: str, tokenizer_name: str) -> tuple[int, int, float]:
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    tokenizer = load_tokenizer(tokenizer_name)
    before, began = reset_peak_memory(), time.perf_counter()
    corpus = open_corpus(CorpusSpec(f"{folder}/corpus.jsonl", packing="best_fit"), tokenizer, 2048, cache_dir=folder)
    return corpus.counts["tokens"], peak_memory() - before, time.perf_counter() - began


def preparing(quick: bool) -> None:
    words, chance = " ".join(topics.values()).split(), random.Random(0)
    for size in (10**5, 10**6) if quick else (10**8, 10**9):
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/corpus.jsonl", "w") as file:
                while file.tell() < size:
                    start = chance.randrange(len(words))
                    print(json.dumps({"text": " ".join(words[start : start + chance.randrange(50, 900)])}), file=file)
            ((tokens, peak, seconds),) = local_ranks.run(1, _prepare, folder, "bytes" if quick else MODEL)
        print(
            f"{size / 1e6:6,.1f} MB of JSON Lines: {tokens:,} tokens in {seconds:.0f} s, peak {peak / 1e6:.0f} MB "
            "above the start"
        )


def _load() -> tuple[int, int]:
    config = model_config(MODEL)
    before = reset_peak_memory()
    module = pipeline_module(split_model(config), dist.get_world_size(), weights=MODEL)
    return sum(parameter.nbytes for parameter in module.parameters()), peak_memory() - before


def loading(_: bool) -> None:
    for stages in (1, 4):
        for stage, (weights, peak) in enumerate(local_ranks.run(stages, _load)):
            print(
                f"{MODEL} in fp32, stage {stage} of {stages}: {weights / 1e6:.0f} MB of weights, peak {peak / 1e6:.0f} "
                "MB above the start"
            )
