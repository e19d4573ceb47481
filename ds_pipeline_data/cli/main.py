"""Parsing the command line, and printing a command's report."""

import argparse
import contextlib
import importlib
import json
import sys
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from .. import __version__
from ..corpus.notices import corpus_messages_once
from ..credentials import without_credentials
from ..errors import DataError
from ..train.config.errors import report_error
from ..train.console import keep_output_plain
from .output import Report, write_json

# Away from a terminal rich would take 80 columns, which folds the tables.
_WIDTH_WITHOUT_TERMINAL = 110
_EXPORT_DTYPES = ("float32", "bfloat16", "float16")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and print its report. `arguments` are by default the command line's.

    Returns the exit code: 0 if all is well, 1 for a problem in the data or the run, and 2 for a wrong config. A wrong
    command line exits with 2 by itself.
    """
    parsed = _parse(arguments)
    keep_output_plain()
    try:
        # Other libraries print too, and the standard output is the report's alone.
        with contextlib.redirect_stdout(sys.stderr), corpus_messages_once():
            report = _run(parsed)
    except DataError as error:
        exit_code = report_error(error)
        if parsed.json:
            print(json.dumps({"error": without_credentials(str(error))}))
        return exit_code
    if parsed.json:
        write_json(report.facts, sys.stdout)
    else:
        width = None if sys.stdout.isatty() else _WIDTH_WITHOUT_TERMINAL
        console = Console(highlight=False, width=width)
        for part in report.display:
            console.print(part, crop=False, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))
    return report.exit_code


def _run(parsed: argparse.Namespace) -> Report:
    """Import the chosen command alone, and run it. Most need torch, which takes far longer than `status` does."""
    module, _, function = parsed.function.partition(":")
    command = getattr(importlib.import_module(f".{module}", __package__), function)
    return command(*(getattr(parsed, name) for name in parsed.passes))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    """Parse a command line on which overrides may come both before and after flags."""
    parser = _build_parser()
    # argparse gives up on a subcommand's positionals once it has met a flag, so later overrides are left over.
    parsed, left_over = parser.parse_known_args(arguments)
    if left_over:
        takes_overrides = hasattr(parsed, "overrides")
        if not takes_overrides or any(word.startswith("-") for word in left_over):
            parser.error(without_credentials(f"unrecognized arguments: {' '.join(left_over)}"))
        parsed.overrides = [*parsed.overrides, *left_over]
    return parsed


def _build_parser() -> argparse.ArgumentParser:
    """Return the parser of all commands. Each sets its `function`, and the arguments that it `passes` to that."""
    parser = argparse.ArgumentParser(
        "ds-pipeline-data",
        description="Train on a DeepSpeed pipeline from a YAML file, and see what its data is doing.",
        epilog="Exit codes: 0 all is well; 1 a problem in the data or the run, or a plan that does not fit; "
        "2 a wrong command line or config.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", action="store_true", help="print JSON instead of tables")
        return command

    command = add_command("init", "write one of the shipped configs, or list them")
    command.add_argument("name", nargs="?", metavar="NAME", help="without it, the names are listed")
    command.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="by default the working directory")
    command.set_defaults(function="init:init", passes=["name", "folder"])

    command = add_command("check", "validate a config, show a batch, and prove a resume")
    _add_config_arguments(command, "a YAML file, or module:function")
    command.add_argument("--steps", type=_positive_int, default=4, help="steps to resume within (default 4)")
    command.set_defaults(function="check:check", passes=["config", "overrides", "steps", "read_all"])

    command = add_command("plan", "predict each stage's memory and idle time, and find the layouts that fit")
    command.add_argument("config", metavar="CONFIG", help="a YAML file")
    command.add_argument("overrides", nargs="*", metavar="key=value")
    command.add_argument("--gpus", type=_positive_int, metavar="N", help="of all hosts (default: model.stages)")
    command.add_argument("--gpu-memory", metavar="SIZE", help="of each, such as 24GB (default: model.gpu_memory)")
    command.add_argument(
        "--row-length", type=_positive_int, metavar="N", help="tokens in the longest row of a factory's data"
    )
    command.set_defaults(function="plan:plan", passes=["config", "overrides", "gpus", "gpu_memory", "row_length"])

    command = add_command("prepare", "tokenize and pack a config's data into the cache")
    _add_config_arguments(command, "a YAML file")
    command.set_defaults(function="prepare:prepare", passes=["config", "overrides", "read_all"])

    summary = "train on this host, or resume the run in the config's output_dir"
    command = commands.add_parser("train", help=summary, description=summary)
    command.add_argument("config", metavar="CONFIG", help="a YAML file")
    command.add_argument("overrides", nargs="*", metavar="key=value")
    command.add_argument(
        "--gpus", type=_positive_int, metavar="N", help="ranks to start (default: all GPUs; on a CPU, model.stages)"
    )
    command.set_defaults(function="train:train", passes=["config", "overrides", "gpus"], json=False)

    command = add_command("show", "print the rows that a step trained on")
    _add_run_argument(command)
    command.add_argument("overrides", nargs="*", metavar="key=value", help="where files are now, or how to read them")
    command.add_argument("--step", type=_positive_int, required=True)
    command.add_argument("--full", action="store_true", help="don't shorten long rows")
    command.set_defaults(function="show:show", passes=["run_folder", "step", "full", "overrides"])

    command = add_command("status", "list a run's checkpoints, and draw its loss")
    _add_run_argument(command)
    command.add_argument("--verify", action="store_true", help="read every file, and compare its checksum")
    command.set_defaults(function="status:status", passes=["run_folder", "verify"])

    command = add_command("export", "write a folder that from_pretrained loads")
    _add_run_argument(command)
    command.add_argument("destination", metavar="FOLDER", help="a path or a URL")
    command.add_argument("overrides", nargs="*", metavar="key=value", help="for a model or tokenizer that has moved")
    command.add_argument("--tag", help="a checkpoint other than the latest, or best")
    command.add_argument("--merge", action="store_true", help="write the whole model, with its adapters merged in")
    command.add_argument("--dtype", choices=_EXPORT_DTYPES, help="of the weights (default: the run's)")
    command.set_defaults(
        function="export:export", passes=["run_folder", "destination", "tag", "merge", "dtype", "overrides"]
    )
    return parser


def _add_config_arguments(command: argparse.ArgumentParser, description: str) -> None:
    command.add_argument("config", metavar="CONFIG", help=description)
    command.add_argument("overrides", nargs="*", metavar="key=value")
    command.add_argument("--read-all", action="store_true", help="count all of each stream, not only its beginning")


def _add_run_argument(command: argparse.ArgumentParser) -> None:
    command.add_argument("run_folder", metavar="RUN", help="a run's output_dir: a path or a URL")


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number, 1 or more")
    return int(text)
