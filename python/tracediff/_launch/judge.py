"""The one node of a job that looks at all the ranks, and gives the verdict that every node acts on."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from tracediff._analyze import Query
from tracediff._core import Watcher
from tracediff._launch.meeting import SILENCE_SECONDS, Meeting, replace_json
from tracediff._launch.messages import Heartbeat, Statement
from tracediff._launch.monitor import Event, Monitor
from tracediff._launch.node import Node

REPORT_NAME = "report.json"
#: For the nodes to save their evidence of a stall. By then a node that has not is known to be silent.
_SAVING_SECONDS = SILENCE_SECONDS + 3


class Judge:
    """`folder` holds the folders of all the nodes."""

    def __init__(
        self,
        folder: Path,
        meeting: Meeting,
        node: Node,
        *,
        stall_after: float,
        poll_seconds: float,
        kill_on_stall: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._folder, self._meeting, self._node = folder, meeting, node
        self._kill_on_stall, self._warn = kill_on_stall, warn
        self._watcher = Watcher([])
        self._monitor = Monitor(self._watcher, stall_after, poll_seconds)
        self._members: dict[str, Heartbeat] = {}
        #: For each node, its last sign of life and when that was seen.
        self._signs: dict[str, tuple[object, float]] = {}
        self._lost: set[str] = set()
        self._saving_until: float | None = None
        self._has_resumed = False
        # An earlier judge's stall is judged anew.
        if meeting.is_judge:
            meeting.verdict.is_stalled = False

    def poll(self) -> None:
        verdict = self._meeting.verdict
        self.look()
        if verdict.kills:
            return
        event = self._monitor.poll(list(self._members.values()))
        if event in (Event.STALL, Event.RESUMED):
            verdict.is_stalled, verdict.quiet_seconds = event is Event.STALL, self._monitor.quiet_seconds
            verdict.stalls += verdict.is_stalled
            verdict.spared_because, self._has_resumed = "", event is Event.RESUMED
            self._saving_until = time.monotonic() + _SAVING_SECONDS if verdict.is_stalled else None
        elif self._saving_until is not None and (self._have_all_saved() or time.monotonic() > self._saving_until):
            self._saving_until = None
            self._judge_stall()
        # Until every node has noted that the job went on, their journals would show it as stalled.
        is_noted = self._has_resumed and all(
            not each.is_stalled or each.has_ended or self._is_silent(each) for each in self._members.values()
        )
        if is_noted or event in (Event.UNDER_WAY, Event.MISMATCH):
            self._has_resumed &= not is_noted
            self._report()

    def poll_at_end(self) -> None:
        """Once this node's own part of the job is over."""
        self.look()
        if all(member.has_ended or self._is_silent(member) for member in self._members.values()):
            self._report(final=True)
        else:
            self.poll()

    def first_statement(self) -> Statement | None:
        self.look()
        return self.statement()

    def look(self) -> None:
        """A node stays a member when a listing lacks it."""
        now = time.monotonic()
        for member in self._meeting.members():
            if member.launch not in self._members:
                self._watcher.add(self._folder / member.launch)
            self._members[member.launch] = member
        for launch, member in self._members.items():
            # A judge that was replaced has been silent already, and is given only a last chance.
            if launch == self._meeting.silent_judge:
                self._signs.setdefault(launch, (member.beat, now - SILENCE_SECONDS * 3 / 4))
            beat, seen_at = self._signs.get(launch, (None, now))
            # Its ranks may have outlived its `tracediff run`.
            is_doubtful = member.beat == beat and now - seen_at > SILENCE_SECONDS / 4 and not member.has_ended
            if member.beat != beat or (is_doubtful and self._watcher.has_news(self._folder / launch)):
                self._signs[launch] = (member.beat, now)

    def _is_silent(self, member: Heartbeat) -> bool:
        is_own = member is self._node.heartbeat
        return not (is_own or member.has_ended) and time.monotonic() - self._signs[member.launch][1] > SILENCE_SECONDS

    def _have_all_saved(self) -> bool:
        stalls = self._meeting.verdict.stalls
        return all(
            each.saved_for == stalls or each.has_ended or self._is_silent(each) for each in self._members.values()
        )

    def _judge_stall(self) -> None:
        verdict = self._meeting.verdict
        if self._kill_on_stall and not self._monitor.may_miss_nodes:
            verdict.kills = True
            return
        statement = self.statement()
        findings = statement.data["findings"] if statement is not None and statement.is_faulty else []
        if self._kill_on_stall and findings and findings[0]["culprit_ranks"]:
            verdict.kills = True
            return
        if self._monitor.may_miss_nodes:
            verdict.spared_because = "some ranks are not recorded in this folder, and they may be at work"
        self._publish(statement)

    def _report(self, *, final: bool = False) -> None:
        statement = self.statement(final=final)
        self._publish(statement, final=final)
        # A node that has left, or died, cannot keep its own report up.
        for launch in self._members if final and statement is not None else ():
            with contextlib.suppress(OSError):
                replace_json(self._folder / launch / REPORT_NAME, statement and statement.data)

    def _publish(self, statement: Statement | None, *, final: bool = False) -> None:
        verdict = self._meeting.verdict
        verdict.statement, verdict.reports, verdict.is_final = statement, verdict.reports + 1, final

    def statement(self, *, final: bool = False) -> Statement | None:
        self._node.note_exits()
        for member in self._members.values():
            if self._is_silent(member) and member.launch not in self._lost:
                self._lost.add(member.launch)
                self._node.note("node_lost", launch=member.launch, host=member.host)
        folders = [str(folder) for launch in self._members if (folder := self._folder / launch).is_dir()]
        try:
            (report,) = Query(folders, jobs=None if final else 1, attempt="current").reports()
            return Statement.of(report)
        # A panic in the core is no `Exception`.
        except BaseException as error:
            self._warn(f"warning: {error}")
            return None
