"""Has faulthandler write the stacks of a process that aborts, or that cannot run Python because C holds the GIL."""

import faulthandler
import os
import signal
from typing import TextIO

from tracediff._record import errors


class StackFile:
    def __init__(self, path: str, token: str) -> None:
        self._path, self._opening = path, f"tracediff stacks {token}\n"
        self._file: TextIO | None = None
        self._signal: int | None = None
        self._handles_crashes, self._owner = False, os.getpid()

    def open(self) -> int | None:
        """Returns the signal that asks for the stacks. Whatever the user has set up stays."""
        self._file = open(self._path, "x", buffering=1)  # noqa: SIM115 - faulthandler needs it until the end
        self._file.write(self._opening)
        # To walk the frames of another thread, which may be running, can itself crash.
        if not faulthandler.is_enabled():
            faulthandler.enable(self._file, all_threads=False)
            self._handles_crashes = True
        spare = getattr(signal, "SIGRTMIN", 0) + 9
        if hasattr(signal, "SIGRTMIN") and signal.getsignal(spare) == signal.SIG_DFL:
            faulthandler.register(spare, self._file, all_threads=False)
            self._signal = spare
        return self._signal

    def close(self) -> None:
        self._release()
        with errors.ignoring(OSError):
            if os.getpid() == self._owner and os.path.getsize(self._path) <= len(self._opening):
                os.remove(self._path)

    def _release(self) -> None:
        if self._handles_crashes:
            faulthandler.disable()
        if self._signal is not None:
            faulthandler.unregister(self._signal)
        if self._file is not None:
            with errors.ignoring(OSError):
                self._file.close()
        self._file, self._signal, self._handles_crashes = None, None, False
