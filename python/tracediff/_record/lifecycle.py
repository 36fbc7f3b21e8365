"""Decides whether and when a process is a rank to record, and sees its recording to the end."""

import atexit
import multiprocessing.util
import os
import sys

import torch

from tracediff._record import boot, gloo, guard
from tracediff._record.session import Session
from tracediff._record.settings import Settings

#: Set by a recording process, so that helpers which inherit its RANK do not take themselves for it.
_PARENT_VARIABLE = "TRACEDIFF_PARENT"
_RANK_VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE"))

_settings: Settings | None = None
_hooked = False
_is_helper = False


def is_armed() -> bool:
    return _settings is not None


def arm(settings: Settings, *, at_once: bool = False) -> None:
    """Hooks into torch. Recording starts now in a launcher's rank, else when the process first acts as one."""
    global _settings, _hooked, _is_helper
    if not _hooked:
        from tracediff._record import hooks

        hooks.install()
        atexit.register(guard.shielded, gloo.let_workers_finish)
        atexit.register(finish)
        os.register_at_fork(after_in_child=_leave_to_parent)
        _hooked = True
    _settings = settings
    _is_helper = not at_once and (_PARENT_VARIABLE in os.environ or "--multiprocessing-fork" in sys.orig_argv)
    place = announced_place()
    if at_once or (place is not None and not _is_helper):
        start(place)


def disarm(error: BaseException | None) -> None:
    global _settings
    _settings = None
    finish(error)
    os.environ.pop(_PARENT_VARIABLE, None)


def announced_place() -> tuple[int, int] | None:
    """The rank and world size of this process, as torch or else a launcher gives them."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit():
            return int(rank), int(size)
    return None


def start(place: tuple[int, int] | None) -> Session | None:
    global _settings
    if _settings is None:
        return None
    try:
        guard.current = Session(_settings, place)
    except (OSError, ValueError) as error:
        boot.warn_not_recorded(error)
        _settings = None
        return None
    os.environ[_PARENT_VARIABLE] = str(os.getpid())
    # multiprocessing ends a forked child without running atexit.
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, finish, exitpriority=-100)
    guard.recording(Session.begin)
    return guard.current


def for_training() -> Session | None:
    """The session, started now if this is a lone process that has begun to train."""
    if guard.current is None and not _is_helper and torch.utils.data.get_worker_info() is None:
        start(None)
    return active()


def for_joining(place: tuple[int, int] | None) -> Session | None:
    """The session for a process that is about to join a job. One journal never holds two ranks."""
    session = guard.current
    if session is not None and place is not None and session.has_joined and session.place != place:
        finish()
    if guard.current is None:
        start(place)
    return active()


def active() -> Session | None:
    session = guard.current
    return session if session is not None and session.journal.is_open else None


def finish(error: BaseException | None = None) -> None:
    if guard.current is not None:
        guard.shielded(guard.current.end, error)
        guard.current = None


def _leave_to_parent() -> None:
    global _is_helper
    _is_helper = True
    session = guard.current
    guard.current = None
    if session is not None:
        session.disown()
