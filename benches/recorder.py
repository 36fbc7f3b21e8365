"""What recording costs: python -m benches.recorder [overhead] [flood] [soak]"""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tracediff
from benches.measure import TRACEDIFF, once, row
from tests.support.ranks import free_port, loopback

JOBS = Path(__file__).with_name("jobs")
STEP_SECONDS = 0.1


def launch(job: str, arguments: list[object], ranks: int, recording: list[object] | None) -> list[float]:
    torchrun = [Path(sys.executable).with_name("torchrun"), "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    recorder = [] if recording is None else [TRACEDIFF, "run", *recording, "--"]
    cost = once([*recorder, *torchrun, f"--nproc-per-node={ranks}", JOBS / job, *arguments])
    return list(map(float, cost.output.split()))


def step_by_step(detail: str | None, batch: int) -> tuple[float, float]:
    """The CPU time of a step, unrecorded and recorded. The two jobs take turns, so the machine's drift hits both."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as pipes, ThreadPoolExecutor() as pool:
        first, second = f"{scratch}/first", f"{scratch}/second"
        for turn, rank in itertools.product((first, second), range(2)):
            os.mkfifo(f"{turn}{rank}")
            pipe = pipes.enter_context(open(f"{turn}{rank}", "r+b", buffering=0))
            pipe.write(b"." if turn == first else b"")
        recording = None if detail is None else ["-o", f"{scratch}/recording", "--detail", detail]
        plain = pool.submit(launch, "transformer.py", [batch, first, second], 2, None)
        recorded = pool.submit(launch, "transformer.py", [batch, second, first], 2, recording)
        return plain.result()[0], recorded.result()[0]


def overhead() -> None:
    batch = round(16 * STEP_SECONDS / step_by_step(None, 16)[0])
    for detail in ("autograd", "collectives", None):
        rounds = [step_by_step(detail, batch) for _ in range(5)]
        shares = sorted(recorded / plain - 1 for plain, recorded in rounds)
        row(
            f"--detail {detail}" if detail else "unrecorded against itself",
            f"{statistics.median(shares):+.1%} (rounds from {shares[0]:+.1%} to {shares[-1]:+.1%}) "
            f"of {1000 * statistics.median(plain for plain, _ in rounds):.0f} ms",
        )


def endure(work: str, job: str, argument: int, ranks: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        memory = launch(job, [argument], ranks, ["-o", folder, "--journal-megabytes", 16])
        report = tracediff.analyze(folder)
        largest = max(file.stat().st_size for file in Path(folder).rglob("*.tdj")) / 2**20
        count = report.groups["collectives"].max()
    row(work, f"{report.status}, {count!r} collectives; MB after each tenth: {memory}; journal {largest:.1f} of 16 MB")


def flood() -> None:
    endure("a million collectives", "flood.py", 1_000_000, 1)


def soak() -> None:
    endure("a soak of 20 minutes", "soak.py", 20, 2)


if __name__ == "__main__":
    os.environ.update(loopback(), BENCH_PID=str(os.getpid()))
    for part in (overhead, flood, soak):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
