"""Telling whether the process that left something in a folder is still running."""

import os
import socket
from pathlib import Path


def this_machine() -> str:
    """The same for exactly those processes that can see each other's ids: since one boot, in one container."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"


def start_time(pid: int) -> str | None:
    """What tells a process from a later one with its id. None if it has ended."""
    try:
        status = Path(f"/proc/{pid}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return None
    # The fields after the program's name, which may hold anything. The first is the state, the 20th the start time.
    fields = status.rpartition(")")[2].split()
    return None if fields[0] == "Z" else fields[19]
