"""A comparison of numbers, for a terminal."""

from tracediff._comparison import NumbersResult
from tracediff._render import terminal

RESULTS = {True: "differs", False: "same", None: "-"}
_STYLES = {True: "red", False: "green", None: "yellow"}


def stages_heading(result: NumbersResult) -> str:
    """Where the runs differ, the summary has named the step."""
    steps = result.to_dict()["steps"]
    return f"in step {steps[0]}:" if result.differ is False and len(steps) > 1 else ""


def lines(result: NumbersResult) -> list[terminal.Line]:
    lead = "could not tell: " if result.differ is None else ""
    found: list[terminal.Line] = [[(lead + result.summary, f"bold {_STYLES[result.differ]}")]]
    if (first := result.first_difference) is not None:
        found += [[], [(f"  {first.text}", "")]]
        if first.file is not None:
            found.append([(f"  at {first.file}:{first.line}", "blue")])
    if stages := result.to_dict()["stages"]:
        rows = terminal.columns([[stage["stage"], RESULTS[stage["differ"]], stage["text"]] for stage in stages])
        found += [[], *([[(f"  {heading}", "")]] if (heading := stages_heading(result)) else [])]
        found += [[(row, "red" if stage["differ"] else "")] for row, stage in zip(rows, stages, strict=True)]
    if result.not_compared:
        found += [[], *([("  not compared: ", "yellow"), (text, "")] for text in result.not_compared)]
    return found
