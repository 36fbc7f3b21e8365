"""Judges from a stack whether its thread may be waiting for other ranks."""

import dis
import os
import sysconfig
from types import CodeType

import torch

#: Code and line, innermost first.
Places = list[tuple[CodeType, int]]

_POLL = "is_completed"
_WAITING_NAMES = {"wait", "synchronize", "result", "wait_tensor", "wait_all", "join", "item", "tolist", "cpu", _POLL}
_TORCH = os.path.dirname(torch.__file__)
_LIBRARIES = (f"{_TORCH}/", f"{os.path.dirname(os.path.dirname(__file__))}/")
_LOADERS = f"{_TORCH}/utils/data/"
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def may_wait_for_ranks(places: Places) -> bool:
    """In doubt it does: a rank that waits is never called stuck."""
    if is_loading(places):
        return False
    for code, line in places:
        file = code.co_filename
        if file.startswith(_LIBRARIES) or "torchinductor_" in file:
            return not file.endswith("serialization.py")
        if not _is_standard(file):
            names = _names_on_line(code, line)
            return not _WAITING_NAMES.isdisjoint(names) or ((not names or "sleep" in names) and _polls(code, line))
    return False


def is_loading(places: Places) -> bool:
    return any(code.co_filename.startswith(_LOADERS) for code, _ in places)


def waits_in_standard_library(places: Places) -> bool:
    """As a thread does that waits for another of its own process."""
    return bool(places) and _is_standard(places[0][0].co_filename)


def _is_standard(file: str) -> bool:
    return "site-packages" not in file and file.startswith((_STANDARD_LIBRARY, "<"))


def _spans(code: CodeType, line: int) -> list[range]:
    return [range(start, end) for start, end, number in code.co_lines() if number == line]


def _polls(code: CodeType, line: int) -> bool:
    """Whether the innermost loop around a line asks if a call has finished."""
    steps, spans = list(dis.get_instructions(code)), _spans(code, line)
    loops = (range(step.argval, step.offset + 1) for step in steps if step.opcode in dis.hasjrel + dis.hasjabs)
    loop = min((own for own in loops if any(span.start in own for span in spans)), key=len, default=range(0))
    return _POLL in {step.argval for step in steps if step.opcode in dis.hasname and step.offset in loop}


def _names_on_line(code: CodeType, line: int) -> set[str]:
    spans = _spans(code, line)
    on_line = (step for step in dis.get_instructions(code) if any(step.offset in span for span in spans))
    return {step.argval for step in on_line if isinstance(step.argval, str)}
