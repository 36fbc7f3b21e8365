"""Tells the recorder's own exceptions from the job's, and reads an exception without running its code."""

from __future__ import annotations

import os
import sys
from types import CodeType, FrameType, TracebackType, WrapperDescriptorType

from tracediff._record import frames

_PLAIN_TYPES = (str, int, float, bool, bytes, type(None))
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def belongs_to_job(error: BaseException) -> bool:
    """Whether an exception that came out of the recorder was only passing through it.

    A signal handler, a debugger or another thread can raise wherever the job happens to be. In doubt the exception is
    the job's, since losing one changes what the job does.
    """
    return is_interruption(error) or any(_is_foreign(frame.f_code.co_filename) for frame in _others_frames(error))


def is_interruption(error: BaseException) -> bool:
    """Whether an exception shows that it did not come from the code that was running."""
    if not issubclass(type(error), Exception):
        return type(error).__name__ != "PanicException"
    # Another thread can only inject a class, which Python then calls without arguments.
    if not _arguments(error) and type(error) not in (MemoryError, StopIteration) and not was_raised_by_statement(error):
        return True
    return any(map(_is_handler, _others_frames(error)))


def was_raised_by_statement(error: BaseException) -> bool:
    """By `raise` or `assert`, and not by native code or from another thread."""
    import opcode

    entries = _entries(error)
    return bool(entries) and entries[-1].tb_frame.f_code.co_code[entries[-1].tb_lasti] == opcode.opmap["RAISE_VARARGS"]


def _others_frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in _traceback(error) if not frame.f_code.co_filename.startswith(_PACKAGE)]


def _is_foreign(file: str) -> bool:
    """The recorder calls nothing but torch and the standard library."""
    torch_folder = os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _PACKAGE) + os.sep
    is_standard = file.startswith(("<", _STANDARD_LIBRARY)) and "-packages" not in file
    return not is_standard and not file.startswith(torch_folder)


def _is_handler(frame: FrameType) -> bool:
    """A signal handler or a trace function is given the frame that it interrupted."""
    values = [frames.read_local(frame, name) for name in frame.f_code.co_varnames]
    values += [item for value in values if type(value) is tuple for item in value]
    return any(type(value) is FrameType for value in values)


class ignoring:
    """Like `contextlib.suppress`, but the job's own exceptions pass."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> bool:
        return kind is not None and error is not None and issubclass(kind, self._kinds) and not belongs_to_job(error)


def message_of(error: BaseException) -> str:
    """`str(error)` where that runs no Python code; otherwise its arguments that are strings."""
    arguments = _arguments(error)
    has_builtin_text = type(type(error).__str__) is WrapperDescriptorType
    if has_builtin_text and all(type(argument) in _PLAIN_TYPES for argument in arguments):
        return str(error)
    return ", ".join(argument for argument in arguments if type(argument) is str)


def places_of(error: BaseException) -> list[tuple[CodeType, int]]:
    """The code and line of each frame that an exception has left, innermost first."""
    return [(frame.f_code, line) for frame, line in reversed(_traceback(error))]


def is_failing_exit(error: BaseException) -> bool:
    """Whether a `SystemExit` gives the process a status other than 0."""
    code = vars(SystemExit)["code"].__get__(error)
    return code is not None and (not issubclass(type(code), int) or int.__bool__(code))


def warn_not_recorded(error: BaseException) -> None:
    # One write, so that the ranks' warnings do not interleave, and none through a `sys.stderr` of the user's.
    warning = f"tracediff: warning: process {os.getpid()} is not recorded, and the job goes on: {message_of(error)}\n"
    with ignoring(OSError):
        os.write(2, warning.encode(errors="replace"))


def _arguments(error: BaseException) -> tuple[object, ...]:
    arguments: tuple[object, ...] = vars(BaseException)["args"].__get__(error)
    return arguments


def _entries(error: BaseException) -> list[TracebackType]:
    entry: TracebackType | None = vars(BaseException)["__traceback__"].__get__(error)
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _traceback(error: BaseException) -> list[tuple[FrameType, int]]:
    return [(entry.tb_frame, entry.tb_lineno or 0) for entry in _entries(error)]
