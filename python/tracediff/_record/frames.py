"""Reads a variable of a running function, leaving no trace."""

import inspect
import sys
from types import FrameType
from typing import Any

_SEES_ITS_LOCALS = {"locals", "vars", "exec", "eval"}


def read_local(frame: FrameType, name: str) -> Any:
    """None if it has no value, or cannot be read safely."""
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return frame.f_locals.get(name)
    # Here `f_locals` is a copy that the frame keeps, which would hold its tensors alive. It is also the very dict
    # that `locals()` returns, and that a debugger writes back.
    if frame.f_trace is not None or not _SEES_ITS_LOCALS.isdisjoint(code.co_names):
        return None
    copy = frame.f_locals
    value = copy.get(name)
    copy.clear()
    return value
