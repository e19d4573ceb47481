"""Runs over small corpora, in every way that a corpus can be passed, for `stored/format-*/corpus_states.json`.

Each example is one row, whose text names its corpus and its record, as in "a7=;". Release 2c519e0 has recorded these
runs, so this file uses only its names.
"""

import json
from contextlib import closing

from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream, TokenFileWriter, TokenRows, load_tokenizer, open_corpus

TOKENIZER = load_tokenizer("bytes")
LENGTH = 8
RECORDS = 24
TEST_RECORDS = 8
STEP_ROWS = 4
# In the second epoch of a source that stands alone.
STOP = 11
STEPS = 20


class Files:
    """Writes and opens corpora of `RECORDS` records in `folder`.

    Args:
        folder: Where the files and the cache go.
        rewritten: The records that get another answer of the same length.
        in_folders: Whether a corpus is named by its folder, and not by its file.
        with_test_split: Whether that folder has a test.jsonl too, which release 2c519e0 trained on.
    """

    def __init__(self, folder, rewritten=(), in_folders=False, with_test_split=False):
        self.folder = folder
        self.rewritten = rewritten
        self.in_folders = in_folders
        self.with_test_split = with_test_split

    def records(self, name, numbers):
        return [{"q": f"{name}{number}=", "a": "!" if number in self.rewritten else ";"} for number in numbers]

    def spec(self, name, **settings):
        folder = self.folder / name
        folder.mkdir(parents=True, exist_ok=True)
        files = {"train.jsonl": range(RECORDS)}
        if self.with_test_split:
            files["test.jsonl"] = range(RECORDS, RECORDS + TEST_RECORDS)
        for file, numbers in files.items():
            (folder / file).write_text("".join(json.dumps(record) + "\n" for record in self.records(name, numbers)))
        path = folder if self.in_folders else folder / "train.jsonl"
        return CorpusSpec(str(path), prompt="q", completion="a", packing="none", **settings)

    def rows(self, name="a"):
        return open_corpus(self.spec(name), TOKENIZER, LENGTH, cache_dir=self.folder / "cache").train

    def stream(self, name="a"):
        return TextStream(self.spec(name, streaming=True), TOKENIZER, LENGTH)

    def token_file(self):
        self.folder.mkdir(exist_ok=True)
        with TokenFileWriter(self.folder / "tokens", 257) as writer:
            for record in self.records("a", range(RECORDS)):
                writer.add(list((record["q"] + record["a"]).encode().ljust(LENGTH, b"\0")))
        return str(self.folder / "tokens.idx")


def sampled(rows):
    return DataLoader(rows, 2, sampler=SubsetRandomSampler(range(len(rows))))


# Each source, and the options of `wrap` that it needs.
SOURCES = {
    "prepared": lambda files: (files.rows(), {}),
    "concatenated": lambda files: (ConcatDataset([files.rows()]), {}),
    "sampled": lambda files: (sampled(files.rows()), {}),
    "stream": lambda files: (files.stream(), {}),
    "mixture": lambda files: (dpd.mix({"a": files.rows("a"), "b": files.rows("b")}, {"a": 3, "b": 1}), {}),
    "shards": lambda files: (lambda shard: files.rows("ab"[shard.index]), {"shards": 2}),
    "streamed shards": lambda files: (lambda shard: files.stream("ab"[shard.index]), {"shards": 2}),
    "subset": lambda files: (Subset(files.rows(), range(2, 22)), {}),
    "token rows": lambda files: (TokenRows(files.token_file(), LENGTH), {}),
    "token corpus": lambda files: (
        open_corpus(CorpusSpec(files.token_file()), TOKENIZER, LENGTH, cache_dir=files.folder / "cache").train,
        {},
    ),
}
# The sources whose number of rows follows the records in a folder.
IN_FOLDERS = ["prepared", "concatenated", "sampled", "stream", "mixture", "shards", "streamed shards"]
FIELDS = {"inputs": "input_ids", "labels": "input_ids", "pad": {"input_ids": 0}, "seed": 3}


def rehearse(name, files):
    source, options = SOURCES[name](files)
    return closing(dpd.Rehearsal(source, micro_batch_size=2, micro_batches=2, **FIELDS, **options))


def text_of(tokens):
    return bytes(token for token in tokens.tolist() if 0 < token < 256).decode()


def texts_of(rehearsal, last):
    """The text of each row, in the steps up to `last`."""
    steps = rehearsal.steps(max_steps=last)
    return [text_of(row) for _, batches in steps for inputs, _ in batches for row in inputs]


def record(folder, with_test_splits):
    """For each run, its rows up to step `STOP`, its state there, and its rows from there to step `STEPS`."""
    runs = {name: (name, Files(folder / name)) for name in SOURCES}
    for name in IN_FOLDERS:
        runs[f"{name} in folders"] = name, Files(folder / f"{name} in folders", in_folders=True)
        if with_test_splits:
            runs[f"{name} with tests"] = name, Files(folder / f"{name} tests", in_folders=True, with_test_split=True)
    recorded = {}
    for run, (name, files) in runs.items():
        with rehearse(name, files) as rehearsal:
            before = texts_of(rehearsal, STOP)
            recorded[run] = {"before": before, "state": rehearsal.state_dict(), "after": texts_of(rehearsal, STEPS)}
    return recorded
