"""Moving all readers to a saved state, or none of them."""

from collections.abc import Callable
from typing import Any, Literal

from ..errors import DataError, MismatchError, ResumeError
from ..log import log
from ..ranks.team import Team
from .leader import EngineView, Leader
from .ledger import Ledger

OnMismatch = Literal["raise", "continue", "restart"]


def restore(
    team: Team, leader: Leader | None, engine: EngineView, read_state: Callable[[], Any], on_mismatch: OnMismatch
) -> None:
    """Every rank calls this, and only readers call `read_state`."""
    if on_mismatch not in ("raise", "continue", "restart"):
        raise DataError(f'on_mismatch={on_mismatch!r} is not known. Use "raise", "continue" or "restart".')
    undo: list[Callable[[], None]] = []

    def move() -> None:
        if leader is None:
            return
        state = read_state()
        ledger = Ledger.of(state)
        leader.settle(engine.global_steps)
        for first, last, done in leader.ledger.skip_steps:
            if not done and first > ledger.step:
                ledger.plan_skip(first, last)
        undo.append(leader.way_back())
        leader.move_to(ledger, state["source"], loaded=True)
        leader.reader.resize(engine.micro_batches)
        try:
            leader.reader.start(lenient=on_mismatch == "continue")
        except (KeyError, TypeError) as error:
            raise ResumeError(f"the data state is damaged ({error!r}). Load another checkpoint.") from error
        leader.reader.read_ahead(1)

    try:
        team.together(move, "resuming the data")
        places = team.agree({(leader.ledger.step, leader.ledger.seed)} if leader else set(), set.union)
        if len(places) > 1:
            raise ResumeError(
                f"the replicas were given different states, with (step, seed) of {sorted(places)[:4]}. "
                "Load the same one on every rank."
            )
    except DataError as error:
        if on_mismatch != "restart" or not isinstance(error, MismatchError):
            for way_back in undo:
                way_back()
            raise ResumeError(str(error)) from error.__cause__
        if leader is not None:
            leader.move_to(leader.ledger, None, loaded=True)
        if team.layout.speaks:
            log.warning("Beginning the data afresh, as on_mismatch asks. The mismatch: %s", error)


def restart(leader: Leader, seed: int, engine_steps: int) -> None:
    leader.settle(engine_steps)
    before = leader.ledger
    history = [entry for entry in before.history if entry["step"] < engine_steps] if not before.engine_lag else []
    leader.move_to(Ledger(seed, engine_steps, history=history), None, loaded=False)
