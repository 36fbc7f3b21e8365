"""Notes which signal killed a launcher's child. Only its parent is told, and `tracediff run` is not that."""

import contextlib
import json
import os
from pathlib import Path

from tracediff._record.patches import Patches, Probe
from tracediff._record.settings import VARIABLE

_SUFFIX = ".exits"


def watch(patches: Patches) -> None:
    """In a launcher, before it imports `subprocess`, which keeps its own reference to the function."""
    original, folder = os.waitpid, json.loads(os.environ[VARIABLE])["folder"]

    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = original(pid, options)
        if child > 0 and os.WIFSIGNALED(status):
            with contextlib.suppress(OSError), open(f"{folder}/{os.uname().nodename}{_SUFFIX}", "a") as file:
                file.write(f"{child} {os.WTERMSIG(status)}\n")
        return child, status

    patches.set(os, "waitpid", waitpid)


def read(folder: Path) -> set[tuple[str, int, int]]:
    """Each host, pid and signal."""
    found = set()
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError, ValueError):
            for pid, signal in map(str.split, path.read_text().splitlines()):
                found.add((path.stem, int(pid), int(signal)))
    return found


def remove(folder: Path) -> None:
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            path.unlink()


PROBE = Probe(
    "exits of ranks",
    install=watch,
    changes="Wraps `os.waitpid` in a launcher such as torchrun, to learn which signal killed a rank.",
    versions="Under `tracediff run`",
)
