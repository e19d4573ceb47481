"""DeepSpeed's `save_checkpoint`, with its writes in our hands.

The engine waits at barriers while it saves. An error that escaped on one rank would leave the others there.
"""

import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import upstream
from .protocol import StateWriter

# The engine puts client state in one dict with these entries of its own, and would let it overwrite them.
_ENGINE_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler "
    "data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples dp_world_size "
    "mp_world_size ds_config ds_version num_experts universal_checkpoint_info checkpoint_parallel_dimensions".split()
)
# The engine makes paths of these, and we take the files' names from the paths. Nothing is written there.
_FOLDER = "/checkpoints"
_TAG = "checkpoint"


def save_engine(
    deepspeed_engine: Any, writer: StateWriter, client_state: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, bytes]:
    """Save through `writer`, and raise a failed write only after the engine's last barrier. Returns its scripts."""
    harmless_state = {key: value for key, value in client_state.items() if key not in _ENGINE_KEYS}
    holding = ErrorHoldingWriter(writer)
    with upstream.saving_through(deepspeed_engine, holding):
        deepspeed_engine.save_checkpoint(_FOLDER, _TAG, harmless_state, save_latest=False, **options)
    if holding.error is not None:
        raise holding.error
    return holding.scripts


class ErrorHoldingWriter:
    """Stands in for DeepSpeed's `CheckpointEngine`. It raises nothing, and writes nothing after its first error.

    Attributes:
        error: That error, for the caller to raise.
        scripts: The recovery scripts that the engine has written, by name.
    """

    def __init__(self, writer: StateWriter) -> None:
        self._writer = writer
        self.scripts: dict[str, bytes] = {}
        self.error: Exception | None = None

    def attempt(self, write: Callable[[], object]) -> None:
        """Call `write` unless an earlier one has failed, and keep its error."""
        if self.error is not None:
            return
        try:
            write()
        except Exception as error:
            self.error = error

    def take_scripts(self, copy_to: Callable[[str], None]) -> None:
        """Keep the files that `copy_to` makes in a folder."""

        def take() -> None:
            with tempfile.TemporaryDirectory() as folder:
                copy_to(folder)
                self.scripts = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

        self.attempt(take)

    # The methods of `CheckpointEngine`

    def save(self, state_dict: Any, path: str) -> None:
        name = os.path.relpath(path, f"{_FOLDER}/{_TAG}")
        self.attempt(lambda: self._writer.write_state(name, state_dict))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        pass

    def create(self, info: Any) -> None:
        pass

    def commit(self, info: Any) -> bool:
        return True

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return not self._writer.copies_tensors
