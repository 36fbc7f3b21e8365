"""Runs the job to its end, reporting on the way. Nothing that goes wrong here may end the job."""

import contextlib
import dataclasses
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tracediff._core import TracediffError
from tracediff._launch.announcer import Announcer
from tracediff._launch.job_name import job_name
from tracediff._launch.judge import Judge
from tracediff._launch.keeper import Keeper
from tracediff._launch.meeting import FOLDER_NAME, SILENCE_SECONDS, Alone, Meeting, SharedFolder
from tracediff._launch.messages import Statement
from tracediff._launch.node import Node
from tracediff._launch.request import read_request
from tracediff._launch.signals import Relay
from tracediff._launch.text_key import text_key
from tracediff._launch.tree import Tree
from tracediff._record.facts import new_token, open_journal
from tracediff._record.settings import PARENT_VARIABLE, Settings
from tracediff._render.terminal import Line

_POLL_SECONDS = 0.2
#: Between nodes, each poll writes a file on a shared disk.
_LONGEST_SHARED_POLL_SECONDS = 2.0
#: A node whose job has ended waits this long for the others, which is enough to see that one has died.
_LINGERING_SECONDS = SILENCE_SECONDS + 8


@dataclasses.dataclass(frozen=True)
class Policy:
    """What to do about a fault."""

    kill_on_stall: bool = False
    on_fault: str | None = None
    keep_exit_status: bool = False


class Supervisor:
    """`say` and `show` are given a message and the lines of a report to print."""

    def __init__(
        self,
        command: Sequence[str],
        settings: Settings,
        policy: Policy,
        say: Callable[[str], None],
        show: Callable[[list[Line]], None],
    ) -> None:
        launch = f"{time.strftime('%Y%m%d-%H%M%S')}-{new_token()[:6]}"
        self._folder = Path(settings.folder, launch)
        # Both start a process, which the tree must not take for the job's.
        self._keeper, self._relay = Keeper(), Relay(command)
        self._tree = Tree()
        place = {"folder": str(self._folder.absolute()), "launch": launch, "keeper": self._keeper.name}
        self._settings = dataclasses.replace(settings, **place)  # type: ignore[arg-type]
        self._command, self._policy, self._say = command, policy, say
        self._announcer = Announcer(self._folder, policy.on_fault, self._tree, say, show)
        self._node: Node | None = None
        self._judge: Judge | None = None
        self._poll_seconds = _POLL_SECONDS
        self._killed = False
        self._noted_job = ""

    def run(self, expect_ranks: int | None) -> int:
        name = job_name(self._command, self._settings.run_id)
        meeting_place = None if name is None else self._folder.parent / FOLDER_NAME / name
        with contextlib.closing(self._relay), text_key(meeting_place) as key:
            self._settings = dataclasses.replace(self._settings, text_key=key)
            return self._see_through(
                self._start(self._command, self._prepare(self._command, expect_ranks)), meeting_place
            )

    def _see_through(self, job: "subprocess.Popen[bytes]", meeting_place: Path | None) -> int:
        statement = None
        if self._node is not None:
            try:
                statement = self._watch(job, self._node, self._meet(meeting_place, self._node))
            # A panic in the core is no `Exception`.
            except BaseException as error:
                self._say(f"warning: no longer watching, and the job goes on: {error}")
        status = _as_shells_give_it(job.wait())
        is_fault = self._killed or (status == 0 and statement is not None and statement.is_faulty)
        return 1 if is_fault and not self._policy.keep_exit_status else status

    def _prepare(self, command: Sequence[str], expect_ranks: int | None) -> dict[str, str]:
        """The job's environment."""
        try:
            self._folder.mkdir(parents=True)
            journal = open_journal(self._settings, str(self._folder / "launcher.tdj"), new_token())
        except OSError as error:
            self._say(f"warning: cannot record, and the job runs without it: {error}")
            return dict(os.environ)
        self._node = Node(self._folder, journal, self._tree, self._settings.stall_after)
        self._node.note("launch", request=read_request(command) | {"expect_ranks": expect_ranks})
        path = [str(Path(__file__).with_name("site")), *filter(None, [os.environ.get("PYTHONPATH")])]
        inherited = {name: value for name, value in os.environ.items() if name != PARENT_VARIABLE}
        return inherited | self._settings.to_environment() | {"PYTHONPATH": os.pathsep.join(path)}

    def _start(self, command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        try:
            job = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            with contextlib.suppress(OSError):
                (self._folder / "launcher.tdj").unlink()
                self._folder.rmdir()
            raise TracediffError(f"cannot run {command[0]}: {error.strerror}") from error
        self._relay.start(job, self._node.told_to_stop if self._node else lambda _: None)
        return job

    def _meet(self, place: Path | None, node: Node) -> Meeting:
        if place is None:
            return Alone(node.heartbeat)
        self._poll_seconds = max(_POLL_SECONDS, min(self._settings.stall_after / 30, _LONGEST_SHARED_POLL_SECONDS))
        meeting = SharedFolder(place, node.heartbeat)

        # The others must not take this node for dead while it analyses, or waits for its ranks to die.
        def keep_beating() -> None:
            while True:
                time.sleep(SILENCE_SECONDS / 4)
                meeting.show_life()

        threading.Thread(target=keep_beating, daemon=True).start()
        return meeting

    def _watch(self, job: "subprocess.Popen[bytes]", node: Node, meeting: Meeting) -> Statement | None:
        """Returns the last report."""
        if first := self._new_judge(node, Alone(node.heartbeat)).first_statement():
            self._announcer.announce(first, prints=False, is_judge=False)
        while job.poll() is None:
            self._tree.reap_orphans(job.pid)
            node.poll()
            if judge := self._exchange(node, meeting):
                judge.poll()
            self._act(node, meeting)
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(self._poll_seconds)
        self._tree.reap_orphans(job.pid)
        if job.returncode < 0:
            node.note("process_killed", host=node.heartbeat.host, pid=job.pid, signal=-job.returncode)
        self._keeper.wait_for_ended_ranks()
        node.poll()
        node.end(_as_shells_give_it(job.returncode))
        statement = self._last_statement(node, meeting)
        if statement is not None:
            self._announcer.announce(statement, prints=True, is_judge=meeting.is_judge)
        self._say(f"recorded in {self._folder}")
        self._announcer.wait_for_hooks()
        return statement

    def _new_judge(self, node: Node, meeting: Meeting) -> Judge:
        return Judge(
            self._folder.parent,
            meeting,
            node,
            stall_after=self._settings.stall_after,
            poll_seconds=self._poll_seconds,
            kill_on_stall=self._policy.kill_on_stall,
            warn=self._say,
        )

    def _exchange(self, node: Node, meeting: Meeting) -> Judge | None:
        """Returns the judge, if this node is it."""
        meeting.exchange()
        if isinstance(meeting, SharedFolder) and meeting.verdict.job != self._noted_job:
            self._noted_job = meeting.verdict.job
            node.note("node", job=self._noted_job, clock_offset_ns=meeting.clock_offset)
        self._judge = (self._judge or self._new_judge(node, meeting)) if meeting.is_judge else None
        return self._judge

    def _act(self, node: Node, meeting: Meeting) -> None:
        if not meeting.is_current:
            return
        verdict = meeting.verdict
        node.follow(verdict)
        self._announcer.follow(verdict, meeting.is_judge)
        if verdict.kills and not self._killed:
            # The report comes last, below whatever the launcher prints as it dies.
            self._say("stopping the job (--on-stall kill)")
            self._killed = True
            node.note("killing")
            # Ranks elsewhere fail as soon as ours die, so their nodes must know first that it was ordered.
            meeting.exchange()
            time.sleep(0 if isinstance(meeting, Alone) else 2 * self._poll_seconds + 1)
            node.kill()

    def _last_statement(self, node: Node, meeting: Meeting) -> Statement | None:
        """That of the whole job if it ends soon, and else what can be seen of it now."""
        deadline = time.monotonic() + _LINGERING_SECONDS
        while time.monotonic() < deadline and not node.heartbeat.is_stopping:
            if judge := self._exchange(node, meeting):
                judge.poll_at_end()
                meeting.exchange()
            if meeting.is_current and meeting.verdict.is_final:
                return meeting.verdict.statement
            time.sleep(min(self._poll_seconds, 0.5))
        judge = self._judge or self._new_judge(node, meeting)
        judge.look()
        statement = judge.statement(final=True)
        meeting.verdict.has_resigned = True
        meeting.exchange()
        return statement


def _as_shells_give_it(status: int) -> int:
    return 128 - status if status < 0 else status
