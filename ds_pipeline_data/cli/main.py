"""Parsing the command line, and printing a command's report."""

import argparse
import contextlib
import json
import sys
from collections.abc import Sequence

from rich.console import Console

from .. import __version__
from ..errors import DataError
from ..train.config import ConfigError
from . import check, runs


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "ds-pipeline-data",
        description="See what a pipeline's data is doing.",
        epilog="Exit codes: 0 all is well; 1 a problem in the data or the run; 2 a wrong command line or config.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str, target: str, what: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("target", metavar=target, help=what)
        if target == "CONFIG":
            sub.add_argument("overrides", nargs="*", metavar="key=value")
        sub.add_argument("--json", action="store_true", help="print JSON instead of tables")
        return sub

    config, run = ("CONFIG", "a YAML file"), ("RUN", "a run's output_dir")
    sub = command(
        "check", "validate a config, show a batch, and prove a resume", "CONFIG", "a YAML file, or module:function"
    )
    sub.add_argument("--steps", type=_positive, default=4, help="steps to resume within (default 4)")
    sub.set_defaults(run=lambda given: check.check(given.target, given.overrides, given.steps))
    sub = command("prepare", "tokenize and pack a config's data into the cache", *config)
    sub.set_defaults(run=lambda given: check.prepare(given.target, given.overrides))
    sub = command("show", "print the rows that a step trained on", *run)
    sub.add_argument("--step", type=_positive, required=True)
    sub.add_argument("--full", action="store_true", help="don't shorten long rows")
    sub.set_defaults(run=lambda given: runs.show(given.target, given.step, given.full))
    sub = command("status", "list a run's checkpoints, and draw its loss", *run)
    sub.set_defaults(run=lambda given: runs.status(given.target))
    sub = command("export", "write a folder that from_pretrained loads", *run)
    sub.add_argument("destination", metavar="FOLDER")
    sub.add_argument("--tag", help="a checkpoint other than the latest")
    sub.set_defaults(run=lambda given: runs.export(given.target, given.destination, given.tag))
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse gives up on a subcommand's positionals once it has met a flag.
    given, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(given, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    given.overrides = [*getattr(given, "overrides", ()), *rest]
    try:
        # Other libraries print too, and the standard output is the report's alone.
        with contextlib.redirect_stdout(sys.stderr):
            report = given.run(given)
    except DataError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        if given.json:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, ConfigError) else 1
    if given.json:
        print(json.dumps(report.facts, indent=1))
    else:
        console = Console(highlight=False, width=None if sys.stdout.isatty() else 110)
        for part in report.display:
            console.print(part)
    return int(report.exit_code)
