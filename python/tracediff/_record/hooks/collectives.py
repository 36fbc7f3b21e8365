"""Sees every collective before it can block, those that DDP and compiled code issue from C++ too.

It registers a native kernel for each `c10d::` op at the dispatcher's BackendSelect key. Other ops pay nothing. The
kernel reads the call itself, and asks the functions here only what it has not been told before.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from tracediff import _core
from tracediff._record import context, errors, graphs, groups, guard, handling, lifecycle, privacy, torch_versions
from tracediff._record.session import Session
from tracediff._record.threads import Threads

#: The kernels stay registered for as long as this lives.
_library: Any = None


class Callbacks(NamedTuple):
    current_journal: Callable[[], object]
    open_captures: list[_core.Capture]
    route: Callable[..., groups.Route | None]
    describe: Callable[..., context.Context | None]
    failed: Callable[..., None]
    own_message: Callable[..., str | None]


def install() -> None:
    global _library
    shielded = [partial(lifecycle.recording, action) for action in (_route, _describe, _record_failure)]
    shielded.append(partial(guard.shielded, _own_message))
    callbacks = Callbacks(partial(getattr, guard, "journal"), graphs.open_captures, *shielded)
    readers = torch_versions.readers()
    _library = torch.library.Library("c10d", "IMPL")
    for op in torch_versions.dispatcher_ops("c10d"):
        if "process_group" in op.parameters:
            kernel = _core.Tap(op.name, op.parameters, op.redispatch, readers, callbacks)
            _library.impl(op.name, kernel, "BackendSelect", with_keyset=True)


def _route(session: Session, process_group: Any, device: Any, is_barrier: bool) -> groups.Route | None:
    if (group := groups.lookup(session, process_group, device)) is None:
        return None
    # A barrier's tensor is a dummy, which need not be on the GPU that the rank uses.
    if not is_barrier:
        groups.note_device(session, group, device)
    return groups.route(session, group, process_group, device)


def _describe(session: Session, op: str, dtype: str, device_type: str) -> context.Context:
    with torch_versions.without_torch_function():
        described = context.describe(session, op, dtype)
    if device_type != "cpu" and (capture := graphs.current_capture()) is not None:
        described.capture = capture
        return described
    threads = session.state(Threads)
    running = threads.current_pass()
    threads.this.communicates |= running is None
    if running is not None and running.thread != threading.get_ident():
        described.outer_stack = running.stack
    handling.note(session.journal, sys.exc_info()[1])
    return described


def _record_failure(session: Session, group_id: int, error: Exception) -> None:
    # A signal handler raises only once the backend has the call.
    if errors.is_interruption(error):
        return
    message = errors.message_of(error)
    if not _core.is_communication_error(type(error).__name__, message):
        session.journal.reject(group_id, privacy.scrub(message))


def _own_message(error: BaseException) -> str | None:
    """None for an exception of the job's that came up through the kernel."""
    return None if errors.belongs_to_job(error) else f"{type(error).__name__}: {errors.message_of(error)}"
