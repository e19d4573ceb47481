"""From a checkpoint of any layout to a folder that `from_pretrained` loads."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..checkpoint.folder import Checkpoint
from ..checkpoint.reshard.weights import read_weights
from ..engines.records import TIED
from ..errors import DataError
from .skeleton import weightless
from .splitting import TIE, split_model


def export_model(checkpoint: Checkpoint, config: Any, folder: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """The weights stay memory-mapped until they are written. The folder appears whole or not at all."""
    target = Path(folder)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise DataError(f"{target} exists and isn't empty. Export to a new folder.")
    plans, weights = split_model(config).plans, {}
    for name, tensor in read_weights(checkpoint):
        layer, _, place, rest = name.replace(f"{TIED}.{TIE}.", "0.").split(".", 3)
        weights[f"{plans[int(layer)].names[int(place)]}.{rest}"] = tensor
    model = weightless(config)
    model.load_state_dict(weights, strict=False, assign=True)
    model.tie_weights()
    if missing := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise DataError(f"{checkpoint.path} lacks {missing[:4]}. Export it with the config of the model that it holds.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        model.save_pretrained(scratch / "model", max_shard_size="5GB")
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch / "model")
        (scratch / "model").rename(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
