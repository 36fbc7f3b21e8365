import json
import sys
from pathlib import Path
from typing import Any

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


@click.command(cls=common.ExamplesFirst)
@common.paths_argument
@click.option("--format", "format_name", type=click.Choice(list(_FORMATS)), default="text", show_default=True)
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Write here, not to stdout.")
@common.expect_ranks_option
@common.strict_option
@common.run_option
@common.reading_options
def analyze(paths: tuple[str, ...], format_name: str, output: Path | None, strict: bool, **options: Any) -> None:
    """tracediff analyze tracediff-runs
    tracediff analyze node0/ node1/ --format html -o report.html
    tracediff analyze ~/.cache/torch slurm-1234.out

    Diagnose one run.

    A PATH is a folder, a file or an archive, holding recordings, torch profiler traces, Flight Recorder dumps or
    NCCL logs. Given several runs, it takes the newest.
    """
    (report,) = common.read(paths, **options)
    if output is not None:
        output.write_text(_FORMATS[format_name](report), encoding="utf-8")
    elif format_name == "text":
        terminal.write(text.report(report), sys.stdout)
    else:
        sys.stdout.buffer.write(_FORMATS[format_name](report).encode())
        sys.stdout.flush()
    sys.exit(_gate.exit_status(report, strict))
