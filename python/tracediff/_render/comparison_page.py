"""A comparison of numbers as one page, which shows the error by layer and step against the tolerance."""

import math
from typing import Any, NamedTuple

import polars as pl

from tracediff._comparison import NumbersResult
from tracediff._render import comparison, html

_MOST_LAYERS, _MOST_STEPS = 160, 32
#: The chart's size, and the powers of ten on its axis.
_WIDTH, _HEIGHT, _LOWEST, _HIGHEST = 960, 200, -9, 1
_STAGES = ("weights", "forward", "gradients", "update")


class Cell(NamedTuple):
    #: `over` the tolerance, `close` to it, `under` it, `far` under it, or `unjudged`.
    tone: str
    title: str


class Panel(NamedTuple):
    stage: str
    step: int
    #: The points of two lines, over the layers of that step.
    errors: str
    tolerances: str
    #: Where the first layer is that is over its tolerance.
    mark: tuple[float, float, str] | None
    names: list[str]
    #: For each step, a cell for each layer.
    grid: list[tuple[int, list[Cell | None]]]


def _height(value: float | None) -> float:
    power = _HIGHEST if value is None else min(_HIGHEST, max(_LOWEST, math.log10(max(value, 1e-30))))
    return round(_HEIGHT * (_HIGHEST - power) / (_HIGHEST - _LOWEST), 1)


def _cell(row: dict[str, Any]) -> Cell:
    title = f"{row['name']}, step {row['step']}: error {row['relative_error'] or 0:.2g}"
    if row["differs"] is None:
        return Cell("unjudged", title)
    tone = "over" if row["differs"] else "close" if row["share"] > 0.3 else "under" if row["share"] > 0.03 else "far"
    return Cell(tone, f"{title}, tolerance {row['tolerance']:.2g}")


def _panel(table: pl.DataFrame, stage: str, shown: int) -> Panel | None:
    rows = table.filter(
        pl.col("stage") == stage, pl.col("part").cast(pl.String).fill_null("output").str.starts_with("output")
    )
    if rows.filter(pl.col("step") == shown).is_empty():
        return None
    # Of neighbouring layers that share a column, the one nearest to its tolerance stands for all.
    position, count = pl.int_range(pl.len()).over("step"), pl.len().over("step")
    rows = rows.with_columns(
        column=position * pl.min_horizontal(count, _MOST_LAYERS) // count,
        share=(pl.col("relative_error") / pl.col("tolerance")).fill_null(0),
    )
    rows = rows.sort("share").unique(["step", "column"], keep="last").sort("step", "column")
    steps = sorted({*rows["step"].unique().sort()[: _MOST_STEPS - 1], shown})
    by_step = {step: {row["column"]: row for row in rows.filter(pl.col("step") == step).to_dicts()} for step in steps}
    own = by_step[shown]
    across = {column: round(_WIDTH * (column + 0.5) / len(own), 1) for column in own}
    errors, tolerances = (
        " ".join(f"{across[at]},{_height(row[key])}" for at, row in own.items())
        for key in ("relative_error", "tolerance")
    )
    marks = [(across[at], _height(row["relative_error"]), row["name"]) for at, row in own.items() if row["differs"]]
    grid = [(step, [_cell(cells[at]) if at in cells else None for at in own]) for step, cells in by_step.items()]
    return Panel(stage, shown, errors, tolerances, next(iter(marks), None), [row["name"] for row in own.values()], grid)


def page(result: NumbersResult) -> str:
    facts = result.to_dict()
    stages = dict.fromkeys([*([result.first_difference.stage] if result.first_difference else []), *_STAGES])
    panels = [
        _panel(result.numbers, stage, step) for step in facts["steps"][-1:] for stage in stages if stage != "loss"
    ]
    return html.render(
        "comparison.html",
        result=result,
        stages=facts["stages"],
        stages_heading=comparison.stages_heading(result),
        results=comparison.RESULTS,
        panels=[panel for panel in panels if panel is not None],
        size=(_WIDTH, _HEIGHT),
        ticks=[(_height(10.0**power), f"1e{power}" if power else "1") for power in range(_LOWEST + 1, _HIGHEST, 2)],
    )
