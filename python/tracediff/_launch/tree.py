"""The processes of the job: those that `tracediff run` started, and no others."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable

import psutil

_GRACE_SECONDS = 5.0
_PR_SET_CHILD_SUBREAPER = 36


class Tree:
    def __init__(self) -> None:
        # Launchers put ranks in sessions of their own, and an orphan would otherwise slip away to init.
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._commands: dict[int, subprocess.Popen[bytes]] = {}
        self._known: set[psutil.Process] = set()
        self._others = set(psutil.Process().children(recursive=True))

    def alive(self) -> list[psutil.Process]:
        self._known |= set(psutil.Process().children(recursive=True)) - self._others
        self._known = {process for process in self._known if self._is_of_job(process)}
        return list(self._known)

    def reap_orphans(self, job: int) -> None:
        """Adopted processes stay zombies until they are waited for, and whoever watches their pid would wait too."""
        while hasattr(os, "waitid"):
            try:
                ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return
            if ended is None or ended.si_pid == job:
                return
            if (command := self._commands.get(ended.si_pid)) is not None and command.returncode is None:
                command.poll()
            else:
                os.waitpid(ended.si_pid, os.WNOHANG)

    def leave_out(self, command: "subprocess.Popen[bytes]") -> None:
        """For one of our own, which is no part of the job and has a session to itself."""
        self._commands[command.pid] = command

    def _is_of_job(self, process: psutil.Process) -> bool:
        with contextlib.suppress(OSError):
            return is_alive(process) and os.getsid(process.pid) not in self._commands
        return False

    def has_unrecorded_processes(self, ranks: set[int]) -> bool:
        """Whether some process is no rank, and neither started one nor was started by one: it may yet become one."""
        related = set(ranks)
        processes = self.alive()
        for process in processes:
            with contextlib.suppress(psutil.Error):
                ancestors = {parent.pid for parent in process.parents()}
                if process.pid in ranks:
                    related |= ancestors
                elif ancestors & ranks or "resource_tracker" in " ".join(process.cmdline()):
                    related.add(process.pid)
        return any(process.pid not in related for process in processes)

    def send(self, pid: int, number: int) -> None:
        for process in self.alive():
            if process.pid == pid:
                _signal(process, number)

    def kill(self, ranks: set[int]) -> None:
        """SIGTERM lets each process clear up; whatever is left after that gets SIGKILL."""
        # Ranks come first, or the end of a helper would set free a rank that waited for it.
        for process in sorted(self.alive(), key=lambda process: process.pid not in ranks):
            _signal(process, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        # A process in an uninterruptible wait, on a broken GPU say, outlasts even SIGKILL.
        while (left := self.alive()) and time.monotonic() < deadline + _GRACE_SECONDS:
            if time.monotonic() > deadline:
                for process in left:
                    _signal(process, signal.SIGKILL)
            time.sleep(0.05)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        # A process shows as a zombie once its main thread ends, while other threads may still hold its memory and GPU.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def _signal(process: psutil.Process, number: int) -> None:
    with contextlib.suppress(psutil.Error):
        process.send_signal(number)
