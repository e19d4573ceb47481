"""The process in which one rank's checks run, so that a hang or a crash there can be reported."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Literal, NamedTuple

from ..errors import DataError
from .report import CheckFailed
from .roll_call import split_message

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Forking spares a second import of torch. It is safe because the parent never touches a device.
_CONTEXT = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1
_STACK_SIGNAL = signal.SIGWINCH
_STACK_SECONDS = 0.3
_END_SECONDS = 5.0
_OUTPUT_BYTES = 2**16
_LINES_SHOWN = 4
_LONGEST_ERROR = 600


class Outcome(NamedTuple):
    """How one rank's work ended.

    Attributes:
        kind: It is "done"; has found a "fault"; has "crashed"; has "raised" something unforeseen; is "stuck"; or was
            "stopped" because another rank's work had failed.
        value: What it returned if it is done, and otherwise what went wrong, in words.
        remedy: For a fault.
    """

    kind: Literal["done", "fault", "crashed", "raised", "stuck", "stopped"]
    value: Any = None
    remedy: str | None = None


class Worker:
    """A child process that runs one function after another, and keeps their state. It ends when its parent does.

    Args:
        is_verbose: Whether its output goes to the standard error. Otherwise it is kept, to explain a crash.
    """

    def __init__(self, is_verbose: bool) -> None:
        self._output = tempfile.TemporaryFile()
        self._stacks = tempfile.TemporaryFile()
        self._pipe, other_end = _CONTEXT.Pipe()
        output = sys.stderr.fileno() if is_verbose else self._output.fileno()
        self._process = _CONTEXT.Process(target=_serve, args=(other_end, output, self._stacks.fileno()))
        self._process.start()
        other_end.close()
        assert self._process.pid is not None
        self._pid = self._process.pid

    def begin(self, work: Callable[[], Any]) -> None:
        """Hand over a picklable function, whose result is JSON."""
        # If the worker has died, `outcome` says so.
        with contextlib.suppress(OSError):
            self._pipe.send(work)

    def outcome(self, seconds: float) -> Outcome | None:
        """Wait that long for the work to end. None if it hasn't."""
        try:
            if self._pipe.poll(seconds):
                outcome: Outcome = self._pipe.recv()
                return outcome
        except (EOFError, OSError):
            self._process.join(_END_SECONDS)
            return self._crash()
        # A loader's worker may outlive it, and hold the pipe open.
        return None if self._process.is_alive() else self._crash()

    def whereabouts(self) -> str:
        """Where its main thread is."""
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, _STACK_SIGNAL)
        time.sleep(_STACK_SECONDS)
        stacks = _end_of(self._stacks.fileno()).rpartition("Current thread")[2]
        frame = re.search(r'File "(.*?)", line (\d+) in (\S+)', stacks)
        if frame is None:
            return "and it doesn't respond to signals"
        return f"in {frame[3]} ({'/'.join(frame[1].split('/')[-2:])}:{frame[2]})"

    def end(self) -> None:
        """Kill it, with the processes that it has started."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()
        self._process.join(_END_SECONDS)
        self._pipe.close()
        self._output.close()
        self._stacks.close()

    def _crash(self) -> Outcome:
        code = self._process.exitcode
        how = f"exited with code {code}"
        if code is not None and code < 0:
            how = f"was ended by signal {-code} ({signal.strsignal(-code)})"
        # A C++ stack trace would crowd out the message that comes before it.
        lines = [line for line in _end_of(self._output.fileno()).splitlines() if line.strip()]
        last_lines = [line[:_LONGEST_ERROR] for line in lines if not line.startswith("frame #")][-_LINES_SHOWN:]
        if not last_lines:
            return Outcome("crashed", f"its process {how}.")
        return Outcome("crashed", "\n".join([f"its process {how}. Its last output:", *last_lines]))


def _end_of(descriptor: int) -> str:
    start = max(0, os.fstat(descriptor).st_size - _OUTPUT_BYTES)
    return os.pread(descriptor, _OUTPUT_BYTES, start).decode(errors="replace")


def _serve(pipe: Connection, output: int, stacks: int) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # A launcher signals a rank's children too. The parent decides, and may have started this one to tidy up.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    faulthandler.register(_STACK_SIGNAL, stacks)
    # DeepSpeed logs to the standard output, which is the report's.
    os.dup2(output, 1)
    os.dup2(output, 2)
    while True:
        pipe.send(_attempt(pipe.recv()))


def _attempt(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome("done", work())
    except CheckFailed as failure:
        return Outcome("fault", failure.detail, failure.remedy)
    except DataError as error:
        traceback.print_exc()
        return Outcome("fault", *split_message(str(error)))
    except Exception as error:
        traceback.print_exc()
        message = str(error).partition("\nException raised from")[0]
        return Outcome("raised", f"{type(error).__name__}: {message[:_LONGEST_ERROR]}")
