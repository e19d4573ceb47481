"""A config as plain JSON that is safe to store, and back.

The free-form sections, which are `deepspeed` and the `arguments` of the user's code, are where credentials go. There
a value that reads the environment is stored as it was written, and a value under a key such as `password` is hidden.
Every other key is stored resolved, since `show` and `export` need its value on any host.
"""

import copy
import dataclasses
import json
import re
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...credentials import ENVIRONMENT_REFERENCE, settings_without_credentials
from ...errors import DataError
from .schema import Config, Train
from .validation import validated

Settings = dict[str, Any]

_REFERENCE_START = re.compile(r"(\\*)\$\{")


def free_form_sections(settings: Settings) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Yield the path of each free-form section that the settings have, and the dict that holds it."""
    holders: dict[tuple[str, ...], Any] = {("deepspeed",): settings, ("model", "arguments"): settings.get("model")}
    holders["objective", "arguments"] = settings.get("objective")
    for section, group in (("data", "sources"), ("eval", "sets")):
        specs = settings[section].get(group) if isinstance(settings.get(section), dict) else None
        if isinstance(specs, dict):
            holders |= {(section, group, name, "arguments"): spec for name, spec in specs.items()}
    for path, holder in holders.items():
        if isinstance(holder, dict) and holder.get(path[-1]) is not None:
            yield path, holder


def sections_to_store(written: Settings) -> dict[tuple[str, ...], Any]:
    """Return each free-form section of unresolved settings, with all resolved but what comes from the environment."""
    marker = uuid.uuid4().hex
    references: list[str] = []

    def set_aside(text: str) -> str:
        if ENVIRONMENT_REFERENCE not in text:
            return text
        references.append(text)
        return f"{marker}_{len(references) - 1}_"

    def put_back(text: str) -> str:
        return re.sub(rf"{marker}_(\d+)_", lambda found: references[int(found[1])], text)

    # Before resolving, so that a value which refers to a secret one doesn't get the secret either.
    masked = copy.deepcopy(written)
    for path, holder in free_form_sections(masked):
        holder[path[-1]] = _map_text(settings_without_credentials(holder[path[-1]]), set_aside)
    resolved: Any = OmegaConf.to_container(OmegaConf.create(masked), resolve=True)
    return {path: _map_text(holder[path[-1]], put_back) for path, holder in free_form_sections(resolved)}


def settings_of(config: Config) -> Settings:
    """Return a config as a run stores it."""
    settings = dataclasses.asdict(config)
    for path, holder in free_form_sections(settings):
        holder[path[-1]] = settings_without_credentials(config.sections_to_store.get(path, holder[path[-1]]))
    return dict(json.loads(json.dumps(settings, default=str)))


def with_environment(settings: Settings, required_in: str | None = None) -> Settings:
    """Return stored settings with their references to the environment resolved, as far as this host can.

    Raises:
        DataError: If one in the section `required_in`, such as "data", can't be resolved.
    """
    context = _escaped(settings)
    result = copy.deepcopy(settings)
    for path, holder in free_form_sections(result):

        def resolve(text: str, path: tuple[str, ...] = path) -> Any:
            if ENVIRONMENT_REFERENCE not in text:
                return text
            try:
                value = OmegaConf.create({**context, "value": text}).value
                return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            except OmegaConfBaseException:
                if path[0] == required_in:
                    raise DataError(
                        f"{'.'.join(path)} has {text}, which isn't set here. Set it as the run had it."
                    ) from None
                return text

        holder[path[-1]] = _map_text(holder[path[-1]], resolve)
    return result


def config_from(settings: Settings) -> Config:
    """Return the config that a run has stored. Only types are checked: it has run, whatever today's checks say."""
    settings = copy.deepcopy(settings)
    for path, holder in free_form_sections(settings):
        if isinstance(holder[path[-1]], str):
            # The whole section came from a variable that this host lacks.
            holder[path[-1]] = {}
    return validated(settings)


def dump_config(config: Config) -> str:
    """Return YAML that loads as the same config, but for credentials, which it never holds."""
    settings = settings_of(config)
    # Spelled out, they would be refused beside the optimizer or the scheduler that takes their place.
    if "optimizer" in config.deepspeed or "scheduler" in config.deepspeed:
        for name in ("lr", "betas", "weight_decay"):
            if settings["train"][name] == getattr(Train(), name):
                del settings["train"][name]
    return OmegaConf.to_yaml(_escaped(settings))


def _escaped(settings: Settings) -> Settings:
    """Return stored settings for OmegaConf: any `${` is text, but in the references to the environment."""

    def escape(text: str) -> str:
        return _REFERENCE_START.sub(lambda found: found[1] * 2 + r"\${", text)

    escaped = _map_text(settings, escape)
    for (path, holder), (_, original) in zip(free_form_sections(escaped), free_form_sections(settings), strict=True):
        holder[path[-1]] = _map_text(
            original[path[-1]], lambda text: text if ENVIRONMENT_REFERENCE in text else escape(text)
        )
    return dict(escaped)


def _map_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Return a copy of nested settings, with `change` applied to each string in them."""
    if isinstance(value, dict):
        return {name: _map_text(child, change) for name, child in value.items()}
    if isinstance(value, list):
        return [_map_text(child, change) for child in value]
    return change(value) if isinstance(value, str) else value
