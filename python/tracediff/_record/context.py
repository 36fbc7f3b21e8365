"""Works out what a collective is for: a DDP bucket, an FSDP unit, or one key of a loop."""

import sys
import weakref
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from tracediff._core import Capture, Stack
from tracediff._record import loop_keys, models, torch_versions
from tracediff._record.frames import read_local
from tracediff._record.numbers import finite
from tracediff._record.session import Session

#: How many frames may lie between a collective and the wrapper that it belongs to.
_REACH = 12


@dataclass
class Context:
    module: str = ""
    autograd_node: str = ""
    #: The address of a DDP model, and its number on its group.
    bucket_of: tuple[int, int] | None = None
    #: The number of the DDP model whose map of used parameters this is.
    used_parameters_of: int | None = None
    fsdp_unit: str | None = None
    #: The loop's code and line, its variable, and that variable's value.
    key: tuple[CodeType, int, str, str] | None = None
    #: The next call from the same stack may have another context.
    varies: bool = True
    #: It has the same one if this variable of this function has the same value.
    decided_by: tuple[CodeType, str] | None = None
    #: Where backward was called, for a collective from one of the engine's own threads.
    outer_stack: Stack | None = None
    #: The CUDA graph that the call goes into.
    capture: Capture | None = None


class _WatchedUnits(dict[int, "weakref.ref[Any]"]):
    """The native kernel knows an FSDP unit by its address, which another may get once it is freed."""


def describe(session: Session, op: str, dtype: str, first_tensor: Any) -> Context:
    node = torch_versions.current_autograd_node()
    node_name = "" if node is None else type(node).__name__
    callers = _callers()
    holders = [(frame, name) for frame in callers if (name := torch_versions.fsdp_unit_variable(frame.f_code))]
    for frame, variable in holders:
        if (name := models.fsdp_unit_name(unit := read_local(frame, variable))) is not None:
            _watch(session, unit)
            return Context(name, node_name, fsdp_unit=name or "(root)", decided_by=(frame.f_code, variable))
    if node is None and session.settings.detail != "collectives" and not op.startswith(("send", "recv")):
        key, varies, decided_by = loop_keys.current(session)
        return Context(key=key, varies=varies or bool(holders), decided_by=None if holders else decided_by)
    if node_name != "AccumulateGrad":
        return Context(autograd_node=node_name, varies=bool(holders))
    parameter = models.describe(node.variable)
    context = Context(parameter.name.rpartition(".")[0], node_name)
    if parameter.replicas is not None and op == "allreduce_" and _is_ddp_itself(callers):
        if dtype == "int32":
            context.used_parameters_of = parameter.replicas.number
        else:
            context.bucket_of = id(parameter.replicas), parameter.replicas.number
            finite.check_bucket(session, parameter.name, first_tensor)
    return context


def _watch(session: Session, unit: object) -> None:
    watched, journal = session.state(_WatchedUnits), session.journal
    if id(unit) not in watched or watched[id(unit)]() is not unit:
        watched[id(unit)] = weakref.ref(unit, journal.forget_calls)


def _callers() -> list[FrameType]:
    frame: FrameType | None = sys._getframe()
    callers: list[FrameType] = []
    while frame is not None and len(callers) < _REACH:
        module = dict.get(frame.f_globals, "__name__")
        if not (type(module) is str and module.startswith("tracediff.")):
            callers.append(frame)
        frame = frame.f_back
    return callers


def _is_ddp_itself(callers: list[FrameType]) -> bool:
    """A user's gradient hook runs under the same node, but has frames of its own."""
    from_engine = not callers or callers[0].f_code.co_name == torch_versions.ENGINE_FUNCTION
    return from_engine or any(frame.f_code.co_filename.endswith("default_hooks.py") for frame in callers[:5])
