"""From a checkpoint of any layout to a folder that `from_pretrained` loads."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from ..checkpoint.folder import Checkpoint
from ..checkpoint.reshard.weights import read_weights
from ..engines.records import TIED
from ..errors import DataError
from ..storage.locations import open_store
from ..storage.store import Sink, StorageError, Store
from .attention import with_attention
from .generation import base_generation_settings, write_generation_settings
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
    *,
    stop_tokens: Sequence[int] = (),
) -> None:
    """Write a checkpoint of a `pipeline_module` as a folder that transformers' `from_pretrained` loads.

    It runs in one process, with no engine, whatever layout the checkpoint was saved on. The weights keep their dtype,
    and stay memory-mapped until they are written. The folder appears whole or not at all; where folders can't be
    renamed, its config.json comes last, so that a part of it never loads.

    Its generation_config.json is that of the model which `config` was loaded from, if any. Generation stops where
    that did, at the tokenizer's end token, and at `stop_tokens`.

    Args:
        checkpoint: As from `ds_pipeline_data.find_checkpoint`.
        config: The transformers config of the model that was trained.
        folder: Where to write: a path or an fsspec URL. It must be new or empty.
        tokenizer: One to save beside the model, with its added tokens and its chat template.
        stop_tokens: The ids of further tokens at which training taught the model to stop, such as a turn's end.

    Raises:
        DataError: If the folder isn't empty or can't be written; or if the checkpoint is damaged, has weights that
            aren't finite, or lacks some that the config calls for.

    Example:
        After a run that saved to `checkpoints`:

        >>> from ds_pipeline_data import find_checkpoint
        >>> config = model_config(None, {"model_type": "gpt2", "n_layer": 2, "n_embd": 48})
        >>> export_model(find_checkpoint("checkpoints"), config, "exported")
    """
    store = open_store(folder)
    target = store.location
    if _is_taken(store):
        raise DataError(f"{target} exists and isn't empty. Export to a new folder.")
    with torch.device("cpu"):
        model = _whole_model(checkpoint, config)
    _require_finite(model, checkpoint)
    base_settings = base_generation_settings(config.name_or_path)
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        stop_tokens = [tokenizer.eos_token_id, *stop_tokens]
    try:
        with _scratch_folder(target) as scratch:
            # Only its owner may read `scratch` itself. A folder inside it gets the usual permissions.
            staging = Path(scratch, "model")
            model.save_pretrained(staging, max_shard_size="5GB")
            write_generation_settings(staging, base_settings, stop_tokens)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            if not _renamed(staging, target):
                _copy_files(staging, store)
    except OSError as error:
        raise DataError(f"{target} could not be written ({error}). Free some space, or use another folder.") from None


def _is_taken(store: Store) -> bool:
    """Whether there is anything but an empty folder."""
    target = store.location
    if isinstance(target, Path):
        return target.exists() and (not target.is_dir() or any(target.iterdir()))
    return bool(store.sizes())


def _scratch_folder(target: Path | str) -> tempfile.TemporaryDirectory[str]:
    """For a path, beside it, since a rename can't cross file systems."""
    if not isinstance(target, Path):
        return tempfile.TemporaryDirectory()
    target.parent.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent, ignore_cleanup_errors=True)


def _renamed(staging: Path, target: Path | str) -> bool:
    """False for object storage, and for a mount that can't rename folders."""
    if not isinstance(target, Path):
        return False
    try:
        staging.rename(target)
    except OSError:
        return False
    return True


def _copy_files(staging: Path, store: Store) -> None:
    """Copy a model's files, with config.json last. After a failure they are deleted again, if they can be."""
    names = sorted(open_store(staging).sizes(), key=lambda name: name == "config.json")
    try:
        for name in names:
            store.write(name, partial(_copy_content, staging / name))
    except BaseException:
        with contextlib.suppress(StorageError):
            store.delete(names)
        raise


def _copy_content(source: Path, sink: Sink) -> None:
    with source.open("rb") as file:
        shutil.copyfileobj(file, sink)


def _require_finite(model: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """By the weights themselves, since an older checkpoint's manifest doesn't say."""
    for name, parameter in model.named_parameters():
        if not torch.isfinite(parameter).all():
            raise DataError(
                f"{checkpoint.path} has weights that aren't finite, in {name}. Export a checkpoint from before the run "
                "diverged."
            )


def _whole_model(checkpoint: Checkpoint, config: PreTrainedConfig) -> PreTrainedModel:
    """The unsplit model, with the checkpoint's own tensors as its weights."""
    # What it was trained with may need an accelerator, and leaves no trace in the files.
    config = with_attention(config, None)
    plans = split_model(config).plans
    weights = {}
    for stored_name, tensor in read_weights(checkpoint):
        # A name begins with its layer's index; or with a key if the layer is tied, which only the first can be.
        indexed_name = stored_name.replace(f"{TIED}.{TIED_LAYER_KEY}.", "0.")
        layer_index, name_in_layer = indexed_name.split(".", 1)
        weights[name_in_model(plans[int(layer_index)].names, name_in_layer)] = tensor
    model = weightless(config)
    for name, expected in model.state_dict().items():
        if name in weights and weights[name].shape != expected.shape:
            raise DataError(
                f"{checkpoint.path} has {name} as {list(weights[name].shape)}, and the config asks for "
                f"{list(expected.shape)}. Export it with the config of the model that it holds, added tokens included."
            )
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    missing = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if missing:
        raise DataError(f"{checkpoint.path} lacks {missing[:4]}. Export it with the config of the model that it holds.")
    return model
