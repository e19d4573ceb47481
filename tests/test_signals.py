"""Signal handlers are given back."""

import itertools
import random
import signal

import pytest
from torch.utils.data import (
    DataLoader,
)
from toys import FIELDS, Rows, RowStream

import ds_pipeline_data as dpd
from ds_pipeline_data.signals import InstalledHandler


def handlers():
    return {number: signal.getsignal(number) for number in signal.valid_signals()}


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_signal_handlers_are_given_back_in_whatever_order_sources_are_closed(order):
    # Torch installs a handler of its own with its first workers, and keeps it.
    list(DataLoader([0], num_workers=1))
    before = handlers()
    sources = [DataLoader(Rows(8), 2, num_workers=1), DataLoader(RowStream(range(8)), 2, num_workers=1), Rows(8)]
    runs = [dpd.Rehearsal(source, 2, **FIELDS) for source in sources]
    for run in runs:
        next(run.steps())
    for index in order:
        assert signal.getsignal(signal.SIGURG) != before[signal.SIGURG]
        runs[index].close()
    assert handlers() == before


def test_they_are_given_back_when_a_source_is_refused():
    before = handlers()
    with pytest.raises(dpd.DataError):
        dpd.Rehearsal(Rows(0), 2)
    assert handlers() == before


def test_a_handler_that_the_program_has_installed_since_stays():
    def programs_own(*_):
        pass

    before = signal.getsignal(signal.SIGUSR2)
    ours = InstalledHandler(signal.SIGUSR2, lambda *_: random.random())
    signal.signal(signal.SIGUSR2, programs_own)
    ours.give_back()
    assert signal.signal(signal.SIGUSR2, before) is programs_own
