"""A call's host time beside torch's Flight Recorder, on the stand-in for a GPU: python -m benches.flight_recorder"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

from benches.measure import TRACEDIFF, once, row
from tests.support import no_gpu
from tests.support.ranks import loopback

JOB = [sys.executable, Path(__file__).with_name("jobs") / "on_nccl.py"]
ROUNDS = 3


def microseconds(is_recorded: bool, entries: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        variables = no_gpu.environment(Path(folder)) | {"TORCH_FR_BUFFER_SIZE": entries}
        job = ["env", *(f"{name}={value}" for name, value in variables.items()), *JOB]
        return 1e6 * float(once([TRACEDIFF, "run", "-o", folder, "--", *job] if is_recorded else job).output.split()[0])


if __name__ == "__main__":
    os.environ.update(loopback())
    cases = [(is_recorded, entries) for is_recorded in (False, True) for entries in (0, 2000)]
    rounds = [[microseconds(*case) for case in cases] for _ in range(ROUNDS)]
    for (is_recorded, entries), times in zip(cases, zip(*rounds, strict=True), strict=True):
        work = f"tracediff {'on' if is_recorded else 'off'}, Flight Recorder {'on' if entries else 'off'}"
        row(work, f"{statistics.median(times):.1f} us (from {min(times):.1f} to {max(times):.1f})")
