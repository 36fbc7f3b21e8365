"""Runs the torch profiler for autograd and collective events, holding the last few steps.

Before torch 2.14.1, starting the profiler a second time while any range is open writes into freed memory. There it
runs only at `--detail full`, and then for one window.
"""

import contextlib
import json
import os
import re
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

import torch

from tracediff._record import guard

if TYPE_CHECKING:
    from tracediff._record.session import Session

_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:3]))
#: Only from this version can another thread stop it, which a hung rank needs.
_STOPPABLE = _VERSION >= (2, 7, 1)
_RESTARTABLE = _VERSION >= (2, 14, 1)

_HAS_GPU = any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")))
_STEPS_A_WINDOW = 4
#: A restart takes about a millisecond, which must stay a small share of the time.
_SHORTEST_WINDOW_SECONDS = 0.5
#: A job with no optimizer ends its windows by calls or by time.
_LONGEST_WINDOW = (2000, 30.0)
_FILES_KEPT = 4

_lock = threading.RLock()
#: There is one profiler a process. Once the user has asked for it, it is theirs.
_given_up = False
_started_before = False


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


def install() -> None:
    def give_way(args: object, kwargs: object) -> None:
        global _given_up
        with _lock:
            _given_up = True
            if guard.current is not None:
                guard.current.profiler.export()

    # A child that is forked in the middle of a start or a stop would inherit Kineto's locks, held for ever.
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_new_lock
    )
    guard.wrap(torch.autograd.profiler, "_prepare_profiler", give_way)
    guard.wrap(torch.autograd.profiler, "_enable_profiler", give_way)
    guard.wrap(torch.autograd, "_enable_profiler_legacy", give_way)


class Profiler:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._running = self._put_off = False
        self._windows: deque[Any] = deque(maxlen=2)
        self._files: deque[str] = deque()
        self._exports = 0
        #: The step, the progress count and the time at which the window began.
        self._began = (0, 0, 0.0)

    def start(self, driver_is_awake: bool = False) -> None:
        global _started_before
        full = self._session.settings.detail == "full"
        with _lock:
            allowed = _RESTARTABLE or (_STOPPABLE and full and not _started_before)
            in_use = _given_up or torch.autograd._profiler_enabled() or "KINETO_USE_DAEMON" in os.environ
            if not allowed or in_use or self._running or not self._session.journal.is_open:
                return
            # Starting it wakes the GPU's driver, after which the job could not choose its devices, or fork.
            self._put_off = _HAS_GPU and not (torch.cuda.is_initialized() or driver_is_awake or _started_before)
            if self._put_off:
                return
            api = torch._C._profiler
            threads = api._ExperimentalConfig(profile_all_threads=True)
            config = api.ProfilerConfig(api.ProfilerState.KINETO, full, False, False, False, False, threads)
            activities = {api.ProfilerActivity.CPU}
            scopes = set() if full else {api.RecordScope.BACKWARD_FUNCTION, api.RecordScope.USER_SCOPE}
            # Kineto otherwise prints two lines for each window.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            torch._C._autograd._prepare_profiler(config, activities)
            torch._C._autograd._enable_profiler(config, activities, scopes)
            self._running = _started_before = True
            self._began = (self._session.steps, self._session.journal.progress()[0], time.monotonic())

    def before_backward(self) -> None:
        """The autograd engine is about to wake the driver itself."""
        if self._put_off:
            self.start(driver_is_awake=True)

    def stop(self) -> None:
        with _lock:
            if not self._running:
                return
            self._running = False
            label = {"token": self._session.token, "scoped": self._session.settings.detail != "full"}
            torch.autograd._add_metadata_json("tracediff", json.dumps(label))
            if (place := self._session.place) is not None:
                torch.autograd._add_metadata_json(
                    "distributedInfo", json.dumps({"rank": place[0], "world_size": place[1]})
                )
            window = torch._C._autograd._disable_profiler()
            if self._session.journal.progress()[0] > self._began[1]:
                self._windows.append(window)

    def after_step(self) -> None:
        step, _, began = self._began
        due = self._session.steps - step >= _STEPS_A_WINDOW and time.monotonic() - began >= _SHORTEST_WINDOW_SECONDS
        if self._running and due:
            self._roll()

    def roll_if_overdue(self, progress: int, now: float) -> None:
        if self._put_off:
            self.start()
        if self._running and (
            progress - self._began[1] > _LONGEST_WINDOW[0] or now - self._began[2] > _LONGEST_WINDOW[1]
        ):
            self._roll()

    def _roll(self) -> None:
        # Training never waits for an export that another thread is busy with.
        if _lock.acquire(blocking=False):
            try:
                self.stop()
                self.start()
            finally:
                _lock.release()

    def export(self) -> None:
        """Writes the windows in hand as Chrome traces, and goes on profiling."""
        with _lock:
            self._write_windows()
            self.start()

    def close(self) -> None:
        """Must run before exit: some versions crash if the profiler is still on."""
        with _lock:
            self._write_windows()

    def _write_windows(self) -> None:
        self.stop()
        while self._windows and self._session.journal.is_open:
            self._exports += 1
            self._files.append(f"{self._session.stem}.{self._exports}.pt.trace.json")
            self._windows.popleft().save(self._files[-1])
            if len(self._files) > _FILES_KEPT:
                with contextlib.suppress(OSError):
                    os.remove(self._files.popleft())

    def disown(self) -> None:
        """A forked child inherits the running profiler, which would grow there for ever."""
        global _given_up
        if self._running:
            self._running, _given_up = False, True
            torch.autograd._enable_record_function(False)
