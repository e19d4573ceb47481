"""Telling, from another thread, how far DeepSpeed's engine is in a step."""

import weakref
from types import FrameType
from typing import Any

from ..ranks.presence import EngineActivity, EngineProbe
from ..ranks.whereabouts import Activity
from . import upstream

_SCHEDULE = "_exec_schedule"
_METHODS = frozenset({"train_batch", "eval_batch", _SCHEDULE})


def engine_probe(deepspeed_engine: Any) -> EngineProbe:
    """A probe that goes by the stack, so that none of the engine's methods need be replaced."""
    reference = weakref.ref(deepspeed_engine)

    def probe(frames: list[FrameType]) -> EngineActivity:
        engine = reference()
        if engine is None:
            return EngineActivity()
        methods = {frame.f_code.co_name: frame for frame in frames if _is_method_of(engine, frame)}
        if not methods:
            return EngineActivity(engine.global_steps, has_failed_step=upstream.step_is_unfinished(engine))
        is_before_optimizer = "train_batch" in methods and _SCHEDULE in methods and not _is_stepping(methods[_SCHEDULE])
        return EngineActivity(engine.global_steps, Activity.STEP if is_before_optimizer else Activity.ENGINE)

    return probe


def _is_stepping(schedule: FrameType) -> bool:
    """Whether a schedule is at its last instruction, in which the count of steps moves."""
    return type(schedule.f_locals.get("cmd")).__name__ == "OptimizerStep"


def _is_method_of(engine: Any, frame: FrameType) -> bool:
    return frame.f_code.co_name in _METHODS and frame.f_locals.get("self") is engine
