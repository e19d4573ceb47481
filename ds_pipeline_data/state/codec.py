"""The data state as JSON, and back. Only this file and `migration` know the stored keys."""

import copy
import json
import struct
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from ..errors import ResumeError
from ..migration.data_state import Caveat, migrate_source, migrate_state
from ..order.mix_phases import EpochPlan
from ..order.mix_plan import WeightChange
from ..order.step_shares import StepShare
from .lookup import Row, StepSize
from .merging import merged
from .records import (
    BatchCheck,
    ContentState,
    FieldCheck,
    FunctionStates,
    IndexedState,
    MixtureState,
    Position,
    ReplayState,
    SampleCheck,
    SampledBatchCheck,
    SamplerState,
    ShardedState,
    SourceState,
    StreamSnapshot,
    WholeStepsState,
    WrapperState,
)
from .run import DataState, HistoryEntry, RunState, SkippedSample, SkippedSteps

FORMAT = 2
_RUN_KEYS = ("seed", "step", "engine_lag", "skip_steps", "skipped_samples", "history", "source")
_EPOCH_PLAN_KEYS = ("passes", "pass_picks", "owed")
# What reading raises where a key is missing or holds the wrong thing.
_DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError, struct.error)

Json = dict[str, Any]


def rows_of_step(state: Mapping[str, Any], step: int) -> list[Row]:
    """Return the rows that a step trained on, or will at the current settings, without reading any data.

    Args:
        state: What `data.state_dict()` or `checkpoint.data_state()` returned.
        step: The step's number, counted from 1.

    Returns:
        The `source` (a mixture's part, else ""), `row` and `position` of each of the step's samples.

    Raises:
        DataError: The data isn't map-style data ordered by the library or a mixture of such data, or the run has no
            such step.

    Example:
        >>> [found.row for found in rows_of_step(data.state_dict(), 120)]
    """
    return decode_state(state).rows_of_step(step)


# Writing


def encode_state(state: DataState) -> Json:
    """Return a state as JSON-safe values, which share no memory with it."""
    run = state.run
    return {
        "format": FORMAT,
        "seed": run.seed,
        "step": run.step,
        "engine_lag": run.engine_lag,
        "skip_steps": [list(skip) for skip in run.skipped_steps],
        # A sampler's indices may be of any type.
        "skipped_samples": json.loads(json.dumps(run.skipped_samples, default=str)),
        "history": [_encode_history(entry) for entry in run.history],
        "source": encode_source(state.source),
    }


def encode_source(state: SourceState) -> Json:
    """Return a source's state as JSON-safe values."""
    if isinstance(state, WrapperState):
        return encode_source(state.inner) | _encode_wrapper(state)
    if isinstance(state, IndexedState):
        return _encode_indexed(state)
    if isinstance(state, SamplerState):
        return _encode_sampler(state)
    if isinstance(state, ReplayState):
        return {"kind": "stream", **_encode_replay(state), "next_batches": list(state.batch_digests)}
    if isinstance(state, ShardedState):
        shards = {str(index): encode_source(shard) for index, shard in sorted(state.shards.items())}
        return {"kind": "shards", "count": state.count, "position": state.position, "shards": shards}
    return _encode_mixture(state)


def _encode_history(entry: HistoryEntry) -> Json:
    return {
        "step": entry.step,
        "seed": entry.seed,
        "item_rows": entry.size.item_rows,
        "step_items": entry.size.items,
        "source": encode_source(entry.source),
    }


def _encode_indexed(state: IndexedState) -> Json:
    stored = {
        "kind": "indexed",
        "length": state.length,
        "shuffle": state.shuffle,
        "batched": state.batched,
        "position": state.position,
    }
    if state.sample_check is not None:
        stored["next"] = state.sample_check._asdict()
    stored |= _encode_batch_check(state.batch_check)
    if state.item_samples is not None:
        stored["item_samples"] = state.item_samples
    return stored | _encode_caveats(state)


def _encode_caveats(state: IndexedState | ReplayState) -> Json:
    return {"digest_caveats": list(map(str, state.digest_caveats))} if state.digest_caveats else {}


def _encode_batch_check(check: BatchCheck | SampledBatchCheck | None) -> Json:
    if check is None:
        return {}
    values = check._asdict()
    del values["fields"]
    own_rows = values.pop("own_rows", None)
    stored: Json = {"next_batch": values}
    if own_rows is not None:
        stored["next_batch_share"] = own_rows._asdict()
    if check.fields:
        stored["next_fields"] = [
            [distance, struct.pack(f">{len(digests)}H", *digests).hex()] for distance, digests in check.fields
        ]
    return stored


def _encode_wrapper(state: WrapperState) -> Json:
    """Return a wrapper's keys, which are stored beside those of the source inside it."""
    if isinstance(state, WholeStepsState):
        return {"steps_are_shared": state.are_shared}
    if isinstance(state, ContentState):
        return {"row_rules": state.row_rules} if state.key is None else {"content_key": state.key}
    assert isinstance(state, FunctionStates)
    by_reader = {str(reader): copy.deepcopy(own) for reader, own in sorted(state.by_reader.items())}
    return {"functions": {"readers": state.readers, "states": by_reader}}


def _encode_sampler(state: SamplerState) -> Json:
    check = _encode_batch_check(state.batch_check)
    return {"kind": "sampled", **_encode_replay(state.indices), "length": state.length, **check}


def _encode_replay(state: ReplayState) -> Json:
    stored: Json = {
        "mark": _encode_position(state.position),
        "next": list(state.digests),
        "snapshot": _encode_snapshot(state.snapshot),
        "settings": {"batch_size": state.batch_size, "num_workers": state.num_workers},
    }
    return stored | _encode_caveats(state)


def _encode_position(position: Position) -> list[int]:
    return list(map(int, position if position.carried or position.straddles else position[:3]))


def _encode_snapshot(snapshot: StreamSnapshot | None) -> Json | None:
    if snapshot is None:
        return None
    stored = {"mark": _encode_position(snapshot.position), "state": copy.deepcopy(snapshot.state)}
    if snapshot.worker_batches is not None:
        stored["worker_batches"] = list(snapshot.worker_batches)
    return stored


def _encode_mixture(state: MixtureState) -> Json:
    stored = {
        "kind": "mix",
        "per_step": state.per_step,
        "weights": _encode_fractions(state.weights),
        "picks": state.picks,
        "open_part": state.open_part,
        "open_slots": state.open_slots,
        "parts": {name: encode_source(part) for name, part in state.parts.items()},
    }
    if state.original_part is not None:
        stored["original_part"] = state.original_part
    if state.changes:
        stored["changes"] = [[step, _encode_fractions(weights)] for step, weights in state.changes]
    if state.epochs is not None:
        by_part = {name: _encode_fractions(getattr(state.epochs, name)) for name in _EPOCH_PLAN_KEYS}
        stored["epochs"] = {"first_epoch": state.epochs.first_epoch, **by_part}
    return stored


def _encode_fractions(fractions: Mapping[str, Fraction]) -> dict[str, str]:
    return {name: str(fraction) for name, fraction in fractions.items()}


# Reading


def decode_state(stored: Any, stored_shards: Sequence[Any] = ()) -> DataState:
    """Decode a stored data state of any known format. Raises `ResumeError` for anything else.

    Args:
        stored: What `encode_state` returned.
        stored_shards: What `encode_source` returned, at the same save, for readers whose shards `stored` lacks.
    """
    _require_known_format(stored)
    missing = [name for name in _RUN_KEYS if name not in stored]
    if missing:
        raise ResumeError(f"the data state is damaged: it lacks {missing}. Load another checkpoint.")
    try:
        if stored["format"] < FORMAT:
            stored, stored_shards = migrate_state(stored), list(map(migrate_source, stored_shards))
        source = _decode_source(stored["source"])
        for shards in stored_shards:
            source = merged(source, _decode_source(shards))
        return DataState(_decode_run(stored), source)
    except _DAMAGE as error:
        raise ResumeError(f"the data state is damaged ({error!r}). Load another checkpoint.") from error


def _require_known_format(stored: Any) -> None:
    if not isinstance(stored, Mapping) or not isinstance(stored.get("format"), int):
        found = repr(stored)[:80]
        if isinstance(stored, Mapping):
            found = f"a dict with the keys {list(stored)[:8]}"
        raise ResumeError(
            f"the data state is {found}, not what data.state_dict() returned. Without it the data would begin "
            "again from its first row; if that is what you want, call data.restart()."
        )
    if stored["format"] > FORMAT:
        raise ResumeError(
            f"the data state has format {stored['format']}, and this release reads up to {FORMAT}. "
            "Upgrade ds_pipeline_data."
        )


def _integer(value: Any) -> int:
    # JSON tools that read all numbers as floats round large ones, such as seeds.
    if type(value) is not int:
        raise TypeError(f"{value!r} stands where a whole number belongs")
    return value


def _count(value: Any) -> int:
    if _integer(value) < 0:
        raise ValueError(f"{value!r} stands where a count belongs")
    return int(value)


def _decode_run(stored: Json) -> RunState:
    return RunState(
        seed=_integer(stored["seed"]),
        step=_count(stored["step"]),
        engine_lag=_count(stored["engine_lag"]),
        skipped_steps=tuple(SkippedSteps(*skip) for skip in stored["skip_steps"]),
        skipped_samples=tuple(SkippedSample(*sample) for sample in copy.deepcopy(stored["skipped_samples"])),
        history=tuple(_decode_history(entry) for entry in stored["history"]),
    )


def _decode_history(stored: Json) -> HistoryEntry:
    size = StepSize(_count(stored["item_rows"]), _count(stored["step_items"]))
    return HistoryEntry(_count(stored["step"]), _integer(stored["seed"]), size, _decode_source(stored["source"]))


def _decode_source(stored: Json) -> SourceState:
    """Return a source's record inside its wrappers' records, in the order in which `assembly` nests them."""
    state = _decode_leaf(stored)
    functions = stored.get("functions")
    if functions is not None:
        by_reader = {int(reader): dict(copy.deepcopy(own)) for reader, own in functions["states"].items()}
        state = FunctionStates(state, _count(functions["readers"]), by_reader)
    if stored.get("steps_are_shared") is not None:
        state = WholeStepsState(state, stored["steps_are_shared"])
    if "content_key" in stored or "row_rules" in stored:
        state = ContentState(state, stored.get("content_key"), stored.get("row_rules"))
    return state


def _decode_leaf(stored: Json) -> SourceState:
    kind = stored["kind"]
    if kind == "indexed":
        return _decode_indexed(stored)
    if kind == "sampled":
        check = stored.get("next_batch")
        own_rows = StepShare(**stored["next_batch_share"]) if "next_batch_share" in stored else None
        check = check and SampledBatchCheck(**check, fields=_decode_field_checks(stored), own_rows=own_rows)
        return SamplerState(_decode_replay(stored, [None] * len(stored["next"])), stored["length"], check)
    if kind == "stream":
        return _decode_replay(stored, stored["next_batches"])
    if kind == "shards":
        shards = {int(index): _decode_source(shard) for index, shard in stored["shards"].items()}
        return ShardedState(_count(stored["count"]), _count(stored["position"]), shards)
    if kind == "mix":
        return _decode_mixture(stored)
    raise ValueError(f"{kind!r} is no kind of source")


def _decode_indexed(stored: Json) -> IndexedState:
    batch_check = stored.get("next_batch")
    sample_check = stored.get("next")
    return IndexedState(
        length=_count(stored["length"]),
        shuffle=stored["shuffle"],
        batched=stored["batched"],
        position=_count(stored["position"]),
        batch_check=batch_check and BatchCheck(**batch_check, fields=_decode_field_checks(stored)),
        sample_check=sample_check and SampleCheck(**sample_check),
        item_samples=_count(stored["item_samples"]) if "item_samples" in stored else None,
        digest_caveats=_decode_caveats(stored),
    )


def _decode_caveats(stored: Json) -> tuple[Caveat, ...]:
    return tuple(map(Caveat, stored.get("digest_caveats", ())))


def _decode_field_checks(stored: Json) -> tuple[FieldCheck, ...]:
    return tuple(
        FieldCheck(_count(distance), struct.unpack(f">{len(digests) // 4}H", bytes.fromhex(digests)))
        for distance, digests in stored.get("next_fields", ())
    )


def _decode_replay(stored: Json, batch_digests: Sequence[int | None]) -> ReplayState:
    return ReplayState(
        position=_decode_position(stored["mark"]),
        digests=tuple(map(_count, stored["next"])),
        batch_digests=tuple(batch_digests),
        snapshot=_decode_snapshot(stored["snapshot"]),
        batch_size=stored["settings"]["batch_size"],
        num_workers=stored["settings"]["num_workers"],
        digest_caveats=_decode_caveats(stored),
    )


def _decode_position(stored: list[int]) -> Position:
    counts = list(map(_count, stored))
    return Position(*counts[:4], *map(bool, counts[4:]))  # type: ignore[arg-type]


def _decode_snapshot(stored: Json | None) -> StreamSnapshot | None:
    if stored is None:
        return None
    worker_batches = None
    if "worker_batches" in stored:
        worker_batches = tuple(map(_count, stored["worker_batches"]))
    return StreamSnapshot(_decode_position(stored["mark"]), copy.deepcopy(stored["state"]), worker_batches)


def _decode_mixture(stored: Json) -> MixtureState:
    return MixtureState(
        per_step=stored["per_step"],
        weights=_decode_fractions(stored["weights"]),
        picks=_count(stored["picks"]),
        open_part=stored["open_part"],
        open_slots=_count(stored["open_slots"]),
        parts={name: _decode_source(part) for name, part in stored["parts"].items()},
        original_part=stored.get("original_part"),
        changes=tuple(WeightChange(_count(step), _decode_fractions(new)) for step, new in stored.get("changes", ())),
        epochs=_decode_epoch_plan(stored["epochs"]) if "epochs" in stored else None,
    )


def _decode_epoch_plan(stored: Json) -> EpochPlan:
    by_part = {name: _decode_fractions(stored[name]) for name in _EPOCH_PLAN_KEYS}
    return EpochPlan(first_epoch=_count(stored["first_epoch"]), **by_part)


def _decode_fractions(stored: Mapping[str, str]) -> dict[str, Fraction]:
    return {name: Fraction(fraction) for name, fraction in stored.items()}
