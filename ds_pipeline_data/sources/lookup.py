"""The rows of any stretch of map-style data, from its state alone."""

from typing import NamedTuple

import numpy as np

from ..order.shuffle import Order
from .mixture import part_seed, saved_plan
from .protocol import State


class Row(NamedTuple):
    """One sample of a step: the part of the mixture ("" without one), its row there, and its place in the run."""

    source: str
    row: int
    position: int


def is_seekable(state: State) -> bool:
    if state["kind"] == "mix":
        return all(map(is_seekable, state["parts"].values()))
    return bool(state["kind"] == "indexed")


def bare(state: State) -> State:
    """A seekable state without its digests."""
    if state["kind"] == "mix":
        return {**state, "parts": {name: bare(part) for name, part in state["parts"].items()}}
    return {name: value for name, value in state.items() if name != "next"}


def _rows_per_item(state: State, item_rows: int) -> int:
    return item_rows if state["batched"] else 1


def advanced(state: State, seed: int, item_rows: int, step_items: int, steps: int) -> State:
    """The bare state after some more steps of `step_items` items, all replicas' together."""
    if state["kind"] == "indexed":
        return {**bare(state), "position": state["position"] + steps * step_items * _rows_per_item(state, item_rows)}
    plan = saved_plan(state, seed, step_items if state["per_step"] else 1)
    parts = {
        name: advanced(part, seed, item_rows, plan.count(name, steps * step_items), 1)
        for name, part in state["parts"].items()
    }
    return {**state, "picks": plan.after(steps * step_items).picks, "parts": parts}


def next_rows(state: State, seed: int, item_rows: int, step_items: int, name: str = "") -> list[Row]:
    """The rows of the step that follows `state`."""
    if state["kind"] == "indexed":
        positions = state["position"] + np.arange(step_items * _rows_per_item(state, item_rows))
        rows = Order(state["length"], seed, state["shuffle"]).rows(positions)
        return [Row(name, row, position) for row, position in zip(rows.tolist(), positions.tolist(), strict=True)]
    plan = saved_plan(state, seed, step_items if state["per_step"] else 1)
    found = []
    for slot in range(step_items):
        part = plan.part_at(slot)
        here = advanced(state["parts"][part], seed, item_rows, plan.count(part, slot), 1)
        found += next_rows(here, part_seed(seed, part), item_rows, 1, part)
    return found
