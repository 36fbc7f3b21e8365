import contextlib
import os
import sys
from typing import Any

import click

from tracediff._cli import common
from tracediff._core import TracediffError
from tracediff._record.settings import DEFAULT_JOURNAL_MEGABYTES, DEFAULT_STALL_AFTER, DETAILS, Settings, parse_steps
from tracediff._render import terminal

_POSITIVE = click.FloatRange(0, 1e9, min_open=True)


@click.command(cls=common.ExamplesFirst, context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option(
    "-o", "--output", "folder", default="tracediff-runs", metavar="DIR", help="Each run gets a new folder here."
)
@click.option(
    "--stall-after",
    type=_POSITIVE,
    default=DEFAULT_STALL_AFTER,
    metavar="SECONDS",
    help="Report after this long without progress.",
)
@click.option("--on-stall", type=click.Choice(["report", "kill"]), default="report", help="What to do at a stall.")
@click.option("--on-fault", metavar="COMMAND", help="Run this at a fault, with the path of report.json.")
@click.option("--keep-exit-status", is_flag=True, help="Exit as the job did, whatever was found.")
@click.option("--detail", type=click.Choice(DETAILS), default="autograd", help="How much to record.")
@common.expect_ranks_option
@click.option("--run-id", default="", metavar="ID", help="Name the run; give every node the same name.")
@click.option("--no-source", is_flag=True, help="Keep your source code out of the recording.")
@click.option(
    "--checksum-every",
    type=click.IntRange(0),
    default=0,
    metavar="STEPS",
    help="Compare every element of the replicas this often.",
)
@click.option("--numbers", is_flag=True, help="Also summarise the numbers of some steps, for `diff --numbers`.")
@click.option(
    "--numbers-steps", type=parse_steps, default="", metavar="STEPS", help="Summarise these steps, such as 0-4,500."
)
@click.option(
    "--journal-megabytes",
    type=_POSITIVE,
    default=DEFAULT_JOURNAL_MEGABYTES,
    metavar="N",
    help="The most that a rank's journal takes on disk.",
)
@click.option(
    "--user-package",
    "user_packages",
    multiple=True,
    metavar="NAME",
    help="Treat this installed package as your own code.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    on_stall: str,
    on_fault: str | None,
    keep_exit_status: bool,
    expect_ranks: int | None,
    no_source: bool,
    **options: Any,
) -> None:
    """tracediff run -- torchrun --nproc-per-node 4 train.py
    tracediff run --stall-after 30 --on-stall kill -- accelerate launch train.py
    srun tracediff run -o /shared/runs --on-fault ./notify -- torchrun --nnodes 4 ... train.py

    Record an unchanged job, and report while it hangs.

    Nodes that share the folder of -o reach one verdict.

    Exits with the job's own status; or with 1 if it killed the job, or the job exited 0 with a fault.
    """
    if os.name != "posix":
        raise TracediffError("recording needs Linux or macOS; here tracediff can only analyse")
    from tracediff._launch.supervisor import Policy, Supervisor

    # The job goes on even if no one reads what is said about it.
    def say(message: str) -> None:
        with contextlib.suppress(OSError):
            common.say(message)

    def show(lines: list[terminal.Line]) -> None:
        with contextlib.suppress(OSError):
            terminal.write(lines, sys.stderr)

    options["numbers"] |= bool(options["numbers_steps"])
    policy = Policy(on_stall == "kill", on_fault, keep_exit_status)
    supervisor = Supervisor(command, Settings(source=not no_source, **options), policy, say, show)
    sys.exit(supervisor.run(expect_ranks))
