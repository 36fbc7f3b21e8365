"""How much memory the process holds. For a rank that is killed, that is often why."""

import mmap

from tracediff._core import Journal
from tracediff._record import errors

_NOTABLE_CHANGE = 0.05
#: It is also repeated after this many looks, since a journal that wraps drops it.
_LOOKS_BETWEEN_REPEATS = 100


def resident_bytes() -> int | None:
    with errors.ignoring(OSError), open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return None


class MemoryUse:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._noted, self._looks = journal, 0, 0

    def look(self, has_progressed: bool) -> None:
        self._looks += has_progressed
        now = resident_bytes()
        if now and (abs(now - self._noted) > _NOTABLE_CHANGE * now or self._looks > _LOOKS_BETWEEN_REPEATS):
            self._noted, self._looks = now, 0
            self._journal.note("memory", resident_bytes=now)
