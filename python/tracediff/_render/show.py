"""The views of `tracediff show`."""

import json
import shutil
from typing import Any

from tracediff._render import words
from tracediff._render.terminal import Line, columns
from tracediff._verdict import Verdict

_NARROWEST_CELL = 36


def _place(place: dict[str, Any] | None) -> str:
    return f"{place['file']}:{place['line']}" if place else "-"


def _table(title: str, rows: list[list[str]]) -> list[Line]:
    head, *body = columns(rows)
    return [[(title, "bold")], [(head, "dim")], *([(row, "")] for row in body)]


def timeline(report: Verdict) -> list[Line]:
    culprits = [rank for finding in report.findings for rank in finding.culprit_ranks]
    view = json.loads(report._analysis.timeline(culprits))
    if not view["columns"]:
        return [[("no rank left a trace", "")]]
    rows, styles = [["", *map(words.ranks, view["columns"])]], ["bold"]
    width = max(_NARROWEST_CELL, (shutil.get_terminal_size((160, 0)).columns - 12) // len(view["columns"]) - 3)
    is_nested = any(part["times"] > 1 for block in view["blocks"] for part in block["parts"])
    for block in view["blocks"]:
        own = [(part, index, cells) for part in block["parts"] for index, cells in enumerate(part["rows"])]
        for position, (part, index, cells) in enumerate(own):
            margin = _margin(block["times"], position, 7) + _margin(part["times"], index, 5) * is_nested
            differs = len(set(cells)) > 1
            shown = [_shortened(cell, width) or "-" for cell in cells]
            rows.append([f"{margin} !", *shown] if differs else [margin, shown[0], *["same"] * (len(cells) - 1)])
            styles.append("yellow" if differs else "")
    lines: list[Line] = [[(row, style)] for row, style in zip(columns(rows, indent=""), styles, strict=True)]
    notes = {
        "! marks rows in which the ranks differ": "yellow" in styles,
        f"{view['earlier_events']:,} earlier events are not shown": view["earlier_events"],
        f"not shown, and different again: {words.ranks(view['hidden_ranks'])}": view["hidden_ranks"],
    }
    return [*lines, *([(note, "dim")] for note, applies in notes.items() if applies)]


def _margin(times: int, row: int, width: int) -> str:
    return f"{f'{times} x' if row == 0 else '':>{width}} |" if times > 1 else " " * (width + 2)


def _shortened(cell: str, width: int) -> str:
    """The op is at the start of a cell and the line at its end, so the middle goes."""
    return cell if len(cell) <= width else f"{cell[: width - width // 3 - 3]}...{cell[-(width // 3) :]}"


def syncs(report: Verdict) -> list[Line]:
    entries, steps = json.loads(report._analysis.syncs())
    rows = [["line", "op", "group", "ranks", "count", "bytes", "waited", "code"]]
    for entry in entries:
        place, purpose = entry["place"], f" ({entry['purpose']})" if entry["purpose"] else ""
        waited = f"{entry['waited_seconds']:.3f} s{'' if entry['same_clock'] else ' ?'}"
        ranks = words.ranks(entry["ranks"]).partition(" ")[2]
        code = report._line(place["file"], place["line"]) if place else ""
        rows.append(
            [
                _place(place),
                entry["op"] + purpose,
                entry["group"],
                ranks,
                str(entry["count"]),
                words.size(entry["bytes"]),
                waited,
                code[:60],
            ]
        )
    lines = _table("Where the ranks synchronise", rows) if entries else [[("The ranks never synchronise", "bold")]]
    if entries:
        lines.append(
            [("  count, bytes and time waited for the last rank to arrive are those of the rank with most", "dim")]
        )
    if not all(entry["same_clock"] for entry in entries):
        lines.append(
            [("  ? compares the clocks of different or unknown hosts, so it is only as good as they agree", "dim")]
        )
    if steps:
        counts = [[words.ranks(ranks), count] for count, ranks in steps.items()]
        lines += [[], [("Optimizer steps", "bold")], *([(row, "")] for row in columns(counts))]
    return lines


def samples(report: Verdict) -> list[Line]:
    passes = json.loads(report._analysis.passes())
    if not passes:
        return [[("no pass over a DataLoader was recorded", "")]]
    folded: dict[tuple[str, ...], int] = {}
    for joint in passes:
        by_count: dict[str, list[int]] = {}
        for rank, batches, count in joint["samples"]:
            by_count.setdefault(f"{batches} batches" if count is None else str(count), []).append(rank)
        read = "; ".join(f"{words.ranks(ranks)}: {count}" for count, ranks in by_count.items())
        tally = [str(joint["tally"][key]) if joint["tally"] else "-" for key in ("repeated", "dropped", "read_by_all")]
        length = "-" if joint["dataset_length"] is None else str(joint["dataset_length"])
        row = (_place(joint["place"]), joint["sampler"] or "-", length, read, *tally)
        folded[row] = folded.get(row, 0) + 1
    head = ["line", "sampler", "dataset", "samples read", "repeated", "dropped", "read by all", "passes"]
    lines = _table("Passes over DataLoaders", [head, *([*row, str(count)] for row, count in folded.items())])
    if any(joint["tally"] is None for joint in passes):
        lines.append([("  - marks an unfinished pass, or a dataset that has no indices or differs by rank", "dim")])
    return lines
