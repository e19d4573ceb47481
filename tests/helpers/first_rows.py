"""Runs over a corpus whose rows have been corrected: some answers are cut off whole, which release 29c6cda kept.

`stored/rows-1.json` is what `record` returned under that release, so this file uses only its names. It always cut long
examples, which today takes `on_long="cut"`.
"""

import hashlib
import json
from contextlib import closing

from torch.utils.data import ConcatDataset, DataLoader, Dataset, WeightedRandomSampler

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer, open_corpus

TOKENIZER = load_tokenizer("bytes")
LENGTH = 24
STOP = 3
STEPS = 14


def spec_in(folder, **settings):
    path = folder / "pairs.jsonl"
    records = [{"q": f"{n}?" * (12 if n % 4 == 1 else 2), "a": f"it is {n}"} for n in range(40)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return CorpusSpec(str(path), prompt="q", completion="a", packing="best_fit", **settings)


def rows_in(folder, **settings):
    return open_corpus(spec_in(folder, **settings), TOKENIZER, LENGTH, cache_dir=folder / "cache").train


def stream_in(folder, **settings):
    return TextStream(spec_in(folder, streaming=True, **settings), TOKENIZER, LENGTH)


class OwnWrapper(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


def weighted(rows):
    return DataLoader(rows, 2, sampler=WeightedRandomSampler(range(1, len(rows) + 1), len(rows)), drop_last=True)


def streamed(stream, **settings):
    """With `drop_last`, since that release dropped short batches in any case."""
    return DataLoader(stream, 2, drop_last=True, **settings)


SOURCES = {
    "bare": rows_in,
    "loader with a worker": lambda folder, **more: DataLoader(rows_in(folder, **more), 2, True, num_workers=1),
    "own wrapper": lambda folder, **more: OwnWrapper(rows_in(folder, **more)),
    "stream": lambda folder, **more: streamed(stream_in(folder, **more)),
    "stream in a worker": lambda folder, **more: streamed(stream_in(folder, **more), num_workers=1),
    "mixture": lambda folder, **more: dpd.mix(
        {"rows": rows_in(folder, **more), "stream": streamed(stream_in(folder, **more))}, {"rows": 1, "stream": 1}
    ),
    # These two take note of the corpus's length when they are made.
    "concatenated": lambda folder, **more: ConcatDataset([rows_in(folder, **more)] * 2),
    "sampled": lambda folder, **more: weighted(rows_in(folder, **more)),
}


def rehearse(source):
    return closing(
        dpd.Rehearsal(source, micro_batch_size=2, micro_batches=2, inputs="input_ids", labels="labels", seed=3)
    )


def steps_of(rehearsal, last):
    """The epoch and a hash of each step up to `last`."""
    steps = []
    for step, batches in rehearsal.steps(max_steps=last):
        values = json.dumps([[inputs.tolist(), labels.tolist()] for inputs, labels in batches])
        steps.append(f"{step.epoch} {hashlib.sha256(values.encode()).hexdigest()[:10]}")
    return steps


def record(folder):
    """For each source, the state after `STOP` steps, and the steps that follow."""
    runs = {}
    for name, make in SOURCES.items():
        with rehearse(make(folder)) as rehearsal:
            steps_of(rehearsal, STOP)
            runs[name] = {"state": rehearsal.state_dict(), "steps": steps_of(rehearsal, STEPS)}
    return runs
