"""What recording costs: python -m benches.recorder [overhead] [flood] [soak]"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import tracediff
from benches.measure import TRACEDIFF, once, row
from tests.support.ranks import free_port, loopback

JOBS = Path(__file__).with_name("jobs")


def launch(job: str, argument: int, ranks: int, recording: list[object] | None) -> list[float]:
    torchrun = [Path(sys.executable).with_name("torchrun"), "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    recorder = [] if recording is None else [TRACEDIFF, "run", *recording, "--"]
    return list(
        map(float, once([*recorder, *torchrun, f"--nproc-per-node={ranks}", JOBS / job, argument]).output.split())
    )


def overhead(folder: Path) -> None:
    modes = {"plain": None} | {detail: ["-o", folder, "--detail", detail] for detail in ("collectives", "autograd")}
    rounds = [{name: launch("transformer.py", 100, 2, mode)[0] for name, mode in modes.items()} for _ in range(7)]
    row("CPU time of a step, unrecorded", f"{1000 * statistics.median(times['plain'] for times in rounds):.0f} ms")
    for name in list(modes)[1:]:
        shares = sorted(times[name] / times["plain"] - 1 for times in rounds)
        row(f"--detail {name}", f"{statistics.median(shares):+.1%} (rounds from {shares[0]:+.1%} to {shares[-1]:+.1%})")


def endure(work: str, job: str, argument: int, ranks: int, folder: Path) -> None:
    memory = launch(job, argument, ranks, ["-o", folder, "--journal-megabytes", 16])
    report = tracediff.analyze(folder)
    largest = max(file.stat().st_size for file in folder.rglob("*.tdj")) / 2**20
    count = report.groups["collectives"].max()
    row(work, f"{report.status}, {count!r} collectives; MB after each tenth: {memory}; journal {largest:.1f} of 16 MB")


def flood(folder: Path) -> None:
    endure("a million collectives", "flood.py", 1_000_000, 1, folder)


def soak(folder: Path) -> None:
    endure("a soak of 20 minutes", "soak.py", 20, 2, folder)


if __name__ == "__main__":
    os.environ.update(loopback(), BENCH_PID=str(os.getpid()))
    for part in (overhead, flood, soak):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
