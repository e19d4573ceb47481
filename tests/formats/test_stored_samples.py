"""What users have stored goes on in the same order. A new format adds files to `stored/`, and changes none."""

import json
from pathlib import Path

import pytest
from harness import launch
from simulation import Readers
from toy_corpora import QA, RECORDS, TOKENIZER, corpus, numbered, write_lines
from toy_sources import mixture
from toys import FIELDS, Rows, losses, make_engine, train

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream

STORED = Path(__file__).parent.parent / "stored"


def after_stored_state(source):
    state = {"format": 1, "seed": 7, "step": 0, "engine_lag": 0, "source": source}
    state.update(skip_steps=[], skipped_samples=[], history=[])
    with Readers(lambda _: mixture(), 2, 2, 2, state=state, shards=4, sharded=False) as readers:
        return [[list(held) for held in step] for step in readers.steps(12)]


def test_a_state_of_format_1_with_every_kind_of_source(caplog):
    stored = json.loads((STORED / "state-1.json").read_text())
    assert after_stored_state(stored["state"]) == stored["next"]
    assert "WARNING" not in caplog.text


def after_stored_checkpoint(folder):
    engine = make_engine(2)
    data = dpd.wrap(Rows(30, noisy=True), engine, **FIELDS)
    client_state = data.load_checkpoint(folder)
    trace = train(engine, data, max_steps=5)
    return client_state, [step["inputs"] for step in trace], losses(trace)


def test_a_checkpoint_of_format_1():
    client_state, rows, found = launch(2, after_stored_checkpoint, STORED / "checkpoint-1").results[0]
    assert rows == client_state["rows"]
    assert found == pytest.approx(client_state["losses"], abs=1e-5)


def corpus_rows(folder):
    (text := folder / "a.txt").write_text("".join(f"line {number}\n" for number in range(2000)))
    stream = TextStream(CorpusSpec(str(write_lines(folder / "a.jsonl", numbered(30))), streaming=True), TOKENIZER, 16)
    parts = [
        corpus(folder, text, 16, validation=0.4).validation,
        corpus(folder, write_lines(folder / "b.jsonl", RECORDS), 64, **QA).train,
    ]
    return [[len(rows), TOKENIZER.decode(rows[0]["input_ids"])] for rows in (*parts, list(stream))]


def test_the_same_files_give_the_rows_that_saved_positions_point_at(tmp_path):
    assert corpus_rows(tmp_path) == json.loads((STORED / "corpus-1.json").read_text())
