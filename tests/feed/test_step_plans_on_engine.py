"""Changing weights and `prepare(step)` on the real engine, through a skip, a resize and a move to another layout."""

import torch
from harness import launch
from toys import FIELDS, Rows, make_engine, samples_by_step, train

import ds_pipeline_data as dpd

APART = 1000
WEIGHTS = {"a": {1: 1, 4: 0}, "b": {1: 0, 4: 1, 7: 0}, "c": {1: 0, 7: 1}}


def stamp(batch, *, step):
    return {**batch, "noise": torch.full((len(batch["row"]), 1), float(step))}


def mixed(engine):
    parts = {name: Rows(100, first=APART * index) for index, name in enumerate(WEIGHTS)}
    return dpd.wrap(dpd.mix(parts, WEIGHTS), engine, shuffle=False, prepare=stamp, **FIELDS)


def live(folder):
    engine = make_engine(2)
    with mixed(engine) as data:
        data.skip_steps(2, 3)
        trace = train(engine, data, max_steps=4)
        engine.set_train_batch_size(8)
        trace += train(engine, data, max_steps=5)
        data.save_checkpoint(folder)
    engine = make_engine(1)
    with mixed(engine) as data:
        data.load_checkpoint(folder)
        return trace + train(engine, data, max_steps=8)


def test_each_step_has_its_own_weights_and_number_and_no_row_is_lost(tmp_path):
    # Each step's first row, and its number of rows. The skip passes over 8 rows of a.
    rows = [(0, 4), (12, 4), (16, 4), (APART, 4), (APART + 4, 8), (APART + 12, 8), (2 * APART, 8), (2 * APART + 8, 8)]
    expected = [[(first + row, (step,)) for row in range(count)] for step, (first, count) in enumerate(rows, 1)]
    assert samples_by_step(launch(2, live, tmp_path).results) == expected
