"""Restoring fp32 masters and the optimizer's state by parameter name, from DeepSpeed's own files."""

import copy
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import upstream
from ..errors import ResumeError
from .files import Pickled
from .index import SavedParts
from .live import LiveOptimizer, Piece

# State that counts steps, and so holds for any stretch of a parameter. A norm, say, wouldn't.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_NOT_SETTINGS = ("params", "param_names")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")
_REMEDY = "Resume on the layout that saved it, or pass load_optimizer_states=False to start the optimizer afresh."


class _Share(Pickled):
    """The file in which one saved rank has its optimizer."""

    def __init__(self, path: Path, flat: bool) -> None:
        super().__init__(path)
        self.flat = flat

    def inner(self, contents: Any) -> Any:
        return contents["optimizer_state_dict"]["base_optimizer_state"] if self.flat else contents["optimizer"]

    def state(self, slot: int) -> dict[str, Any]:
        return dict(self.inner(self.contents)["state"].get(slot, {}))

    def copy_state(self, slot: int, key: str, start: int, target: torch.Tensor) -> None:
        self.copy(lambda contents: self.inner(contents)["state"][slot][key], start, target)

    def copy_master(self, slot: int, start: int, target: torch.Tensor) -> None:
        self.copy(
            lambda contents: contents["optimizer_state_dict"]["single_partition_of_fp32_groups"][slot], start, target
        )


class _Run(NamedTuple):
    """A stretch that is contiguous both in a saved slot and in a live one."""

    name: str
    share: _Share
    saved_slot: int
    saved_start: int
    start: int
    size: int


class Origin(NamedTuple):
    """The saved stage, and the group in it, that a live parameter group continues."""

    part: dict[str, Any]
    group: int


class OptimizerPlan:
    """Making one checks everything and changes nothing."""

    def __init__(self, engine: Any, live: LiveOptimizer, saved: SavedParts, path: Path, replica: int, state: bool):
        self._engine, self._live, self._saved, self._path = engine, live, saved, path
        self._shares: dict[str, _Share] = {}
        self._parameters = dict(engine.module.named_parameters())
        self._runs: dict[int, list[_Run]] = defaultdict(list)
        self._twin = self._find_twin(replica)
        stored = self._stored_pieces()
        for piece in live.pieces:
            self._runs[piece.slot] += _overlaps(piece, stored.get(piece.name, []))
        self.origins = [self._origin(names, state) for names in live.groups]
        if state and self._twin is None:
            for slot in self._runs:
                self._recipe(slot)
        for share in self._shares.values():
            share.inner(share.contents)
            share.release()

    def _share(self, part: dict[str, Any], replica: str) -> _Share:
        file = part["shares"][replica]["file"]
        return self._shares.setdefault(file, _Share(self._path / file, part["flat"]))

    def _find_twin(self, replica: int) -> _Share | None:
        """The saved share that was laid out just like this rank's, whose state needs no understanding."""
        part, live = self._saved.nearest, self._live
        own = str(replica if live.flat else 0)
        replicas = self._engine.dp_world_size if live.flat else 1
        alike = self._saved.same_layers and part["flat"] == live.flat and part["groups"] == live.groups
        if (
            alike
            and len(part["shares"]) == replicas
            and part["shares"][own]["pieces"] == [list(p) for p in live.pieces]
        ):
            return self._share(part, own)
        return None

    def _stored_pieces(self) -> dict[str, list[tuple[_Share, Piece]]]:
        """The saved pieces that overlap this rank's. No other file is opened."""
        wanted = {piece.name: piece for piece in self._live.pieces}
        files = {name: self._saved.holding(name)["file"] for name in wanted}
        found = defaultdict(list)
        for part in self._saved.all:
            for replica, share in part["shares"].items():
                for piece in map(Piece._make, share["pieces"]):
                    if files.get(piece.name) == part["file"] and _shared_stretch(wanted[piece.name], piece):
                        found[piece.name].append((self._share(part, replica), piece))
        return found

    def _origin(self, names: list[str], needed: bool) -> Origin | None:
        origins: dict[tuple[str, int], tuple[Origin, str]] = {}
        for name in names:
            part = self._saved.holding(name)
            group = next((group for group, held in enumerate(part["groups"] or []) if name in held), None)
            if group is not None:
                origins.setdefault((part["file"], group), (Origin(part, group), name))
            elif needed and self._parameters[name].requires_grad:
                raise ResumeError(f"{name} is trained now, but the saved optimizer has no state for it. {_REMEDY}")
        if not origins:
            return None
        (first, first_name), *others = origins.values()
        for other, name in others if needed else ():
            if repr(self._settings(other)) != repr(self._settings(first)):
                raise ResumeError(
                    f"{first_name} and {name} are in one parameter group now, but were saved with different settings: "
                    f"{self._settings(first)} and {self._settings(other)}. Group the parameters as they were."
                )
        return first

    def _settings(self, origin: Origin) -> dict[str, Any]:
        share = self._twin or self._share(origin.part, "0")
        group = share.inner(share.contents)["param_groups"][origin.group]
        return {key: copy.deepcopy(value) for key, value in sorted(group.items()) if key not in _NOT_SETTINGS}

    def _recipe(self, slot: int) -> tuple[dict[str, Any], list[tuple[str, _Run]]]:
        """A slot's counters, and the stretches that make up its other state."""
        counters: dict[str, Any] = {}
        stretches = []
        for run in self._runs[slot]:
            for key, value in run.share.state(run.saved_slot).items():
                if key in _COUNTERS and torch.as_tensor(value).numel() == 1:
                    if counters.setdefault(key, copy.deepcopy(value)) != value:
                        raise ResumeError(
                            f"the optimizer's {key!r} is {float(value):g} for {run.name} but {float(counters[key]):g} "
                            f"for others in its group, and flat state has one for all. {_REMEDY}"
                        )
                elif self._is_per_element(value, run):
                    stretches.append((key, run))
                elif value is not None:
                    raise ResumeError(
                        f"{type(self._live.inner).__name__} keeps {key!r} for {run.name}, which is neither a step "
                        f"count nor one value for each element, so it can't be moved to another layout. {_REMEDY}"
                    )
        return counters, stretches

    def _is_per_element(self, value: Any, run: _Run) -> bool:
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return False
        if run.share.flat:
            masters = run.share.contents["optimizer_state_dict"]["single_partition_of_fp32_groups"]
            return value.ndim == 1 and len(value) >= max(len(masters[run.saved_slot]), run.saved_start + run.size)
        return value.shape == self._parameters[run.name].shape

    @torch.no_grad()
    def load_masters(self) -> None:
        """After the weights. Where none were saved, the weights are the masters."""
        slots = self._live.slots
        for slot, runs in self._runs.items():
            if slots[slot].dtype != torch.float32 or not slots[slot].is_contiguous():
                continue
            for run in runs:
                if run.share.flat:
                    run.share.copy_master(run.saved_slot, run.saved_start, slots[slot].view(-1).narrow(0, *run[-2:]))

    @torch.no_grad()
    def load_state(self) -> None:
        inner = self._live.inner
        inner.state.clear()
        groups = inner.state_dict()["param_groups"]
        for group, origin in zip(groups, self.origins, strict=True):
            group.update(self._settings(origin) if origin else {})
        build = self._assembled if self._twin is None else self._copied
        states = {number: state for number, slot in enumerate(self._live.slots) if (state := build(number, slot))}
        inner.load_state_dict({"state": states, "param_groups": groups})
        if self._live.flat:
            upstream.relink_optimizer_state(self._engine.optimizer)
            self._load_loss_scale()

    def _assembled(self, number: int, slot: torch.Tensor) -> dict[str, Any]:
        state, stretches = self._recipe(number)
        for key, run in stretches:
            if key not in state:
                state[key] = torch.zeros(slot.shape, dtype=slot.dtype, device=slot.device)
            run.share.copy_state(run.saved_slot, key, run.saved_start, state[key].view(-1).narrow(0, *run[-2:]))
        return state

    def _copied(self, number: int, slot: torch.Tensor) -> dict[str, Any]:
        assert self._twin is not None
        saved = self._twin.state(number)
        large = {key: (v.shape, v.dtype) for key, v in saved.items() if isinstance(v, torch.Tensor) and v.numel() > 1}
        state = {key: None if key in large else copy.deepcopy(value) for key, value in saved.items()}
        del saved
        for key, (shape, dtype) in large.items():
            state[key] = target = torch.empty(shape, dtype=dtype, device=slot.device)
            self._twin.copy_state(number, key, 0, target.view(-1))
        return state

    def _load_loss_scale(self) -> None:
        part, live = self._saved.nearest, getattr(self._engine.optimizer, "loss_scaler", None)
        if part["flat"] and live is not None:
            share = self._twin or self._share(part, "0")
            saved = share.contents["optimizer_state_dict"].get("loss_scaler")
            for name in _LOSS_SCALE if type(saved) is type(live) else ():
                if hasattr(saved, name):
                    setattr(live, name, getattr(saved, name))


def _shared_stretch(one: Piece, other: Piece) -> range:
    """In the parameter's own elements."""
    start = max(one.start_in_parameter, other.start_in_parameter)
    return range(start, min(one.start_in_parameter + one.size, other.start_in_parameter + other.size))


def _overlaps(piece: Piece, stored: list[tuple[_Share, Piece]]) -> list[_Run]:
    runs = []
    for share, saved in stored:
        stretch = _shared_stretch(piece, saved)
        saved_start = saved.start_in_slot + stretch.start - saved.start_in_parameter
        start = piece.start_in_slot + stretch.start - piece.start_in_parameter
        runs.append(_Run(piece.name, share, saved.slot, saved_start, start, len(stretch)))
    return runs
