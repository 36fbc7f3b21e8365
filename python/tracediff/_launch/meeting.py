"""How the nodes of one job find each other, and choose one of them to judge it.

They share nothing but a folder, which may be on NFS. So no lock is taken, no clock is compared with another's, and
each file has one writer, who replaces it whole. A node that is no judge reads two names, however many nodes there are.
"""

import contextlib
import dataclasses
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from tracediff._launch.messages import Heartbeat, Verdict
from tracediff._record.facts import new_token

#: A node or a judge that has written nothing for this long is taken to be gone.
SILENCE_SECONDS = 12.0
#: The core passes over folders of this name.
FOLDER_NAME = ".tracediff-nodes"


class Meeting(Protocol):
    @property
    def is_judge(self) -> bool: ...

    @property
    def is_current(self) -> bool:
        """Whether the verdict is known to be of this job, and not left over from an earlier one."""

    #: Written by this node if it is the judge, and else the last that it read.
    verdict: Verdict
    #: The launch of the judge that this node took over from for its silence.
    silent_judge: str

    def exchange(self) -> None:
        """Writes what this node has to say, and reads the verdict."""

    def members(self) -> list[Heartbeat]: ...


class Alone:
    """For a job that has one `tracediff run`."""

    is_judge = is_current = True
    silent_judge = ""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat, self.verdict = heartbeat, Verdict(job="")

    def exchange(self) -> None:
        self._heartbeat.beat += 1

    def members(self) -> list[Heartbeat]:
        return [self._heartbeat]


def replace_json(path: Path, data: object, mode: int = 0o600) -> None:
    """A reader sees the old file or the new one, and never a part. A verdict may quote private source."""
    draft = path.with_name(f".{path.name}.{new_token()}")
    try:
        draft.touch(mode)
        draft.write_text(json.dumps(data) + "\n", encoding="utf-8")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


class SharedFolder:
    """Judges serve in turn. The n-th is the node that made `verdict-n.json`, which only one can."""

    def __init__(self, folder: Path, heartbeat: Heartbeat, clock: Callable[[], float] = time.monotonic) -> None:
        self._folder, self._heartbeat, self._clock = folder, heartbeat, clock
        self._lock = threading.Lock()
        self.is_judge, self.verdict = False, Verdict(job="", is_final=True)
        #: The shared disk's clock less this host's, in nanoseconds.
        self.clock_offset = 0
        self.bytes_read = self._beats = 0
        self._written: dict[Path, dict[str, Any]] = {}
        self._heard_at = clock()
        self.is_current, self.silent_judge = False, ""
        folder.mkdir(parents=True, exist_ok=True)
        numbers = (path.stem.removeprefix("verdict-") for path in folder.glob("verdict-*.json"))
        self._term = max((int(number) for number in numbers if number.isdecimal()), default=0)

    def _verdict_file(self, term: int) -> Path:
        return self._folder / f"verdict-{term}.json"

    def _read(self, path: Path) -> Any:
        data = path.read_bytes()
        self.bytes_read += len(data)
        return json.loads(data)

    def exchange(self) -> None:
        """A disk that fails for a while must not end the watch."""
        with self._lock, contextlib.suppress(OSError):
            while self._verdict_file(self._term + 1).exists():
                self._term, self.is_judge, self._heard_at = self._term + 1, False, self._clock()
            if not self.is_judge:
                self._follow()
            self._written.clear()
            if self.is_judge:
                self._write(self._verdict_file(self._term), self.verdict)
            if self.verdict.job:
                self._beat()

    def show_life(self) -> None:
        """From another thread. It says again what was last said, since the rest may be half changed."""
        with self._lock, contextlib.suppress(OSError):
            for path, data in self._written.items():
                data["beat"] = self._beats = self._beats + 1
                replace_json(path, data)

    def _write(self, path: Path, message: Heartbeat | Verdict) -> None:
        message.beat = self._beats = self._beats + 1
        self._written[path] = dataclasses.asdict(message)
        replace_json(path, self._written[path])

    def _follow(self) -> None:
        is_vacant = self._term == 0
        # A judge's file is empty for a moment after it is made.
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            latest = Verdict.from_json(self._read(self._verdict_file(self._term)))
            is_known = latest.job == self.verdict.job
            is_left_over = latest.is_final and not is_known
            if not is_left_over:
                if (latest.job, latest.beat) != (self.verdict.job, self.verdict.beat):
                    self._heard_at, self.is_current = self._clock(), is_known
                self.verdict = latest
            is_vacant = is_left_over or latest.has_resigned
        is_silent = self._clock() - self._heard_at > SILENCE_SECONDS and not (self.is_current and self.verdict.is_final)
        if is_vacant or is_silent:
            self.silent_judge = "" if is_vacant else self.verdict.judge
            self._take_over()

    def _take_over(self) -> None:
        with contextlib.suppress(FileExistsError):
            self._verdict_file(self._term + 1).touch(exist_ok=False)
            self._term, self.is_judge = self._term + 1, True
            self.verdict = self.verdict if self.is_current else Verdict(job=new_token())
            self.verdict.judge, self.verdict.has_resigned, self.is_current = self._heartbeat.launch, False, True

    def _beat(self) -> None:
        path = self._folder / self.verdict.job / f"{self._heartbeat.launch}.json"
        path.parent.mkdir(exist_ok=True)
        self._write(path, self._heartbeat)
        self.clock_offset = path.stat().st_mtime_ns - time.time_ns()

    def members(self) -> list[Heartbeat]:
        """A listing may lack the newest nodes. Their ranks are then missing, and no one is killed for that."""
        found = {}
        for path in (self._folder / self.verdict.job).glob("[!.]*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError):
                found[path.stem] = Heartbeat(**self._read(path) | {"launch": path.stem})
        return list((found | {self._heartbeat.launch: self._heartbeat}).values())
