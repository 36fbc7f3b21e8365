"""Wording that the formats share."""

import itertools
import re
from collections.abc import Sequence

from tracediff._core import ranges
from tracediff._findings import Cause, Collective, Finding, Side
from tracediff._verdict import Verdict

# Control characters, marks that reorder text, and what is no character at all.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SHOWN_VALUES, _SHOWN_HOSTS, _SHOWN_PIDS, _SHOWN_PLACES = 3, 3, 4, 2
_SOURCES = {
    "journal": "journals",
    "flight-recorder": "Flight Recorder dumps",
    "profiler": "profiler traces",
    "snapshot": "stacks",
    "log": "logs",
}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def ranks(numbers: Sequence[int]) -> str:
    return f"rank{'' if len(numbers) == 1 else 's'} {ranges(numbers)}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def collective(first: Collective) -> str:
    is_transfer = first.op in ("send", "recv")
    name = first.op if first.seq is None or is_transfer else f"#{first.seq}"
    in_logs = (
        f", {first.backend_seq} in torch's logs"
        if first.backend_seq not in (None, first.seq) and not is_transfer
        else ""
    )
    return f"{name} on group {first.title} ({ranks(first.ranks)}){in_logs}"


def cause_heading(cause: Cause) -> str:
    return {"call": "the call is at", "stop": "it stopped at"}.get(cause.role, "the ranks part ways at")


def ways(cause: Cause) -> str:
    return "; ".join(f"{ranks(way.ranks)} {way.text}" for way in cause.ways[:4])


def values(cause: Cause) -> str:
    return "; ".join(each_value(cause))


def each_value(cause: Cause) -> list[str]:
    """`first = 4 on ranks 0-1, 0 on rank 2`"""
    parts = []
    for name, group in itertools.groupby(cause.values, lambda value: value.name):
        held = [f"{value.value} on {ranks(value.ranks)}" for value in group]
        parts.append(f"{name} = {', '.join(held[:_SHOWN_VALUES])}{', ...' if len(held) > _SHOWN_VALUES else ''}")
    return parts


def place(side: Side) -> str:
    return " > ".join([side.location, *side.through]) if side.location else ""


def hosts(finding: Finding) -> str:
    """`rank 2 is stage 1, replica 0; rank 2 is pid 8813 on gpu-b07`"""
    names = list(dict.fromkeys(process.host for process in finding.hosts))
    parts = [f"rank {place.rank} is {place.text}" for place in finding.places[:_SHOWN_PLACES]]
    for name in names[:_SHOWN_HOSTS]:
        there = [process for process in finding.hosts if process.host == name]
        pids = ", ".join(str(process.pid) for process in there[:_SHOWN_PIDS]) + ", ..." * (len(there) > _SHOWN_PIDS)
        verb, noun = ("is", "pid") if len(there) == 1 else ("are", "pids")
        which = f" {noun} {pids}" if all(process.pid for process in there) else ""
        parts.append(f"{ranks([process.rank for process in there])} {verb}{which} on {name}")
    if len(names) > _SHOWN_HOSTS:
        parts.append(f"and {plural(len(names) - _SHOWN_HOSTS, 'more host')}")
    return "; ".join(parts)


def beside_chain(finding: Finding) -> list[Cause]:
    """The causes to show before a chain: where a rank stopped or, with no chain, all of them."""
    return [cause for cause in finding.causes[:1] if cause.role == "stop"] if finding.chain else finding.causes


def attempts(report: Verdict) -> list[str]:
    """A line for each, if there are several."""
    return [
        f"attempt {each.number}{' (this report)' * each.is_reported}: {each.summary or each.status}"
        for each in report.attempts
        if len(report.attempts) > 1
    ]


def scope(report: Verdict) -> str:
    """What the verdict rests on."""
    facts = report._facts
    seen, world = facts["ranks_seen"], report.world_size
    count = plural(seen, "rank") if world in (None, seen) else f"{seen:,} of {world:,} ranks"
    # A log names only the ranks that had something to say.
    count += " seen" if facts["source"] == "log" and world in (None, seen) else ""
    attempt = f", attempt {report.attempt}" if report.attempt else ""
    source = f", from {_SOURCES[facts['source']]}" if facts["source"] else ""
    checked = f"; {facts['checked']}" if report.status == "ok" and facts["checked"] else ""
    return f"run {report.run_id}{attempt}: {count}, {plural(facts['calls'], 'call')}{source}{checked}"


def verdict(report: Verdict) -> str:
    warnings = sum(finding.severity == "warning" for finding in report.findings)
    if report.status == "ok" and warnings:
        return f"no error, but {plural(warnings, 'warning')}"
    return {"ok": "no fault found", "faulty": "a fault was found", "inconclusive": "the evidence cannot tell"}[
        report.status
    ]


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"
