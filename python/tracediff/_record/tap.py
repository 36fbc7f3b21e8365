"""Sees every collective before it can block, those that DDP and compiled code issue from C++ too.

It registers a kernel for each `c10d::` op at the dispatcher's BackendSelect key. Other ops pay nothing.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup, ReduceOp

from tracediff import _core
from tracediff._record import context, cuda, groups, guard, privacy
from tracediff._record.session import Session

Tensors = list[tuple[str, Any]]
_KEYS = torch._C.DispatchKey
_AFTER_TAP = torch._C._dispatch_keyset_full_after(_KEYS.BackendSelect)
_REDUCE_OPS = {int(value): name for name, value in ReduceOp.RedOpType.__members__.items()}

#: The kernels stay registered for as long as this lives.
_library: Any = None


class Call(NamedTuple):
    op: str
    backend: str
    device: str
    inputs: Tensors
    outputs: Tensors
    reduce_op: str
    root: int | None
    tag: int
    #: Rows sent to and expected from each member, and the size of the group.
    splits: tuple[list[int], list[int], int] | None


class _Layout:
    """Where one op's schema keeps each argument."""

    def __init__(self, name: str, parameters: list[str]) -> None:
        def find(*names: str) -> int | None:
            return next((index for index, parameter in enumerate(parameters) if parameter in names), None)

        self.name = name
        self.group = parameters.index("process_group")
        self.outputs = find("output", "outputs", "output_tensor", "output_tensors", "output_lists")
        self.inputs = find("input", "inputs", "input_tensor", "input_tensors", "input_list", "tensors", "tensor")
        self.reduce_op, self.root, self.tag = find("reduce_op"), find("root_rank", "dst", "src"), find("tag")
        self.send_splits, self.recv_splits = find("input_split_sizes"), find("output_split_sizes")
        self.is_barrier, self.is_transfer = "barrier" in name, name.startswith(("send", "recv"))


def install() -> None:
    global _library
    _library = torch.library.Library("c10d", "IMPL")
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and "." not in name:
            op = getattr(torch.ops.c10d, name).default
            parameters = [argument.name for argument in op._schema.arguments]
            if "process_group" in parameters:
                _library.impl(name, _kernel(op, _Layout(name, parameters)), "BackendSelect", with_keyset=True)


def _kernel(op: Any, layout: _Layout) -> Callable[..., Any]:
    redispatch = op._handle.redispatch_boxed

    @guard.never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Fake and meta tensors pass through while a compiler traces, and nothing is sent.
        group = None if keys.has(_KEYS.Meta) else guard.recording(_record, layout, args)
        try:
            return redispatch(keys & _AFTER_TAP, *args, **kwargs)
        except Exception as error:
            if group is not None:
                guard.recording(_record_failure, group, error)
            raise

    return kernel


def _flatten(value: Any) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        return [value]
    return (
        [tensor for inner in value for tensor in inner]
        if value and isinstance(value[0], (list, tuple))
        else list(value)
    )


def _record(session: Session, layout: _Layout, args: tuple[Any, ...]) -> int | None:
    # Reading a shape must not reach the `__torch_function__` of a subclass or a mode.
    with torch._C.DisableTorchFunction():
        inputs, outputs = (
            _flatten(args[index]) if index is not None else [] for index in (layout.inputs, layout.outputs)
        )
        if not inputs and not outputs:
            return None
        device = (inputs or outputs)[0].device
        process_group = ProcessGroup.unbox(args[layout.group])
        backend, issued = _backend(process_group, device)
        group = groups.lookup(session, process_group, issued or 0)
        if group is None:
            return None
        group = groups.for_device(session, group, device.type, issued or 0)
        if device.type not in group.backends:
            _first_use(session, group, backend, device)
        # A barrier's tensor is a dummy, which need not be on the GPU that the rank uses.
        if not group.gpu_is_known and not layout.is_barrier:
            group.gpu_is_known = True
            cuda.describe_gpu(session, device)
        splits = None
        if layout.send_splits is not None and layout.recv_splits is not None:
            splits = (args[layout.send_splits], args[layout.recv_splits], len(group.key[1]))
        elif layout.name == "alltoall_":
            splits = ([tensor.numel() for tensor in inputs], [tensor.numel() for tensor in outputs], len(group.key[1]))
        name = group.backends[device.type]
        call = Call(
            layout.name,
            name,
            device.type,
            [] if layout.is_barrier else [(str(tensor.dtype), tensor.shape) for tensor in inputs],
            [(str(tensor.dtype), tensor.shape) for tensor in outputs],
            "" if layout.reduce_op is None else _reduce_op(args[layout.reduce_op]),
            None if layout.root is None or args[layout.root] < 0 else args[layout.root],
            # Only gloo matches by tag.
            args[layout.tag] if layout.tag is not None and name == "gloo" else 0,
            splits,
        )
        backend_seq = None if issued is None or layout.is_transfer else issued + 1
        session.journal.call(group.id, call, context.describe(session, call.op, call.inputs), backend_seq)
    return group.id


def _backend(process_group: Any, device: Any) -> tuple[Any, int | None]:
    """The backend for a device, and how many collectives it has counted. Holding on to it would keep it alive."""
    backend = None
    with contextlib.suppress(RuntimeError, AttributeError):
        backend = process_group._get_backend(device)
        return backend, backend._get_sequence_number_for_group() % (1 << 31)
    return backend, None


def _first_use(session: Session, group: groups.Group, backend: Any, device: Any) -> None:
    name = ""
    with contextlib.suppress(RuntimeError, AttributeError):
        name = backend.name().lower()
    group.backends[device.type] = name
    groups.backends_in_use(session).add(name)


def _reduce_op(boxed: Any) -> str:
    """Before torch 2.9 a boxed reduce op does not tell."""
    return _REDUCE_OPS.get(boxed.op(), "") if boxed._has_method("op") else ""


def _record_failure(session: Session, group: int, error: Exception) -> None:
    if not _core.is_communication_error(type(error).__name__, str(error)):
        session.journal.reject(group, privacy.scrub(str(error)))
