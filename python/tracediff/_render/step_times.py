"""The view of `tracediff show --time`."""

import json
from statistics import mean, median_low
from typing import Any

from tracediff._render import words
from tracediff._render.terminal import Line, columns
from tracediff._verdict import Verdict

_PARTS = ("loading", "forward", "backward", "waiting", "optimizer", "other")
_MOST_RANKS = 16
_BAR_WIDTH = 40

Step = dict[str, Any]


def _duration(nanoseconds: float) -> str:
    return f"{nanoseconds / 1e9:.2f} s" if nanoseconds >= 1e9 else f"{nanoseconds / 1e6:.1f} ms"


def _mean(steps: list[Step], key: str) -> float | None:
    """None if no step shows it."""
    return mean(step[key] or 0 for step in steps) if any(step[key] is not None for step in steps) else None


def _bars(steps: list[Step]) -> list[Line]:
    total = max(mean(step["total"] for step in steps), 1)
    parts = {part: time for part in _PARTS if (time := _mean(steps, part)) is not None}
    rows = [
        [part, f"{_duration(time):>9}", f"{time / total:>4.0%}", "#" * round(_BAR_WIDTH * time / total)]
        for part, time in parts.items()
    ]
    longest = max(parts, key=lambda part: parts[part])
    clock = "device" if steps[0]["is_device_time"] else "host"
    title = f"A step takes {_duration(total)} of the {clock}'s time on average; the largest part is {longest}"
    styled = zip(columns(rows), parts, strict=True)
    return [[(title, "bold")], *([(row, "yellow" if part == longest else "")] for row, part in styled)]


def _communication(steps: list[Step]) -> list[Line]:
    if steps[0]["calls"] is None:
        return []
    calls, size, passes, reductions = (
        median_low(step[key] or 0 for step in steps) for key in ("calls", "bytes", "backward_passes", "reductions")
    )
    counted = f"{calls} call{'s' * (calls != 1)}"
    lines: list[Line] = [[], [(f"In a typical step a rank makes {counted}, with {words.size(size)}", "bold")]]
    if reductions > 1:
        lines.append([(f"  gradients are reduced {reductions} times a step, in {passes} backward passes", "yellow")])
        advice = "`no_sync()`, or FSDP2's `set_requires_gradient_sync(False)`, on all but the last would do it once"
        lines.append([(f"  {advice}", "")])
    return lines


def _by_rank(steps: list[Step]) -> list[Line]:
    ranks: dict[int, list[Step]] = {}
    for step in steps:
        ranks.setdefault(step["rank"], []).append(step)
    shown = sorted(sorted(ranks, key=lambda rank: _mean(ranks[rank], "waiting") or 0)[:_MOST_RANKS])
    rows = [["rank", "steps", "total", *_PARTS, "bytes"]]
    for rank in shown:
        times = [_mean(ranks[rank], key) for key in ("total", *_PARTS)]
        size = _mean(ranks[rank], "bytes")
        cells = ["-" if time is None else _duration(time) for time in times]
        rows.append([str(rank), str(len(ranks[rank])), *cells, "-" if size is None else words.size(size)])
    head, *body = columns(rows)
    which = "each rank" if len(shown) == len(ranks) else f"the {len(shown)} ranks that wait least"
    return [[], [(f"The mean step of {which}", "bold")], [(head, "dim")], *([(row, "")] for row in body)]


def step_times(report: Verdict) -> list[Line]:
    steps = json.loads(report._analysis.step_times())
    if not steps:
        return [[("these files show no whole step; record a job that makes at least two optimizer steps", "")]]
    for step in steps:
        step["other"] = max(0, step["total"] - sum(step[part] or 0 for part in _PARTS[:-1]))
    notes = {
        "the host runs ahead of its GPU, so waiting for the GPU counts in whichever part next reads a tensor": any(
            step["is_queued"] for step in steps
        ),
        "- marks a part that these files do not show; its time counts as other": any(
            _mean(steps, part) is None for part in _PARTS
        ),
        "report.steps has each step of each rank": True,
    }
    footer: list[Line] = [[(f"  {note}", "dim")] for note, applies in notes.items() if applies]
    return [*_bars(steps), *_communication(steps), *_by_rank(steps), *footer]
