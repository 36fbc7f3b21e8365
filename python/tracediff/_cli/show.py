import sys
from pathlib import Path
from typing import Any

import click

from tracediff._cli import common
from tracediff._render import terminal


@click.command(cls=common.ExamplesFirst)
@common.paths_argument
@click.option("--syncs", is_flag=True, help="Each line that synchronises, and the optimizer steps of each rank.")
@click.option("--samples", is_flag=True, help="Each pass over a DataLoader, with samples repeated or dropped.")
@click.option("--time", is_flag=True, help="Where the time of a step goes, on each rank.")
@click.option(
    "--timeline",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write all ranks on one timeline to this file, for Perfetto.",
)
@common.run_option
@common.attempt_option
@common.reading_options
def show(paths: tuple[str, ...], syncs: bool, samples: bool, time: bool, timeline: Path | None, **options: Any) -> None:
    """tracediff show tracediff-runs
    tracediff show tracediff-runs --syncs
    tracediff show tracediff-runs --time
    tracediff show tracediff-runs --timeline timeline.json

    Print the ranks side by side, with repeated steps folded.
    """
    from tracediff._render import show as views
    from tracediff._render.step_times import step_times

    (report,) = common.read(paths, tables=syncs or time or timeline is not None, **options)
    if timeline is not None:
        timeline.write_text(report._analysis.perfetto(), encoding="utf-8")
        common.say(f"wrote {timeline}; open it in Perfetto")
        if not (syncs or samples or time):
            return
    offered = ((views.syncs, syncs), (views.samples, samples), (step_times, time))
    chosen = [view for view, wanted in offered if wanted] or [views.timeline]
    terminal.write([line for view in chosen for line in (*view(report), [])][:-1], sys.stdout)
