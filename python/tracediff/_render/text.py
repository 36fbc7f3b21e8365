"""The report for a terminal: which rank, which collective, which line, and what to change."""

import textwrap

from tracediff._findings import Cause, Finding, Link
from tracediff._render import words
from tracediff._render.terminal import Line
from tracediff._verdict import Verdict

WIDTH = 110
STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
STATUS_STYLES = {"ok": "bold green", "faulty": "bold red", "inconclusive": "bold yellow"}
_NOTES_WITH_HELP = ("other-runs", "restarted", "straggler", "too-little-evidence")
_SHOWN_FINDINGS, _SHOWN_ROWS, _SHOWN_STACKS, _SHOWN_LINKS, _SHOWN_VALUES = 3, 6, 4, 4, 2


def report(shown: Verdict) -> list[Line]:
    lines: list[Line] = []
    alarms = [finding for finding in shown.findings if finding.severity != "note"]
    for finding in alarms[:_SHOWN_FINDINGS]:
        lines += [*in_full(finding), []]
    lines += stacks(shown)
    notes = [finding for finding in shown.findings if finding.severity == "note"]
    for finding in (note for note in notes if note.kind == "latent-divergence"):
        lines += [*_latent(finding), []]
    brief = [*alarms[_SHOWN_FINDINGS:], *(note for note in notes if note.kind != "latent-divergence")]
    for finding in brief[:8]:
        place = f" ({finding.causes[0].file}:{finding.causes[0].line})" if finding.causes else ""
        lines += [
            [*heading(finding), (place, "")],
            *(line for detail in finding.details[:2] for line in wrapped(detail)),
        ]
        if finding.kind == "restarted":
            lines += [[(f"  {line}", "")] for line in words.attempts(shown)]
        if finding.kind == "straggler" and finding.hosts:
            lines += wrapped(words.hosts(finding))
        if finding.kind in _NOTES_WITH_HELP:
            lines += wrapped(finding.help)
    if len(brief) > 8:
        lines.append([(f"and {len(brief) - 8} more; --format json lists them all", "dim")])
    if shown.hosts_to_drain:
        lines.append([("hosts to drain: ", "bold"), (",".join(shown.hosts_to_drain), "")])
    lines.append(
        [
            (shown.status, STATUS_STYLES[shown.status]),
            (f": {words.verdict(shown)}", ""),
            (f" ({words.scope(shown)})", "dim"),
        ]
    )
    return lines


def heading(finding: Finding) -> Line:
    return [(f"{finding.severity}[{finding.kind}]", STYLES[finding.severity]), (f": {finding.summary}", "bold")]


def wrapped(text: str, label: str = "", indent: str = "  ") -> list[Line]:
    rows = textwrap.wrap(
        words.printable(text), WIDTH - len(indent + label), break_long_words=False, break_on_hyphens=False
    )
    return [
        [(indent, ""), (label if index == 0 else " " * len(label), "bold green"), (row, "")]
        for index, row in enumerate(rows)
    ]


def in_full(finding: Finding) -> list[Line]:
    why = [*_causes(words.beside_chain(finding)), *_chain(finding.chain)]
    blocks = [_evidence(finding), why, wrapped(finding.help, "help: ")]
    if not blocks[0] and not blocks[1]:
        return [heading(finding), *blocks[2]]
    return [heading(finding), *(line for block in blocks if block for line in ([], *block))]


def _latent(finding: Finding) -> list[Line]:
    first = finding.causes[0]
    decision: Line = [(f"  {first.file}:{first.line}", "bold"), (" | ", "blue"), (first.code or "", "")]
    details = [line for detail in finding.details for line in wrapped(detail)]
    return [heading(finding), [], decision, *details, [], *wrapped(finding.help, "help: ")]


def _evidence(finding: Finding) -> list[Line]:
    lines: list[Line] = []
    if finding.collective is not None:
        lines.append([("  first divergent collective: ", ""), (words.collective(finding.collective), "bold")])
    sides = finding.sides[:_SHOWN_ROWS]
    width = max((len(words.ranks(side.ranks)) for side in sides), default=0)
    for side in sides:
        style = "bold red" if set(side.ranks) <= set(finding.culprit_ranks) else ""
        place = f"  at {side.location}" if side.location else ""
        lines.append([("    " + words.ranks(side.ranks).ljust(width), style), (f"   {side.text}", ""), (place, "dim")])
        if side.through:
            lines.append([(" " * (width + 7) + "through " + " > ".join(side.through), "dim")])
    if len(finding.sides) > _SHOWN_ROWS:
        lines.append([(f"    and {len(finding.sides) - _SHOWN_ROWS} more", "dim")])
    listed = {rank for side in finding.sides for rank in side.ranks}
    if others := [rank for rank in finding.blocked_ranks if rank not in listed]:
        lines.append([(f"  held up in turn: {words.ranks(others)}", "")])
    if finding.suspect_ranks and not finding.culprit_ranks and finding.severity == "error" and len(finding.sides) > 1:
        lines.append([(f"  no rank is singled out; look at {words.ranks(finding.suspect_ranks)}", "")])
    lines += wrapped(words.hosts(finding))
    for detail in finding.details[:_SHOWN_ROWS]:
        lines += wrapped(detail)
    if len(finding.details) > _SHOWN_ROWS:
        lines.append([(f"  and {len(finding.details) - _SHOWN_ROWS} more", "dim")])
    return lines


def _causes(causes: list[Cause]) -> list[Line]:
    if not causes:
        return []
    first = causes[0]
    lines: list[Line] = [[(f"  {words.cause_heading(first)} ", ""), (f"{first.file}:{first.line}", "bold")]]
    if first.code is not None:
        lines.append([(f"    {first.line} | ", "blue"), (first.code, "")])
    if first.ways:
        lines.append([(" " * (len(str(first.line)) + 7) + words.ways(first), "yellow")])
    for cause in causes[1:]:
        code = cause.code or ""
        lines.append(
            [
                (f"  see also {cause.file}:{cause.line}", "dim"),
                (f"  {code[:67]}..." if len(code) > 70 else f"  {code}", "dim"),
            ]
        )
    return lines


def _chain(chain: list[Link]) -> list[Line]:
    lines: list[Line] = []
    for link in chain[:_SHOWN_LINKS]:
        place = f"    {link.file}:{link.line}"
        lines += wrapped(link.text, "because ")
        lines.append([(place, "bold"), *([(" | ", "blue"), (link.code, "")] if link.code is not None else [])])
        lines += [[(" " * (len(place) + 3) + held, "yellow")] for held in words.each_value(link)[:_SHOWN_VALUES]]
    if len(chain) > _SHOWN_LINKS:
        lines.append([(f"  and {len(chain) - _SHOWN_LINKS} more; --format html shows the whole chain", "dim")])
    return lines


def stacks(shown: Verdict) -> list[Line]:
    if not (known := shown._facts["stacks"]):
        return []
    lines: list[Line] = [[("stacks, innermost first", "bold")]]
    width = max(len(words.ranks(stack["ranks"])) for stack in known[:_SHOWN_STACKS])
    for stack in known[:_SHOWN_STACKS]:
        innermost, *outer = stack["frames"]
        frames = [innermost, *([frame for frame in outer if frame["user"]] or outer)[:2]]
        text = " < ".join(
            f"{frame['function']} ({'/'.join(frame['file'].split('/')[-2:])}:{frame['line']})" for frame in frames
        )
        lines.append([(f"  {words.ranks(stack['ranks']).ljust(width)}   ", ""), (text, "dim")])
    if len(known) > _SHOWN_STACKS:
        lines.append([("  and more; --format html shows them whole", "dim")])
    return [*lines, []]
