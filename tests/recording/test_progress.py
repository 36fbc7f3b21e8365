"""What counts as progress, and what a signal means, under `tracediff run`."""

import os
import signal
import sys

import psutil
import pytest

import tracediff
from tests.support.cli import forked
from tests.support.programs import program
from tests.support.ranks import wait_until
from tests.support.verdicts import verdict

KILL = ("--stall-after", "3", "--on-stall", "kill")
#: Starts two ranks, passes no signal on, and outlives one.
LAUNCHER = """
import os, signal, subprocess, sys
signal.signal(signal.SIGTERM, lambda *_: None)
places = [os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
sys.exit(max([rank.wait() for rank in [subprocess.Popen([sys.executable, "job.py"], env=env) for env in places]]))
"""


@pytest.mark.parametrize("detail", ["autograd", "collectives"])
def test_a_long_evaluation_on_one_rank_is_no_stall(run, detail):
    body = """
    model = Net()
    dist.barrier()
    end = time.monotonic() + 7 * (rank == 0)
    with torch.no_grad():
        while time.monotonic() < end:
            model(x)
            time.sleep(0.2)
    assert sys.getprofile() is None
    dist.barrier()
    """
    job = run(program(body), forked(2), *KILL, "--detail", detail)
    assert (job.wait(), tracediff.analyze(job.traces).findings) == (0, []), job.output()


def test_a_loop_that_only_spins_is_a_stall_after_an_evaluation_too(run):
    body = """
    model = Net()
    dist.barrier()
    for _ in range(8 * rank):
        model(x), time.sleep(0.2)
    while torch.rand(()) < rank:
        pass
    dist.barrier()
    """
    job = run(program(body), forked(2), *KILL)
    assert (job.wait(), verdict(job.traces)) == (1, [("rank-stuck", [1])]), job.output()


def test_a_rank_that_put_its_old_handler_back_is_not_called_killed(ranks):
    body = """
    import pathlib, signal
    if rank == 1:
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
    dist.barrier()
    pathlib.Path(f"ready{rank}").touch()
    time.sleep(1e6)
    """
    job = ranks(program(body), record={"stall_after": 300})
    wait_until(lambda: len(list(job.folder.glob("ready*"))) == 3)
    for process in job.processes:
        process.terminate()
    assert job.join() == [-signal.SIGTERM] * 3
    assert tracediff.analyze(job.traces).ranks["ending"].to_list() == ["stopped"] * 3


def test_a_hang_after_a_signal_that_the_job_survived_is_reported(run):
    body = """
    import signal
    told = []
    signal.signal(signal.SIGTERM, lambda *_: told.append(True))
    dist.barrier()
    print("training", flush=True)
    while not told:
        time.sleep(0.05)
    for step in range(4):
        if (rank, step) == (1, 2):
            time.sleep(1e6)
        dist.all_reduce(x)
    """
    job = run(program(body), [sys.executable, "-c", LAUNCHER], *KILL)
    job.wait_for("training", times=2)
    for process in [*psutil.Process(job.process.pid).children(recursive=True), job.process]:
        os.kill(process.pid, signal.SIGTERM)
    assert job.wait() == 1
    report = tracediff.analyze(job.traces)
    assert (verdict(report), report.findings[0].collective.seq) == ([("rank-stuck", [1])], 4), job.output()
