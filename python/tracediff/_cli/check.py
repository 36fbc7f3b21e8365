import os
import sys
from pathlib import Path
from typing import Any

import click

from tracediff import _gate
from tracediff._cli import common
from tracediff._core import TracediffError
from tracediff._render import terminal, text

_LABELS = {0: ("PASS ", "bold green"), 1: ("FAIL ", "bold red"), 2: ("ERROR", "bold yellow")}


@click.command(cls=common.ExamplesFirst)
@common.paths_argument
@click.option("--junit", type=click.Path(dir_okay=False, path_type=Path), help="Write each run as a JUnit test case.")
@click.option("--baseline", metavar="PATH", help="Fail a run whose communication differs from this one's.")
@click.option(
    "--numbers", is_flag=True, help="Compare numbers with the baseline, in any layout, and not communication."
)
@click.option("--latent", is_flag=True, help="Fail on a decision that could hang the job in another run.")
@common.expect_ranks_option
@common.strict_option
@common.reading_options
def check(
    paths: tuple[str, ...],
    junit: Path | None,
    baseline: str | None,
    numbers: bool,
    latent: bool,
    expect_ranks: int | None,
    strict: bool,
    **options: Any,
) -> None:
    """tracediff check tracediff-runs --expect-ranks 4
    tracediff check artifacts.zip --junit tracediff.xml
    tracediff check tracediff-runs --baseline baseline/
    tracediff check two-gpus/ --baseline one-gpu/ --numbers

    Gate CI on every run found.

    A PATH that gives no whole run, or fewer ranks than --expect-ranks, never passes. Under GitHub Actions it also
    annotates the line at fault and writes a step summary.
    """
    if numbers and baseline is None:
        raise click.UsageError("--numbers needs --baseline")
    try:
        compared = [common.compare_numbers(baseline, path, options["jobs"]) for path in paths if numbers and baseline]
        (expected,) = common.read((baseline,), tables=True, **options) if baseline and not numbers else [None]
        reports = common.read(paths, tables=expected is not None, every_run=True, expect_ranks=expect_ranks, **options)
    except TracediffError as error:
        _publish([_gate.Outcome("traces", _gate.COULD_NOT_TELL, str(error))], junit)
        raise
    outcomes = [_gate.judge(report, expected, expect_ranks, strict, latent) for report in reports]
    outcomes += filter(None, (_gate.unread(path, reports) for path in paths))
    outcomes += map(_gate.of_numbers, paths, compared)
    lines: list[terminal.Line] = []
    for outcome in outcomes:
        if outcome.report is not None and (
            outcome.failing or any(own.severity != "note" for own in outcome.report.findings)
        ):
            lines += [*text.report(outcome.report), []]
    lines += [[_LABELS[outcome.exit_status], (f" {outcome.name}: {outcome.reason}", "")] for outcome in outcomes]
    _print_inertly(lines)
    _publish(outcomes, junit)
    sys.exit(_gate.overall(outcomes))


def _on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def _print_inertly(lines: list[terminal.Line]) -> None:
    """GitHub obeys commands that it finds in a step's output, and this output holds text from traces."""
    token = os.urandom(8).hex()
    fenced: list[terminal.Line] = [[(f"::stop-commands::{token}", "")], *lines, [(f"::{token}::", "")]]
    terminal.write(fenced if _on_github() else lines, sys.stdout)


def _publish(outcomes: list[_gate.Outcome], junit: Path | None) -> None:
    from tracediff._render import ci, markdown

    if junit is not None:
        junit.parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(ci.junit(outcomes))
    if not _on_github():
        return
    sys.stdout.writelines(f"{line}\n" for outcome in outcomes for line in ci.annotations(outcome))
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a", encoding="utf-8") as file:
            for outcome in outcomes:
                label = _LABELS[outcome.exit_status][0].strip()
                file.write(f"**{label}** {markdown.escape(outcome.name)}: {markdown.escape(outcome.reason)}\n\n")
                if outcome.report is not None and outcome.report.findings:
                    file.write(markdown.report(outcome.report) + "\n")
