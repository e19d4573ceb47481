"""Fingerprints of frozen weights, by which a checkpoint that leaves them out recognises them again."""

from dataclasses import dataclass

import torch
import xxhash

# How many elements are brought to the host at a time.
_CHUNK = 1 << 24
# Two attributes that we set on parameters.
_SOURCE = "ds_pipeline_data_source"
_KEPT = "ds_pipeline_data_kept"


@dataclass(frozen=True)
class Fingerprint:
    """What identifies a tensor's values. Checkpoints store the fields by name.

    Attributes:
        dtype: The tensor's, such as "float32".
        exact: A checksum of its bytes.
        rounded: One of its values in bfloat16, which holds when a run changes its precision.
        quantized: How the values were quantized afterwards, if they were.
    """

    dtype: str
    exact: str
    rounded: str
    quantized: str | None = None

    def difference(self, other: "Fingerprint") -> str | None:
        """How `other` differs, in words that follow a tensor's name. None if it is the same weight."""
        if self.quantized != other.quantized:
            return f"was {self.quantized or 'not quantized'}, and is {other.quantized or 'not quantized'} now"
        if self.dtype == other.dtype:
            return None if self.exact == other.exact else "has other values"
        if self.rounded == other.rounded:
            return None
        return f"has other values in {other.dtype} than it had in {self.dtype}"


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """It reads the whole tensor, unless `note_source` has said what that was made from."""
    source = source_of(tensor)
    if source is not None:
        return source
    exact = xxhash.xxh3_64()
    rounded = xxhash.xxh3_64()
    needs_rounding = tensor.is_floating_point() and tensor.dtype != torch.bfloat16
    values = tensor.detach()
    if values.is_quantized:
        values = values.dequantize()
    for chunk in values.to_dense().reshape(-1).split(_CHUNK):
        on_host = chunk.cpu().contiguous()
        exact.update(on_host.view(torch.uint8).numpy().data)
        if needs_rounding:
            rounded.update(on_host.bfloat16().view(torch.uint8).numpy().data)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Fingerprint(dtype, exact.hexdigest(), (rounded if needs_rounding else exact).hexdigest())


def note_source(quantized: torch.Tensor, source: Fingerprint) -> None:
    """Have a quantized weight known by what it was made from, since each kind of device rounds in its own way."""
    setattr(quantized, _SOURCE, source)


def source_of(tensor: torch.Tensor) -> Fingerprint | None:
    """What `note_source` was given, if anything."""
    return getattr(tensor, _SOURCE, None)


def keep_in_checkpoints(parameter: torch.Tensor) -> None:
    """Have a parameter saved even if it is frozen, because building the model again wouldn't bring its values back."""
    setattr(parameter, _KEPT, True)


def is_kept_in_checkpoints(parameter: torch.Tensor) -> bool:
    return getattr(parameter, _KEPT, False)
