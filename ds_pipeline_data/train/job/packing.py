"""Finding out whether a run's model takes packed rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ...models import SplitModel, split_model
from ...models.split.trial import UnpackableError
from ..config.schema import Data

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def split_for_packing(config: PreTrainedConfig, data: Data, attention: str | None) -> SplitModel | UnpackableError:
    """Return the model for packed rows of any length, or else of the run's length; or the reason that it takes none."""
    split = _try(config, attention, row_length=None)
    if isinstance(split, UnpackableError) and split.may_take_short_rows:
        return _try(config, attention, math.ceil(data.sequence_length / data.pad_multiple) * data.pad_multiple)
    return split


def _try(config: PreTrainedConfig, attention: str | None, row_length: int | None) -> SplitModel | UnpackableError:
    try:
        return split_model(config, packed=True, row_length=row_length, attention=attention)
    except UnpackableError as error:
        # Its traceback would keep the trial's model alive.
        return error.with_traceback(None)
