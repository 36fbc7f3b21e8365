"""Saves what shows which of the calls that were issued have finished: on a GPU, that a call returned shows nothing."""

import threading

from tracediff._core import Journal
from tracediff._record import torch_versions
from tracediff._record.device_queue import DeviceQueue
from tracediff._record.numbers.fetching import Fetches, unseen

#: A dump takes milliseconds, unless the driver itself is stuck.
_LONGEST_DUMP_SECONDS = 2.0


class Completions:
    def __init__(self, journal: Journal, device_queue: DeviceQueue, fetches: Fetches) -> None:
        self._journal, self._device_queue, self._fetches = journal, device_queue, fetches
        #: The backends that have been called.
        self.backends: set[str] = set()
        self._captures = self._saved = 0
        self._saw_unfinished_calls = False
        self._asking = threading.Lock()

    def begin_capture(self) -> None:
        """To query a CUDA event would invalidate a graph that is being captured."""
        self._captures += 1
        if self._asking.acquire(timeout=_LONGEST_DUMP_SECONDS):
            self._asking.release()

    def end_capture(self) -> None:
        self._captures = max(0, self._captures - 1)

    def save(self, only_if_changed: bool = False) -> bool:
        """Also saves the numbers that have arrived from the GPU. Returns whether some call has not finished."""
        with self._asking:
            if self._captures:
                return False
            dumps = [dump for dump in map(torch_versions.flight_recorder_dump, sorted(self.backends)) if dump]
            replays = self._device_queue.replays()
            saved, self._saved = self._saved, hash((*dumps, repr(replays)))
            if saved != self._saved or not only_if_changed:
                unfinished = [self._journal.flight(dump) for dump in dumps]
                if replays is not None:
                    self._journal.note("graph_replays", **replays._asdict())
                self._saw_unfinished_calls = any(unfinished) or bool(replays and replays.unfinished)
            with unseen():
                self._fetches.collect()
        return self._saw_unfinished_calls

    def device_has_unfinished_work(self) -> bool:
        with self._asking:
            return not self._captures and self._device_queue.has_unfinished_work()

    def select_device(self) -> None:
        """For a thread of the recorder's own."""
        with self._asking:
            if not self._captures:
                self._device_queue.select()
