"""Works out what a collective is for: a DDP bucket, an FSDP unit, or one key of a loop."""

import sys
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from tracediff._record import loop_keys, models
from tracediff._record.frames import read_local
from tracediff._record.session import Session
from tracediff._record.training import Training

#: How many frames may lie between a collective and the wrapper that it belongs to.
_REACH = 12
#: The functions that communicate for one unit, with the name under which each holds that unit.
_FSDP_FUNCTIONS = {"unshard": "self", "post_backward": "self", "_post_backward_hook": "handle"}


class Context(NamedTuple):
    purpose: str = ""
    module: str = ""
    autograd_node: str = ""
    #: The loop's code and line, its variable, and that variable's value.
    key: tuple[CodeType, int, str, str] | None = None


def describe(session: Session, op: str, inputs: list[tuple[str, Any]]) -> Context:
    node = torch._C._current_autograd_node()
    node_name = "" if node is None else type(node).__name__
    callers = _callers()
    for frame in callers:
        if frame.f_code.co_name in _FSDP_FUNCTIONS and "fsdp" in frame.f_code.co_filename:
            unit = models.fsdp_unit(read_local(frame, _FSDP_FUNCTIONS[frame.f_code.co_name]))
            if unit is not None:
                return Context(f"FSDP unit {unit or '(root)'}", unit, node_name)
    if node is None:
        tracing = session.settings.detail != "collectives" and not op.startswith(("send", "recv"))
        return Context(key=loop_keys.current(session) if tracing else None)
    if node_name != "AccumulateGrad":
        return Context(autograd_node=node_name)
    parameter = models.describe(node.variable)
    purpose = ""
    if parameter.replicas is not None and op == "allreduce_" and _is_ddp_itself(callers):
        part = "map of used parameters" if inputs[0][0] == "torch.int32" else None
        part = part or f"gradient bucket {session.state(Training).next_bucket(parameter.replicas)}"
        purpose = f"DDP {part}{parameter.replicas.suffix}"
    return Context(purpose, parameter.name.rpartition(".")[0], node_name)


def _callers() -> list[FrameType]:
    frame: FrameType | None = sys._getframe()
    callers: list[FrameType] = []
    while frame is not None and len(callers) < _REACH:
        if not frame.f_globals.get("__name__", "").startswith("tracediff."):
            callers.append(frame)
        frame = frame.f_back
    return callers


def _is_ddp_itself(callers: list[FrameType]) -> bool:
    """A user's gradient hook runs under the same node, but has frames of its own."""
    from_engine = not callers or callers[0].f_code.co_name == "_engine_run_backward"
    return from_engine or any(frame.f_code.co_filename.endswith("default_hooks.py") for frame in callers[:5])
