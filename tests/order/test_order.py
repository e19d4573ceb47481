"""Keys, shuffles and the order of a mixture."""

import itertools
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ds_pipeline_data.order.keys import draw, draws, key
from ds_pipeline_data.order.mix_phases import WeightedOrder
from ds_pipeline_data.order.mix_plan import MixPlan
from ds_pipeline_data.order.mix_reading import Turns
from ds_pipeline_data.order.mixing import Interleave
from ds_pipeline_data.order.shuffle import Order, permute

seeds = st.integers(-(2**64), 2**64)
weights = st.dictionaries(st.sampled_from("abcde"), st.fractions(0, 50, max_denominator=1000), min_size=1).filter(
    lambda drawn: any(drawn.values())
)


def test_draw_is_splitmix64():
    # The published first outputs for the seed 1234567.
    assert [draw(1234567, position) for position in (1, 2)] == [6457827717110365317, 3203168211198807973]


@given(seeds, st.lists(st.integers(0, 2**63 - 1), min_size=1))
def test_array_draws_equal_single_draws(seed, positions):
    assert draws(key(seed), np.array(positions)).tolist() == [draw(key(seed), position) for position in positions]


def test_every_small_length_is_a_bijection():
    for length in [*range(1, 300), *range(4090, 4103), 16383, 16384, 16385, 65536, 65537]:
        assert np.array_equal(np.sort(permute(np.arange(length), length, 1, 0)), np.arange(length))


@given(st.integers(1, 200_000), seeds, st.integers(0, 10**6))
def test_any_length_is_a_bijection(length, seed, epoch):
    assert np.array_equal(np.sort(permute(np.arange(length), length, seed, epoch)), np.arange(length))


@given(st.integers(2**20, 2**62), seeds)
def test_huge_lengths_stay_in_range_without_repeats(length, seed):
    rows = permute(np.arange(length - 2000, length), length, seed, 0)
    assert len(set(rows.tolist())) == 2000
    assert 0 <= rows.min() <= rows.max() < length


@pytest.mark.parametrize("length", [2, 3, 4, 5])
def test_tiny_lengths_reach_every_permutation_evenly(length):
    seen = Counter(tuple(permute(np.arange(length), length, 0, epoch)) for epoch in range(6000))
    assert stats.chisquare([seen[order] for order in itertools.permutations(range(length))]).pvalue > 0.001


@pytest.mark.parametrize("length", [4097, 10**6, 10**12])
def test_neighbouring_offsets_land_evenly_and_independently(length):
    pairs = np.array([permute(np.arange(2), length, seed, 0) for seed in range(2500)])
    cells = pairs * 8 // length
    assert stats.chisquare(np.bincount(cells[:, 0] * 8 + cells[:, 1], minlength=64)).pvalue > 0.001
    within = permute(np.arange(4000), length, 3, 0)
    assert abs(stats.pearsonr(within[:-1] / length, within[1:] / length).statistic) < 0.05
    assert stats.chisquare(np.bincount(np.diff(within) % 16)).pvalue > 0.001


def test_the_next_seed_is_not_the_next_epoch():
    assert permute(np.arange(50), 50, 1, 0).tolist() != permute(np.arange(50), 50, 0, 1).tolist()


@given(st.integers(8, 60), seeds)
def test_every_epoch_holds_each_row_once_in_a_new_order(length, seed):
    epochs = Order(length, seed, True).rows(np.arange(3 * length)).reshape(3, length).tolist()
    assert all(sorted(epoch) == list(range(length)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3


def test_literal_orders_never_move():
    """Saved positions mean these orders. Changing one needs a new state format."""
    assert Order(10, 0, True).rows(np.arange(14)).tolist() == [9, 5, 4, 8, 2, 3, 7, 6, 1, 0, 2, 9, 0, 7]
    assert Order(50_000, 42, True).rows(np.arange(49_998, 50_003)).tolist() == [35759, 2914, 14714, 39806, 5532]
    assert Order(10**12, 7, True).rows(np.arange(3)).tolist() == [249663501195, 931663135538, 818523133604]
    mixed = Interleave({"a": Fraction(3), "b": Fraction(2), "c": Fraction(1)}, 0)
    assert "".join(map(mixed.at, range(24))) == "baabcaabbcaaabbacabcaaab"


@given(weights, seeds, st.integers(0, 10**15))
def test_a_mixture_can_be_sought_and_keeps_its_proportions(drawn, seed, start):
    mixed, total = Interleave(drawn, seed), sum(drawn.values())
    picks = Counter(mixed.at(position) for position in range(start, start + 60))
    for name, weight in drawn.items():
        assert mixed.count(name, start + 60) - mixed.count(name, start) == picks[name]
        assert abs(mixed.count(name, start) - start * weight / total) <= len(drawn)


@pytest.mark.parametrize("replicas", [2, 4, 8])
@pytest.mark.parametrize("ratio", [1, 3, 7])
def test_every_replica_sees_every_part(replicas, ratio):
    mixed = Interleave({"a": Fraction(1), "b": Fraction(ratio)}, 0)
    for replica in range(replicas):
        share = [mixed.at(replica + turn * replicas) for turn in range(600)].count("a") / 600
        assert share == pytest.approx(1 / (1 + ratio), abs=0.07)


@given(weights, st.integers(1, 4), st.integers(1, 5), st.integers(0, 30))
def test_a_plan_continues_from_any_slot_and_deals_each_item_once(drawn, width, replicas, stop):
    plan = MixPlan(WeightedOrder({0: drawn}, 0), width)
    later = plan.after(stop)
    assert [later.part_at(slot) for slot in range(30)] == [plan.part_at(stop + slot) for slot in range(30)]
    for name in drawn:
        count = later.count(name, 20 * replicas)
        turns = [itertools.takewhile(count.__gt__, Turns(later, [name], r, replicas).of(name)) for r in range(replicas)]
        assert sorted(itertools.chain(*turns)) == list(range(count))


def test_a_very_rare_part_is_found_at_once():
    plan = MixPlan(WeightedOrder({0: {"rare": Fraction(1), "common": Fraction(10**12)}}, 0), 1)
    assert len(list(itertools.islice(Turns(plan, ["rare"], 1, 4).of("rare"), 3))) == 3
