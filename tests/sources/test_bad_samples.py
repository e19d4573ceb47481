"""Samples that can't be read, under `on_error="skip"`."""

import pytest
from simulation import Readers, rehearse, rows_of
from torch.utils.data import DataLoader
from toys import Rows

import ds_pipeline_data as dpd


class Spoilt(Rows):
    def __init__(self, count, error=OSError):
        super().__init__(count, noisy=True)
        self.error = error

    def __getitem__(self, row):
        if row == 7:
            raise self.error("a torn file")
        return None if row == 3 else super().__getitem__(row)


def test_a_bad_sample_gets_the_same_replacement_on_every_layout_and_after_a_resume():
    def make(_):
        return Spoilt(12)

    with Readers(make, 1, 4, 1, on_error="skip") as one, Readers(make, 2, 1, 2, on_error="skip") as two:
        expected = one.steps(9)
        assert two.steps(4) == expected[:4]
        with Readers(make, 4, 1, 1, state=two.state(), on_error="skip") as four:
            assert four.steps(5) == expected[4:]
    assert {held[0] for step in expected for held in step} == set(range(12)) - {3, 7}


def test_skips_are_logged_counted_looked_up_and_capped(caplog):
    with rehearse(Spoilt(12), shuffle=False, on_error="skip", max_skips=5) as run:
        steps = [
            (step, [row for inputs, _ in batches for row in inputs[1].tolist()])
            for step, batches in run.steps(epochs=1)
        ]
        state = run.state_dict()
        with pytest.raises(dpd.DataError, match="more than max_skips=5"):
            rows_of(run, epochs=9)
    assert steps[-1][0].skipped_samples == len(state["skipped_samples"]) >= 2
    assert "Step 2: row 7 is replaced by row" in caplog.text
    assert [[found.row for found in dpd.rows_of_step(state, step.number)] for step, _ in steps] == [r for _, r in steps]


@pytest.mark.parametrize("error", [MemoryError, TypeError, AttributeError, NameError, ImportError])
def test_programming_errors_are_never_skipped(error):
    with rehearse(Spoilt(12, error), on_error="skip") as run, pytest.raises(dpd.DataError, match=error.__name__):
        rows_of(run, epochs=1)


def test_a_replacement_stays_within_what_a_sampler_chose():
    with rehearse(DataLoader(Spoilt(1000), 2, sampler=range(8)), on_error="skip") as run:
        assert {row for step in rows_of(run, epochs=5) for row in step} == {0, 1, 2, 4, 5, 6}
