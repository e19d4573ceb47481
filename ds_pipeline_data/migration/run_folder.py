"""A YAML run's folder, and the records in its checkpoints, as the releases before `launches.jsonl` stored them.

Those kept the last launch in `config.yaml`, `origin.json` and `data_state.json`. The later of them also kept each
launch in `starts/`, and the settings in each checkpoint's metadata. Nothing is written here: the next launch stores the
result.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..credentials import settings_without_credentials
from ..errors import DataError
from ..storage.store import Store

Json = dict[str, Any]

_CONFIG = "config.yaml"
_ORIGIN = "origin.json"
_DATA_STATE = "data_state.json"
_LAUNCHES = "launches.jsonl"
# The keys of a corpus whose default has changed, each with the default that those releases had.
_OLD_DEFAULTS = {"on_long": "cut", "parse_special_tokens": False}
# The example of pictures with captions was part of the package. It is now the file that `init` writes with its config.
_OLD_EXAMPLE = "ds_pipeline_data.train.vision_language:"
_EXAMPLE = "captioning:"
_EXAMPLE_FOLDER = str(Path(__file__).parent.parent / "shipped-configs")
# They were ignored, and a language model was trained.
_CLASSIFIER_KEYS = ("num_labels", "id2label", "label2id", "problem_type")
# Unless a scaling was given too, the base's own values overruled these.
_IGNORED_ROTARY_KEYS = (
    *("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor", "rotary_pct", "rotary_emb_base"),
)
# What they wrote in place of any value that happened to equal a variable with a name like a secret's.
_HIDDEN_BY_VALUE = re.compile(r"\$\{oc\.env:(\w+),unset\}")


def launches(store: Store) -> list[Json]:
    """Return the records of a stored run's launches, oldest first; or none if the folder holds no such run."""
    if not _is_stored_run(store):
        return []
    origin = _read(store, _ORIGIN, json.loads) or {}
    last_settings = _read_settings(store, _CONFIG)
    starts = store.child("starts")
    steps = sorted(int(name[:-5]) for name in starts.sizes() if re.fullmatch(r"\d+\.json", name))
    found = [
        _launch(step, _read_settings(starts, f"{step}.yaml"), {**origin, **_read(starts, f"{step}.json", json.loads)})
        for step in steps
    ]
    if steps[:1] != [0]:
        # The first release kept only its last launch. The data's state has a history, which serves for earlier steps.
        state = found[0]["data_state"] if found else _read(store, _DATA_STATE, json.loads)
        found.insert(0, _launch(0, origin.get("unrecorded_settings") or last_settings, {**origin, "data_state": state}))
    return found


def record(
    stored: Json | None,
    launch: Json | None,
    read_data_state: Callable[[], Json],
    global_batch_size: int,
    metrics: Iterable[Mapping[str, Any]],
) -> Json | None:
    """Return a checkpoint's record of its run in today's form, or None if nothing tells of its settings.

    Args:
        stored: The record in its metadata, if it has one.
        launch: The launch that saved it, if the run's folder is at hand.
        read_data_state: Returns its data state.
        global_batch_size: That in its manifest.
        metrics: The run's steps. They are read only for a checkpoint without a record.
    """
    if stored is not None and "launch" in stored:
        return stored
    if stored is not None:
        facts = dict(launch or {})
        if launch and launch["settings"]["data"].get("chat_template") != stored["settings"]["data"]["chat_template"]:
            # The run went back, and the launch that saved this checkpoint has been replaced.
            facts["chat_template"] = None
        own = _launch(facts.get("step", 0), stored["settings"], facts)
        own |= {name: stored.get(name) for name in ("batch_sizes", "marks", "lora")}
        return {"launch": own, "total_tokens": stored["total_tokens"], "best": stored["best"]}
    if launch is None:
        return None

    # The first release wrote a resume's settings to config.yaml even where it ignored them. The state has the truth.
    state = read_data_state()
    settings = {**launch["settings"], "seed": state["seed"]}
    settings["train"] = {**settings["train"], "global_batch_size": global_batch_size}
    settings["data"] = {**settings["data"], "skip_steps": [skip[:2] for skip in state["skip_steps"]]}
    sizes = {0: global_batch_size}
    sizes |= {
        entry["step"]: entry["item_rows"] * entry["step_items"]
        for entry in state["history"]
        if entry["step"] < state["step"]
    }
    tokens = [line["tokens"] for line in metrics if line["step"] <= state["step"] and "tokens" in line]
    return {
        "launch": {**launch, "settings": settings, "batch_sizes": list(sizes.items())},
        "total_tokens": sum(tokens) if len(tokens) == state["step"] else None,
        "best": None,
    }


def assumed_launch(settings: Json) -> Json:
    """Return the launch for a checkpoint without a record that was copied out of its run, given today's settings."""
    return _launch(0, settings, {})


def config_file(store: Store, name: str, settings: dict[Any, Any]) -> Json:
    """Return a YAML file's settings; in today's form, if it is the `config.yaml` that a stored run wrote."""
    if name != _CONFIG or not store.stamp(_ORIGIN) or store.stamp(_LAUNCHES):
        return settings
    settings = _settings(settings)
    # It spelled out every default, so these weren't the user's.
    if {"optimizer", "scheduler"} & set(settings.get("deepspeed") or ()):
        for key, default in {"lr": 1e-4, "betas": [0.9, 0.95], "weight_decay": 0.0}.items():
            if settings["train"].get(key) == default:
                del settings["train"][key]
    return settings


def _is_stored_run(store: Store) -> bool:
    """A user's own config.yaml may lie in a folder that has no run yet, so that file alone shows nothing."""
    return bool(store.stamp(_CONFIG)) and any(store.stamp(name) for name in (_ORIGIN, _DATA_STATE))


def _launch(step: int, old_settings: Json, facts: Json) -> Json:
    settings = _settings(old_settings)
    for spec in [settings["model"], *_specs(settings).values()]:
        if "arguments" in spec:
            spec["arguments"] = settings_without_credentials(spec["arguments"])
    settings["deepspeed"] = settings_without_credentials(settings["deepspeed"])
    if settings["model"].get("name"):
        settings["model"]["config"] = _rotary_settings_in_force(settings["model"]["config"])
    # Without a record, the template says where to stop. Only a source that named its column had conversations then.
    has_conversations = any(spec.get("messages") for spec in settings["data"]["sources"].values())
    return {
        "step": step,
        "settings": settings,
        "working_directory": facts.get("working_directory"),
        "replicas": facts.get("replicas", 1),
        "batch_sizes": [[0, settings["train"]["global_batch_size"]]],
        "chat_template": facts.get("chat_template"),
        "stop_tokens": facts.get("stop_tokens", None if has_conversations else []),
        "corpus_defaults": {path: _OLD_DEFAULTS for path, spec in _specs(settings).items() if not spec.get("factory")},
        "data_state": facts.get("data_state"),
    }


def _rotary_settings_in_force(config: Json) -> Json:
    """Return a pretrained model's `model.config` with the rotary settings that the run was really trained with."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    if not scaling:
        return {key: value for key, value in config.items() if key not in _IGNORED_ROTARY_KEYS}
    if "rope_theta" in scaling or any(isinstance(entry, dict) for entry in scaling.values()):
        return {key: value for key, value in config.items() if key != "rope_theta"}
    # A scaling replaced the base's theta with the family's default, which null stands for.
    return {"rope_theta": None, **config}


def _settings(old: Json) -> Json:
    """Return a copy of stored settings with today's keys."""
    settings: Json = _restored(old, in_free_form=False)
    if settings["data"].get("item") == "micro_batch":
        # That was the default, and declared nothing.
        settings["data"]["item"] = None
    for spec in _specs(settings).values():
        spec.pop("row_version", None)
        for key, default in _OLD_DEFAULTS.items():
            if spec.get(key) == default:
                # A launch keeps it among its `corpus_defaults`, which hold only where they apply.
                spec[key] = None
    for spec in [settings["model"], *_specs(settings).values()]:
        if str(spec.get("factory")).startswith(_OLD_EXAMPLE):
            spec["factory"] = spec["factory"].replace(_OLD_EXAMPLE, _EXAMPLE)
            settings["python_path"] = list(dict.fromkeys([*settings["python_path"], _EXAMPLE_FOLDER]))
            if spec is not settings["model"]:
                spec["arguments"].setdefault("max_tokens", 64)
    model = settings["model"]
    model["config"] = {key: value for key, value in model["config"].items() if key not in _CLASSIFIER_KEYS}
    if "architectures" in model["config"]:
        model["config"]["architectures"] = None
    return settings


def _specs(settings: Json) -> dict[str, Json]:
    return {
        **{f"data.sources.{name}": spec for name, spec in settings["data"]["sources"].items()},
        **{f"eval.sets.{name}": spec for name, spec in settings["eval"]["sets"].items()},
    }


def _restored(value: Any, in_free_form: bool) -> Any:
    """Undo the hiding of values that equalled a variable: by a reference where those are stored, else by value."""
    if isinstance(value, dict):
        return {
            name: _restored(child, in_free_form or name in ("arguments", "deepspeed")) for name, child in value.items()
        }
    if isinstance(value, list):
        return [_restored(child, in_free_form) for child in value]
    if not isinstance(value, str):
        return value
    if in_free_form:
        return _HIDDEN_BY_VALUE.sub(r"${oc.env:\1}", value)
    return _HIDDEN_BY_VALUE.sub(lambda found: os.environ.get(found[1], f"${{oc.env:{found[1]}}}"), value)


def _read_settings(store: Store, name: str) -> Json:
    """Those files were written for OmegaConf, with each `${` that is text escaped."""
    settings = _read(store, name, yaml.safe_load)
    if not isinstance(settings, dict) or not {"model", "data", "train", "eval", "deepspeed"} <= set(settings):
        raise DataError(f"{store.location}/{name} is missing, or isn't what the run wrote. Put it back from a copy.")
    return dict(json.loads(json.dumps(settings).replace("\\\\${", "${")))


def _read(store: Store, name: str, parse: Callable[[bytes], Any]) -> Any:
    try:
        return parse(store.read(name))
    except FileNotFoundError:
        return None
    except (ValueError, yaml.YAMLError) as error:
        raise DataError(f"{store.location}/{name} is damaged ({error}). Put it back from a copy.") from None
