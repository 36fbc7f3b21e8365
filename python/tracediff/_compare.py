"""The difference in communication between two runs."""

import json
from dataclasses import dataclass

from tracediff import _manual
from tracediff._core import TracediffError
from tracediff._findings import Cause, Finding, Side
from tracediff._report import Report


@dataclass(frozen=True)
class Change:
    #: `set-up`, `step` or `end`.
    phase: str
    #: `added`, `removed`, `reordered` or `resized`.
    change: str
    ranks: list[int]
    before: str | None
    after: str | None
    #: In the new run, but for a call that was removed.
    file: str | None
    line: int | None
    code: str | None

    @property
    def text(self) -> str:
        return f"{self.before} -> {self.after}" if self.change == "resized" else self.after or self.before or ""


def changes(baseline: Report, report: Report) -> list[Change]:
    for side in (baseline, report):
        if not side._facts["ranks_seen"]:
            raise TracediffError(f"run {side.run_id} holds no rank to compare")
    if baseline.world_size != report.world_size:
        raise TracediffError(f"cannot compare a run of {baseline.world_size} ranks with one of {report.world_size}")
    found = []
    for raw in json.loads(report._analysis.changes_since(baseline._analysis)):
        before, after = raw["before"] or {}, raw["after"] or {}
        place = (after or before)["place"] or {}
        code = (report if after else baseline)._line(place["file"], place["line"]) if place else None
        where = (place.get("file"), place.get("line"), code or None)
        found.append(Change(raw["phase"], raw["change"], raw["ranks"], before.get("call"), after.get("call"), *where))
    return found


def as_finding(found: list[Change]) -> Finding:
    placed = [change for change in found if change.after and change.file and change.line]
    causes = {(c.file, c.line): Cause(c.file or "", c.line or 0, c.code, "call", []) for c in placed}
    return Finding(
        kind="communication-changed",
        severity="error",
        summary=f"the communication differs from the baseline's in {len(found)} place{'s' * (len(found) > 1)}",
        culprit_ranks=[],
        suspect_ranks=[],
        blocked_ranks=[],
        collective=None,
        causes=list(causes.values())[:3],
        help=_manual.help_for("communication-changed", "", []),
        step=None,
        sides=[Side(c.ranks, f"{c.change} ({c.phase}): {c.text}", c.file and f"{c.file}:{c.line}") for c in found],
        details=[],
        backward=None,
    )
