"""Adds the recorded source to a finding's lines. It never opens a file: all source comes from the recording."""

import ast
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

from tracediff._findings import Cause, Way

Sources = Callable[[str], str | None]

EARLY_STOPPING = "early-stopping"
_MAX_CAUSES = 3
_OUTPUT_ONLY = re.compile(
    r"(\w+\.)*(print|tqdm|log(ger|ging)?\.\w+|wandb\.log|writer\.add_\w+|p?bar\.\w+|std(out|err)\.\w+)"
)
_SCORES = re.compile(r"loss|best|patience|stop|metric|acc|score|improv|converge", re.IGNORECASE)


def lines_of(source: str | None) -> list[str]:
    """Split as Python does, which `str.splitlines` does not."""
    return re.split(r"\r\n|\r|\n", source.removeprefix("\ufeff")) if source else []


@functools.lru_cache(maxsize=16)
def _statements(source: str | None) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("\n".join(lines_of(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def _statement_at(source: str | None, line: int) -> ast.stmt | None:
    """The innermost statement that holds a line."""
    around = [node for node in _statements(source) if node.lineno <= line <= (node.end_lineno or 0)]
    return max(around, key=lambda node: node.lineno, default=None)


def _only_prints(source: str | None, lines: list[int]) -> bool:
    def is_output(node: ast.stmt | None) -> bool:
        call = node.value if isinstance(node, ast.Expr) else None
        return isinstance(call, ast.Call) and _OUTPUT_ONLY.fullmatch(ast.unparse(call.func)) is not None

    return bool(lines) and all(is_output(_statement_at(source, line)) for line in lines if line)


def choose_causes(candidates: list[dict[str, Any]], sources: Sources) -> list[Cause]:
    """The likeliest lines. A branch that only prints or logs cannot be a cause."""
    causes: dict[tuple[str, int], Cause] = {}
    for raw in candidates:
        source, line = sources(raw["file"]), raw["line"]
        if _only_prints(source, raw["detour"]):
            continue
        # A condition that spans lines is shown where it begins.
        statement = _statement_at(source, line) if raw["role"] in ("branch", "loop") else None
        if isinstance(statement, (ast.If, ast.While, ast.For)) and line < statement.body[0].lineno:
            line = statement.lineno
        lines = lines_of(source)
        code = lines[line - 1].strip()[:300] if 0 < line <= len(lines) else None
        ways = [Way(**way) for way in raw["ways"]]
        causes.setdefault((raw["file"], line), Cause(raw["file"], line, code, raw["role"], ways))
    return list(causes.values())[:_MAX_CAUSES]


def name_pattern(kind: str, causes: list[Cause], sources: Sources) -> str:
    """A well-known mistake that the likeliest line is a case of, or nothing."""
    if not causes or kind not in (
        "op-mismatch",
        "rank-exited",
        "missing-collective",
        "extra-collective",
        "shape-mismatch",
    ):
        return ""
    cause = causes[0]
    branch = _statement_at(sources(cause.file), cause.line)
    if isinstance(branch, ast.If) and cause.role == "branch":
        leaves = any(isinstance(node, ast.Break) for node in ast.walk(branch))
        if leaves and _SCORES.search(ast.unparse(branch.test)):
            return EARLY_STOPPING
    return {"loop": "loop", "exception": "caught"}.get(cause.role, "") if kind != "shape-mismatch" else ""
