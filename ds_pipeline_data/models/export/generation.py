"""An exported model's generation_config.json: the base model's, and the tokens at which training taught it to stop.

It is handled as plain JSON, since transformers refuses to save some settings that published models have.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...errors import DataError
from ...log import log
from ..weights.files import fetch_file

_FILE = "generation_config.json"


def base_generation_settings(base: str) -> dict[str, Any] | None:
    """Return the generation_config.json of a hub name or a folder; None if it has none, or if `base` is empty."""
    if not base:
        return None
    try:
        path = fetch_file(base, _FILE)
    except DataError as error:
        # Training never fetches this file, so a host that is offline may well lack it.
        log.warning("The export goes without the base model's settings for generation, if it has any: %s", error)
        return None
    if path is None:
        return None
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise DataError(f"{path} can't be read ({error}). Fix it, or remove it.") from None


def write_generation_settings(folder: Path, base_settings: dict[str, Any] | None, stop_tokens: Sequence[int]) -> None:
    """Write generation_config.json: the base's settings, or else the derived ones, with `stop_tokens` added."""
    path = folder / _FILE
    derived = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    settings = dict(derived if base_settings is None else base_settings)
    # It tells transformers that the file may be derived afresh.
    settings.pop("_from_model_config", None)
    known = settings.get("eos_token_id")
    if known is None:
        known = derived.get("eos_token_id", [])
    tokens = list(dict.fromkeys([*(known if isinstance(known, list) else [known]), *stop_tokens]))
    if tokens:
        settings["eos_token_id"] = tokens if len(tokens) > 1 else tokens[0]
    path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n", encoding="utf-8")
