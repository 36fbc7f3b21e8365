"""`tracediff run` with real launchers."""

import os
import signal
import sys
import time

import psutil
import pytest
import torch

import tracediff
from tests.support.cli import ROOT, forked, torchrun
from tests.support.cli import tracediff as cli
from tests.support.programs import program
from tests.support.ranks import free_port
from tests.support.verdicts import alarms, assert_quiet

KILL = ("--stall-after", "3", "--on-stall", "kill")
FOREVER = """
for step in range(10**9):
    dist.all_reduce(x)
    time.sleep(0.05 * rank)
    if step == 3:
        print("training", flush=True)
"""


def kinds(report):
    return [finding.kind for finding in report.findings]


def test_a_hang_is_reported_and_nothing_is_left_behind(run):
    pytest.importorskip("accelerate")
    job = run((ROOT / "examples/skipped_loss.py").read_text(), torchrun(3), *KILL)
    assert job.wait() == 1
    for expected in ("error[autograd-divergence]: rank 1", "image_head.weight", "if has_images:", "help:", "stacks"):
        assert expected in job.output()
    assert not any(map(psutil.pid_exists, tracediff.analyze(job.traces).ranks["pid"]))


def test_a_certain_mismatch_is_reported_at_once_and_the_job_left_alone(run):
    job = run(program("dist.barrier() if rank == 0 else dist.all_reduce(x)"), forked(3))
    job.wait_for("error[op-mismatch]: rank 0")
    assert job.process.poll() is None


def test_a_stall_that_ends_is_a_note(run):
    body = "dist.barrier()\nwhile rank and not os.path.exists('go'):\n    time.sleep(0.1)\ndist.barrier()"
    job = run(program(body), forked(2), "--stall-after", "2")
    job.wait_for("error[rank-stuck]: rank 1")
    (job.folder / "go").touch()
    assert job.wait() == 0
    assert_quiet(tracediff.analyze(job.traces))


def test_a_slow_start_is_no_stall(run):
    job = run(
        "import os, time\ntime.sleep(6 * int(os.environ['RANK']))\n" + program("dist.barrier()"), torchrun(2), *KILL
    )
    assert (job.wait(), tracediff.analyze(job.traces).findings) == (0, [])


def test_long_work_inside_torch_after_a_collective_is_no_stall(run):
    body = """
dist.barrier()
end = time.monotonic() + 8
while time.monotonic() < end:
    nn.Linear(2000, 2000)
dist.barrier()
"""
    job = run(program(body), forked(2), *KILL)
    assert (job.wait(), tracediff.analyze(job.traces).findings) == (0, []), job.output()


@pytest.mark.skipif(not hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), reason="gloo has no Flight Recorder")
def test_a_long_wait_and_long_work_within_one_line_are_one_stall(run):
    body = """
from itertools import repeat, takewhile
weights = takewhile(lambda _: time.time() < os.path.getmtime("go") + 10, repeat(torch.empty(2000, 2000)))
dist.barrier()
while rank and not os.path.exists("go"):
    time.sleep(0.1)
dist.barrier(), list(map(nn.init.normal_, weights))
"""
    job = run(program(body), forked(2), "--stall-after", "4")
    job.wait_for("error[rank-stuck]: rank 1")
    (job.folder / "go").touch()
    assert (job.wait(), job.output().count("no rank has made progress")) == (0, 1), job.output()


def test_time_spent_suspended_is_no_stall(run):
    body = """
for step in range(3):
    print("training", flush=True)
    for _ in range(15 * rank):
        time.sleep(0.1)
    dist.barrier()
"""
    job = run(program(body), forked(2), "--stall-after", "5", "--on-stall", "kill")
    job.wait_for("training", times=4)
    time.sleep(0.5)
    supervisor = psutil.Process(job.process.pid)
    family = [supervisor, *supervisor.children(recursive=True)]
    for process in family:
        process.suspend()
    time.sleep(6)
    for process in family:
        process.resume()
    assert (job.wait(), tracediff.analyze(job.traces).findings) == (0, []), job.output()


def test_ranks_that_the_script_spawns_are_recorded(run):
    source = """
import torch
def main(rank):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    torch.distributed.barrier()
    assert rank == 0, "no good"
    torch.distributed.barrier()
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, nprocs=2)
"""
    job = run(source, [sys.executable, "job.py"])
    assert job.wait() == 1
    (finding,) = tracediff.analyze(job.traces).findings
    assert (finding.kind, finding.culprit_ranks, finding.causes[0].line) == ("rank-raised", [1], 6)


def test_a_test_that_expects_a_rank_to_raise_passes(run):
    source = """
import contextlib, torch
def main(rank):
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    assert rank == 0, "no good"
    torch.distributed.barrier()
with contextlib.suppress(torch.multiprocessing.ProcessRaisedException):
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    job = run(source, [sys.executable, "job.py"])
    assert job.wait() == 0, job.output()
    assert [finding.severity for finding in tracediff.analyze(job.traces).findings] == ["note"]


@pytest.mark.parametrize("own_handler", ["", "1"])
def test_a_segmentation_fault_gets_no_advice_about_memory(run, own_handler):
    body = "import ctypes\ndist.barrier()\nif rank == 1:\n    ctypes.string_at(0)\ndist.barrier()"
    job = run(program(body), torchrun(2), environment={"PYTHONFAULTHANDLER": own_handler})
    assert job.wait() == 1
    (finding,) = tracediff.analyze(job.traces).findings
    assert (finding.kind, finding.culprit_ranks) == ("rank-killed", [1])
    assert "SIGSEGV" in finding.summary and "native code crashed" in finding.help
    assert "native code crashed" in job.output()


@pytest.mark.job
def test_a_rerun_gets_a_recording_of_its_own(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch\ntorch.ones(1, requires_grad=True).sum().backward()\n1 / int(sys.argv[1])"
    )
    statuses = [cli("run", "--", sys.executable, "job.py", n, cwd=tmp_path, quiet=False).returncode for n in (0, 1)]
    assert statuses == [1, 0]
    assert kinds(tracediff.analyze(tmp_path / "tracediff-runs")) == ["other-runs"]
    assert [line[:4] for line in cli("check", tmp_path / "tracediff-runs").stdout.splitlines()[-2:]] == ["FAIL", "PASS"]


def test_after_an_elastic_restart_the_first_failure_is_reported(run):
    body = """
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=world)
for step in range(4):
    assert (attempt, rank, step) != ("0", 1, 2)
    dist.all_reduce(x)
"""
    job = run(program(body, init=False), torchrun(2, "--max-restarts", "1"))
    job.wait()
    report = tracediff.analyze(job.traces)
    assert (kinds(report), report.findings[0].culprit_ranks, report.attempt) == (["rank-raised", "restarted"], [1], 0)


def test_a_fault_is_reported_in_full_only_once(run):
    body = "dist.barrier()\ndist.barrier() if rank else dist.all_reduce(x)"
    job = run(program(body), torchrun(2), "--stall-after", "4", "--on-stall", "kill")
    assert job.wait() == 1
    assert job.output().count("first divergent collective") == 1, job.output()
    assert "as reported above, error[op-mismatch]" in job.output().splitlines()[-2]


def test_two_nodes_make_one_run_and_one_alone_accuses_no_one(run):
    body = "for step in range(4):\n    if (rank, step) == (3, 2):\n        time.sleep(1e6)\n    dist.all_reduce(x)"
    meeting = ("--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port()))
    nodes = [run(program(body), torchrun(2, *meeting, "--node-rank", node), "--stall-after", "3") for node in "01"]
    for node in nodes:
        node.wait_for("stacks, innermost first")
    for node in nodes:
        node.process.terminate()
    for node in nodes:
        node.wait()
    both = tracediff.analyze(nodes[0].traces, nodes[1].traces)
    assert [(finding.kind, finding.culprit_ranks) for finding in both.findings] == [("rank-stuck", [3])], str(both)
    first = tracediff.analyze(nodes[0].traces)
    assert (first.status, first.missing_ranks, first.findings[0].suspect_ranks) == ("inconclusive", [2, 3], [2, 3])
    assert not any(finding.culprit_ranks for finding in first.findings) and "error[" not in nodes[0].output()
    assert tracediff.analyze(nodes[1].traces).findings[0].culprit_ranks == [3]


@pytest.mark.parametrize("stop", ["ctrl-c", "sigterm", "sigterm-to-all"])
def test_being_stopped_is_no_fault(run, stop):
    job = run(program(FOREVER), torchrun(3))
    job.wait_for("training", times=3)
    if stop == "sigterm-to-all":
        for process in reversed(psutil.Process(job.process.pid).children(recursive=True)):
            process.terminate()
            time.sleep(0.01)
    os.kill(job.process.pid, signal.SIGINT if stop == "ctrl-c" else signal.SIGTERM)
    assert job.wait() != 0
    report = tracediff.analyze(job.traces)
    assert (report.status, kinds(report), alarms(report)) == ("ok", ["interrupted"], []), str(report)


def test_a_command_that_does_not_exist_is_bad_usage(tmp_path):
    done = cli("run", "--", "no-such-launcher", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n"), list(tmp_path.rglob("*.tdj"))) == (2, 1, [])
