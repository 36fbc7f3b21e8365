"""Writes styled lines: in colour to a terminal, and plainly to anything else."""

import os
from typing import TextIO

from tracediff._render.words import printable

#: Pieces of text, each with a rich style.
Line = list[tuple[str, str]]


def plain(lines: list[Line]) -> str:
    return "".join(printable("".join(text for text, _ in line)).rstrip() + "\n" for line in lines)


def write(lines: list[Line], stream: TextIO) -> None:
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        stream.write(plain(lines))
    else:
        # rich's console takes longer to import than a small analysis takes to run; its styles do not.
        from rich.style import Style

        for line in lines:
            stream.write("".join(Style.parse(style or "none").render(printable(text)) for text, style in line) + "\n")
    stream.flush()


def columns(rows: list[list[str]], indent: str = "  ") -> list[str]:
    """Rows padded so that their cells line up."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        indent + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]
