"""A thread that saves the evidence while the main thread is blocked: on a stall, and before a signal kills it."""

import signal
import sys
import threading
import time
from collections.abc import Callable

from tracediff._core import Journal, main_thread_has_run
from tracediff._record import guard, handling, waiting, worker_stacks
from tracediff._record.completions import Completions
from tracediff._record.memory import MemoryUse
from tracediff._record.model_calls import ModelCalls
from tracediff._record.profiler import Profiler
from tracediff._record.settings import Settings
from tracediff._record.stack_file import StackFile
from tracediff._record.timeouts import Timeouts

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
#: Waking costs about 0.2 ms of CPU beside a busy job, whose work has emptied the caches.
_TICK_SECONDS = 0.25
#: The evidence is saved at this share of a stall or a timeout, so that it is all there when that comes.
_SAVE_AT = 0.8
#: After this share of a stall, calls of a model are looked for.
_LOOK_FOR_WORK_AT = 0.1
_LONGEST_SNAPSHOT_GAP_SECONDS = 30.0
#: A backend notices up to a second late that a call has finished, so one look at the calls is not enough.
_SECONDS_BETWEEN_LOOKS_AT_CALLS = 5.0


class Watchdog:
    """Watches the thread that makes it."""

    def __init__(
        self,
        journal: Journal,
        settings: Settings,
        profiler: Profiler,
        completions: Completions,
        timeouts: Timeouts,
        stack_file: StackFile,
        look_around: Callable[[], None],
    ) -> None:
        self._journal, self._stall_after, self._profiler = journal, settings.stall_after, profiler
        self._folder, self._timeouts = settings.folder, timeouts
        self._completions, self._stack_file, self._look_around = completions, stack_file, look_around
        self._watched = threading.get_ident()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tracediff-watchdog", daemon=True)
        self._model_calls, self._memory = ModelCalls(), MemoryUse(journal)
        #: Set by a thread that fetched a batch, ran a pass or stepped, and whose events are not marked.
        self.other_thread_worked = False
        #: How many blocks of `tracediff.collective` are open.
        self.external_calls = 0
        self._progress = -1
        #: When the watched thread was last seen to run Python. Only the main thread can be asked.
        self._ran_at = time.monotonic()
        self._watches_main_thread = threading.current_thread() is threading.main_thread()
        self._next_snapshot = self._next_save = 0.0
        self._saved = self._saw_unfinished_calls = False

    def start(self) -> None:
        self._journal.start_sentinel()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(timeout=10)
        self._model_calls.stop()

    def _run(self) -> None:
        while (
            not self._stopping.wait(min(_TICK_SECONDS, self._profiler.seconds_between_checks)) and self._journal.is_open
        ):
            guard.shielded(self._tick)
        guard.shielded(self._model_calls.stop)
        if not self._journal.is_open:
            guard.shielded(self._profiler.stop)

    def _tick(self) -> None:
        if self._journal.is_dying():
            self._save_before_dying()
        # Native code can put a default action back, unseen.
        for number in STOPPING_SIGNALS:
            self._journal.hook_signal(number, False)
        self._note_work()
        self._profiler.keep_within_bounds()
        progress, quiet = self._journal.progress()
        has_progressed, self._progress = progress != self._progress, progress
        self._saved &= not has_progressed
        if has_progressed or not self._watches_main_thread or main_thread_has_run():
            self._ran_at = time.monotonic()
        if not has_progressed or self._timeouts.is_due:
            self._timeouts.check(self._save_at_timeout)
        stall = _SAVE_AT * min(self._stall_after, self._timeouts.shortest)
        self._memory.look(has_progressed)
        if has_progressed:
            self._next_snapshot = min(1.0, stall / 2)
        if not self._saved:
            self._next_save = stall
        if quiet >= min(self._next_snapshot, self._next_save):
            self._next_snapshot = quiet + min(quiet, _LONGEST_SNAPSHOT_GAP_SECONDS)
            self._look_around()
            self._snapshot()
        if quiet >= self._next_save:
            self._next_save = quiet + min(max(stall, 1.0), _SECONDS_BETWEEN_LOOKS_AT_CALLS)
            # A wait that ends unseen is no progress, and would otherwise stay on record as unfinished.
            if self._saved and self._saw_unfinished_calls:
                self._save_completions(only_if_changed=True)
            self._save()
            self._journal.sync()

    def _note_work(self) -> None:
        """Passes through any model are progress, though they leave no mark."""
        callers = self._model_calls.take_callers()
        others_worked, self.other_thread_worked = self.other_thread_worked or bool(callers), False
        if self._journal.progress()[1] < _LOOK_FOR_WORK_AT * self._stall_after:
            self._model_calls.stop()
        elif self._watched in callers or (others_worked and not self._is_held_up_by_ranks()):
            self._journal.working()
            self._model_calls.stop()
        else:
            self._model_calls.watch()

    def _is_held_up_by_ranks(self) -> bool:
        """Then what its other threads do brings the job no further."""
        places = self._stack()
        return waiting.may_wait_for_ranks(places) and not waiting.waits_in_standard_library(places)

    def _stack(self) -> waiting.Places:
        frame, places = sys._current_frames().get(self._watched), []
        while frame is not None:
            places.append((frame.f_code, frame.f_lineno or 0))
            frame = frame.f_back
        return places

    def _snapshot(self) -> None:
        if places := self._stack():
            in_worker = worker_stacks.of_slowest(self._folder) if waiting.is_loading(places) else []
            handling.note(self._journal, handling.in_thread(self._watched))
            if self._waits_for_device():
                self._journal.note("waits_for_device")
            self._journal.snapshot([*in_worker, *places], self.external_calls > 0 or waiting.may_wait_for_ranks(places))

    def _waits_for_device(self) -> bool:
        """Any line can wait for the GPU. It does if it is held in native code while the GPU has work to finish."""
        if time.monotonic() - self._ran_at < max(self._journal.progress()[1] / 2, _TICK_SECONDS):
            return False
        self._completions.select_device()
        return self._completions.device_has_unfinished_work()

    def _save_at_timeout(self) -> None:
        if not self._saved:
            self._snapshot()
            self._save()

    def _save_before_dying(self) -> None:
        try:
            self._timeouts.check(self._save_at_timeout)
            self._look_around()
            self._snapshot()
            self._save()
            self._stack_file.close()
        finally:
            self._journal.close()

    def _save(self) -> None:
        if not self._saved:
            self._saved = True
            self._save_completions()
            self._profiler.export()

    def _save_completions(self, only_if_changed: bool = False) -> None:
        self._completions.select_device()
        self._saw_unfinished_calls = self._completions.save(only_if_changed)
