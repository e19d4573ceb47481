"""Cutting rows into micro-batches by their lengths, against a search of every way to do it."""

import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from ds_pipeline_data.order.regrouping import Pool, cut, share_out

lengths = st.lists(st.integers(1, 40), min_size=3, max_size=7)


def burden(groups):
    return sum((len(group) * max(group)) ** 1.5 for group in groups)


def every_cut(rows, count):
    for owners in itertools.product(range(count), repeat=len(rows)):
        groups = [[row for row, owner in zip(rows, owners, strict=True) if owner == group] for group in range(count)]
        if all(groups):
            yield groups


@given(lengths, st.integers(1, 3))
def test_every_row_is_in_one_group_and_none_is_larger_than_padding_alone_would_make_it(rows, count):
    groups = cut([Pool(rows)], count)
    assert len(groups) == count
    assert sorted(row for group in groups for row in group.rows) == list(range(len(rows)))
    for group in groups:
        assert group.cost == len(group.rows) * max(rows[row] for row in group.rows)
        assert group.cost <= math.ceil(len(rows) / count) * max(rows)


@given(st.lists(st.integers(1, 40), min_size=6, max_size=6))
def test_no_other_cut_in_two_of_that_size_is_better(rows):
    found = [[rows[row] for row in group.rows] for group in cut([Pool(rows)], 2)]
    allowed = [other for other in every_cut(rows, 2) if all(len(one) * max(one) <= 3 * max(rows) for one in other)]
    # Each group's burden is rounded down.
    assert burden(found) < min(map(burden, allowed)) + 2


@given(st.lists(st.integers(1, 500), min_size=24, max_size=24), st.sampled_from([1, 2, 3]))
def test_replicas_get_as_many_groups_of_about_as_much_work_with_the_cheapest_at_the_ends(rows, replicas):
    groups = cut([Pool(rows)], 12)
    shares = share_out(groups, replicas)
    assert sorted(group for share in shares for group in share) == sorted(groups)
    assert {len(share) for share in shares} == {12 // replicas}
    work = [sum(group.cost for group in share) for share in shares]
    assert max(work) - min(work) <= max(group.cost for group in groups)
    for share in shares:
        costs = [group.cost for group in share]
        assert sorted([costs[0], costs[-1]]) == sorted(costs)[:2]
