"""Checkpoints of earlier releases: their manifests, and the faults that their runs were trained with.

Release 29c6cda took no checksums, which is how its checkpoints are recognised. Its index and its other files only lack
entries that are optional today, so they need no migration.
"""

from collections.abc import Mapping
from typing import Any

from ..log import log

_REQUIRED_ENTRIES = {"sequence": int, "step": int, "layout": dict, "global_batch_size": int, "files": dict}
# The distance between two copies of a tied weight, as a share of its norm, that rounding alone can cause.
_ROUNDING_DISTANCE = 1e-3


def predates_checksums(manifest: Mapping[str, Any]) -> bool:
    """Return True if a manifest was saved without checksums. No one damaged byte can hide both of these keys."""
    return "checksum" not in manifest and "checksums" not in manifest


def migrate_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a manifest that `predates_checksums` with the entries that can be inferred. Empty if it is damaged.

    `checksums`, `run` and `ancestors` stay absent, which means that they are unknown.
    """
    if not all(isinstance(manifest.get(key), kind) for key, kind in _REQUIRED_ENTRIES.items()):
        return {}
    step = manifest["step"]
    return {"id": f"{manifest['sequence']}-{step}", "tag": f"global_step{step}", "finite": True, **manifest}


def warn_of_unscaled_gradients(path: object, precision: str, zero_stage: int) -> None:
    """Warn if the optimizer of a checkpoint that `predates_checksums` was given gradients that were too small."""
    if precision == "fp16" and zero_stage == 0:
        log.warning(
            "%s was trained in fp16 without ZeRO, where DeepSpeed divided the gradients by a loss scale that it had "
            "never applied. From now on they have their true size, so with the saved moments the next steps will be "
            "several times too large. Pass load_optimizer_states=False, or lower the learning rate for a while.",
            path,
        )


def warn_of_drift(path: object, name: str, first_stage: int, later_stage: int, distance: float) -> None:
    """Warn if two stages' copies of the tied weight `name` differ by more than rounding, as a share of its norm."""
    if distance > _ROUNDING_DISTANCE:
        log.warning(
            "In %s, the copies of the tied weight %s have drifted apart: stage %d's differs from stage %d's by %.2g%% "
            "of its norm. DeepSpeed hadn't kept them equal. Stage %d's now stands for both, so expect a higher loss "
            "than was logged, until training has made up for it.",
            *(path, name, later_stage, first_stage, 100 * distance, first_stage),
        )


def warn_of_quantized_experts(name: str) -> None:
    """Warn that experts such as `name`, which a quantized run had left whole, are quantized from now on."""
    log.warning(
        "The run so far quantized its linear layers but not its experts, such as %s. From here on those are quantized "
        "too, so expect a higher loss than was logged, until training has made up for it.",
        name,
    )
