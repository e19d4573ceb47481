"""Runs over conversations of which only one, far from the next rows, is of a kind that may have been read wrongly.

`stored/late-faults.json` has what `record` returned under each release, so this file uses only their names.
"""

import json
from contextlib import closing

from torch.utils.data import DataLoader

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream, load_tokenizer, open_corpus

TOKENIZER = load_tokenizer("bytes")
RECORDS = 80
FIELDS = {"inputs": "input_ids", "labels": "labels", "pad": {"input_ids": 0, "labels": -100}}
# The keys that the first answer of the odd record gets, and the columns that the record does.
KINDS = {
    "plain": ({"weight": 1}, {}),
    "weight": ({"weight": 0}, {}),
    "masked": ({"masked": True}, {}),
    "system": ({}, {"system": "S"}),
}


def chat(number, keys, columns):
    question = {"role": "user", "content": f"q{number}"}
    answer = {"role": "assistant", "content": "a"}
    return {"messages": [question, {**answer, **keys}, question, answer], **columns}


def rehearse(folder, kind, streaming):
    path = folder / f"{kind}.jsonl"
    records = [chat(number, {}, {}) for number in range(RECORDS - 1)] + [chat(RECORDS - 1, *KINDS[kind])]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    spec = CorpusSpec(str(path), messages="messages", packing="none", streaming=streaming)
    if streaming:
        source = DataLoader(TextStream(spec, TOKENIZER, 72), 2, drop_last=True)
    else:
        source = DataLoader(open_corpus(spec, TOKENIZER, 72, cache_dir=folder / "cache").train, 2, shuffle=False)
    return closing(dpd.Rehearsal(source, micro_batch_size=2, micro_batches=1, **FIELDS))


def digests(rehearsal, last):
    """A number for each row's labels, in the steps up to `last`."""
    rows = [row for _, batches in rehearsal.steps(max_steps=last) for _, labels in batches for row in labels]
    return [sum(place * label for place, label in enumerate(row.tolist())) for row in rows]


def record(folder):
    """For each kind, prepared and streamed: the state after one step, and the digest of the rest of the epoch."""
    runs = {}
    for kind in KINDS:
        for streaming in (False, True):
            with rehearse(folder, kind, streaming) as rehearsal:
                digests(rehearsal, 1)
                state = rehearsal.state_dict()
                runs[f"{kind} {streaming}"] = {"state": state, "rest": sum(digests(rehearsal, RECORDS // 2))}
    return runs
