"""Runs the torch profiler for autograd and collective events, holding its last two windows.

At `--detail full` one window follows another. By default it covers the start of the job, and then a step now and then.
Where the profiler cannot be restarted, it runs only at `--detail full`, and then for one window.
"""

import os
import threading
import time
from collections import deque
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
#: By default, the start of the job lasts for this many steps, or one window's calls.
_FIRST_STEPS = 8
#: After that it rests for this many times as long as it ran.
_REST_FACTOR, _LONGEST_REST_SECONDS = 300, 600.0

_lock = threading.RLock()
#: There is one profiler a process. Once the user has asked for it, it is theirs.
_given_up = False
_started_before = False


def hold_during_forks() -> None:
    """A child that is forked in the middle of a start or a stop would inherit Kineto's locks, held for ever."""

    def renew() -> None:
        global _lock
        _lock = threading.RLock()

    os.register_at_fork(before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=renew)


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
        self._running = self._put_off = False
        #: The progress count at which it was stopped for holding nothing but work between two events.
        self._paused_at: int | None = None
        self._windows: deque[Any] = deque(maxlen=2)
        self._files: deque[str] = deque()
        self._exports = self._steps = self._all_steps = 0
        self._rests_until: float | None = None
        self._began = _WindowStart(0, 0.0, 0.0, None)
        #: For how long this job may run before a window is full, going by its densest window so far.
        self._busy_seconds_a_window = _LONGEST_WINDOW_SECONDS

    def start(self, in_backward: bool = False) -> None:
        global _started_before
        with _lock:
            once = torch_versions.PROFILER_STOPS_FROM_ANY_THREAD and self._every_op and not _started_before
            in_use = _given_up or torch_versions.profiler_is_in_use() or "KINETO_USE_DAEMON" in os.environ
            if not (torch_versions.PROFILER_RESTARTS or once) or in_use or self._running or not self._journal.is_open:
                return
            if _HAS_GPU and not (torch_versions.PROFILER_FILTERS_ACTIVITIES or self._every_op):
                return
            # Starting it wakes the GPU's driver, after which the job could not choose its devices, or fork.
            driver_sleeps = _HAS_GPU and not (torch.cuda.is_initialized() or _started_before)
            # The only window is not to be spent on start-up.
            self._put_off = not in_backward and (driver_sleeps or not torch_versions.PROFILER_RESTARTS)
            if self._put_off:
                return
            # Kineto otherwise prints two lines for each window.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            torch_versions.start_profiler(self._every_op)
            self._running = _started_before = True
            self._paused_at, self._rests_until, self._steps = None, None, 0
            self._began = _WindowStart(self._progress(), time.monotonic(), time.process_time(), memory.resident_bytes())

    def before_backward(self) -> None:
        """The autograd engine is about to wake the driver itself."""
        if self._put_off or self._paused_at is not None:
            self.start(in_backward=True)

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
        self._steps += 1
        self._all_steps += 1
        due = self._steps >= _STEPS_A_WINDOW and time.monotonic() - self._began.time >= _SHORTEST_WINDOW_SECONDS
        ends = self._running and (due if self._every_op else self._only_samples())
        # Training never waits for an export that another thread is busy with.
        if (ends or self._has_rested()) and _lock.acquire(blocking=False):
            try:
                if ends and self._only_samples():
                    self._rest()
                else:
                    self.stop()
                    self.start()
            finally:
                _lock.release()

    def _only_samples(self) -> bool:
        is_past_start = self._all_steps >= _FIRST_STEPS or self._progress() > _MOST_CALLS_A_WINDOW
        return is_past_start and not self._every_op

    def _rest(self) -> None:
        self.stop()
        self._rests_until = time.monotonic() + min(_REST_FACTOR * self._busy_seconds(), _LONGEST_REST_SECONDS)

    def _has_rested(self) -> bool:
        return self._rests_until is not None and time.monotonic() >= self._rests_until

    @property
    def seconds_between_checks(self) -> float:
        """How soon `keep_within_bounds` must be called again."""
        return (
            _QUICKEST_CHECK_SECONDS if self._every_op else max(_QUICKEST_CHECK_SECONDS, self._busy_seconds_a_window / 4)
        )

    def keep_within_bounds(self) -> None:
        with _lock:
            progress = self._progress()
            if self._put_off or self._paused_at not in (None, progress) or (self._has_rested() and not self._all_steps):
                self.start()
            elif self._running and self._only_samples() and self._may_be_full(progress):
                self._rest()
            elif self._running and self._may_be_full(progress):
                self.stop(measure=True)
                if progress > self._began.progress:
                    self.start()
                else:
                    self._paused_at = progress

    def _may_be_full(self, progress: int) -> bool:
        before, now = self._began.resident_bytes, memory.resident_bytes()
        has_grown = before is None or now is None or now - before > _MOST_GROWTH_BYTES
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
        """Writes the windows in hand as Chrome traces, and goes on profiling."""
        with _lock:
            was_running = self._running
            self._write_windows()
            if was_running:
                self.start()

    def close(self) -> None:
        """Must run before exit: some versions crash if the profiler is still on."""
        with _lock:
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

    def disown(self) -> None:
        """A forked child inherits the running profiler, which would grow there for ever."""
        global _given_up
        if self._running:
            self._running, _given_up = False, True
            torch_versions.silence_inherited_profiler()
