"""Notes which signal killed a launcher's child. Only its parent is told, and `tracediff run` is not that."""

import contextlib
import json
import os
from pathlib import Path

from tracediff._record.patches import Patches, Probe
from tracediff._record.settings import VARIABLE

_SUFFIX = ".exits"
#: In the place of a signal, it says that the parent caught the child's failure.
CAUGHT = 0


def note(child: int, signal: int) -> None:
    with contextlib.suppress(OSError, KeyError):
        folder = json.loads(os.environ[VARIABLE])["folder"]
        with open(f"{folder}/{os.uname().nodename}{_SUFFIX}", "a") as file:
            file.write(f"{child} {signal}\n")


def watch(patches: Patches) -> None:
    """In a launcher, before it imports `subprocess`, which keeps its own reference to the function."""
    original = os.waitpid

    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = original(pid, options)
        if child > 0 and os.WIFSIGNALED(status):
            note(child, os.WTERMSIG(status))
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
