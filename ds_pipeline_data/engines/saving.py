"""DeepSpeed's `save_checkpoint`, with its writes in our hands.

The engine waits at barriers while it saves. An error that escaped on one rank would leave the others there.
"""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from . import upstream
from .protocol import WriteFile

# The engine puts client state in one dict with these entries of its own, and would let it overwrite them.
_ENGINE_KEYS = frozenset(
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments lr_scheduler "
    "data_sampler random_ltd sparse_tensor_module_names skipped_steps global_steps global_samples dp_world_size "
    "mp_world_size ds_config ds_version num_experts universal_checkpoint_info checkpoint_parallel_dimensions".split()
)


def save_engine(
    deepspeed_engine: Any,
    folder: Path,
    client_state: Mapping[str, Any],
    write_file: WriteFile,
    options: Mapping[str, Any],
) -> None:
    """Save into `folder` through `write_file`, and raise a failed write only after the engine's last barrier."""
    harmless_state = {key: value for key, value in client_state.items() if key not in _ENGINE_KEYS}
    writer = ErrorHoldingWriter(folder, write_file)
    with upstream.saving_through(deepspeed_engine, writer):
        deepspeed_engine.save_checkpoint(str(folder.parent), folder.name, harmless_state, save_latest=False, **options)
    if writer.error is not None:
        raise writer.error


class ErrorHoldingWriter:
    """Stands in for DeepSpeed's `CheckpointEngine`. It raises nothing, and writes nothing after its first error.

    Attributes:
        error: That error, for the caller to raise.
    """

    def __init__(self, folder: Path, write_file: WriteFile) -> None:
        self._folder = folder
        self._write_file = write_file
        self.error: Exception | None = None

    def attempt(self, write: Callable[[], object]) -> None:
        """Call `write` unless an earlier one has failed, and keep its error."""
        if self.error is not None:
            return
        try:
            write()
        except Exception as error:
            self.error = error

    # The methods of `CheckpointEngine`

    def save(self, state_dict: Any, path: str) -> None:
        def write_content(target: Path) -> None:
            # Through a Python file, whose error names a full disk as the cause; torch's own writer's doesn't.
            with target.open("wb") as file:
                torch.save(state_dict, file)

        name = os.path.relpath(path, self._folder)
        self.attempt(lambda: self._write_file(name, write_content))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self.attempt(lambda: os.makedirs(path, exist_ok=True))

    def create(self, info: Any) -> None:
        pass

    def commit(self, info: Any) -> bool:
        return True

    def is_decoupled(self) -> bool:
        return False

    def preserves_storage_sharing(self) -> bool:
        return True
