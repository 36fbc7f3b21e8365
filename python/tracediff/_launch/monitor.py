"""Decides, from all nodes' journals and heartbeats, when a job has stalled or its ranks have diverged."""

import enum
import json
import time
from typing import Any

from tracediff._core import Watcher
from tracediff._launch.messages import Heartbeat

#: Ranks that are still importing, or on another node, get this much longer before their peers' wait is a stall.
START_UP_SECONDS = 60.0
#: Aligning takes at most one part in this many of the time.
_ALIGNING_SHARE = 1000
#: With no rank waiting, a job that uses this much of a core is compiling or preprocessing, not stalled.
_BUSY_CORES = 0.25
#: Longer than this between two polls, we were suspended, and the job with us.
_AWAKE_SECONDS = 1.0


class Event(enum.Enum):
    UNDER_WAY = enum.auto()
    MISMATCH = enum.auto()
    STALL = enum.auto()
    RESUMED = enum.auto()


class Monitor:
    def __init__(self, watcher: Watcher, stall_after: float, poll_seconds: float) -> None:
        self._watcher, self._stall_after, self._poll_seconds = watcher, stall_after, poll_seconds
        self._progress = self._checked_at = -1
        self._progressed = self._next_check = self._polled = time.monotonic()
        self._cpu: tuple[float, float] | None = None
        self._stalled = False
        #: The last attempts that were seen to be under way, and to have a mismatch.
        self._under_way = self._mismatched = 0
        self.quiet_seconds = 0.0
        #: Whether some ranks have no journal here, and may be on a node that we cannot see.
        self.may_miss_nodes = False

    def poll(self, members: list[Heartbeat]) -> Event | None:
        suspended = time.monotonic() - self._polled - self._poll_seconds - _AWAKE_SECONDS
        if suspended > 0 and not self._stalled:
            self._progressed, self._cpu = self._progressed + suspended, None
        event = self._next_event(members)
        self._polled = time.monotonic()
        return event

    def _next_event(self, members: list[Heartbeat]) -> Event | None:
        # On NFS a journal's news reaches other hosts late, so each node's own count is what counts.
        progress, now = sum(member.progress for member in members), time.monotonic()
        self.quiet_seconds = now - self._progressed
        if progress != self._progress:
            self._progress, self._progressed, self._cpu = progress, now, None
            if self._stalled:
                self._stalled = False
                return Event.RESUMED
            self.quiet_seconds = 0.0
        # While the job clears up, its ranks may well part ways.
        if self._stalled or any(member.is_stopping for member in members):
            return None
        if self.quiet_seconds >= self._stall_after and now >= self._next_check:
            self._stalled = self._is_stall(self._timed_status(), members, now)
            return Event.STALL if self._stalled else None
        if progress != self._checked_at and (now >= self._next_check or self.quiet_seconds >= 2):
            self._checked_at = progress
            return self._news(self._timed_status())
        return None

    def _news(self, status: dict[str, Any]) -> Event | None:
        attempt = status["attempts"]
        if status["mismatch"] and attempt != self._mismatched:
            self._mismatched = self._under_way = attempt
            return Event.MISMATCH
        if status["under_way"] and attempt != self._under_way:
            self._under_way = attempt
            return Event.UNDER_WAY
        return None

    def _timed_status(self) -> dict[str, Any]:
        began = time.process_time()
        self._watcher.poll()
        status: dict[str, Any] = json.loads(self._watcher.status())
        pause = _ALIGNING_SHARE * (time.process_time() - began)
        self._next_check = time.monotonic() + (min(pause, 1.0) if self.quiet_seconds > 1 else pause)
        return status

    def _is_stall(self, status: dict[str, Any], members: list[Heartbeat], now: float) -> bool:
        processes = status["processes"]
        dead = {(member.host, pid) for member in members for pid in member.dead_pids}
        running = [each for each in processes if (each["host"], each["pid"]) not in dead and not each["ended"]]
        unrecorded = len(processes) < status["world_size"]
        self.may_miss_nodes = unrecorded and any(each["local_world_size"] != status["world_size"] for each in processes)
        if status["starting"]:
            on_other_nodes = any(each["local_world_size"] not in (None, status["world_size"]) for each in processes)
            may_still_come = any(not each["joined"] for each in running) or (
                unrecorded and (on_other_nodes or any(member.has_unrecorded_processes for member in members))
            )
            return not may_still_come or self.quiet_seconds >= self._stall_after + START_UP_SECONDS
        if status["waiting"] or not running or not status["under_way"]:
            return bool(status["waiting"] and running)
        return not self.may_miss_nodes and (status["waiting_for_device"] or self._is_idle(members, now))

    def _is_idle(self, members: list[Heartbeat], now: float) -> bool:
        window = max(min(self._stall_after / 2, 10.0), 2 * self._poll_seconds)
        if self._cpu is not None and now - self._cpu[0] < window:
            return False
        used = [member.cpu_seconds for member in members if not member.has_ended]
        before, self._cpu = self._cpu, None if None in used else (now, sum(filter(None, used)))
        if before is None or self._cpu is None:
            return False
        return self._cpu[1] - before[1] < _BUSY_CORES * (now - before[0]) * len(used)
