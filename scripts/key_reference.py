"""Write the manual's reference of YAML keys from the schema: `python scripts/key_reference.py`."""

import copy
import dataclasses
import inspect
import json
import re
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ds_pipeline_data.corpus import CorpusSpec
from ds_pipeline_data.train.config.keys import OnResume, fields_of, is_section
from ds_pipeline_data.train.config.schema import Config, EvaluationSet, SourceConfig

PAGE = Path(__file__).parent.parent / "docs/reference/yaml-keys.md"

_INTRODUCTION = """\
# YAML keys

<!-- scripts/key_reference.py writes this page from the schema. Don't edit it by hand. -->

This page lists every key of a [YAML run](../guides/yaml-run.md). A key that is left out, or `null`, has its default,
unless its entry gives `null` a meaning. The last column says what a resume does if the key has changed:

| At a resume | Meaning |
|---|---|
| applied | The new value holds from the next step, and the log says so. |
| data | Applied if the data can go on from its saved position. If not, `checkpoint.on_mismatch` decides. |
| moved | Accepted if it names the same files in another place, and refused otherwise. |
| start | It may be left out. Any other change is refused. |
| refused | The run can't go on with it. |
"""


def reference() -> str:
    """Return the page's Markdown."""
    top_level = fields_of(Config)
    parts = [_INTRODUCTION, _table("The top level", [key for key in top_level.values() if not is_section(key.type)])]
    for name, section in top_level.items():
        if is_section(section.type):
            title = f"`{name}`\n\n{inspect.getdoc(section.type)}"
            parts.append(_table(title, _keys_of(section.type), f"{name}."))
    title = "A source\n\nThe keys of `data.sources.NAME`. [Text data](text.md) explains how they work together."
    parts.append(_table(title, fields_of(SourceConfig).values()))
    own_keys = [key for name, key in fields_of(EvaluationSet).items() if name not in fields_of(SourceConfig)]
    title = (
        "An evaluation set\n\n`eval.sets.NAME` has the keys of a source, but for `weight` and `validation`, and these."
    )
    parts.append(_table(title, own_keys))
    return "\n".join(parts)


def _keys_of(section: Any) -> Iterable[dataclasses.Field[Any]]:
    """Yield a section's keys, with those of a section within it under dotted names."""
    for key in fields_of(section).values():
        if not is_section(key.type):
            yield key
            continue
        for inner in map(copy.copy, _keys_of(key.type)):
            inner.name = f"{key.name}.{inner.name}"
            yield inner


def _table(title: str, keys: Iterable[dataclasses.Field[Any]], prefix: str = "") -> str:
    lines = [f"## {title}", "", "| Key | Default | Meaning | At a resume |", "|---|---|---|---|"]
    for key in keys:
        cells = [f"`{prefix}{key.name}`", _default(key), _meaning(key), _rule(key)]
        lines.append("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")
    return "\n".join([*lines, ""])


def _default(key: dataclasses.Field[Any]) -> str:
    value = key.default if key.default_factory is dataclasses.MISSING else key.default_factory()
    return "" if value in (None, "", [], {}) else "`" + json.dumps(value).replace('"', "") + "`"


def _meaning(key: dataclasses.Field[Any]) -> str:
    # A corpus's keys are the fields of a public class, whose docstring describes them.
    text = key.metadata.get("description") or _attributes_of(CorpusSpec)[key.name]
    choices = _choices(key.type)
    return f"{text} Choices: {', '.join(f'`{choice}`' for choice in choices)}." if choices else text


def _choices(annotation: Any) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for member in typing.get_args(annotation) for choice in _choices(member)]


def _rule(key: dataclasses.Field[Any]) -> str:
    words = key.metadata.get("on_resume", OnResume.DATA).value
    exceptions: dict[OnResume, list[str]] = {}
    for pattern, rule in key.metadata.get("inside", {}).items():
        exceptions.setdefault(rule, []).append(f"`{pattern}`")
    return "; ".join([words, *(f"{rule.value} for {', '.join(patterns)}" for rule, patterns in exceptions.items())])


def _attributes_of(documented: type) -> dict[str, str]:
    """Return the entries under `Attributes:` in a class's docstring, each on one line."""
    section = str(inspect.getdoc(documented)).split("Attributes:\n")[1].split("\n\n")[0]
    entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
    return {name: re.sub(r'"([\w:-]+)"', r"`\1`", " ".join(text.split())) for name, text in entries}


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
