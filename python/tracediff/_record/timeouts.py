"""Asks the backends for their timeouts, and whether one has given up on a call.

NCCL's backends do not raise then. They abort the call, and the rank runs on, so only they can tell.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from tracediff._core import Journal
from tracediff._record import torch_versions

#: Asking gives up the GIL several times, so a rank that makes progress is asked only this often.
_SECONDS_BETWEEN_CHECKS = 2.0


class Timeouts:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        #: The journal's id for each group and device that has been used. A group itself would be kept alive.
        self._watched: dict[tuple[str, Any], int] = {}
        self._reported: set[int] = set()
        self._checked_at = -math.inf
        self.shortest = math.inf

    def watch(self, group_name: str, device: Any, group_id: int) -> None:
        self._watched[group_name, device] = group_id

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._checked_at >= _SECONDS_BETWEEN_CHECKS

    def check(self, save_evidence: Callable[[], None] = lambda: None) -> None:
        now, states = time.monotonic(), {}
        for (name, device), group_id in list(self._watched.items()):
            if (group := torch_versions.group_named(name)) is None:
                self._watched.pop((name, device), None)
            else:
                states[group_id] = torch_versions.backend_state(group, device)
        self.shortest = min((state.timeout for state in states.values()), default=math.inf)
        last_clear, self._checked_at = max(self._checked_at, now - _SECONDS_BETWEEN_CHECKS), now
        for group_id, state in states.items():
            if state.has_timed_out and group_id not in self._reported:
                self._reported.add(group_id)
                save_evidence()
                ago = time.monotonic() - last_clear
                self._journal.note("timed_out", group=group_id, seconds=state.timeout, seconds_ago=ago)
