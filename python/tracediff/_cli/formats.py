"""The forms in which a command can give its report."""

import json
import sys
from pathlib import Path
from typing import NoReturn

import click

from tracediff import _gate
from tracediff._cli import common
from tracediff._render import terminal, text
from tracediff._report import Report


def _markdown(report: Report) -> str:
    from tracediff._render import markdown

    return markdown.report(report)


_FORMATS = {
    "text": str,
    "json": lambda report: json.dumps(report.to_dict()) + "\n",
    "markdown": _markdown,
    "html": Report.to_html,
}


output_option = click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, not to stdout."
)


def options(command: common.F) -> common.F:
    choice = click.Choice(list(_FORMATS))
    command = output_option(command)
    return click.option("--format", "format_name", type=choice, default="text", show_default=True)(command)


def write(content: str | list[terminal.Line], output: Path | None) -> None:
    """Lines get their colours only on a terminal."""
    if output is not None:
        output.write_text(content if isinstance(content, str) else terminal.plain(content), encoding="utf-8")
    elif isinstance(content, str):
        sys.stdout.buffer.write(content.encode())
        sys.stdout.flush()
    else:
        terminal.write(content, sys.stdout)


def finish(report: Report, format_name: str, output: Path | None, strict: bool) -> NoReturn:
    """Writes the report, and exits with its status."""
    is_for_terminal = format_name == "text" and output is None
    write(text.report(report) if is_for_terminal else _FORMATS[format_name](report), output)
    sys.exit(_gate.exit_status(report, strict))
