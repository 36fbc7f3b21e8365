"""Runs the torch profiler for autograd and collective events.

By default it runs once, from the first backward pass. At `--detail full` one window follows another, and the last two
are kept; where the profiler cannot be restarted, there is only one.
"""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tracediff._core import Journal
from tracediff._record import errors, memory, torch_versions

_HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
_STEPS_A_WINDOW = 4
#: A restart takes about a millisecond, which must stay a small share of the time.
_SHORTEST_WINDOW_SECONDS = 0.5
#: A job with no optimizer ends its windows by calls or by time.
_MOST_CALLS_A_WINDOW, _LONGEST_WINDOW_SECONDS = 2000, 30.0
#: The profiler does not say how much it holds, so a window also ends once the process has grown by this much.
_MOST_GROWTH_BYTES = 5 << 20
#: A stopped window takes about 3 KB an event.
_MOST_EVENTS_A_WINDOW = 12_000
#: With every op recorded, a window can fill in a tenth of a second.
_QUICKEST_CHECK_SECONDS = 0.025
_FILES_KEPT = 4
#: By default the only window lasts for at most this many steps, or this much of the job's work.
_FIRST_STEPS, _FIRST_BUSY_SECONDS = 8, 5.0

_lock = threading.RLock()
#: There is one profiler a process. Once the user has asked for it, it is theirs.
_given_up = False
_started_before = False


def hold_for_fork(ours: "Profiler | None") -> None:
    """A child would inherit a running profiler, or Kineto's locks held for ever."""
    _lock.acquire()
    if ours is not None:
        ours.stop()


def release() -> None:
    with errors.ignoring(RuntimeError):
        _lock.release()


def renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


def give_way(ours: "Profiler | None") -> None:
    global _given_up
    with _lock:
        _given_up = True
        if ours is not None:
            ours.export()


class _WindowStart(NamedTuple):
    progress: int
    time: float
    cpu_time: float
    resident_bytes: int | None


class Profiler:
    def __init__(self, journal: Journal, stem: str, token: str, every_op: bool) -> None:
        self._journal, self._stem, self._token, self._every_op = journal, stem, token, every_op
        self.place: tuple[int, int] | None = None
        self._running = False
        #: Called before each start. It is None while the profiler is not to start again.
        self._prepare: Callable[[], None] | None = None
        #: The progress count at which it was stopped for holding nothing but work between two events.
        self._paused_at: int | None = None
        self._windows: deque[Any] = deque(maxlen=2)
        self._files: deque[str] = deque()
        self._exports = self._steps = self._nodes_before = 0
        self._began = _WindowStart(0, 0.0, 0.0, None)
        #: For how long this job may run before a window is full, going by its densest window so far.
        self._busy_seconds_a_window = _LONGEST_WINDOW_SECONDS if every_op else _FIRST_BUSY_SECONDS

    def enable(self, prepare: Callable[[], None]) -> None:
        # Unfiltered, it would trace the calls of CUDA's runtime.
        traces_cuda = _HAS_GPU and not torch_versions.PROFILER_FILTERS_ACTIVITIES
        if torch_versions.PROFILER_STOPS_FROM_ANY_THREAD and (self._every_op or not traces_cuda):
            self._prepare = prepare
            self._start_if_continuous()

    def _start_if_continuous(self) -> None:
        # Starting it wakes the GPU's driver, after which the job could not choose its devices, or fork.
        driver_sleeps = _HAS_GPU and not (torch.cuda.is_initialized() or _started_before)
        if self._every_op and torch_versions.PROFILER_RESTARTS and not driver_sleeps:
            self._start()

    def _start(self) -> None:
        global _started_before
        with _lock:
            if self._prepare is None or self._running or not self._journal.is_open:
                return
            in_use = _given_up or torch_versions.profiler_is_in_use() or "KINETO_USE_DAEMON" in os.environ
            if in_use or (_started_before and not torch_versions.PROFILER_RESTARTS):
                self._prepare = None
                return
            self._prepare()
            torch_versions.start_profiler(self._every_op)
            self._running = _started_before = True
            self._prepare = self._prepare if self._every_op else None
            self._paused_at, self._steps = None, 0
            self._began = _WindowStart(self._progress(), time.monotonic(), time.process_time(), memory.resident_bytes())

    def before_backward(self) -> None:
        """The autograd engine is about to wake the driver itself."""
        if self._running and not self._every_op:
            if torch_versions.autograd_node_count() - self._nodes_before > _MOST_EVENTS_A_WINDOW // 2:
                self.stop()
        elif self._prepare is not None:
            self._nodes_before = torch_versions.autograd_node_count()
            self._start()

    def stop(self, measure: bool = False) -> None:
        with _lock:
            if not self._running:
                return
            self._running, busy_seconds = False, self._busy_seconds()
            metadata: dict[str, object] = {"tracediff": {"token": self._token, "scoped": not self._every_op}}
            if self.place is not None:
                metadata["distributedInfo"] = {"rank": self.place[0], "world_size": self.place[1]}
            window = torch_versions.stop_profiler(metadata)
            if measure and (events := len(window.events())) > _MOST_EVENTS_A_WINDOW // 2:
                allowed = busy_seconds * _MOST_EVENTS_A_WINDOW / events
                self._busy_seconds_a_window = min(self._busy_seconds_a_window, allowed)
            if self._progress() > self._began.progress:
                self._windows.append(window)

    def after_step(self) -> None:
        if not self._running:
            return
        self._steps += 1
        is_long = self._steps >= _STEPS_A_WINDOW and time.monotonic() - self._began.time >= _SHORTEST_WINDOW_SECONDS
        # Training never waits for an export that another thread is busy with.
        if (is_long if self._every_op else self._steps >= _FIRST_STEPS) and _lock.acquire(blocking=False):
            try:
                self.stop()
                self._start()
            finally:
                _lock.release()

    @property
    def seconds_between_checks(self) -> float:
        """How soon `keep_within_bounds` must be called again."""
        return _QUICKEST_CHECK_SECONDS if self._every_op else math.inf

    def keep_within_bounds(self) -> None:
        if not self._running and not self._every_op:
            return
        with _lock:
            progress = self._progress()
            if self._running and self._may_be_full(progress):
                self.stop(measure=self._every_op)
                self._paused_at = None if progress > self._began.progress else progress
            if not self._running and self._paused_at != progress:
                self._start_if_continuous()

    def _may_be_full(self, progress: int) -> bool:
        before, now = self._began.resident_bytes, memory.resident_bytes()
        # A job's first steps take memory of their own.
        has_grown = self._every_op and (before is None or now is None or now - before > _MOST_GROWTH_BYTES)
        return (
            has_grown
            or progress - self._began.progress > _MOST_CALLS_A_WINDOW
            or self._busy_seconds() > self._busy_seconds_a_window
        )

    def _busy_seconds(self) -> float:
        """A rank that sleeps adds no events, and one thread issues nearly all that a busy rank adds."""
        return min(time.monotonic() - self._began.time, time.process_time() - self._began.cpu_time)

    def _progress(self) -> int:
        return self._journal.event_count()

    def export(self) -> None:
        """Writes the windows in hand as Chrome traces, and at `--detail full` goes on."""
        with _lock:
            self._write_windows()
            self._start_if_continuous()

    def close(self) -> None:
        """Must run before exit: some versions crash if the profiler is still on."""
        with _lock:
            self._prepare = None
            self._write_windows()

    def _write_windows(self) -> None:
        self.stop()
        while self._windows and self._journal.is_open:
            self._exports += 1
            self._files.append(f"{self._stem}.{self._exports}.pt.trace.json")
            self._windows.popleft().save(self._files[-1])
            if len(self._files) > _FILES_KEPT:
                with errors.ignoring(OSError):
                    os.remove(self._files.popleft())
