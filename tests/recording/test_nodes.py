"""One verdict for a job of several nodes, each with its own `tracediff run`, and for a job that restarts."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import tracediff
from tests.support.cli import forked, torchrun
from tests.support.programs import program
from tests.support.ranks import free_port, kill_with_children, wait_until
from tests.support.verdicts import verdict

KILL = ("--stall-after", "3", "--on-stall", "kill")
STEPS = "for step in range(4):\n    dist.all_reduce(x)\n"


@pytest.fixture
def nodes(run, tmp_path):
    """Starts two nodes of one rank each. A later `-o` replaces the one that `Run` gives."""

    def start(body, *options, shared=True):
        place = ("--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port()))
        folder = ("-o", str(tmp_path / "shared")) * shared
        return [run(program(body), torchrun(1, *place, "--node-rank", node), *folder, *options) for node in "01"]

    return start


def reports(folder):
    return [json.loads(path.read_text()) for path in folder.rglob("report.json")]


def first_findings(folder):
    return [(report["findings"][0]["kind"], report["findings"][0]["culprit_ranks"]) for report in reports(folder)]


def test_work_on_one_node_is_progress_for_all(nodes, tmp_path):
    body = """
    model, end = Net(), time.monotonic() + 8
    while rank == 1 and time.monotonic() < end:
        sum(model(x)).backward()
    dist.barrier()
    """
    jobs = nodes(body, *KILL)
    assert [job.wait() for job in jobs] == [0, 0], [job.output() for job in jobs]
    assert [(report["status"], report["missing_ranks"]) for report in reports(tmp_path / "shared")] == [("ok", [])] * 2


def test_a_stall_is_judged_once_and_ends_every_node(nodes, tmp_path):
    hook = f"echo >>{tmp_path}/calls"
    jobs = nodes(STEPS + "while rank == 1:\n    pass\ndist.barrier()", *KILL, "--on-fault", hook)
    assert [job.wait() for job in jobs] == [1, 1]
    assert all("rank 1 is stuck" in job.output() for job in jobs), [job.output() for job in jobs]
    assert first_findings(tmp_path / "shared") == [("rank-stuck", [1])] * 2
    (path,) = (tmp_path / "calls").read_text().split()
    assert json.loads(Path(path).read_text())["status"] == "faulty"
    assert verdict(tmp_path / "shared") == [("rank-stuck", [1])]


@pytest.mark.parametrize("dies", ["judge", "other"])
def test_a_node_that_dies_is_a_finding(nodes, tmp_path, dies):
    jobs = nodes('open("ready", "w").close()\nwhile True:\n    dist.all_reduce(x)\n    time.sleep(0.05)', *KILL)
    wait_until(lambda: all((job.folder / "ready").exists() for job in jobs))
    (verdict_file,) = (tmp_path / "shared").glob(".tracediff-nodes/*/verdict-*.json")
    judge = json.loads(verdict_file.read_text())["judge"]
    is_judge = [any(judge in file.path for file in psutil.Process(job.process.pid).open_files()) for job in jobs]
    victim = is_judge.index(dies == "judge")
    kill_with_children(jobs[victim].process.pid)
    assert jobs[1 - victim].wait() != 0
    assert first_findings(tmp_path / "shared") == [("host-lost", [victim])] * 2, jobs[1 - victim].output()
    assert reports(tmp_path / "shared")[0]["hosts_to_drain"] == [os.uname().nodename]


def test_without_a_shared_folder_a_node_that_waits_is_left_alone(nodes):
    body = (
        STEPS
        + """
while rank == 1 and not os.path.exists("go"):
    sum(Net()(x)).backward()
dist.barrier()
"""
    )
    waiting, working = nodes(body, *KILL, shared=False)
    waiting.wait_for("leaving the job alone")
    (working.folder / "go").touch()
    assert (waiting.wait(), working.wait()) == (0, 0)
    assert "rank 1, whose record is missing" in waiting.output()


def test_ranks_that_are_no_children_of_the_command_are_watched(run, tmp_path):
    """As under srun, whose ranks are started by a daemon."""
    source = program(STEPS + "if rank == 1:\n    time.sleep(1e6)\ndist.barrier()")
    command = ["sh", "-c", "env -0 >environment.part; mv environment.part environment; sleep 1000"]
    job = run(source, command, "--stall-after", "3")
    wait_until((job.folder / "environment").exists)
    environment = dict(entry.split("=", 1) for entry in (job.folder / "environment").read_text().split("\0")[:-1])
    daemon = psutil.Popen(torchrun(2), cwd=job.folder, env=environment)
    try:
        job.wait_for("error[")
        assert "rank 1 is stuck" in job.output()
    finally:
        kill_with_children(daemon.pid)
        daemon.wait()


RESTARTING = ("--nnodes", "1", "--max-restarts", "1", "--rdzv-backend", "c10d", "--local-addr", "127.0.0.1")


@pytest.mark.parametrize(("then", "status", "last"), [("pass", 0, "ok"), ("time.sleep(1e6)", 1, "faulty")])
def test_the_verdict_after_a_restart_is_of_the_new_attempt(run, then, status, last):
    body = f"""
    dist.barrier()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        assert rank == 0
    elif rank == 0:
        {then}
    dist.barrier()
    """
    command = torchrun(2, *RESTARTING, "--rdzv-endpoint", f"127.0.0.1:{free_port()}")
    options = ("--stall-after", "8", "--on-stall", "kill")
    job = run(program(body), command, *options, environment={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert job.wait() == status, job.output()
    assert "attempt 0: rank 1 raised AssertionError" in job.output()
    (live,) = reports(job.traces)
    assert [(each["status"], each["is_reported"]) for each in live["attempts"]] == [("faulty", False), (last, True)]
    assert verdict(job.traces) == [("rank-raised", [1])]
    assert (
        tracediff.analyze(job.traces, attempt="last").status == tracediff.analyze(job.traces, attempt=1).status == last
    )
    with pytest.raises(tracediff.TracediffError, match="the last is 1"):
        tracediff.analyze(job.traces, attempt=2)


def test_a_wrapper_in_a_pod_with_rank_set_is_no_rank(run):
    wrapper = f"import subprocess, sys, torch; sys.exit(subprocess.call({torchrun(2)}))"
    source = program("assert rank == 0, 'no data'\ndist.init_process_group('gloo')", init=False)
    job = run(source, [sys.executable, "-c", wrapper], environment={"RANK": "0", "WORLD_SIZE": "2"})
    assert job.wait() == 1
    report = tracediff.analyze(job.traces)
    assert (len(report.attempts), report.findings[0].summary) == (1, "rank 1 raised AssertionError"), report


def test_ctrl_c_on_a_job_that_hangs_gives_the_diagnosis(run):
    body = STEPS + 'if rank == 1:\n    time.sleep(7), open("ready", "w").close(), time.sleep(1e6)\ndist.barrier()'
    job = run(program(body), forked(2))
    wait_until((job.folder / "ready").exists)
    job.process.send_signal(signal.SIGINT)
    job.wait()
    assert first_findings(job.traces) == [("rank-stuck", [1])], job.output()


def test_a_killed_rank_has_its_signal_and_its_memory(run):
    body = (
        STEPS
        + "if rank == 1:\n    held = torch.ones(1 << 27)\n    time.sleep(2), os.kill(os.getpid(), 9)\ndist.barrier()"
    )
    job = run(program(body), forked(2))
    job.wait()
    finding = tracediff.analyze(job.traces).findings[0]
    assert (finding.culprit_ranks, "SIGKILL" in finding.sides[0].text) == ([1], True)
    assert int(finding.details[0].split()[4]) > 4 * 2**27 / 1e6


@pytest.mark.parametrize("hook", ["exit 3;", "echo $$ >hook.pid; exec sleep 1000;"], ids=["fails", "hangs"])
def test_a_hook_that_fails_or_hangs_costs_the_job_nothing(run, hook):
    source = program("dist.all_reduce(x, op=dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM)")
    job = run(source, forked(2), "--on-fault", hook, "--keep-exit-status")
    try:
        assert job.wait() == 0
        assert "--on-fault command" in job.output() and reports(job.traces)[0]["status"] == "faulty"
    finally:
        for path in job.folder.glob("hook.pid"):
            kill_with_children(int(path.read_text()))
