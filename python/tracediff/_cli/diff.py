import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import click

from tracediff import _compare, _gate
from tracediff._cli import common, formats
from tracediff._render import comparison, terminal, words

_STYLES = {"added": "green", "removed": "red", "reordered": "yellow", "resized": "yellow"}


@click.command(cls=common.ExamplesFirst)
@click.argument("before")
@click.argument("after")
@click.option("--format", "format_name", type=click.Choice(["text", "json", "html"]), default="text", show_default=True)
@click.option("--numbers", is_flag=True, help="Compare the numbers that `run --numbers` recorded.")
@formats.output_option
@common.attempt_option
@common.reading_options
def diff(before: str, after: str, format_name: str, numbers: bool, output: Path | None, **options: Any) -> None:
    """tracediff diff baseline/ tracediff-runs
    tracediff diff before.zip after.zip --format json
    tracediff diff --numbers one-gpu/ two-gpus/

    Say where two runs first part, and compare what they communicate in a step.

    Timing, hosts, line numbers and the number of steps make no difference. Exits with 1 if they differ, or if one
    ended before the other.

    With --numbers it finds the first step and module at which they differ by more than rounding, in any layout. It
    exits with 2 if it cannot tell.
    """
    if numbers:
        _compare_numbers(before, after, format_name, output, options["jobs"])
    if format_name == "html":
        raise click.UsageError("--format html needs --numbers")
    found = _compare.difference(*(common.read((path,), tables=True, **options)[0] for path in (before, after)))
    if format_name == "json":
        data = dataclasses.asdict(found)
        for change in data["changes"]:
            del change["text"]
        formats.write(json.dumps({"schema_version": 1} | data) + "\n", output)
    else:
        formats.write(_lines(found), output)
    sys.exit(1 if found.differ else 0)


def _compare_numbers(before: str, after: str, format_name: str, output: Path | None, jobs: int | None) -> None:
    result = common.compare_numbers(before, after, jobs)
    if format_name == "text":
        formats.write(comparison.lines(result), output)
    else:
        formats.write(result.to_html() if format_name == "html" else json.dumps(result.to_dict()) + "\n", output)
    sys.exit(_gate.of_numbers(after, result).exit_status)


def _lines(found: _compare.Difference) -> list[terminal.Line]:
    lead: list[terminal.Line] = []
    if (parting := found.first_parting) is not None:
        lead.append([(parting.text, "bold")])
        if parting.file is not None:
            lead.append([(f"  {parting.file}:{parting.line} | ", "blue"), (parting.code or "", "")])
    lead += [[(end.text, "bold")] for end in found.ended_early]
    if not found.changes:
        return lead if found.differ else [*lead, [("the two runs communicate alike", "")]]
    rows = [
        [c.phase, c.change, c.text, words.ranks(c.ranks), f"{c.file}:{c.line}" if c.file else "", c.code or ""]
        for c in found.changes
    ]
    table = zip(terminal.columns(rows, indent=""), found.changes, strict=True)
    return [*lead, *([[]] if lead else []), *([(line, _STYLES[change.change])] for line, change in table)]
