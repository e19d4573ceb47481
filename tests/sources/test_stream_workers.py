"""Streams in a loader's workers: their split, their seeds and their state."""

import pytest
from resumes import resumes
from simulation import Readers, rehearse, rows_of, state_after
from stored_cases import in_format_1
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    get_worker_info,
)
from torchdata.stateful_dataloader import StatefulDataLoader
from toys import RowStream, StatefulRowStream, hub_stream, sample

import ds_pipeline_data as dpd


@pytest.mark.parametrize("loader", [DataLoader, StatefulDataLoader])
def test_another_worker_count_for_a_stream_is_an_error_that_names_both(loader):
    state = state_after(loader(StatefulRowStream(range(40)), 2, num_workers=2), 2)
    with rehearse(loader(StatefulRowStream(range(40)), 2, num_workers=3)) as run:
        with pytest.raises(dpd.ResumeError, match="num_workers was 2 and is now 3"):
            run.load_state_dict(state)


def test_a_stream_that_every_worker_repeats_is_refused():
    class Unsplit(RowStream):
        def own_rows(self):
            return self.rows

    with rehearse(DataLoader(Unsplit(range(8)), 2, num_workers=2)) as run:
        with pytest.raises(dpd.DataError, match=r"all 2 workers.*get_worker_info"):
            rows_of(run, max_steps=1)


class UnevenWorkers(IterableDataset):
    """Two workers hold 10 and 100 rows, and every 25th row draws."""

    position = 0

    def rows(self):
        return [range(10), range(100, 200)][get_worker_info().id]

    def __iter__(self):
        for row in self.rows()[self.position :]:
            self.position += 1
            yield sample(row, noisy=row % 25 == 24)


class UnevenWorkersWithState(UnevenWorkers):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize(
    ("dataset", "interval", "replays"),
    [(UnevenWorkersWithState, 1, False), (UnevenWorkersWithState, 3, False), (UnevenWorkers, 1, True)],
)
def test_workers_of_uneven_length_draw_the_same_after_a_resume(dataset, interval, replays, caplog):
    def make(_):
        return StatefulDataLoader(dataset(), 2, num_workers=2, snapshot_every_n_steps=interval)

    expected, _, found = resumes(make, range(3, 21, 3), 26, sharded=False)
    assert sum(held[1] != 0 for step in expected for held in step) == 3
    assert found == {position: expected[position:] for position in found}
    assert ("Replayed" in caplog.text) == replays


@pytest.mark.parametrize(("position", "replays"), [(2, False), (9, True)])
def test_a_snapshot_without_the_workers_counts_is_used_only_while_they_took_strict_turns(position, replays, caplog):
    def make(_):
        return StatefulDataLoader(UnevenWorkersWithState(), 2, num_workers=2)

    expected, states, _ = resumes(make, [position], 26, sharded=False)
    del states[position]["source"]["snapshot"]["worker_batches"]
    with Readers(make, state=in_format_1(states[position]), sharded=False) as resumed:
        assert resumed.steps(26 - position) == expected[position:]
    assert ("Replayed" in caplog.text) == replays


def test_inexact_state_in_workers_leads_to_the_replay(caplog):
    def make(_):
        return StatefulDataLoader(hub_stream(120, 4).shuffle(seed=0, buffer_size=16), 2, num_workers=2)

    expected, _, found = resumes(make, range(2, 20, 3), 22, sharded=False)
    assert found == {position: expected[position:] for position in found}
    assert caplog.text.count("did not bring back") == len(found)


def test_own_state_in_workers_that_we_cannot_seed_is_used_with_a_warning(caplog):
    class Wrapper:
        def __init__(self):
            self.loader = StatefulDataLoader(StatefulRowStream(range(80)), 2, num_workers=1)
            self.state_dict, self.load_state_dict = self.loader.state_dict, self.loader.load_state_dict

        def __iter__(self):
            return iter(self.loader)

    expected, _, found = resumes(lambda _: Wrapper(), [3], 6, sharded=False)
    assert found[3] == expected[3:]
    assert "in workers that it starts itself" in caplog.text
