"""Sees the collectives of symmetric memory, which are ops of their own and reach no process group's backend."""

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tracediff import _core
from tracediff._record import errors, graphs, guard, lifecycle, objects, torch_versions, wrapping
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session
from tracediff._record.torch_versions import DispatcherOp

_NAMESPACE = "symm_mem"


class _InThread(threading.local):
    #: A fused op may be made of others.
    is_in_op = False


class _GroupIds(dict[str, int]):
    """These ops pair with each other, and not with the group's other calls, so they count as a group of their own."""


_thread = _InThread()


def _install(patches: Patches) -> None:
    library, tapped = torch.library.Library(_NAMESPACE, "IMPL"), set[str]()
    patches.on_removal(lambda: torch_versions.destroy_library(library))
    _tap_new_ops(library, tapped)
    patches.when_imported(torch_versions.SYMMETRIC_MEMORY, lambda module: _tap_ops_of_module(module, library, tapped))
    wrapping.wrap(patches, torch_versions.SYMMETRIC_RENDEZVOUS, lambda *_: lifecycle.with_session(_note_handle))


def _note_handle(session: Session) -> None:
    session.other_libraries.note("symmetric memory")


def _tap_ops_of_module(module: ModuleType, library: Any, tapped: set[str]) -> None:
    with errors.ignoring(Exception):
        return _tap_new_ops(library, tapped)
    lifecycle.note_missing_hook(module.__name__)


def _tap_new_ops(library: Any, tapped: set[str]) -> None:
    for op in torch_versions.dispatcher_ops(_NAMESPACE):
        if "group_name" in op.parameters and _core.is_collective(op.name) and op.name not in tapped:
            tapped.add(op.name)
            library.impl(op.name, _kernel(op), "BackendSelect", with_keyset=True)


def _kernel(op: DispatcherOp) -> Callable[..., Any]:
    group_index = op.parameters.index("group_name")

    @guard.never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        was_in_op = _thread.is_in_op
        if not was_in_op and not keys.has(torch_versions.META_KEY):
            lifecycle.recording(_record, op.name, args[group_index], args[0])
        _thread.is_in_op = True
        try:
            return op.redispatch(keys & torch_versions.KEYS_AFTER_BACKEND_SELECT, *args, **kwargs)
        finally:
            _thread.is_in_op = was_in_op

    return kernel


def _record(session: Session, op: str, group_name: str, tensor: object) -> None:
    ids = session.state(_GroupIds)
    if group_name not in ids:
        if (group := torch_versions.registered_group(group_name)) is None:
            return
        ids[group_name] = session.journal.group(f"{group_name}/{_NAMESPACE}", "", _NAMESPACE, 0, list(group.ranks), 0)
    device, inputs = "", []
    if objects.is_a(tensor, torch.Tensor):
        with torch_versions.without_torch_function():
            device = torch_versions.device_of(tensor).type
            # The first tensor of any other op may be the operand of a product, or a buffer of any size.
            if "all_reduce" in op:
                inputs = [(str(torch_versions.dtype_of(tensor)), list(torch_versions.shape_of(tensor)))]
    session.journal.call(ids[group_name], op, (_NAMESPACE, device), inputs, graphs.current_capture())


PROBE = Probe(
    "symmetric memory",
    install=_install,
    changes="Registers a kernel for each collective among the `symm_mem::` ops, and wraps `rendezvous`.",
    noticeable="A traceback through it has one more frame.",
)
