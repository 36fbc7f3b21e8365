"""The recording of one process."""

import os
import platform
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tracediff._core import Tracer
from tracediff._record import backlog, errors, messages, privacy
from tracediff._record.completions import Completions
from tracediff._record.device_queue import DeviceQueue
from tracediff._record.facts import new_token, open_journal
from tracediff._record.numbers.fetching import Fetches, unseen
from tracediff._record.other_libraries import OtherLibraries
from tracediff._record.patches import Patches, Probe
from tracediff._record.profiler import Profiler
from tracediff._record.settings import Settings
from tracediff._record.stack_file import StackFile
from tracediff._record.timeouts import Timeouts
from tracediff._record.watchdog import Watchdog

T = TypeVar("T")


class Session:
    def __init__(self, settings: Settings, place: tuple[int, int] | None) -> None:
        self.settings, self.place, self.token = settings, place, new_token()
        name = f"{'process' if place is None else f'rank{place[0]}'}-{socket.gethostname()}-{self.token}"
        #: The path of each of its files, without the ending.
        self.stem = stem = os.path.join(settings.folder, name)
        if not settings.launch:
            os.makedirs(settings.folder, exist_ok=True)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._path, self.attempt = f"{stem}.tdj", int(attempt) if attempt.isdigit() else 0
        self.journal = open_journal(settings, self._path, self.token, self.attempt)
        self.has_joined = False
        self.steps = 0
        #: The thread that began the recording. Its lines are followed, and its stack is taken at a stall.
        self.thread = threading.get_ident()
        #: What each probe keeps for the length of a session, under its own class.
        self._states: dict[type, Any] = {}
        self._setup: dict[str, object] = {}
        self._reported: int | None = None
        self.profiler = Profiler(self.journal, stem, self.token, every_op=settings.detail == "full")
        self.fetches, self.device_queue = Fetches(), DeviceQueue()
        self.completions = Completions(self.journal, self.device_queue, self.fetches)
        self.timeouts, self.other_libraries = Timeouts(self.journal), OtherLibraries(self.journal)
        self.stack_file = StackFile(f"{stem}.stacks", self.token)
        self.tracer: Tracer | None = None
        #: What probes do when the rank ends well.
        self.last_checks: list[Callable[[], None]] = []
        self._patches = Patches()
        self.watchdog = Watchdog(
            self.journal, settings, self.profiler, self.completions, self.timeouts, self.stack_file, self._look_around
        )

    def begin(self, probes: Sequence[Probe]) -> None:
        self.journal.make_current()
        backlog.share(self.journal, self._path, self.settings.keeper, self._patches)
        if self.place is not None:
            self.join(self.place, "")
        self.describe(
            script=os.path.basename(sys.argv[0]) if sys.argv else "",
            torch=str(torch.__version__),
            python=platform.python_version(),
            environment=privacy.allowed_environment(),
            stall_after=self.settings.stall_after,
            scoped=not self.settings.launch,
        )
        for probe in probes:
            if probe.start is not None:
                probe.start(self, self._patches)

    def state(self, kind: type[T]) -> T:
        state: T | None = self._states.get(kind)
        return self._states.setdefault(kind, kind()) if state is None else state

    def join(self, place: tuple[int, int], rendezvous: str) -> None:
        self.place = self.profiler.place = place
        self.journal.note("joined", rank=place[0], world_size=place[1], rendezvous=rendezvous)

    def describe(self, **values: object) -> None:
        """Adds to what the journal says of this process's set-up."""
        if changed := {key: value for key, value in values.items() if self._setup.get(key) != value}:
            self._setup |= changed
            self.journal.note("setup", values=changed)

    def report_error(self, error: BaseException | None = None) -> None:
        """Records an uncaught exception. The interpreter leaves it in `sys.last_value`, and so does pytest."""
        if error is None and "pytest" not in sys.modules and not hasattr(sys, "ps1"):
            error = getattr(sys, "last_value", None)
        if error is None or issubclass(type(error), SystemExit) or id(error) == self._reported:
            return
        self._reported = id(error)
        self.journal.raised(errors.places_of(error), type(error).__name__, messages.redacted(self.journal, error))

    def _look_around(self) -> None:
        """Records what no hook sees."""
        self.other_libraries.look()
        self.report_error()

    def end(self, error: BaseException | None) -> None:
        try:
            self.watchdog.stop()
            self._write_ending(error)
        finally:
            try:
                self._patches.remove()
            finally:
                self.journal.close()

    def _write_ending(self, error: BaseException | None) -> None:
        self.timeouts.check()
        self.other_libraries.look()
        self.report_error(error)
        failed = self.tracer is not None and self.tracer.exit_failed
        if error is not None and issubclass(type(error), SystemExit):
            failed = errors.is_failing_exit(error)
        # After a failure the GPU may be stuck, and must be given nothing more.
        is_healthy = not failed and self._reported is None
        for check in self.last_checks if is_healthy else ():
            check()
        with unseen():
            self.fetches.collect_at_exit() if is_healthy else self.fetches.collect()
        self.journal.note("exited", failed=failed)
        if self._reported is not None:
            self.completions.save()
        self.journal.flush()

    def disown(self) -> None:
        """In a forked child, to which the journal is already closed."""
        self.journal.disown()
        self._patches.remove()
