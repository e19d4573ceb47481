"""A multimodal model's processor, whose files an export takes over from its base."""

import shutil
from pathlib import Path

from ...errors import DataError
from ..weights.files import fetch_file

_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
# A processor's chat template, in the present form and in the older.
_TEMPLATES = ("chat_template.jinja", "chat_template.json")


def copy_processor(base: str, folder: Path) -> None:
    """Copy the processor's files that a hub name or a folder has. A chat template that `folder` has already stays."""
    has_template = (folder / _TEMPLATES[0]).exists()
    for name in _FILES if has_template else (*_FILES, *_TEMPLATES):
        try:
            path = fetch_file(base, name)
        except DataError as error:
            raise DataError(f"the export needs the processor of {base}, if it has one: {error}") from None
        if path is not None:
            shutil.copyfile(path, folder / name)
