"""What `--numbers` costs a step, and how long a comparison takes: python -m benches.comparison"""

import os
import sys
import tempfile
from pathlib import Path

from benches.copies import copy_summaries
from benches.measure import TRACEDIFF, Cost, once, row
from tests.support.ranks import loopback

JOB = [sys.executable, Path(__file__).with_name("jobs") / "summarised.py"]


def summarised(folder: Path, *sizes: int) -> tuple[Cost, Path]:
    cost = once([TRACEDIFF, "run", "--numbers", "-o", folder, "--", *JOB, *sizes])
    return cost, next(folder.rglob("*.tdn"))


def step(folder: Path) -> None:
    """Eight layers of width 1,024 have 101 million parameters."""
    plain = once([*JOB, 8, 1024, 256, 5])
    (own, large), (_, small) = (summarised(folder / str(width), 8, width, 256, 5) for width in (1024, 32))
    times = float(own.output.split()[0]) / float(plain.output)
    memory = 100 * (own.megabytes / plain.megabytes - 1)
    row("a summarised step", f"{times:.2f} times {float(plain.output):.1f} s, {memory:+.1f}% peak memory")
    row("its recording", f"{large.stat().st_size:,} bytes, and {small.stat().st_size:,} at width 32")


def comparison(folder: Path) -> None:
    """A hundred layers have 1,000 modules."""
    os.environ.update(RANK="63", WORLD_SIZE="64")
    for name in ("before", "after"):
        copy_summaries(summarised(folder / name, 100, 16, 16, 20)[1], 64)
    cost = once([TRACEDIFF, "diff", "--numbers", folder / "before", folder / "after"])
    row("64 ranks, 1,000 modules, 20 steps", f"{cost}: {cost.output.splitlines()[0]}")


if __name__ == "__main__":
    os.environ.update(loopback())
    for part in (step, comparison):
        with tempfile.TemporaryDirectory() as scratch:
            part(Path(scratch))
