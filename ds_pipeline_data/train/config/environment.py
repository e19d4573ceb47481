"""The values that a config has but doesn't store: keeping them out of messages, and noticing when they change."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ...credentials import ENVIRONMENT_REFERENCE, HIDDEN, is_secret_key, is_secret_variable, keep_out_of_messages
from .schema import Config
from .settings import free_form_sections, settings_of

_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)")


class _UnstoredValue(NamedTuple):
    """A setting that is stored as a reference to the environment, or hidden."""

    key: str
    stored: str
    value: Any
    # A credential may be rotated in mid-run, so nothing is kept of it.
    is_secret: bool


def hide_in_messages(config: Config) -> None:
    """Have error messages show each such value as it is stored. The user's own code may put one into an exception."""
    for unstored in _unstored_values(config):
        keep_out_of_messages(str(unstored.value), unstored.stored)


def environment_digests(config: Config) -> dict[str, str]:
    """Return a salted digest of each value that comes from the environment and is no credential, by its dotted key."""
    return {found.key: _digest(found.value, os.urandom(8)) for found in _unstored_values(config) if not found.is_secret}


def changed_references(config: Config, digests: Mapping[str, str]) -> dict[str, str]:
    """Return, by its key, each reference that now gives another value than the one in `environment_digests`."""
    changed = {}
    for found in _unstored_values(config):
        saved = digests.get(found.key)
        if saved is not None and saved != _digest(found.value, bytes.fromhex(saved.partition(":")[0])):
            changed[found.key] = found.stored
    return changed


def _digest(value: Any, salt: bytes) -> str:
    # A slow hash, since a variable with a harmless name may hold a password all the same.
    digest = hashlib.scrypt(json.dumps(value, default=str).encode(), salt=salt, n=2**14, r=8, p=1, dklen=8)
    return f"{salt.hex()}:{digest.hex()}"


def _unstored_values(config: Config) -> Iterator[_UnstoredValue]:
    sections = zip(free_form_sections(settings_of(config)), free_form_sections(dataclasses.asdict(config)), strict=True)
    for (path, stored), (_, actual) in sections:
        yield from _compare(".".join(path), stored[path[-1]], actual[path[-1]], is_secret=False)


def _compare(key: str, stored: Any, value: Any, is_secret: bool) -> Iterator[_UnstoredValue]:
    if isinstance(stored, dict) and isinstance(value, dict):
        for (name, stored_child), child in zip(stored.items(), value.values(), strict=True):
            yield from _compare(f"{key}.{name}", stored_child, child, is_secret or is_secret_key(name, child))
    elif isinstance(stored, list) and isinstance(value, list):
        for position, (stored_child, child) in enumerate(zip(stored, value, strict=True)):
            yield from _compare(f"{key}.{position}", stored_child, child, is_secret)
    elif isinstance(stored, str) and (ENVIRONMENT_REFERENCE in stored or HIDDEN in stored):
        has_secret = HIDDEN in stored or any(map(is_secret_variable, _VARIABLE.findall(stored)))
        yield _UnstoredValue(key, stored, value, is_secret or has_secret)
