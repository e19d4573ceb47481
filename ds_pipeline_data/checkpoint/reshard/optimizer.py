"""Restoring fp32 master weights and the optimizer's state by parameter name.

If a saved rank had its optimizer laid out just like this rank's, its state is copied whole, whatever it means. So is
each parameter's, from one plain optimizer to another. Otherwise a slot's state is assembled from stretches of saved
ones, which works for step counts and for values per element.
"""

import copy
from dataclasses import dataclass
from typing import Any

import torch

from ...distributed.topology import Topology
from ...engines.protocol import Engine
from ...engines.records import ZERO_AT_FIRST, OptimizerLayout
from ...errors import Conflict, ResumeError
from ..index import SavedStage
from .deepspeed_files import OptimizerFile, OptimizerFiles, extra_entries, named_state
from .groups import SavedGroup, check_group, continued_group, group_of
from .overlaps import Overlap, find_overlaps
from .shared_state import START_AFRESH, check_no_statistics, common_state
from .stages import SavedStages

# State that depends only on the number of steps, and so holds for any stretch of a parameter. A norm, say, wouldn't.
_STEP_COUNTS = frozenset({"step", "mu_product", "eta", "mu"})


@dataclass(frozen=True)
class _SlotRecipe:
    """The recipe for assembling one live slot's state.

    Attributes:
        constants: The entries that are taken as they are: step counts, and those that are None.
        per_element: For each other entry, the stretches that fill it.
    """

    constants: dict[str, Any]
    per_element: dict[str, list[Overlap]]


class OptimizerPlan:
    """The places in a checkpoint of this rank's master weights and optimizer state.

    Args:
        engine: An engine that has an optimizer.
        live: That optimizer's layout.
        saved: The checkpoint's stages.
        files: Its optimizer files.
        with_state: Whether to load the optimizer's state and settings, and not the master weights alone.

    Raises:
        ResumeError: If the state can't be moved to this layout, or a file can't be read.
    """

    def __init__(
        self, engine: Engine, live: OptimizerLayout, saved: SavedStages, files: OptimizerFiles, with_state: bool
    ) -> None:
        assert engine.optimizer is not None
        self._optimizer = engine.optimizer
        self._parameters = engine.model.parameters()
        self._live = live
        self._saved = saved
        self._with_state = with_state
        self._files = files
        self._identical_file = self._find_identical_file(engine.topology)
        # Here the saved masters become the weights themselves, and a later stage's needn't equal the original's.
        from_first = engine.model.tied_names() if saved.nearest.flat and not live.flat else set()
        self._overlaps = find_overlaps(live.fragments, saved, self._files, from_first)

        self._extra_entries: dict[str, Any] = {}
        self._named_state: dict[str, Any] = {}
        if with_state:
            # First, because statistics also make groups differ, and regrouping is no remedy for that.
            self._plan_shared_state()
            for names in live.groups:
                check_group({name: self._parameters[name] for name in names}, saved, self._settings_of)
        self._recipes: dict[int, _SlotRecipe] = {}
        # By live slot, the saved one whose state it takes whole.
        self._whole: dict[int, tuple[OptimizerFile, int]] = {}
        if with_state:
            self._plan_slots()
        # Read now, so that every file which is needed has been verified before anything changes.
        self._settings: list[dict[str, Any]] = []
        self._loss_scaler: object = None
        if with_state:
            continued = [continued_group(names, saved) for names in live.groups]
            self._settings = [{} if group is None else self._settings_of(group) for group in continued]
            self._loss_scaler = self._saved_loss_scaler()
        # By slot, what `read_state_early` has read.
        self._early_states: dict[int, dict[str, Any]] | None = None

    # Planning

    def _find_identical_file(self, topology: Topology) -> OptimizerFile | None:
        """Return the file of a saved rank whose optimizer was laid out just like this rank's, if there is one."""
        stage = self._saved.nearest
        live = self._live
        if not self._saved.same_layers or stage.flat != live.flat or stage.groups != live.groups:
            return None
        # A plain optimizer is the same on every replica, and only replica 0 saves it.
        replica = topology.replica if live.flat else 0
        share_count = topology.replicas if live.flat else 1
        if len(stage.shares) != share_count or stage.shares[replica].fragments != live.fragments:
            return None
        return self._files.of(stage, replica)

    def _plan_shared_state(self) -> None:
        """Read what belongs to no one parameter, and refuse it if it is a statistic of other parameters than ours."""
        live = self._live
        names = [name for group in live.groups for name in group]
        stages = [stage for stage in self._saved.holding_any(names) if stage.groups]
        same_file = self._identical_file or self._plain_file_of_same_parameters(stages, names)
        if same_file is not None:
            self._extra_entries = same_file.extra_entries()
            self._named_state = same_file.named_state()
            return
        optimizer = live.torch_optimizer
        for group, live_group in zip(live.groups, optimizer.param_groups, strict=True):
            for source in self._sources_of(group):
                settings = self._settings_of(source)
                check_no_statistics(optimizer, settings, live_group)
                if settings.get("use_muon") and (live.flat or source.stage.flat):
                    raise ResumeError(
                        f"under ZeRO or bf16, {self._optimizer.name} keeps 'momentum_buffer' in a layout of its own, "
                        f"so it can't be moved to another. {START_AFRESH}",
                        Conflict.OPTIMIZER,
                    )
        files = [self._any_file_of(stage) for stage in stages]
        files += {overlap.file for overlaps in self._overlaps.values() for overlap in overlaps}
        name = self._optimizer.name
        present = optimizer.state_dict()
        extras = [file.extra_entries() for file in files]
        self._extra_entries = common_state(name, extras, extra_entries(present), "its state_dict")
        named = [file.named_state() for file in files]
        self._named_state = common_state(name, named, named_state(present), "its state")

    def _plain_file_of_same_parameters(self, stages: list[SavedStage], names: list[str]) -> OptimizerFile | None:
        """Return the file of a plain optimizer that stepped just these parameters, if there is one."""
        if self._live.flat or len(stages) != 1 or stages[0].flat:
            return None
        (stage,) = stages
        saved_names = {name for group in stage.groups or [] for name in group}
        return self._files.of(stage, 0) if saved_names == set(names) else None

    def _sources_of(self, names: list[str]) -> list[SavedGroup]:
        """Return the saved groups that these parameters were in, each once."""
        groups = [group_of(name, self._saved) for name in names]
        return list({(group.stage.key, group.number): group for group in groups if group is not None}.values())

    def _plan_slots(self) -> None:
        if self._identical_file is not None:
            file = self._identical_file
            slots = [slot for slot in range(len(self._live.slots)) if not self._is_resized_placeholder(file, slot)]
            self._whole = {slot: (file, slot) for slot in slots}
            return
        for slot, overlaps in self._overlaps.items():
            first = overlaps[0]
            if self._live.flat or first.file.flat:
                self._recipes[slot] = self._recipe(overlaps)
            else:
                self._whole[slot] = (first.file, first.saved_slot)

    def _is_resized_placeholder(self, file: OptimizerFile, slot: int) -> bool:
        """Return True for a plain optimizer's placeholder that was saved on another number of replicas."""
        if self._live.flat or any(fragment.slot == slot for fragment in self._live.fragments):
            return False
        shape = self._live.slots[slot].shape
        return any(_has_many_elements(value) and value.shape != shape for value in file.state(slot).values())

    def _settings_of(self, group: SavedGroup) -> dict[str, Any]:
        return self._any_file_of(group.stage).group_settings(group.number)

    def _saved_loss_scaler(self) -> object:
        stage = self._saved.nearest
        if not (stage.flat and self._live.flat and self._optimizer.has_loss_scale):
            return None
        return self._any_file_of(stage).loss_scaler()

    def _any_file_of(self, stage: SavedStage) -> OptimizerFile:
        """Return a file with what all of a stage's replicas saved alike, if possible one that is read anyway."""
        return self._identical_file or self._files.any_of(stage)

    def _recipe(self, overlaps: list[Overlap]) -> _SlotRecipe:
        """Sort the saved state of one live slot's overlaps by kind, and refuse what is of neither."""
        recipe = _SlotRecipe(constants={}, per_element={})
        for overlap in overlaps:
            for key, value in overlap.file.state(overlap.saved_slot).items():
                if key in _STEP_COUNTS and torch.as_tensor(value).numel() == 1:
                    count = recipe.constants.setdefault(key, copy.deepcopy(value))
                    if count != value:
                        raise ResumeError(
                            f"the optimizer's {key!r} is {float(value):g} for {overlap.name} but {float(count):g} "
                            f"for others in its group, and flat state has one for all. {START_AFRESH}",
                            Conflict.OPTIMIZER,
                        )
                elif self._is_per_element(value, overlap):
                    recipe.per_element.setdefault(key, []).append(overlap)
                elif value is None:
                    # Some optimizers tell by the key alone whether they have begun.
                    recipe.constants.setdefault(key, None)
                else:
                    raise ResumeError(
                        f"{self._optimizer.name} keeps {key!r} for {overlap.name}, which is neither a step count nor "
                        f"one value for each element, so it can't be cut up as ZeRO and bf16 need. {START_AFRESH}",
                        Conflict.OPTIMIZER,
                    )
        for key, filled in recipe.per_element.items():
            if len(filled) < len(overlaps) and key not in ZERO_AT_FIRST:
                lacking = next(overlap.name for overlap in overlaps if overlap not in filled)
                raise ResumeError(
                    f"{self._optimizer.name} has {key!r} for {filled[0].name} but none yet for {lacking}, and flat "
                    f"state has it for all or for none. {START_AFRESH}",
                    Conflict.OPTIMIZER,
                )
        return recipe

    def _is_per_element(self, value: Any, overlap: Overlap) -> bool:
        """Return True if an entry of a saved slot's state has one value for each of that slot's elements."""
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return False
        if not overlap.file.flat:
            return value.shape == self._parameters[overlap.name].shape
        # It may be longer, because DeepSpeed saves the masters without their padding and the state with it.
        least = max(overlap.file.master_count(overlap.saved_slot), overlap.saved_start + overlap.size)
        return value.ndim == 1 and len(value) >= least

    # Loading

    @torch.no_grad()
    def read_state_early(self) -> None:
        """Read the state now, if the optimizer has none yet, so that it takes no more memory. It changes nothing."""
        if self._with_state and not any(self._live.torch_optimizer.state.values()):
            self._early_states = self._read_states()

    @torch.no_grad()
    def apply(self) -> None:
        """Load the optimizer. The masters must have been set from the weights, which stand where none were saved."""
        self._load_masters()
        if self._with_state:
            self._load_state()

    def _load_masters(self) -> None:
        """Load the master weights. A plain fp32 optimizer's slots are its parameters, which so get full precision."""
        for number, slot in enumerate(self._live.slots):
            if slot.dtype != torch.float32 or not slot.is_contiguous():
                continue
            for overlap in self._overlaps.get(number, []):
                if overlap.file.flat:
                    overlap.file.copy_masters(overlap.saved_slot, overlap.saved_start, overlap.within(slot))

    def _load_state(self) -> None:
        torch_optimizer = self._live.torch_optimizer
        # First, so that the old state and the new are never in memory together.
        torch_optimizer.state.clear()
        state_dict = {**torch_optimizer.state_dict(), **self._extra_entries}
        groups = state_dict["param_groups"]
        for group, settings in zip(groups, self._settings, strict=True):
            group.update(settings)
        states = self._early_states or self._read_states()
        self._early_states = None
        state_dict["state"] = {**states, **self._named_state}
        torch_optimizer.load_state_dict(state_dict)
        self._undo_casts(states)
        if self._live.flat:
            self._optimizer.relink_state()
        if self._loss_scaler is not None:
            self._optimizer.load_loss_scale(self._loss_scaler)

    def _undo_casts(self, states: dict[int, dict[str, Any]]) -> None:
        """torch casts all state to its parameter's dtype, which would spoil fp32 moments of bf16 weights, or bytes."""
        slots = self._live.slots
        for number, (file, saved_slot) in self._whole.items():
            slot = slots[number]
            if not file.slot_dtypes or file.slot_dtypes[saved_slot] != str(slot.dtype):
                # The parameter has another dtype than it had, and its state should follow.
                continue
            loaded = self._live.torch_optimizer.state.get(slot, {})
            for key, saved in states.get(number, {}).items():
                cast = loaded.get(key)
                if key == "step" or not isinstance(saved, torch.Tensor) or not isinstance(cast, torch.Tensor):
                    continue
                if cast.dtype == slot.dtype and saved.dtype != slot.dtype:
                    loaded[key] = saved.to(cast.device)

    def _read_states(self) -> dict[int, dict[str, Any]]:
        """Return the saved state of each live slot that has one."""
        states = {number: self._read_state(number, slot) for number, slot in enumerate(self._live.slots)}
        return {number: state for number, state in states.items() if state}

    def _read_state(self, number: int, slot: torch.Tensor) -> dict[str, Any]:
        """Return one live slot's state, on its device. It is empty if none was saved."""
        if number in self._whole:
            file, saved_slot = self._whole[number]
            return _copy_state(file, saved_slot, slot.device)
        if number in self._recipes:
            return _assemble_state(self._recipes[number], slot)
        return {}


def _assemble_state(recipe: _SlotRecipe, slot: torch.Tensor) -> dict[str, Any]:
    """Assemble a slot's state from stretches of saved ones. Elements that none had, such as padding, are zero."""
    state = copy.deepcopy(recipe.constants)
    for key, overlaps in recipe.per_element.items():
        state[key] = torch.zeros(slot.shape, dtype=slot.dtype, device=slot.device)
        for overlap in overlaps:
            overlap.file.copy_state(overlap.saved_slot, key, overlap.saved_start, overlap.within(state[key]))
    return state


def _copy_state(file: OptimizerFile, slot: int, device: torch.device) -> dict[str, Any]:
    """Return a copy of a saved slot's state."""
    # In two passes, because the file's pages can't be let go while any of its tensors is held.
    state = {key: _blank_or_copy(value, device) for key, value in file.state(slot).items()}
    for key, value in state.items():
        if _has_many_elements(value):
            file.copy_state(slot, key, 0, value.view(-1))
    return state


def _blank_or_copy(value: Any, device: torch.device) -> Any:
    """Return an unfilled tensor like it on `device` for a tensor of many elements, and a copy of any other value."""
    if _has_many_elements(value):
        return torch.empty(value.shape, dtype=value.dtype, device=device)
    return copy.deepcopy(value)


def _has_many_elements(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > 1
