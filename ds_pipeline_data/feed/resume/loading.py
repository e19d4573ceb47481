"""Moving all readers to a saved state, or none of them."""

from collections.abc import Sequence
from typing import Any, Literal

from ...distributed.collectives import Communicator
from ...errors import DataError, MismatchError, ResumeError, as_resume_error
from ...log import log
from ...migration.rows import warn_of_corrected_rows
from ...sources.protocol import Tolerance
from ...state import lookup
from ...state.codec import decode_state
from ..step.planner import EngineView
from ..step.progress import Progress

OnMismatch = Literal["raise", "continue", "restart"]


def resume(
    comm: Communicator,
    progress: Progress | None,
    engine: EngineView,
    stored: Any,
    on_mismatch: OnMismatch,
    stored_shards: Sequence[Any] = (),
) -> None:
    """Move all readers to a saved state.

    Every rank calls this. If any reader can't resume from the state, all ranks raise `ResumeError`, and no position
    changes.

    Args:
        comm: This rank's communicator.
        progress: This rank's progress, or None if it doesn't read.
        engine: The engine, as it is before any checkpoint is loaded into it.
        stored: What `state_dict()` returned. Only readers look at it.
        on_mismatch: What to do if the source isn't the one that the state was saved from.
        stored_shards: The source's states of other readers, if this reader's shards are there and not in `stored`.
    """
    if on_mismatch not in ("raise", "continue", "restart"):
        raise DataError(f'on_mismatch={on_mismatch!r} is not known. Use "raise", "continue" or "restart".')
    tolerance = Tolerance.SAME_KIND if on_mismatch == "continue" else Tolerance.SAME_DATA
    bookmark = None if progress is None else progress.bookmark(engine.global_steps)

    def move() -> set[tuple[Any, ...]]:
        if progress is None:
            return set()
        state = decode_state(stored, stored_shards)
        progress.move_to(state.run, state.source, is_loaded=True)
        progress.resize(engine.micro_batches)
        progress.start(tolerance)
        return {(state.run.step, state.run.seed, lookup.original_part(progress.source_state()) or "")}

    try:
        places = comm.agree(comm.together(move, "resuming the data"), set.union)
        if len(places) > 1:
            raise ResumeError(
                f"the replicas were given different states, with (step, seed, part) of {sorted(places)[:4]}. "
                "Load the same one on every rank."
            )
    except DataError as error:
        if on_mismatch == "restart" and isinstance(error, MismatchError):
            if progress is not None:
                progress.move_to(decode_state(stored).run, None, is_loaded=True)
            if comm.topology.is_main_rank:
                log.warning("Beginning the data afresh, as on_mismatch asks. The mismatch: %s", error)
            return
        if progress is not None and bookmark is not None:
            progress.return_to(bookmark)
        raise as_resume_error(error) from error.__cause__
    corrected = comm.agree(set() if progress is None else progress.corrected_sources, set.union)
    if corrected and comm.topology.is_main_rank:
        warn_of_corrected_rows(corrected)
