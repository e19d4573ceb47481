"""Exporting a checkpoint of any layout as a model or an adapter that `from_pretrained` loads."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ...checkpoint.folder import Checkpoint
from ...errors import DataError
from ...storage.locations import open_store
from ...storage.store import Sink, StorageError, Store
from ..checkpoint_settings import SCORE_HEAD
from ..configs import model_config
from ..peft.adapter_files import CONFIG_FILE, write_adapter
from ..peft.lora import LoraPlan
from ..split.attention import with_attention
from ..split.score_head import has_score_head, scoring_pad_token, with_score_head
from ..split.splitting import split_model
from ..split.weightless import model_classes
from .generation import base_generation_settings, write_generation_settings
from .processor import copy_processor
from .trained_model import TrainedModel
from .whole_model import WholeModelWriter

if TYPE_CHECKING:
    from peft import LoraConfig
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
BASE_CONFIG_FOLDER = "base_config"


def export_model(
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    folder: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    stop_tokens: Sequence[int] = (),
    dtype: torch.dtype | None = None,
    lora: Mapping[str, Any] | LoraConfig | None = None,
    adapter: str | None = None,
    merge: bool = False,
    weights: str | None = None,
    seed: int = 0,
    pad_token_id: int | None = None,
) -> None:
    """Write a checkpoint of a `pipeline_module` as a folder that `from_pretrained` of transformers or of peft loads.

    It runs in one process, with no engine, whatever layout the checkpoint was saved on. It holds one shard at a time,
    of 5 GB or as small as the base's, or one layer if that is larger. The folder appears whole or not at all; where
    folders can't be renamed, its config comes last, so that a part of it never loads.

    A model with adapters is written as the adapter alone, unless `merge` is set. For a whole model, frozen weights are
    read from the base and checked against their fingerprints. Those that were quantized get the rounded values that
    the adapters were trained against. A multimodal model keeps its base's towers and processor.

    An adapter's files can't hold a config. So if `config` differs from the base's, it is saved in `base_config/`.

    Its generation_config.json is that of the model which `config` was loaded from, if any. Generation stops where
    that did, at the tokenizer's end token, and at `stop_tokens`. A reward model has no such file.

    Args:
        checkpoint: As from `ds_pipeline_data.find_checkpoint`.
        config: The transformers config of the model that was trained.
        folder: Where to write: a path or an fsspec URL. It must be new or empty.
        tokenizer: A tokenizer to save beside the model, with its added tokens and its chat template.
        stop_tokens: The ids of further tokens at which training taught the model to stop, such as a turn's end.
        dtype: The exported weights' dtype, by default the run's.
        lora: As given to `pipeline_module`. A scale or trained tokens other than the checkpoint records are refused.
        adapter: As given to `pipeline_module`. Only its settings are used.
        merge: Whether to write the whole model, with the adapters added to its weights.
        weights: The base's hub name or folder; by default the one that `config` was loaded from.
        seed: As given to `pipeline_module`, if frozen weights were drawn afresh.
        pad_token_id: For a reward model, the token that was passed over at a text's end. By default the tokenizer's pad
            token, or else its end token.

    Raises:
        DataError: If the folder isn't empty or can't be written; or if the checkpoint is damaged, has weights that
            aren't finite, or lacks some that the config calls for; or if the base isn't the one that it was trained on;
            or if an adapter alone would lose weights of the base that were trained too.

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
    if dtype is not None and dtype not in DTYPES.values():
        raise DataError(f"dtype is {dtype!r}. Use one of {list(DTYPES.values())}.")
    base = weights or config.name_or_path
    with torch.device("cpu"):
        config = config_as_saved(checkpoint, config)
        model = split_model(config)
        plan = None if lora is None and adapter is None else LoraPlan(model.skeleton, lora, adapter)
        trained = TrainedModel(checkpoint, model, plan)
        if model.skeleton.scores and tokenizer is not None:
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer.pad_token_id = scoring_pad_token(tokenizer)
            pad_token_id = tokenizer.pad_token_id if pad_token_id is None else pad_token_id
        if model.skeleton.scores and pad_token_id is not None:
            # Only now, since an embedding that is built with this setting has other fresh weights.
            config.get_text_config().pad_token_id = model.skeleton.text_config.pad_token_id = pad_token_id
        write: Callable[[Path], None]
        if plan is None or merge:
            write = WholeModelWriter(trained, base, seed, dtype).write
        else:
            write = _adapter_writer(trained, plan, config, base, dtype)
    base_settings = None if model.skeleton.scores else base_generation_settings(base)
    if tokenizer is not None and tokenizer.eos_token_id is not None:
        stop_tokens = [tokenizer.eos_token_id, *stop_tokens]
    try:
        with _scratch_folder(target) as scratch:
            # Only its owner may read `scratch` itself. A folder inside it gets the usual permissions.
            staging = Path(scratch, "model")
            write(staging)
            if not model.skeleton.scores:
                write_generation_settings(staging, base_settings, stop_tokens)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            if base and model.skeleton.towers:
                copy_processor(base, staging)
            if not _renamed(staging, target):
                _copy_files(staging, store)
    except OSError as error:
        raise DataError(f"{target} could not be written ({error}). Free some space, or use another folder.") from None


def config_as_saved(checkpoint: Checkpoint, config: PreTrainedConfig) -> PreTrainedConfig:
    """Return a copy of a config with the head that the checkpoint has, whichever its base was saved with."""
    # The attention that it was trained with may need an accelerator, and leaves no trace in the files.
    config = with_attention(config, None)
    if checkpoint.model_settings.get(SCORE_HEAD):
        return with_score_head(config)
    if has_score_head(config):
        config.architectures = None
    config.architectures = [model_classes(config)[1].__name__]
    return config


def _adapter_writer(
    trained: TrainedModel, plan: LoraPlan, config: PreTrainedConfig, base: str, dtype: torch.dtype | None
) -> Callable[[Path], None]:
    if not base:
        raise DataError("the base was drawn afresh, so nobody could load an adapter for it. Export it with --merge.")
    plan.config.base_model_name_or_path = base
    plan.config.inference_mode = True
    auto_class, own_class = model_classes(config)
    if auto_class.__name__ != "AutoModelForCausalLM" and not has_score_head(config):
        # For that task, peft's auto classes would load the text model alone, whose modules have other names.
        plan.config.task_type = None
        plan.config.auto_mapping = {"base_model_class": own_class.__name__, "parent_library": own_class.__module__}
    tensors = trained.adapter(base, dtype)

    def write(folder: Path) -> None:
        write_adapter(folder, plan.config, tensors)
        edited = _edited_base_config(config, base)
        if edited is not None:
            # Beside the adapter, a config.json would make transformers look for the base's weights there.
            edited.save_pretrained(folder / BASE_CONFIG_FOLDER)

    return write


def _edited_base_config(config: PreTrainedConfig, base: str) -> PreTrainedConfig | None:
    """Return the config with which to load the base's weights, or None if that is known to be the base's own."""
    try:
        own = model_config(base)
    except DataError:
        return config
    edited = copy.deepcopy(config)
    edited.architectures = own.architectures
    # The stored weights have these sizes. Rows for added tokens come after loading.
    for name, size in vars(own.get_text_config()).items():
        if name.startswith("vocab_size"):
            setattr(edited.get_text_config(), name, size)
    return None if edited.to_json_string() == own.to_json_string() else edited


def _is_taken(store: Store) -> bool:
    """Return True if anything but an empty folder is at the store's location."""
    target = store.location
    if isinstance(target, Path):
        return target.exists() and (not target.is_dir() or any(target.iterdir()))
    return bool(store.sizes())


def _scratch_folder(target: Path | str) -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder, beside `target` if that is a path, since a rename can't cross file systems."""
    if not isinstance(target, Path):
        return tempfile.TemporaryDirectory()
    # Missing folders are made only once the export is complete.
    nearest = next(parent for parent in target.absolute().parents if parent.exists())
    return tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=nearest, ignore_cleanup_errors=True)


def _renamed(staging: Path, target: Path | str) -> bool:
    """Rename `staging` to `target`. Return False on object storage, or on a mount that can't rename folders."""
    if not isinstance(target, Path):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        staging.rename(target)
    except OSError:
        return False
    return True


def _copy_files(staging: Path, store: Store) -> None:
    """Copy a model's files, with its config last. After a failure they are deleted again, if they can be."""
    names = sorted(open_store(staging).sizes(), key=lambda name: name in ("config.json", CONFIG_FILE))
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
