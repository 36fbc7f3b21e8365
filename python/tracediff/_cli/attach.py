import sys
from pathlib import Path

import click

from tracediff._cli import common, formats
from tracediff._core import TracediffError
from tracediff._permissions import restrict_file


@click.command(cls=common.ExamplesFirst)
@click.argument("pids", metavar="[PID]...", nargs=-1, type=click.IntRange(1, 1 << 22))
@click.option(
    "--watch",
    type=click.FloatRange(0, 1e6, min_open=True),
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="Watch for this long before judging.",
)
@click.option("--save", type=click.Path(dir_okay=False, path_type=Path), help="Keep the snapshot, for `analyze`.")
@click.option("--no-source", is_flag=True, help="Keep your source code out of the snapshot.")
@formats.options
def attach(
    pids: tuple[int, ...], watch: float, save: Path | None, no_source: bool, format_name: str, output: Path | None
) -> None:
    """tracediff attach
    tracediff attach 4242 --watch 30
    tracediff attach --save "$(hostname).json"

    Diagnose a running job that was never recorded.

    A PID is a rank, or any ancestor of ranks. With none, it takes your own job on this host. It reads the ranks'
    stacks from outside, and changes nothing in them.
    """
    if sys.platform != "linux":
        raise TracediffError("attach needs Linux; here, analyse the output of `py-spy dump` instead")
    # Every other command would pay for these imports.
    import socket
    import tempfile

    from tracediff._attach import ranks, snapshot

    found = ranks.find(pids)
    if sys.stderr.isatty():
        common.say(f"watching {len(found)} of the job's processes for {watch:g} s")
    text, quoted = snapshot.take(found, watch, with_source=not no_source)
    with tempfile.TemporaryDirectory() as folder:
        path = save or Path(folder, socket.gethostname())
        restrict_file(path, quoted)
        path.write_text(text, encoding="utf-8")
        (report,) = common.read((str(path), *snapshot.other_evidence(found)))
        formats.finish(report, format_name, output, strict=False)
