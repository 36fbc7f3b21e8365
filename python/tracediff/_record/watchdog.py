"""A thread that saves the evidence while the main thread is blocked: on a stall, and before a signal kills it."""

import contextlib
import dis
import signal
import sys
import sysconfig
import threading
import time
import traceback
from types import CodeType
from typing import TYPE_CHECKING

import torch

from tracediff._record import guard

if TYPE_CHECKING:
    from tracediff._record.session import Session

#: Waking costs about 0.2 ms of CPU beside a busy job, whose work has emptied the caches.
_TICK_SECONDS = 0.25
_WAITING_NAMES = {"wait", "synchronize", "result", "wait_tensor", "wait_all", "join", "item", "tolist", "cpu"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
Places = list[tuple[CodeType, int]]


class Watchdog:
    def __init__(self, session: "Session", watched_thread: int) -> None:
        self._session, self._journal, self._watched = session, session.journal, watched_thread
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tracediff-watchdog", daemon=True)
        self._handlers: dict[int, object] = {}
        self._progress = -1
        self._next_snapshot = self._next_save = 0.0
        self._saved = self._saw_unfinished_calls = False
        self._places: Places = []
        self._saved_places: Places = []

    def start(self) -> None:
        self._journal.start_sentinel()
        self._follow_signal_handlers()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout=10)

    def _run(self) -> None:
        while not self._stopping.wait(_TICK_SECONDS) and self._journal.is_open:
            guard.shielded(self._tick)
        if not self._journal.is_open:
            guard.shielded(self._session.profiler.stop)

    def _tick(self) -> None:
        if self._journal.is_dying():
            try:
                self._session.report_error()
                self._snapshot()
                self._save()
                self._session.stack_file.close()
            finally:
                self._journal.close()
        self._follow_signal_handlers()
        progress, quiet = self._journal.progress()
        # A little early, so that it is all there when `tracediff run` calls the stall.
        stall = 0.8 * self._session.settings.stall_after
        if progress != self._progress:
            self._progress, self._saved = progress, False
            self._next_snapshot, self._next_save = min(1.0, stall / 2), stall
            self._session.profiler.roll_if_overdue(progress, time.monotonic())
        if quiet >= min(self._next_snapshot, self._next_save):
            self._next_snapshot = quiet + min(quiet, 30.0)
            self._session.report_error()
            self._snapshot()
        if quiet >= self._next_save:
            self._next_save = quiet + max(stall, 1.0)
            # A wait that ends is no progress, and would otherwise stay on record as unfinished.
            if self._saved and self._saw_unfinished_calls and self._places != self._saved_places:
                self.save_completions()
            self._save()
            self._journal.sync()

    def _follow_signal_handlers(self) -> None:
        """A handler that the user installs replaces ours, so ours goes back in front of it."""
        for number in (signal.SIGINT, signal.SIGTERM):
            handler = signal.getsignal(number)
            if self._handlers.get(number, self) is not handler:
                self._handlers[number] = handler
                self._journal.hook_signal(number, callable(handler))

    def _snapshot(self) -> None:
        frame = sys._current_frames().get(self._watched)
        if frame is not None:
            self._places = [(frame.f_code, line or 0) for frame, line in traceback.walk_stack(frame)][:200]
            del frame
            self._journal.snapshot(self._places, _is_waiting(self._places))

    def _save(self) -> None:
        if not self._saved:
            self._saved = True
            self.save_completions()
            self._session.profiler.export()

    def save_completions(self) -> None:
        """On a GPU, only torch's Flight Recorder knows which of the calls that were issued have finished."""
        from tracediff._record import cuda, groups

        self._saw_unfinished_calls, self._saved_places = False, self._places
        for backend in sorted(groups.backends_in_use(self._session)):
            # Querying a CUDA event from here would invalidate a graph that is being captured.
            if not cuda.is_capturing() and (dump := _flight_recorder(backend, cuda.has_captured())):
                self._saw_unfinished_calls |= self._journal.flight(dump)


def _flight_recorder(backend: str, has_captured: bool) -> bytes | None:
    c10d = torch._C._distributed_c10d
    own = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}.get(backend)
    # Which of these exist, and with which arguments, differs from version to version.
    with contextlib.suppress(AttributeError, TypeError):
        if own is not None:
            return bytes(getattr(c10d, own)(includeStackTraces=False))
        # Other backends' entries come from a hook that does not count captured calls, so the numbers drift apart.
        if backend and not has_captured:
            return bytes(c10d._dump_fr_trace(includeStackTraces=False, backend=backend))
    return None


def _is_waiting(places: Places) -> bool:
    """Whether a stack may be waiting for other ranks. In doubt it is: a rank that waits is never called stuck."""
    if any("torch/utils/data/" in code.co_filename for code, _ in places):
        return False
    for code, line in places:
        file = code.co_filename
        if "/torch/" in file or "torchinductor_" in file or "/tracediff/" in file:
            return not file.endswith("serialization.py")
        if "site-packages" in file or not file.startswith((_STANDARD_LIBRARY, "<")):
            return not _WAITING_NAMES.isdisjoint(_names_on_line(code, line))
    return False


def _names_on_line(code: CodeType, line: int) -> set[str]:
    spans = [range(start, end) for start, end, number in code.co_lines() if number == line]
    on_line = (step for step in dis.get_instructions(code) if any(step.offset in span for span in spans))
    return {step.argval for step in on_line if isinstance(step.argval, str)}
