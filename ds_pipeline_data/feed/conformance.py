"""Proving in one process, with no engine, that a source resumes exactly."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import DataError, ResumeError
from ..log import log
from ..ranks.layout import Layout
from ..ranks.team import Team
from ..sources.digest import digest
from ..sources.protocol import State
from .leader import EngineView, Leader
from .options import Options, whole_number
from .reader import Reader
from .restoring import restore
from .votes import Limits, Step, Vote

_MOST_STEPS = 200


class Rehearsal:
    """The steps that one replica would be fed, without an engine. It takes the options of `wrap`."""

    def __init__(self, source: Any, *, micro_batch_size: int, micro_batches: int = 1, **options: Any) -> None:
        chosen = Options.of(options)
        size, count = (
            whole_number("micro_batch_size", micro_batch_size, 1),
            whole_number("micro_batches", micro_batches, 1),
        )
        self._team = Team(Layout())
        reader = Reader(source, chosen, self._team.layout, size, count)
        seed = next(seed for seed in (chosen.seed, reader.stated_seed, 0) if seed is not None)
        self._leader = Leader(reader, chosen, self._team, seed)
        self._leader.announces = False
        self._engine = EngineView(0, size, count, fixed_shapes=False)
        self.description = reader.source.describe()

    def steps(self, *, max_steps: int | None = None, epochs: int | None = None) -> Iterator[tuple[Step, list[Any]]]:
        """Each step with its micro-batches, which count as trained on once they are yielded."""
        while True:
            notice, batches = self._leader.plan(self._engine, Limits(max_steps, epochs), Vote())
            if notice.fault is not None:
                raise notice.fault.error()
            if notice.step is None:
                return
            for _ in batches:
                self._leader.reader.hand_over()
            self._engine = self._engine._replace(global_steps=notice.step.number)
            yield notice.step, batches

    def state_dict(self) -> dict[str, Any]:
        return self._leader.state(self._engine)

    def load_state_dict(self, state: State, *, on_mismatch: Any = "raise") -> None:
        restore(self._team, self._leader, self._engine, lambda: state, on_mismatch)
        self._engine = self._engine._replace(global_steps=state["step"] - state["engine_lag"])

    def close(self) -> None:
        self._leader.reader.close()


@dataclass(frozen=True)
class ResumeReport:
    source: str
    steps: int
    resumes: int


def check_resume(
    make_source: Callable[[], Any],
    *,
    micro_batch_size: int,
    epochs: int = 3,
    max_steps: int | None = None,
    **options: Any,
) -> ResumeReport:
    """Raise `ResumeError` unless a fresh source, restored after any step, and then again, goes on as if never stopped.

    It runs `epochs` epochs or `max_steps` steps, by default at most 200, and its cost is the square of that.
    It takes the options of `wrap`, and `micro_batches` for the number in a step.
    """
    if not callable(make_source):
        raise DataError("check_resume needs a fresh source for every resume. Pass a function that builds one.")

    def rehearsal() -> closing[Rehearsal]:
        return closing(Rehearsal(make_source(), micro_batch_size=micro_batch_size, **options))

    with _quiet():
        with rehearsal() as whole:
            states, expected = [_stored(whole)], []
            for step, batches in whole.steps(max_steps=max_steps or _MOST_STEPS):
                expected.append((step.epoch, step.ends_epoch, _content(batches)))
                states.append(_stored(whole))
                if step.epoch + step.ends_epoch >= epochs:
                    break
        resumes = 0
        for position, state in enumerate(states[:-1]):
            for stop in (position + 1, len(expected)):
                with rehearsal() as resumed:
                    resumed.load_state_dict(state)
                    for step, batches in resumed.steps(max_steps=stop):
                        if (step.epoch, step.ends_epoch, _content(batches)) != expected[step.number - 1]:
                            raise ResumeError(
                                f"resumed after step {state['step']}, step {step.number} differs from that of the "
                                "uninterrupted run. Something that we can't seed affects the data: the clock, a "
                                "private generator, or state that carries over from one pass to the next."
                            )
                    state, resumes = _stored(resumed), resumes + 1
    return ResumeReport(whole.description, len(expected), resumes)


def _stored(rehearsal: Rehearsal) -> State:
    return dict(json.loads(json.dumps(rehearsal.state_dict())))


def _content(batches: list[Any]) -> list[int]:
    return [digest(batch, thin=False) for batch in batches]


@contextmanager
def _quiet() -> Iterator[None]:
    """Each message once, though it comes from every resume."""
    seen: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        known = str(record.msg) in seen
        seen.add(str(record.msg))
        return not known

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)
