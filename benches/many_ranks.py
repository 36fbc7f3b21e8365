"""Time and memory for a large job's full journals: python -m benches.many_ranks FOLDER RANKS MEGABYTES"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benches.copies import copy_journal
from benches.measure import TRACEDIFF, once, row
from tests.support.ranks import loopback


def be_job(folder: str, ranks: str, megabytes: str) -> None:
    """The copies appear while `run` watches the folder."""
    place = {"RANK": str(int(ranks) - 1), "WORLD_SIZE": ranks}
    job = [sys.executable, str(Path(__file__).with_name("jobs") / "repeating.py"), ranks, folder, megabytes]
    subprocess.run(job, env=os.environ | place, check=True)
    copy_journal(next(Path(folder).rglob("rank*.tdj")), int(ranks))


def main(parent: str, ranks: str, megabytes: str) -> None:
    os.environ.update(loopback())
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        job = [sys.executable, "-m", "benches.many_ranks", "--job", folder, ranks, megabytes]
        watched = once([TRACEDIFF, "run", "-o", folder, "--journal-megabytes", megabytes, "--", *job])
        analysed = once([TRACEDIFF, "analyze", folder])
    work = f"{ranks} journals of {megabytes} MB"
    row(f"{work}, in run", f"{watched.megabytes:.0f} MB, unless that is the job's own")
    row(f"{work}, in analyze", f"{analysed}: {analysed.output.splitlines()[-1][:80]}")


if __name__ == "__main__":
    be_job(*sys.argv[2:]) if sys.argv[1] == "--job" else main(*sys.argv[1:])
