"""Decides whether and when a process is a rank to record, and sees its recording to the end."""

import multiprocessing.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tracediff._record import errors, guard, worker_stacks
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.settings import PARENT_VARIABLE, Settings

_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))

#: The session of this process, if it is recording.
current: Session | None = None
_settings: Settings | None = None
_probes: Sequence[Probe] = ()
_patches = Patches()
_is_helper = False
_missing_hooks: list[str] = []


@guard.never_compiled
def recording(action: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `action(session, *arguments)`, shielded, if this process is recording."""
    session = current
    return guard.shielded(action, session, *arguments) if session is not None and session.journal.is_open else None


def with_session(action: Callable[..., Any], *arguments: Any) -> Any:
    """The same, for a caller that is already shielded."""
    session = current
    return action(session, *arguments) if session is not None and session.journal.is_open else None


def is_armed() -> bool:
    return _settings is not None


def arm(settings: Settings, probes: Sequence[Probe], patches: Patches, *, at_once: bool) -> None:
    """Recording starts now in a launcher's rank, else when the process first acts as one."""
    global _settings, _probes, _patches, _is_helper
    _settings, _probes, _patches = settings, probes, patches
    parent, _, parents_place = os.environ.get(PARENT_VARIABLE, "").partition(" ")
    is_like_parent = bool(parent) and parents_place == _launched_as()
    _is_helper = not at_once and (is_like_parent or "--multiprocessing-fork" in sys.orig_argv)
    place = announced_place()
    if at_once or (place is not None and not _is_helper):
        _start(place)


def _launched_as() -> str:
    """A launcher changes these for the ranks that it starts, and a rank leaves them alone for its helpers."""
    return repr([os.environ.get(name) for name in ("LOCAL_RANK", "TORCHELASTIC_RUN_ID")])


def disarm(error: BaseException | None) -> None:
    global _settings
    _settings = None
    try:
        finish(error)
    finally:
        os.environ.pop(PARENT_VARIABLE, None)
        _missing_hooks.clear()
        guard.shielded(_patches.remove)


def note_missing_hook(name: str) -> None:
    _missing_hooks.append(name)
    recording(_describe_missing_hooks)


def _describe_missing_hooks(session: Session) -> None:
    session.describe(missing_hooks=list(_missing_hooks))


def announced_place() -> tuple[int, int] | None:
    """The rank and world size of this process, as torch or else a launcher gives them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit():
            return int(rank), int(size)
    return None


def _start(place: tuple[int, int] | None) -> None:
    global _settings, current
    if _settings is None:
        return
    try:
        current = Session(_settings, place)
    except (OSError, ValueError) as error:
        if errors.belongs_to_job(error):
            raise
        errors.warn_not_recorded(error)
        _settings = None
        return
    guard.journal = current.journal
    parent = _parent_pid()
    os.environ[PARENT_VARIABLE] = f"{os.getpid()} {_launched_as()}"
    # multiprocessing ends a forked child without running atexit.
    if multiprocessing.parent_process() is not None:
        _patches.on_removal(multiprocessing.util.Finalize(None, finish, exitpriority=-100).cancel)
    recording(Session.begin, _probes)
    recording(_describe_missing_hooks)
    if parent not in (None, os.getpid()):
        recording(lambda session: session.describe(started_by=parent))


def _parent_pid() -> int | None:
    pid = os.environ.get(PARENT_VARIABLE, "").partition(" ")[0]
    return int(pid) if pid.isdigit() else None


def for_training() -> Session | None:
    """The session, started now if this is a lone process that has begun to train."""
    if current is None and not _is_helper and torch.utils.data.get_worker_info() is None:
        _start(None)
    return active()


def for_joining(place: tuple[int, int] | None) -> Session | None:
    """The session for a process that is about to join a job. One journal never holds two ranks."""
    if current is not None and place is not None and current.has_joined and current.place != place:
        finish()
    if current is None:
        _start(place)
    return active()


def active() -> Session | None:
    session = current
    return session if session is not None and session.journal.is_open else None


def finish(error: BaseException | None = None) -> None:
    global current
    if current is not None:
        try:
            guard.shielded(current.end, error)
        finally:
            current = guard.journal = None


def watch_worker() -> None:
    """In a DataLoader's worker."""
    if _settings is not None and current is None and (rank_pid := _parent_pid()) is not None:
        worker_stacks.watch(_settings.folder, rank_pid)


def leave_to_parent() -> None:
    """In a forked child."""
    global _is_helper, current
    session, _is_helper = current, True
    current = guard.journal = None
    if session is not None:
        guard.shielded(session.disown)
