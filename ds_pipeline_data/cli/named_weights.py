"""`export` for a model that is the user's own: a factory's, or one that their own loop has saved."""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import ds_pipeline_data as dpd

from ..models.export.trained_model import read_excluded, read_weights
from ..models.export.values import converted, require_finite
from ..storage.locations import open_store
from ..storage.store import Sink
from .output import Report, plain

_FILE = "model.safetensors"


def export_named_weights(checkpoint: dpd.Checkpoint, destination: str, dtype: torch.dtype | None) -> Report:
    """Write a checkpoint's weights to one safetensors file, under their names in a `PipelineModule` of one stage.

    It imports none of the run's code. `dtype` is by default the run's.
    """
    store = open_store(destination)
    if (isinstance(store.location, Path) and store.location.is_file()) or store.sizes():
        raise dpd.DataError(f"{store.location} exists and isn't empty. Export to a new folder.")
    saved = dict(read_weights(checkpoint))
    # Only the run's code could tell a mask from an overflow, so the manifest's flag decides.
    require_finite(checkpoint, saved, masks=saved if checkpoint.is_finite else ())
    weights = {}
    storages = set()
    for name, tensor in saved.items():
        tensor = converted(name, tensor, dtype)
        # safetensors refuses tensors that share memory.
        storage = tensor.untyped_storage().data_ptr()
        weights[name] = tensor.clone().contiguous() if storage in storages else tensor.contiguous()
        storages.add(storage)

    def write(sink: Sink) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            save_file(weights, Path(scratch, _FILE), metadata={"format": "pt"})
            with Path(scratch, _FILE).open("rb") as file:
                shutil.copyfileobj(file, sink)

    store.write(_FILE, write)
    facts = {"checkpoint": checkpoint.tag, "step": checkpoint.step, "folder": destination, "tensors": len(weights)}
    message = (
        f"Exported the {len(weights):,} tensors of {checkpoint.tag} to {store.location}/{_FILE}. To load them, "
        "build your PipelineModule with one stage, and give it safetensors.torch.load_file(...) by load_state_dict."
    )
    frozen = len(read_excluded(checkpoint))
    if frozen:
        message += f" Pass strict=False: the {frozen:,} that are frozen are left as your code makes them."
    return Report(facts, [plain(message)])
