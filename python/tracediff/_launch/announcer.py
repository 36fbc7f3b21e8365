"""Passes each verdict on: to the terminal, to report.json, and to the command of `--on-fault`."""

import contextlib
import functools
import operator
import subprocess
from collections.abc import Callable
from pathlib import Path

from tracediff._launch.judge import REPORT_NAME
from tracediff._launch.meeting import replace_json
from tracediff._launch.messages import Statement, Verdict
from tracediff._launch.tree import Tree
from tracediff._render.terminal import Line

#: At the end, a command that is still running is waited for this long, and then left to itself.
_HOOK_SECONDS = 5.0


class Announcer:
    """`say` and `show` are given a message and the lines of a report to print."""

    def __init__(
        self,
        folder: Path,
        on_fault: str | None,
        tree: Tree,
        say: Callable[[str], None],
        show: Callable[[list[Line]], None],
    ) -> None:
        self._folder, self._on_fault, self._tree, self._say, self._show = folder, on_fault, tree, say, show
        self._stalls = self._reports = 0
        self._is_stalled = self._has_shown_stacks = False
        #: What the last report that was printed found, and the last for which the command was run.
        self._shown = self._hooked = ""
        self._hooks: list[subprocess.Popen[bytes]] = []

    def follow(self, verdict: Verdict, is_judge: bool) -> None:
        if self._is_stalled and not verdict.is_stalled:
            self._say(f"the job went on after {verdict.quiet_seconds:.0f} s: that was a pause, not a hang")
        elif verdict.is_stalled and verdict.stalls != self._stalls:
            self._say(f"no rank has made progress for {verdict.quiet_seconds:.0f} s")
        self._stalls, self._is_stalled = verdict.stalls, verdict.is_stalled
        if verdict.reports != self._reports and verdict.statement is not None and not verdict.is_final:
            self._reports = verdict.reports
            # A report of a job that has only just begun lacks the ranks that come later.
            is_news = verdict.statement.is_faulty or (verdict.is_stalled and verdict.statement.data["status"] != "ok")
            self.announce(verdict.statement, prints=is_news, is_judge=is_judge)
            if verdict.spared_because:
                self._say(f"leaving the job alone: {verdict.spared_because}")

    def announce(self, statement: Statement, *, prints: bool, is_judge: bool) -> None:
        with contextlib.suppress(OSError):
            mode = functools.reduce(operator.and_, (path.stat().st_mode for path in self._folder.glob("*.tdj")), 0o666)
            replace_json(self._folder / REPORT_NAME, statement.data, mode)
        if prints:
            self._print_once(statement)
        if is_judge and statement.is_faulty and statement.gist != self._hooked:
            self._hooked = statement.gist
            self._run_hook()

    def _print_once(self, statement: Statement) -> None:
        if statement.gist and statement.gist == self._shown:
            if not self._has_shown_stacks:
                self._show(statement.stacks)
            self._say(f"as reported above, {statement.headline}")
        else:
            self._show([[], *statement.lines])
        self._shown, self._has_shown_stacks = statement.gist, bool(statement.stacks)

    def _run_hook(self) -> None:
        """The path is an argument and no part of the command. Its output could hold a scheduler's pipe open."""
        if self._on_fault is None:
            return
        command = ["sh", "-c", f'{self._on_fault} "$@"', "on-fault", str((self._folder / REPORT_NAME).absolute())]
        try:
            with (self._folder / "on-fault.log").open("ab") as log:
                hook = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            self._say(f"warning: cannot run the --on-fault command: {error}")
            return
        self._tree.leave_out(hook)
        self._hooks.append(hook)

    def wait_for_hooks(self) -> None:
        for hook in self._hooks[-1:]:
            try:
                if hook.wait(_HOOK_SECONDS) != 0:
                    self._say(f"warning: the --on-fault command failed; see {self._folder / 'on-fault.log'}")
            except subprocess.TimeoutExpired:
                self._say("the --on-fault command is still running")
