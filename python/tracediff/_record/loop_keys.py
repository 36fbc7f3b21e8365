"""Notes which key of a loop a collective is for, since two same-shaped calls from one line differ in nothing else."""

import ast
import functools
import tokenize
from types import CodeType
from typing import NamedTuple

from tracediff._record import errors, privacy
from tracediff._record.frames import is_function, read_local
from tracediff._record.session import Session

#: The collective may sit in a helper or two that the loop calls.
_FRAMES = 3


class _Loop(NamedTuple):
    line: int
    variable: str
    #: Numbers count as keys only in a mapping; elsewhere they are positions.
    over_mapping: bool


class Keyed(NamedTuple):
    key: tuple[CodeType, int, str, str] | None = None
    #: The next call from the same stack may have another key.
    varies: bool = False
    #: The function and the variable whose string the key is.
    decided_by: tuple[CodeType, str] | None = None


def current(session: Session) -> Keyed:
    for frame in session.journal.user_frames(_FRAMES):
        code = frame.f_code
        loop = _innermost_loop(code.co_filename, frame.f_lineno, code.co_firstlineno)
        if loop is None:
            continue
        key = read_local(frame, loop.variable) if loop.variable else None
        if type(key) is str or (type(key) is int and loop.over_mapping):
            decided_by = (code, loop.variable) if type(key) is str and is_function(frame) else None
            return Keyed((code, loop.line, loop.variable, _describe(key, session.settings.source)), True, decided_by)
        break
    return Keyed()


_describe = functools.lru_cache(maxsize=4096)(privacy.describe_key)


@functools.lru_cache(maxsize=256)
def _loops(file: str) -> list[tuple[range, _Loop]]:
    tree = ast.Module([], [])
    with errors.ignoring(OSError, SyntaxError, ValueError), tokenize.open(file) as source:
        tree = ast.parse(source.read())
    found = []
    for node in _nodes(tree):
        if isinstance(node, ast.For):
            found.append(
                (range(node.lineno + 1, (node.end_lineno or 0) + 1), _loop(node.lineno, node.target, node.iter))
            )
        elif isinstance(node, (ast.ListComp, ast.DictComp)):
            last = node.generators[-1]
            found.append((range(node.lineno, (node.end_lineno or 0) + 1), _loop(node.lineno, last.target, last.iter)))
    return found


def _nodes(value: object) -> list[ast.AST]:
    """`ast.walk` catches AttributeError, and so could lose one that a signal handler raised."""
    found, pending = [], [value]
    while pending:
        item = pending.pop()
        if isinstance(item, ast.AST):
            found.append(item)
            pending += vars(item).values()
        elif isinstance(item, list):
            pending += item
    return found


def _loop(line: int, target: ast.expr, iterable: ast.expr) -> _Loop:
    function = iterable.func if isinstance(iterable, ast.Call) else None
    called = function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")
    if called == "enumerate" and isinstance(target, ast.Tuple) and isinstance(iterable, ast.Call) and iterable.args:
        return _loop(line, target.elts[-1], iterable.args[0])
    first = target.elts[0] if isinstance(target, ast.Tuple) and target.elts else target
    return _Loop(
        line, first.id if isinstance(first, ast.Name) and called != "range" else "", called in ("items", "keys")
    )


@functools.lru_cache(maxsize=4096)
def _innermost_loop(file: str, line: int, function_line: int) -> _Loop | None:
    around = [loop for lines, loop in _loops(file) if line in lines and loop.line >= function_line]
    return max(around, key=lambda loop: loop.line, default=None)
