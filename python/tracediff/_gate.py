"""Whether a report passes, as an exit status."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracediff._comparison import NumbersResult
from tracediff._core import TracediffError
from tracediff._findings import Finding
from tracediff._render import words
from tracediff._verdict import Verdict

PASSED, FAULT, COULD_NOT_TELL = 0, 1, 2
LATENT = "latent-divergence"


@dataclass(frozen=True)
class Outcome:
    """One test case of `tracediff check`."""

    name: str
    exit_status: int
    reason: str
    report: Verdict | None = None
    #: The file and line to annotate, for an outcome without a report.
    place: tuple[str, int] | None = None
    #: The notes that it fails on.
    failing: Sequence[Finding] = ()


def exit_status(report: Verdict, strict: bool) -> int:
    if report.status == "inconclusive":
        return COULD_NOT_TELL
    warned = strict and any(finding.severity == "warning" for finding in report.findings)
    return FAULT if report.status == "faulty" or warned else PASSED


def judge(report: Verdict, baseline: Verdict | None, expect_ranks: int | None, strict: bool, latent: bool) -> Outcome:
    status = exit_status(report, strict)
    seen = report._facts["ranks_seen"]
    if status == PASSED and expect_ranks is not None and seen < expect_ranks:
        return Outcome(report.run_id, COULD_NOT_TELL, f"only {seen} of {expect_ranks} ranks left a trace", report)
    if status == PASSED and baseline is not None:
        try:
            report = report._against(baseline)
        except TracediffError as error:
            return Outcome(report.run_id, COULD_NOT_TELL, str(error), report)
        status = exit_status(report, strict)
    if status == PASSED and latent and (notes := [own for own in report.findings if own.kind == LATENT]):
        return Outcome(
            report.run_id, FAULT, f"{notes[0].summary} (a note, which fails under --latent)", report, failing=notes
        )
    reason = report.findings[0].summary if status else words.verdict(report)
    if status == FAULT and report.status == "ok":
        reason += " (a warning, which fails under --strict)"
    return Outcome(report.run_id, status, reason, report)


def of_numbers(path: str, result: NumbersResult) -> Outcome:
    status, first = {False: PASSED, True: FAULT, None: COULD_NOT_TELL}[result.differ], result.first_difference
    reason = result.summary if first is None else f"{result.summary}: {first.text}"
    place = (first.file, first.line) if first is not None and first.file and first.line else None
    return Outcome(f"numbers of {path}", status, reason, place=place)


def unread(path: str, reports: Sequence[Verdict]) -> Outcome | None:
    """Unreadable input must not pass."""
    problems = [problem for report in reports for problem in report._analysis.problems_of(path)]
    if problems:
        return Outcome(path, COULD_NOT_TELL, f"it {problems[0]}")
    if not any(report._analysis.draws_on(path) for report in reports):
        return Outcome(path, COULD_NOT_TELL, "it holds no run that could be read")
    return None


def overall(outcomes: list[Outcome]) -> int:
    statuses = {outcome.exit_status for outcome in outcomes}
    return FAULT if FAULT in statuses else max(statuses)
