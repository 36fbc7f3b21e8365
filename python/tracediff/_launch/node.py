"""One `tracediff run` and its own ranks: it tells the judge how they fare, and does as the judge says."""

import contextlib
import socket
import time
from pathlib import Path

import psutil

from tracediff import _ras
from tracediff._core import Journal, Watcher
from tracediff._launch.messages import Heartbeat, Verdict
from tracediff._launch.tree import Tree, cpu_seconds, is_alive
from tracediff._record import child_exits

_ANSWER_SECONDS = 2.0
#: A job that still makes progress this long after a signal is not clearing up.
_CLEARING_UP_SECONDS = 60.0


class Node:
    def __init__(self, folder: Path, journal: Journal, tree: Tree, stall_after: float) -> None:
        self._folder, self._journal, self._tree, self._stall_after = folder, journal, tree, stall_after
        self.heartbeat = Heartbeat(folder.name, socket.gethostname())
        self._watcher = Watcher([folder])
        self._progressed = self._next_survey = time.monotonic()
        #: When the job was last told to stop, unless it has since shown that it goes on.
        self._told_to_stop: float | None = None
        self._noted_exits: set[tuple[str, int, int]] = set()

    def note(self, fact: str, **values: object) -> None:
        self._journal.note(fact, **values)

    def told_to_stop(self, signal: int) -> None:
        self._told_to_stop, self.heartbeat.is_stopping = time.monotonic(), True
        self.note("interrupted", signal=signal)

    def poll(self) -> None:
        progress, now = self._watcher.poll(), time.monotonic()
        if progress != self.heartbeat.progress:
            self.heartbeat.progress, self.heartbeat.cpu_seconds, self._progressed = progress, None, now
        elif now - self._progressed >= self._stall_after / 2 and now >= self._next_survey:
            self._survey()
            self._next_survey = now + 20 * (time.monotonic() - now)
        if (signalled := self._told_to_stop) is not None and (
            now - signalled >= self._stall_after or self._progressed - signalled >= _CLEARING_UP_SECONDS
        ):
            self._told_to_stop, self.heartbeat.is_stopping = None, False
            self.note("survived")

    def _pids_here(self) -> set[int]:
        return {pid for host, pid in self._watcher.processes() if host == self.heartbeat.host}

    def _survey(self) -> None:
        """Under srun or mpirun the ranks are no children of ours, and those on other hosts cannot be seen at all."""
        processes = self._watcher.processes()
        here = self._pids_here()
        living: list[psutil.Process] = []
        for pid in here:
            with contextlib.suppress(psutil.Error):
                living += filter(is_alive, [psutil.Process(pid)])
        self.heartbeat.dead_pids = sorted(here - {process.pid for process in living})
        self.heartbeat.has_unrecorded_processes = self._tree.has_unrecorded_processes(here)
        are_all_here = all(host == self.heartbeat.host for host, _ in processes)
        self.heartbeat.cpu_seconds = cpu_seconds({*living, *self._tree.alive()}) if are_all_here else None

    def follow(self, verdict: Verdict) -> None:
        if self.heartbeat.is_stalled and (not verdict.is_stalled or verdict.stalls != self.heartbeat.saved_for):
            self.note("resumed", seconds=verdict.quiet_seconds)
            self._journal.sync()
            self.heartbeat.is_stalled = False
        if verdict.is_stalled and verdict.stalls != self.heartbeat.saved_for:
            self._collect_stacks()
            self._survey()
            self.note_exits()
            pids = {pid for host, pid in self._watcher.processes() if host != self.heartbeat.host}
            pids |= {pid for _, pid in self._watcher.processes()} - set(self.heartbeat.dead_pids)
            lagging = _ras.lagging(_ras.ask(self._pids_here()))
            self.note("stall", seconds=verdict.quiet_seconds, live_pids=sorted(pids), lagging_pids=lagging)
            self._journal.sync()
            self.heartbeat.is_stalled, self.heartbeat.saved_for = True, verdict.stalls

    def _collect_stacks(self) -> None:
        """Ranks record their own stacks, unless C code holds the GIL; then only a signal gets them."""
        silent = self._watcher.silent_processes()
        for pid, signal in silent:
            if signal is not None:
                self._tree.send(pid, signal)
        if silent:
            time.sleep(min(_ANSWER_SECONDS, self._stall_after / 4))

    def note_exits(self) -> None:
        for host, pid, signal in child_exits.read(self._folder) - self._noted_exits:
            self._noted_exits.add((host, pid, signal))
            if signal == child_exits.CAUGHT:
                self.note("failure_caught", pid=pid)
            else:
                self.note("process_killed", host=host, pid=pid, signal=signal)

    def kill(self) -> None:
        self._tree.kill({pid for _, pid in self._watcher.processes()})

    def end(self, status: int) -> None:
        self.note_exits()
        child_exits.remove(self._folder)
        self.note("job_ended", status=status)
        self._journal.sync()
        self.heartbeat.has_ended, self.heartbeat.is_stopping = True, False
