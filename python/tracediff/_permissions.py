"""What tracediff writes is never more readable than a file that it quotes."""

import contextlib
import functools
import operator
import os
from collections.abc import Iterable
from pathlib import Path

from tracediff._core import readers_of


def restrict_to_readers_of(files: Iterable[str | os.PathLike[str]]) -> None:
    """For every file that this process makes from now on, so only a command may call it."""
    mask = os.umask(0o077)
    for file in files:
        with contextlib.suppress(OSError):
            if os.stat(file).st_mode & 0o044 != 0o044:
                mask |= 0o777 & ~readers_of(file, file)
    os.umask(mask)


def restrict_file(path: Path, quoted: Iterable[str]) -> None:
    """Makes the file if it is not there."""
    path.touch()
    mode = functools.reduce(operator.and_, (readers_of(file, path) for file in quoted), 0o777)
    with contextlib.suppress(OSError):
        path.chmod(path.stat().st_mode & mode)
