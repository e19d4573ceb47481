"""What the rest of the package may ask of a pipeline engine. `adapter.adapt` makes an `Engine` of DeepSpeed's."""

import enum
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

import torch

from ..batches.batch_fn import BatchFn
from ..distributed.collectives import Communicator
from ..distributed.topology import Topology
from .gauges import Gauges
from .records import Counters, LoadOptions, OptimizerLayout, Weight

# Is given the last layer's outputs for a micro-batch, and its labels as the engine holds them.
OutputObserver = Callable[[Any, Any], None]


class StateWriter(Protocol):
    """Takes the engine's files as it saves."""

    @property
    def copies_tensors(self) -> bool:
        """Whether it copies each tensor's elements itself, so that the engine needn't part views from their storage."""

    def write_state(self, name: str, state: Any) -> None:
        """Make the file of this name in the checkpoint, as `torch.save` would. `state` may change afterwards."""


class StageModel(Protocol):
    """This rank's part of the model."""

    @property
    def layers(self) -> list[int]:
        """This rank's layers, by their index in the whole model, in ascending order."""

    @property
    def total_layers(self) -> int:
        """The number of layers in the whole model."""

    @property
    def excludes_frozen(self) -> bool:
        """Whether the module asks, by its attribute `exclude_frozen_parameters`, to be saved without those."""

    @property
    def settings(self) -> dict[str, Any]:
        """The module's attribute `checkpoint_settings`: JSON values on which the meaning of its weights depends."""

    def layers_holding(self, name: str) -> list[int]:
        """Which of this rank's layers hold a tensor: several if it is tied, none if it is the loss function's, say."""

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        """This rank's parameters, by name."""

    def is_frozen_base(self, weight: Weight) -> bool:
        """Whether a weight is frozen, and has the values that building the model again would give it."""

    def weights(self) -> list[Weight]:
        """Every entry of this rank's state dict."""

    def tied_names(self) -> set[str]:
        """The names of this rank's weights that are tied, whether or not another stage has a copy."""

    def unequal_copies(self) -> list[str]:
        """The names of this rank's tied copies that differ from the first stage's. A pipeline's ranks all call this."""

    def load_weights(self, tensors: Mapping[str, Any]) -> None:
        """Copy these tensors, by name, into the model. Its others stay as they are."""

    def buffer_names(self) -> list[str]:
        """The names of the buffers and the modules' extra state, of which each replica has its own."""

    def changed_buffers(self) -> set[str]:
        """Those of them that may have other values than the model was built with."""

    def load_buffers(self, values: Mapping[str, Any]) -> None:
        """Give some of the buffers these values, by name."""


class StageOptimizer(Protocol):
    """This rank's optimizer, with whatever the engine has wrapped around it."""

    @property
    def name(self) -> str:
        """The name of the class that the user chose, such as "AdamW"."""

    @property
    def wrapper_name(self) -> str:
        """The name of the class that the engine steps: its wrapper's, or else the same as `name`."""

    @property
    def has_loss_scale(self) -> bool:
        """Whether the wrapper scales the loss."""

    @property
    def has_lost_groups(self) -> bool:
        """Whether a failed step has left it without some of its parameter groups, which nothing can put back."""

    def layout(self) -> OptimizerLayout | None:
        """Where each parameter's state lies. None if that can't be told, so that only the engine can load it."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameter groups of the user's optimizer, whose rates a scheduler sets."""

    def attributes(self) -> dict[str, Any]:
        """The state that the user's optimizer keeps in attributes, outside its `state_dict`."""

    def load_attributes(self, saved: Mapping[str, Any]) -> None:
        """Go on from what `attributes` returned."""

    def refresh_masters(self) -> None:
        """Set the fp32 master weights, if there are any, from the model's weights."""

    def relink_state(self) -> None:
        """Make the wrapper of a flat optimizer see state that was just loaded into the torch optimizer."""

    def load_loss_scale(self, saved_scaler: object) -> None:
        """Go on from the loss scaler found in a checkpoint, if it is of the same kind as this optimizer's."""


class Scheduler(Protocol):
    """The user's learning-rate scheduler."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any], /) -> None: ...


class Pass(enum.Enum):
    """What an engine runs micro-batches for."""

    TRAINING = enum.auto()
    EVALUATION = enum.auto()


class Engine(Protocol):
    """One rank's pipeline engine. Properties give its present values, which can change between steps."""

    # The job

    @property
    def topology(self) -> Topology:
        """This rank's place in the job."""

    @property
    def device(self) -> torch.device:
        """The device that this rank computes on."""

    def communicator(self) -> Communicator:
        """Return the engine's one communicator. It must be opened before its first collective."""

    @property
    def current_pass(self) -> Pass | None:
        """What the engine is running micro-batches for just now, if anything."""

    def prepare_for_training(self, schedule: str) -> None:
        """Make the engine ready for our steps and saves, under this `pipeline_schedule`.

        Every rank calls this, and it raises on all or on none.
        """

    # Steps

    @property
    def global_steps(self) -> int:
        """The number of steps taken."""

    @property
    def micro_batch_size(self) -> int:
        """The rows in a micro-batch."""

    @property
    def micro_batches(self) -> int:
        """The micro-batches that one replica takes in a step."""

    @property
    def global_batch_size(self) -> int:
        """The rows in a step, over all replicas."""

    @property
    def dynamic_shape(self) -> bool:
        """Whether the model was built to take micro-batches of any shape."""

    @property
    def fixed_shapes(self) -> bool:
        """Whether the stages keep to the first shapes that they exchanged, until `reset_activation_shapes`."""

    @property
    def has_batch_fn(self) -> bool:
        """Whether the user has given the engine a function that makes `(inputs, labels)` of each batch."""

    @property
    def has_loss_fn(self) -> bool:
        """Whether this rank's module has a loss function. Without one, the last layer's output is the loss."""

    def batch_fn_probe(self) -> Callable[[], BatchFn | None]:
        """A function that gives the batch function, if any, without keeping the engine, and so the model, alive."""

    def accept_scaled_batches(self) -> None:
        """Have the present batch function, if any, take a `ScaledBatch` too."""

    @property
    def forward_passes(self) -> int:
        """The forward passes run on this rank. With `seed_layers=True`, dropout is seeded from it."""

    @property
    def has_run_forward(self) -> bool:
        """Whether the stages may have exchanged shapes already."""

    def reset_activation_shapes(self) -> None:
        """Make the stages exchange shapes anew. All stages of a pipeline call this between the same two steps."""

    def discard_failed_step(self) -> None:
        """If the last step raised, clear its gradients, timers and buffers. All ranks must have come out of it."""

    def step_problem(self) -> str | None:
        """Why this rank's next step wouldn't train the model as it now is, or None."""

    def gauges(self) -> Gauges:
        """This rank's readings of each step from now on."""

    # Evaluation

    @property
    def evaluates_whole_steps(self) -> bool:
        """Whether every replica must give each `micro_batch_losses` from 1 to `micro_batches` micro-batches."""

    def evaluating(self) -> AbstractContextManager[None]:
        """A context in which to call `micro_batch_losses`. After it, training goes on as if it hadn't been."""

    def micro_batch_losses(self, pairs: list[Any], count: int, observe: OutputObserver) -> list[Any]:
        """Run micro-batches forward. Every rank of the job makes the same number of calls, inside `evaluating`.

        Args:
            pairs: The `(inputs, labels)` of each micro-batch; empty on a rank that takes no data.
            count: Their number, the same throughout a pipeline. It may differ between replicas, and be 0.
            observe: Is called for each, in order, on the ranks that compute the loss. It must not raise.

        Returns:
            On the ranks that compute the loss, that of each micro-batch; of several results, the first. It is an empty
            list elsewhere, and if a subclass of the engine computes more or fewer losses than it takes micro-batches.
        """

    # What a checkpoint holds

    @property
    def model(self) -> StageModel:
        """This rank's part of the model."""

    def is_finite(self) -> bool:
        """Whether this rank's share of the weights, its buffers and its optimizer's state are finite."""

    def first_replicas_buffers(self) -> AbstractContextManager[dict[str, Any]]:
        """A context, for all ranks, in which each has replica 0's buffers. It yields this rank's own that differ."""

    def capture_generators(self) -> dict[str, Any]:
        """The states of the random generators that the model may draw from on this rank."""

    def restore_generators(self, states: dict[str, Any]) -> None:
        """Go back to what `capture_generators` returned."""

    @property
    def optimizer(self) -> StageOptimizer | None:
        """None for an engine that only evaluates."""

    @property
    def scheduler(self) -> Scheduler | None:
        """The learning-rate scheduler that the engine steps, if any."""

    @property
    def gradient_scaler(self) -> torch.amp.GradScaler | None:
        """What scales the loss under `torch_autocast` in fp16, if anything. DeepSpeed doesn't save it."""

    @property
    def optimizer_name(self) -> str | None:
        """The name of the optimizer's class, if there is one."""

    @property
    def scheduler_name(self) -> str | None:
        """The name of the scheduler's class, if there is one."""

    @property
    def precision(self) -> str:
        """The type of the weights: "fp32", "bf16" or "fp16"."""

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage: 0 or 1."""

    def restore_counters(self, counters: Counters) -> None:
        """Set how far the engine has trained."""

    # The engine's own files

    @property
    def stage_file(self) -> str:
        """The file of a checkpoint that has this stage's counters, scheduler and client state."""

    @property
    def uses_node_local_storage(self) -> bool:
        """Whether the engine is set to save to a folder of each host's own."""

    @property
    def has_expert_layers(self) -> bool:
        """Whether this stage has DeepSpeed's own `MoE` layers, of which each replica holds other experts."""

    def save(
        self, writer: StateWriter, client_state: Mapping[str, Any], options: Mapping[str, Any]
    ) -> dict[str, bytes]:
        """Have the engine save itself. Every rank calls this.

        Args:
            writer: Is given each file that this rank writes.
            client_state: More entries for the stage file. Those that would overwrite the engine's own are left out.
            options: Further arguments for the engine's `save_checkpoint`.

        Returns:
            By name, the recovery scripts that the engine wants beside its checkpoints. Only rank 0 has any.

        Raises:
            Exception: The first error of `writer`, once no other rank is left waiting for this one.
        """

    def load(self, folder: Path, options: LoadOptions) -> None:
        """Have the engine load a checkpoint that was saved on this very layout. Every rank calls this."""
