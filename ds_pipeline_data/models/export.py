"""From a checkpoint of any layout to a folder that `from_pretrained` loads."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..checkpoint.folder import Checkpoint
from ..checkpoint.reshard.weights import read_weights
from ..engines.records import TIED
from ..errors import DataError
from .layer_plans import TIED_LAYER_KEY
from .layers import name_in_model
from .skeleton import weightless
from .splitting import split_model

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


def export_model(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    folder: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> None:
    """Write a checkpoint of a `pipeline_module` as a folder that transformers' `from_pretrained` loads.

    It runs in one process, with no engine, whatever layout the checkpoint was saved on. The weights keep their dtype,
    and stay memory-mapped until they are written. The folder appears whole or not at all.

    Args:
        checkpoint: As from `ds_pipeline_data.find_checkpoint`.
        config: The transformers config of the model that was trained.
        folder: Where to write. It must be new or empty.
        tokenizer: One to save beside the model.

    Raises:
        DataError: If the folder isn't empty, or the checkpoint lacks weights that the config calls for.

    Example:
        After a run that saved to `checkpoints`:

        >>> from ds_pipeline_data import find_checkpoint
        >>> config = model_config(None, {"model_type": "gpt2", "n_layer": 2, "n_embd": 48})
        >>> export_model(find_checkpoint("checkpoints"), config, "exported")
    """
    target = Path(folder)
    if target.exists() and not _is_empty_folder(target):
        raise DataError(f"{target} exists and isn't empty. Export to a new folder.")
    model = _whole_model(checkpoint, config)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, since a rename can't cross file systems.
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    # Only its owner may read `scratch` itself. A folder inside it gets the usual permissions.
    staging = scratch / "model"
    try:
        model.save_pretrained(staging, max_shard_size="5GB")
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        staging.rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _whole_model(checkpoint: Checkpoint, config: PreTrainedConfig) -> PreTrainedModel:
    """The unsplit model, with the checkpoint's own tensors as its weights."""
    plans = split_model(config).plans
    weights = {}
    for stored_name, tensor in read_weights(checkpoint):
        # A name begins with its layer's index; or with a key if the layer is tied, which only the first can be.
        indexed_name = stored_name.replace(f"{TIED}.{TIED_LAYER_KEY}.", "0.")
        layer_index, name_in_layer = indexed_name.split(".", 1)
        weights[name_in_model(plans[int(layer_index)].names, name_in_layer)] = tensor
    model = weightless(config)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if missing:
        raise DataError(f"{checkpoint.path} lacks {missing[:4]}. Export it with the config of the model that it holds.")
    return model
