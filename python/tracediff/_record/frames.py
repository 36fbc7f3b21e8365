"""Reads a variable of a running function, leaving no trace."""

from types import FrameType

#: `inspect.CO_OPTIMIZED`. Every process of a job loads this module, and `inspect` is slow to import.
_IS_FUNCTION = 0x1


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _IS_FUNCTION)


def read_local(frame: FrameType, name: str) -> object:
    """None if it has no value, or cannot be read safely."""
    from tracediff._core import read_variable

    if is_function(frame):
        return read_variable(frame, name)
    # The namespace of a class body or of `exec` can be a mapping of the user's.
    return frame.f_globals.get(name) if frame.f_code.co_name == "<module>" and type(frame.f_globals) is dict else None
