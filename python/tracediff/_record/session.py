"""The recording of one process."""

import os
import platform
import socket
import sys
import threading
import traceback
from typing import Any

import torch

from tracediff._record import privacy
from tracediff._record.facts import new_token, open_journal, write_fact
from tracediff._record.profiler import Profiler
from tracediff._record.settings import Settings
from tracediff._record.stack_file import StackFile
from tracediff._record.tracing import Tracing
from tracediff._record.watchdog import Watchdog


class Session:
    def __init__(self, settings: Settings, place: tuple[int, int] | None) -> None:
        self.settings, self.place, self.token = settings, place, new_token()
        name = f"{'process' if place is None else f'rank{place[0]}'}-{socket.gethostname()}-{self.token}"
        self.stem = os.path.join(settings.folder, name)
        if not settings.launch:
            os.makedirs(settings.folder, exist_ok=True)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self.journal = open_journal(settings, f"{self.stem}.tdj", self.token, int(attempt) if attempt.isdigit() else 0)
        self.has_joined = False
        self.steps = 0
        #: What each hook keeps for the length of a session, under its own class.
        self._states: dict[type, Any] = {}
        self._setup: dict[str, object] = {}
        self._reported: int | None = None
        self.profiler = Profiler(self)
        self._tracing = Tracing(self.journal)
        self.stack_file = StackFile(f"{self.stem}.stacks", self.token)
        self._watchdog = Watchdog(self, threading.get_ident())

    def begin(self) -> None:
        if self.place is not None:
            self.join(self.place, "")
        self.describe(
            script=os.path.basename(sys.argv[0]) if sys.argv else "",
            torch=str(torch.__version__),
            python=platform.python_version(),
            environment=privacy.allowed_environment(),
            stall_after=self.settings.stall_after,
            scoped=not self.settings.launch,
            stack_signal=self.stack_file.open(),
        )
        self._watchdog.start()
        if self.settings.detail != "collectives":
            self.profiler.start()
            self._tracing.start()

    def state(self, kind: type[Any]) -> Any:
        state = self._states.get(kind)
        return self._states.setdefault(kind, kind()) if state is None else state

    def join(self, place: tuple[int, int], rendezvous: str) -> None:
        self.place = place
        write_fact(self.journal, "joined", rank=place[0], world_size=place[1], rendezvous=rendezvous)

    def describe(self, **values: object) -> None:
        """Adds to what the journal says of this process's set-up."""
        if changed := {key: value for key, value in values.items() if self._setup.get(key) != value}:
            self._setup |= changed
            write_fact(self.journal, "setup", values=changed)

    def report_error(self, error: BaseException | None = None) -> None:
        """Records an uncaught exception. The interpreter leaves it in `sys.last_value`, and so does pytest."""
        if error is None and "pytest" not in sys.modules and not hasattr(sys, "ps1"):
            error = getattr(sys, "last_value", None)
        if error is None or isinstance(error, SystemExit) or id(error) == self._reported:
            return
        self._reported = id(error)
        places = [(frame.f_code, line or 0) for frame, line in traceback.walk_tb(error.__traceback__)]
        text = "".join(traceback.format_exception_only(error)).strip().partition(": ")[2]
        self.journal.raised(places[::-1][:200], type(error).__name__, privacy.scrub(text))

    def end(self, error: BaseException | None) -> None:
        try:
            self._tracing.stop()
            self._watchdog.stop()
            self.report_error(error)
            failed = error.code not in (None, 0) if isinstance(error, SystemExit) else self._tracing.exit_failed
            write_fact(self.journal, "exited", failed=failed)
            if self._reported is not None:
                self._watchdog.save_completions()
        finally:
            try:
                self.profiler.close()
                self.stack_file.close()
            finally:
                self.journal.close()

    def disown(self) -> None:
        """In a forked child."""
        self.journal.disown()
        self._tracing.stop()
        self.stack_file.disown()
        self.profiler.disown()
