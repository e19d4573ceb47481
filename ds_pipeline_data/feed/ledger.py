"""The run's own record, and the saved state that it makes with a source's."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import DataError, ResumeError
from ..sources.lookup import Row, advanced, bare, is_seekable, next_rows
from ..sources.protocol import State

FORMAT = 1


@dataclass
class Ledger:
    seed: int
    # Steps trained on, and how many of them the engine's own counter lacks.
    step: int = 0
    engine_lag: int = 0
    # [first, last, whether it has been passed over yet]
    skip_steps: list[list[Any]] = field(default_factory=list)
    # [step, source, position, row, replacement, cause]
    skipped_samples: list[list[Any]] = field(default_factory=list)
    # For look-ups: a new entry only where the rows of later steps stop following from the last.
    history: list[State] = field(default_factory=list)

    @staticmethod
    def of(state: Any) -> "Ledger":
        if not isinstance(state, Mapping) or not isinstance(state.get("format"), int):
            found = f"a dict with the keys {list(state)[:8]}" if isinstance(state, Mapping) else repr(state)[:80]
            raise ResumeError(
                f"the data state is {found}, not what data.state_dict() returned. Without it the data would begin "
                "again from its first row; if that is what you want, call data.restart()."
            )
        if state["format"] > FORMAT:
            raise ResumeError(
                f"the data state has format {state['format']}, and this release reads up to {FORMAT}. "
                "Upgrade ds_pipeline_data."
            )
        if missing := [name for name in (*_STORED, "source") if name not in state]:
            raise ResumeError(f"the data state is damaged: it lacks {missing}. Load another checkpoint.")
        return Ledger(**{name: copy.deepcopy(state[name]) for name in _STORED})

    def state(self, source: State) -> State:
        return copy.deepcopy({"format": FORMAT, **{name: getattr(self, name) for name in _STORED}, "source": source})

    def note(self, source: State, item_rows: int, step_items: int) -> None:
        """Record that the next step begins at `source` and has this size, unless the history implies it."""
        if not is_seekable(source):
            return
        self.history = [entry for entry in self.history if entry["step"] < self.step]
        entry = {"step": self.step, "seed": self.seed, "item_rows": item_rows, "step_items": step_items}
        entry["source"] = bare(source)  # type: ignore[assignment]
        if not self.history or _identity(_entry_at(self.history[-1], self.step)) != _identity(entry):
            self.history.append(entry)

    def plan_skip(self, first: int, last: int) -> None:
        if any(known[:2] == [first, last] for known in self.skip_steps):
            return
        if first <= self.step:
            raise DataError(
                f"step {first} has been trained on already: the run is at step {self.step}. To leave its data out, "
                f"load a checkpoint from before step {first}."
            )
        self.skip_steps.append([first, last, False])

    def due_skips(self) -> list[list[Any]]:
        return [known for known in self.skip_steps if known[0] == self.step + 1 and not known[2]]


_STORED = ("seed", "step", "engine_lag", "skip_steps", "skipped_samples", "history")


def _entry_at(entry: State, step: int, extra_steps: int = 0) -> State:
    steps = step - entry["step"] + extra_steps
    source = advanced(entry["source"], entry["seed"], entry["item_rows"], entry["step_items"], steps)
    return {**entry, "step": step, "source": source}


def _identity(entry: State) -> Any:
    """What decides the rows of the steps from here on. For one dataset, the micro-batch size doesn't."""
    if entry["source"].get("batched"):
        return entry["seed"], entry["source"], entry["item_rows"] * entry["step_items"]
    return entry


def rows_of_step(state: Mapping[str, Any], step: int) -> list[Row]:
    """The rows that a step trained on, or will at the present settings, from a state alone and at once.

    For map-style data in our order, and mixtures of it.
    """
    ledger = Ledger.of(state)
    if not is_seekable(state["source"]):
        raise DataError("this source orders itself, so a step's rows can't be computed. That needs map-style data.")
    earlier = [entry for entry in ledger.history if entry["step"] < step]
    if not earlier:
        raise DataError(f"there is no step {step} in this data: its first is {ledger.history[0]['step'] + 1}.")
    pending = sum(last - first + 1 for first, last, done in ledger.skip_steps if not done and first <= step)
    entry = _entry_at(earlier[-1], step - 1, pending)
    replaced = {(skip[1], skip[2]): skip[4] for skip in ledger.skipped_samples if skip[0] == step}
    rows = next_rows(entry["source"], entry["seed"], entry["item_rows"], entry["step_items"])
    return [row._replace(row=replaced.get((row.source, row.position), row.row)) for row in rows]
