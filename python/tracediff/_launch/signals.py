"""Passes each signal on to the job, unless the job has got it too.

A signal does not say whether it was sent to one process or to many. So a witness waits in the job's process group, with
the job's command among its arguments. What reaches the witness, from a terminal, `killpg`, `pkill` or a scheduler, has
reached the job as well.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
#: These cannot be caught, or concern only the process that gets them.
_OWN = ("KILL", "STOP", "CHLD", "SEGV", "BUS", "FPE", "ILL", "TRAP", "SYS", "TTIN", "TTOU")
#: A sender that goes through a list of processes reaches all within this time.
_TOGETHER_SECONDS = 0.25
_WITNESS = """
import os, signal, sys
for number in sys.argv[1].split():
    signal.signal(int(number), lambda *_: None)
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
os.write(1, b"\\0")
os.read(0, 1)
"""


class Relay:
    """It is made before the job starts, so that no signal is lost meanwhile."""

    def __init__(self, command: Sequence[str]) -> None:
        own = {getattr(signal, f"SIG{name}") for name in _OWN}
        # One that is ignored, as under nohup, stays so for the job.
        numbers = [each for each in signal.valid_signals() - own if signal.getsignal(each) != signal.SIG_IGN]
        arguments = [sys.executable, "-I", "-S", "-c", _WITNESS, " ".join(str(int(each)) for each in numbers), *command]
        self._seen, writer = os.pipe()
        self._witness = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=writer, stderr=subprocess.DEVNULL)
        os.close(writer)
        os.read(self._seen, 1)
        self._received, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer)
        for number in numbers:
            signal.signal(number, _suspend if number == signal.SIGTSTP else lambda *_: None)

    def start(self, job: "subprocess.Popen[bytes]", on_stop: Callable[[int], None]) -> None:
        threading.Thread(target=self._run, args=(job, on_stop), daemon=True).start()

    def close(self) -> None:
        self._witness.kill()
        self._witness.wait()

    def _run(self, job: "subprocess.Popen[bytes]", on_stop: Callable[[int], None]) -> None:
        # Each signal that has no match yet, with the time at which it came.
        unmatched: dict[int, list[tuple[int, float]]] = {self._received: [], self._seen: []}
        ours, theirs, pipes = unmatched[self._received], unmatched[self._seen], list(unmatched)
        while True:
            for pipe in select.select(pipes, [], [], _TOGETHER_SECONDS / 5 if ours or theirs else None)[0]:
                if not (numbers := os.read(pipe, 256)):
                    pipes.remove(pipe)
                unmatched[pipe] += [(number, time.monotonic()) for number in numbers]
                for number in numbers:
                    if pipe == self._received and number in STOPPING:
                        on_stop(number)
            for own in list(ours):
                if match := next((seen for seen in theirs if seen[0] == own[0] and _shares_group(job)), None):
                    theirs.remove(match)
                    ours.remove(own)
                elif time.monotonic() - own[1] > _TOGETHER_SECONDS:
                    ours.remove(own)
                    with contextlib.suppress(OSError):
                        job.send_signal(own[0])
            theirs[:] = [seen for seen in theirs if time.monotonic() - seen[1] < 4 * _TOGETHER_SECONDS]


def _shares_group(job: "subprocess.Popen[bytes]") -> bool:
    with contextlib.suppress(OSError):
        return os.getpgid(job.pid) == os.getpgrp()
    return True


def _suspend(number: int, frame: object) -> None:
    """Once the signal has been passed on."""
    time.sleep(2 * _TOGETHER_SECONDS)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.signal(number, _suspend)
