"""Options and output that the commands share."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from tracediff._analyze import Query
from tracediff._core import TracediffError, discover
from tracediff._diff import Comparison, diff
from tracediff._permissions import restrict_to_readers_of
from tracediff._render import terminal
from tracediff._report import Report

F = TypeVar("F", bound=Callable[..., Any])
COUNT = click.IntRange(1, 1 << 20)
_PROGRESS_AFTER_SECONDS = 0.5


class ExamplesFirst(click.Command):
    """A command whose docstring opens with examples, and whose help does too."""

    def _parts(self) -> tuple[str, str]:
        examples, _, text = inspect.cleandoc(self.help or "").partition("\n\n")
        return examples, text

    def format_help(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write("Examples:\n" + "".join(f"  {line}\n" for line in self._parts()[0].splitlines()) + "\n")
        super().format_help(ctx, formatter)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_paragraph()
        with formatter.indentation():
            formatter.write_text(self._parts()[1])

    def get_short_help_str(self, limit: int = 45) -> str:
        return self._parts()[1].partition("\n")[0]


paths_argument = click.argument("paths", metavar="PATH...", nargs=-1, required=True)
expect_ranks_option = click.option(
    "--expect-ranks", type=COUNT, metavar="N", help="How many ranks the job should have."
)
strict_option = click.option("--strict", is_flag=True, help="Count a warning as a fault.")
run_option = click.option("--run", metavar="ID", help="Which of several runs to take, instead of the newest.")
attempt_option = click.option(
    "--attempt", metavar="N|last", help="Which attempt of a restarted job to take, instead of the first that failed."
)


def reading_options(command: F) -> F:
    options = [
        click.option("--jobs", type=COUNT, metavar="N", help="Threads to use; by default one a core."),
        click.option("--rank-pattern", metavar="REGEX", help="Its first group is the rank in a file's name."),
        click.option("--dask", metavar="ADDRESS", help="Read on this Dask cluster, which must see the same files."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def say(message: str) -> None:
    terminal.write([[("tracediff: ", "bold"), (message, "")]], sys.stderr)


def read(paths: tuple[str, ...], *, tables: bool = False, dask: str | None = None, **options: Any) -> list[Report]:
    restrict_to_readers_of(discover(list(paths)))
    with _progress_bar() as progress, _executor(dask) as executor:
        return Query(list(paths), executor=executor, progress=progress, **options).reports(tables=tables)


def compare_numbers(before: str, after: str, jobs: int | None) -> Comparison:
    restrict_to_readers_of(discover([before, after]))
    return diff(before, after, jobs=jobs)


@contextlib.contextmanager
def _executor(address: str | None) -> Iterator[Any]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError as error:
        raise TracediffError("--dask needs Dask: install tracediff with its 'dask' extra") from error
    try:
        client = Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise TracediffError(f"cannot reach the Dask scheduler at {address}: {error}") from error
    with client:
        yield client.get_executor(pure=False)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Appears only on a terminal, and only once the work has proved long."""
    began = time.monotonic()
    bar: Any = None
    with contextlib.ExitStack() as stack:

        def update(done: int, total: int) -> None:
            nonlocal bar
            if bar is None and time.monotonic() - began > _PROGRESS_AFTER_SECONDS:
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
                bar.add_task("reading")
            if bar is not None:
                bar.update(bar.task_ids[0], completed=done, total=total)

        yield update if sys.stderr.isatty() else None
