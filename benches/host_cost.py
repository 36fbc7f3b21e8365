"""The host time that recording adds: python -m benches.host_cost [--detail D] [--rounds N] [WORK...]"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benches.measure import row
from tests.support.ranks import loopback

JOB = [sys.executable, str(Path(__file__).with_name("jobs") / "host_bound.py")]
#: For these the cost is given in microseconds, divided by the calls in a step.
CALLS_IN_A_STEP = {"call": 1, "new_shapes": 1, "keyed": 100, "pure_python": 1}
WORK = [*CALLS_IN_A_STEP, "trainer", "fsdp2", "own_code"]


def side_by_side(work: str, detail: str) -> tuple[float, float]:
    """The CPU seconds of a plain and a recorded step. Both share a core, since the speed of each core drifts."""
    commands = [[*JOB, work], [sys.executable, "-m", "tracediff", "run", "--detail", detail, "--", *JOB, work]]
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1" if work == "trainer" else "2"}
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | loopback() | place, "stderr": subprocess.DEVNULL}
        jobs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options) for command in commands]
        plain, recorded = (float(job.communicate()[0].partition("cpu_seconds")[2].split()[0]) for job in jobs)
    return plain, recorded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", nargs="*", default=WORK)
    parser.add_argument("--detail", default="autograd")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for work in options.work:
        rounds = [side_by_side(work, options.detail) for _ in range(options.rounds)]
        if work in CALLS_IN_A_STEP:
            unit, costs = " us", [1e6 * (after - before) / CALLS_IN_A_STEP[work] for before, after in rounds]
        else:
            unit, costs = "%", [100 * (after / before - 1) for before, after in rounds]
        costs.sort()
        spread = f"rounds from {costs[0]:+.1f} to {costs[-1]:+.1f}"
        row(work, f"{costs[len(costs) // 2]:+.1f}{unit} ({spread}) on a step of {1000 * rounds[0][0]:.3g} ms")


if __name__ == "__main__":
    main()
