"""Reading a mixture's plan in blocks gives the order of format 1, which is defined one position at a time."""

import itertools
import math
import tracemalloc
from collections import Counter
from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from ds_pipeline_data.order.keys import draw, key
from ds_pipeline_data.order.mix_phases import WeightedOrder
from ds_pipeline_data.order.mix_plan import MixPlan
from ds_pipeline_data.order.mix_reading import SlotCursor, Turns
from ds_pipeline_data.order.mixing import Interleave

sizes = st.sampled_from([0, 1, 1, 2, 7, 300, Fraction(1, 3), Fraction(10**20 + 1, 10**19)])
weights = st.lists(sizes, min_size=1, max_size=12).filter(any)
weights = weights.map(lambda drawn: {f"part {number}": Fraction(size) for number, size in enumerate(drawn)})


def stored_order(drawn, seed):
    """Gives the name at a position, and how often it came before."""
    scale = math.lcm(*(weight.denominator for weight in drawn.values()))
    rarest_first = sorted((int(weight * scale), name) for name, weight in drawn.items() if weight)
    keys = [key(seed, "mix", level) for level in range(len(rarest_first))]

    def at(position):
        total = sum(weight for weight, _ in rarest_first)
        for stream, (weight, name) in zip(keys, rarest_first[:-1], strict=False):
            stretch = ((position + 1) * weight - 1) // total
            start, stop = stretch * total // weight, (stretch + 1) * total // weight
            place = start + draw(stream, stretch) % (stop - start)
            if place == position:
                return name, stretch
            position -= stretch + (place < position)
            total -= weight
        return rarest_first[-1][1], position

    return at


@given(weights, st.integers(0, 9), st.integers(0, 10**15), st.integers(0, 90))
def test_a_block_has_the_stored_order_and_each_pick_is_found_again(drawn, seed, start, length):
    mixed = Interleave(drawn, seed)
    picks = mixed.between(start, start + length)
    assert picks == list(map(stored_order(drawn, seed), range(start, start + length)))
    assert list(map(mixed.position_of, picks)) == list(range(start, start + length))


@given(weights, st.integers(1, 4), st.sampled_from([1, 2, 3, 20]), st.integers(0, 30))
def test_turns_and_counts_are_those_of_going_through_every_slot(drawn, width, replicas, stop):
    at = stored_order(drawn, 0)
    names = [at(slot // width)[0] for slot in range(stop, stop + 600)]
    plan = MixPlan(WeightedOrder({0: drawn}, 0), width).after(stop)

    cursor = SlotCursor(plan)
    for start in range(0, 100, replicas):
        assert cursor.advance(replicas) == Counter(names[start : start + replicas])

    replica = stop % replicas
    turns = Turns(plan, drawn, replica, replicas)
    for name in drawn:
        slots = [slot for slot, found in enumerate(names) if found == name]
        expected = [number for number, slot in enumerate(slots) if (slot - plan.open_slots) % replicas == replica]
        assert list(itertools.takewhile(len(slots).__gt__, turns.of(name))) == expected


def test_nothing_piles_up_for_a_part_that_has_dropped_its_turns():
    drawn = {"sharded": Fraction(9), "whole": Fraction(1)}
    turns = Turns(MixPlan(WeightedOrder({0: drawn}, 0), width=1), drawn, replica=0, replicas=1)
    turns.of("sharded")
    whole = turns.of("whole")
    tracemalloc.start()
    try:
        assert next(itertools.islice(whole, 1000, None)) == 1000
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # The other part's 9,000 turns would take 360 kB.
    assert held < 50_000
