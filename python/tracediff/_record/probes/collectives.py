"""Sees every collective before it can block, those that DDP and compiled code issue from C++ too.

Each `c10d::` op gets a kernel at the dispatcher's BackendSelect key, so other ops pay nothing. The tap reads a call
through Python's objects, and asks the functions here what it has not been told before. Where it can, the native kernel
stands in front of it, and records the calls that repeat.
"""

import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from tracediff import _core
from tracediff._record import (
    context,
    errors,
    graphs,
    groups,
    guard,
    handling,
    lifecycle,
    messages,
    native_kernel,
    torch_versions,
)
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.threads import Threads

_still_in_use: list[Any] = []


class Callbacks(NamedTuple):
    current_journal: Callable[[], object]
    route: Callable[..., groups.Route | None]
    describe: Callable[..., context.Context | None]
    failed: Callable[..., None]
    own_message: Callable[..., str | None]


def _install(patches: Patches) -> None:
    if _still_in_use:
        return
    shielded = [partial(lifecycle.recording, action) for action in (_route, _describe, _record_failure)]
    shielded.append(partial(guard.shielded, _own_message))
    callbacks = Callbacks(partial(getattr, guard, "journal"), *shielded)
    readers = torch_versions.readers()
    ops = [op for op in torch_versions.dispatcher_ops("c10d") if "process_group" in op.parameters]
    native_kernel.is_in_use = native_kernel.works()
    libraries = [torch.library.Library("c10d", "IMPL")]
    patches.on_removal(partial(_remove, libraries))
    key = torch_versions.PYTHON_KERNEL_KEY if native_kernel.is_in_use else "BackendSelect"
    for op in ops:
        tap = _core.Tap(op.name, op.parameters, op.redispatch, readers, callbacks)
        libraries[0].impl(op.name, tap, key, with_keyset=True)
    if native_kernel.is_in_use:
        libraries.append(native_kernel.register("c10d", ops))


def _remove(libraries: list[Any]) -> None:
    """A kernel in which another thread is blocked must not be freed. It stays, and passes its calls on."""
    if _core.is_in_python_kernel():
        _still_in_use.extend(libraries)
        return
    for library in reversed(libraries):
        torch_versions.destroy_library(library)


def _route(session: Session, process_group: Any, device: Any, is_barrier: bool) -> groups.Route | None:
    if (group := groups.lookup(session, process_group, device)) is None:
        return None
    # A barrier's tensor is a dummy, which need not be on the GPU that the rank uses.
    if not is_barrier:
        groups.note_device(session, group, device)
    return groups.route(session, group, process_group, device)


def _describe(session: Session, op: str, dtype: str, device_type: str, first_tensor: Any) -> context.Context:
    with torch_versions.without_torch_function():
        described = context.describe(session, op, dtype, first_tensor)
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
    if not _core.is_communication_error(type(error).__name__, errors.message_of(error)):
        session.journal.reject(group_id, messages.redacted(session.journal, error))


def _own_message(error: BaseException) -> str | None:
    """None for an exception of the job's that came up through the kernel."""
    return None if errors.belongs_to_job(error) else f"{type(error).__name__}: {errors.message_of(error)}"


PROBE = Probe(
    "collectives",
    install=_install,
    changes="Registers a kernel for each `c10d::` op in torch's dispatcher. To test the native one, it first "
    "makes a copy of the process, which ends at once.",
    noticeable="A second kernel at the same key, from another tool, gets a warning from torch.",
    versions="The native kernel needs Linux on x86-64, and torch 2.11 or 2.16",
    is_essential=True,
)
