"""Times whole processes."""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

TRACEDIFF = str(Path(sys.executable).with_name("tracediff"))


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.3f} s, {self.megabytes:.0f} MB"


def once(command: list[object]) -> Cost:
    # GNU time starts the command, since a child of this process would inherit its peak memory.
    began = time.perf_counter()
    done = subprocess.run(
        ["/usr/bin/time", "--format", "%M", *map(str, command)],
        capture_output=True,
        text=True,
        env={name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"},
    )
    seconds = time.perf_counter() - began
    if done.returncode > 1 or "Traceback" in done.stderr:
        sys.exit(f"{command} failed:\n{done.stderr}")
    return Cost(seconds, int(done.stderr.split()[-1]) / 1024, done.stdout)


def in_turn(*commands: list[object], rounds: int = 7) -> list[Cost]:
    """The median of each, after a round that fills the page cache. Taking turns spreads any drift over all."""
    costs = [[once(command) for command in commands] for _ in range(rounds + 1)][1:]
    return [
        Cost(statistics.median(cost.seconds for cost in own), max(cost.megabytes for cost in own), own[0].output)
        for own in zip(*costs, strict=True)
    ]


def row(work: str, result: object) -> None:
    print(f"| {work} | {result} |", flush=True)
