"""`init`: writing one of the shipped configs, for someone who has installed the package and has no clone."""

import difflib
import itertools
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

import yaml

from ..errors import DataError
from ..train.config.errors import ConfigError
from .output import Report, plain, table

# In a clone this is a link to `configs`, and in a wheel a copy of it.
_SHIPPED = Path(__file__).parent.parent / "shipped-configs"
# How the configs' comments name themselves and each other.
_PATH_IN_CLONE = re.compile(r"(?<![\w/])configs/([\w.-]*\w)")


def init(name: str | None, folder: str = ".") -> Report:
    """Write the config `name` and the files that it refers to into `folder`. Without a name, list the configs."""
    if name is None:
        return _list_configs()
    if "://" in folder:
        raise ConfigError(f"init writes to a local folder, and {folder!r} is a URL. Give a path, and copy the file.")
    source = _find(name)
    target = Path(folder, source.name)
    texts = {Path(folder, path.name): _for_folder(path.read_text(), folder) for path in [source, *_companions(source)]}
    written = _write_new(texts, target)

    needed = list(_needed_settings(yaml.safe_load(texts[target])))
    check = shlex.join(["ds-pipeline-data", "check", str(target), *(f"{key}=..." for key in needed)])
    comment = _leading_comment(texts[target])
    lines = [f"Wrote {' and '.join(map(str, written))}.", "", *comment, ""]
    if needed:
        lines.append(f"It needs {' and '.join(needed)}: edit the file, or pass key=value.")
    lines += ["Check it first, and then train with the command above:", f"  {check}"]
    facts = {"written": list(map(str, written)), "needs": needed, "about": comment, "next": check}
    message = plain("\n".join(lines))
    # A command that is folded can't be pasted.
    message.no_wrap = True
    message.overflow = "ignore"
    return Report(facts, [message])


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.yaml"))}


def _list_configs() -> Report:
    summaries = {name: " ".join(_leading_comment(path.read_text())[:1]) for name, path in _shipped().items()}
    listing = table("The shipped configs", ["name", "what it trains"], summaries.items())
    return Report({"configs": summaries}, [listing, plain("Write one with: ds-pipeline-data init NAME")])


def _find(name: str) -> Path:
    shipped = _shipped()
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem not in shipped:
        nearest = difflib.get_close_matches(stem, shipped, 1, cutoff=0)[0]
        raise ConfigError(f"{name!r} isn't a shipped config. The nearest is {nearest}, of {', '.join(shipped)}.")
    return shipped[stem]


def _companions(config: Path) -> list[Path]:
    """Return the shipped files that a config needs: those that it names, and the modules of its factories."""
    text = config.read_text()
    names = _PATH_IN_CLONE.findall(text)
    names += [f"{module}.py" for module in re.findall(r"factory: *['\"]?(\w+)(?:\.py)?:", text)]
    paths = [_SHIPPED / name for name in dict.fromkeys(names)]
    return [path for path in paths if path.is_file() and path.suffix != ".yaml"]


def _for_folder(text: str, folder: str) -> str:
    """Return a shipped file's text, with the paths of a clone replaced by those of the written files."""
    return _PATH_IN_CLONE.sub(lambda found: str(Path(folder, found[1])), text)


def _write_new(texts: dict[Path, str], config: Path) -> list[Path]:
    """Write the files, or none if one is in the way. One beside the config that is there as shipped is kept."""
    new = []
    try:
        for path, text in texts.items():
            if not path.exists() and not path.is_symlink():
                new.append(path)
            elif path == config or not path.is_file() or path.read_bytes() != text.encode():
                raise DataError(f"{path} exists, and init never overwrites. Move it away, or name another folder.")
        config.parent.mkdir(parents=True, exist_ok=True)
        for path in new:
            with path.open("x", encoding="utf-8") as file:
                file.write(texts[path])
    except OSError as error:
        raise DataError(
            f"{error.filename or config} can't be written ({error.strerror}). Name another folder."
        ) from None
    return new


def _leading_comment(text: str) -> list[str]:
    lines = itertools.takewhile(lambda line: line.startswith("#"), text.splitlines())
    return [line.removeprefix("#").removeprefix(" ") for line in lines]


def _needed_settings(settings: object, path: str = "") -> Iterator[str]:
    """Yield the dotted keys whose value is `???`, which is OmegaConf's mark for one that the user must give."""
    if settings == "???":
        yield path
    elif isinstance(settings, dict):
        for name, value in settings.items():
            yield from _needed_settings(value, f"{path}.{name}" if path else name)
