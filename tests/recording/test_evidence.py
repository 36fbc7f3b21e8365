"""What is left after a hang, a kill or a wrap, and what is kept out."""

import os
import random
import signal
import sys
import time

import polars as pl
import psutil
import pytest
import torch

import tracediff
from tests.support.cli import forked, torchrun
from tests.support.no_gpu import gpu_program, needs_stand_in
from tests.support.programs import program
from tests.support.ranks import wait_until
from tests.support.verdicts import assert_quiet, verdict


def test_sigkill_at_50_moments_loses_no_collective(ranks):
    body = """
counter = os.open("issued", os.O_WRONLY | os.O_CREAT)
for count in range(1, 10**9):
    dist.all_reduce(x[: 1 + count % 3], async_op=count % 2 == 0)
    os.pwrite(counter, b"%12d" % count, 0)
"""
    moments = random.Random(50)
    for attempt in range(50):
        # Every other journal is so small that it wraps all the time.
        job = ranks(program(body), 1, record={"journal_megabytes": 0.07 if attempt % 2 else 64})
        counter = job.folder / "issued"
        wait_until(lambda counter=counter: counter.exists() and counter.stat().st_size)
        time.sleep(moments.uniform(0, 0.4))
        job.close()
        report = tracediff.analyze(job.traces)
        issued, seqs = int(counter.read_bytes()), report.collectives["seq"]
        assert seqs[-1] in (issued, issued + 1) and seqs[-1] - seqs[0] + 1 == len(seqs), attempt
        assert (seqs[0] == 1 or attempt % 2) and "error" not in [finding.severity for finding in report.findings]


def test_journals_that_wrapped_at_different_points_still_align(ranks):
    body = """
own = [dist.new_group([member]) for member in range(world)][rank]
for step in range(2500):
    for _ in range(rank):
        dist.barrier(own)
    dist.all_reduce(x)
if rank == 1:
    dist.barrier()
dist.all_reduce(x)
"""
    job = ranks(program(body), record={"journal_megabytes": 0.07})
    report = job.report()
    assert (verdict(report), report.first_divergence.collective.seq) == ([("op-mismatch", [1])], 2501)
    assert report.first_divergence.causes[0].line == job.line_of("if rank == 1")
    starts = report.collectives.filter(group="0").group_by("rank").agg(pl.col("seq").min())["seq"]
    assert starts.min() > 1 and starts.n_unique() == 3
    assert max(path.stat().st_size for path in job.traces.glob("*.tdj")) <= 0.07 * 2**20


def test_a_wait_that_ended_leaves_no_call_pending(ranks):
    body = "time.sleep(3 * (rank == 0))\ndist.barrier()\ndist.barrier()"
    report = tracediff.analyze(ranks(program(body)).succeed().traces)
    assert (report.status, report.collectives.filter(state="pending").height) == ("ok", 0)


def test_a_wait_that_ended_has_no_part_in_a_later_hang(run):
    body = f"""
dist.barrier()
while rank == 0 and not os.path.exists("go"):
    time.sleep(0.1)
dist.barrier()
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), {int(signal.SIGSTOP)})
dist.barrier()
"""
    job = run(program(body), forked(3), "--stall-after", "3")
    job.wait_for("error[rank-stuck]: rank 0")
    (job.folder / "go").touch()
    job.wait_for("error[", times=2)
    report = tracediff.analyze(job.traces)
    assert (verdict(report), report.first_divergence.collective.seq) == ([("rank-stuck", [1])], 4), job.output()


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=needs_stand_in)], ids=["gloo", "nccl"])
def test_a_rank_that_is_slow_after_a_pause_is_not_said_to_wait_still(run, gpu):
    body = """
dist.barrier()
y = y if dist.get_backend() == "nccl" else torch.ones(1)
while rank == 0 and not os.path.exists("go"):
    time.sleep(0.1)
dist.all_reduce(y)
y.sum().item()
if rank == 1:
    time.sleep(1.5)
dist.barrier()
"""
    job = run((gpu_program if gpu else program)(body), forked(3), "--stall-after", "4", gpu=gpu)
    job.wait_for("error[rank-stuck]: rank 0")
    (job.folder / "go").touch()
    assert job.wait() == 0
    assert "error[" not in job.output().partition("the job went on")[2], job.output()


def test_a_rank_that_polls_a_call_waits_for_it(ranks):
    body = """
    dist.all_reduce(x)
    if rank == 1:
        time.sleep(1e6)
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        time.sleep(0.05)
    """
    report = ranks(program(body)).report()
    assert verdict(report) == [("rank-stuck", [1])], str(report)


def test_a_long_wait_for_a_rank_whose_record_just_stops_is_not_called_short(ranks):
    job = ranks(
        program(f"dist.barrier()\nif rank == 1:\n    os.kill(os.getpid(), {int(signal.SIGSTOP)})\ndist.barrier()")
    )
    wait_until(lambda: psutil.Process(job.processes[1].pid).status() == psutil.STATUS_STOPPED, job.logs)

    def details():
        return [detail for finding in tracediff.analyze(job.traces).findings for detail in finding.details]

    assert wait_until(details)[0].endswith(" s for rank 1")


@pytest.mark.skipif(torch.__version__ < "2.7.1", reason="the profiler cannot be stopped from another thread")
def test_a_rank_that_hung_has_profiler_events(ranks):
    body = """
model = DDP(Net())
for step in range(3):
    if (rank, step) == (1, 2):
        time.sleep(1e6)
    sum(model(x)).backward()
    sgd(model).step()
"""
    job = ranks(program(body), record={"detail": "autograd" if torch.__version__ >= "2.14.1" else "full"})
    assert verdict(job.report()) == [("rank-stuck", [1])]
    nodes = tracediff.analyze(job.traces).autograd.filter(node="AddmmBackward0")
    assert dict(nodes["rank"].value_counts().rows()) == {0: 6, 1: 4, 2: 6}
    assert nodes.filter(rank=0)["step"].to_list() == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    ("death", "kind"),
    [("os.abort()", "rank-killed"), ("os.kill(os.getpid(), 9)", "rank-killed"), ("{}['key']", "rank-raised")],
)
def test_a_rank_that_dies_is_named_with_its_line(ranks, death, kind):
    job = ranks(program(f"for step in range(4):\n    if (rank, step) == (2, 2):\n        {death}\n    dist.barrier()"))
    report = job.report()
    assert (verdict(report), report.findings[0].collective.seq) == ([(kind, [2])], 3), str(report)
    assert report.findings[0].causes[0].line == job.line_of(death)


def test_a_second_init_process_group_starts_a_new_count(ranks):
    again = """
store = dist.FileStore("store", world)
for generation in range(2):
    dist.init_process_group("gloo", store=dist.PrefixStore(str(generation), store), rank=rank, world_size=world)
    for step in range(5 - 2 * generation):
        dist.all_reduce(x.int() if (generation, step, rank) == FAULT else x)
    dist.destroy_process_group()
"""
    healthy = tracediff.analyze(ranks(program("FAULT = None" + again, init=False)).succeed().traces)
    assert_quiet(healthy)
    assert healthy.groups.select("generation", "collectives").rows() == [(0, 5), (1, 3)]
    faulty = ranks(program("FAULT = (1, 1, 0)" + again, init=False)).report()
    assert (verdict(faulty), faulty.first_divergence.collective.seq) == ([("dtype-mismatch", [0])], 2)


def test_a_block_that_begins_after_init_records_what_it_holds(ranks):
    body = """
import tracediff
dist.barrier()
with tracediff.record("traces"):
    dist.all_reduce(x)
    if rank < 2:
        (dist.send if rank else dist.recv)(x, 1 - rank)
dist.barrier()
"""
    report = tracediff.analyze(ranks(program(body), record=None).succeed().traces)
    assert_quiet(report)
    assert report.collectives["op"].to_list() == ["all_reduce", "recv", "all_reduce", "send", "all_reduce"]


@pytest.mark.parametrize("keep_source", [True, False])
def test_a_recording_holds_no_secret_and_source_only_by_leave(run, keep_source):
    body = """
model = DDP(Net())
sum(model(torch.full((4, 8), 31337.0))).backward()  # a remark in the source
for key in (os.environ["MY_API_KEY"], sys.argv[2]):
    dist.all_reduce(x)
raise ValueError(f"cannot log in with {os.environ['MY_API_KEY']}, {sys.argv[1:]} and {torch.full([2], 31337.0)}")
"""
    command = [*torchrun(1), "--token", "hunter2-on-the-line", "--password=opensesame"]
    job = run(program(body), command, *["--no-source"] * (not keep_source), environment={"MY_API_KEY": "sk-12345-abc"})
    assert job.wait() == 1
    recorded = b"".join(path.read_bytes() for path in job.traces.rglob("*") if path.is_file())
    assert [word for word in (b"sk-12345", b"hunter2", b"opensesame", b"tensor([31337") if word in recorded] == []
    assert b"a remark in the source" not in recorded
    cause = tracediff.analyze(job.traces).findings[0].causes[0]
    assert (cause.file, cause.code is not None) == ("job.py", keep_source)


def test_an_installed_package_is_the_users_code(run, tmp_path):
    package = tmp_path / "site-packages/my_trainer"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(program("if rank == 1:\n    x = x.int()\ndist.all_reduce(x)"))
    job = run("import my_trainer", torchrun(3), environment={"PYTHONPATH": str(package.parent)})
    assert job.wait() == 1
    cause = tracediff.analyze(job.traces).findings[0].causes[0]
    assert (cause.file, cause.code) == ("my_trainer/__init__.py", "if rank == 1:")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a real-time signal")
@pytest.mark.parametrize("freeze", ["import re; re.match('(a*)*b', 'a' * 99)", "os.kill(os.getpid(), STOP)"])
def test_a_rank_that_cannot_run_python_is_named(run, freeze):
    body = f"STOP = {int(signal.SIGSTOP)}\ndist.barrier()\nif rank == 1:\n    {freeze}\ndist.barrier()"
    job = run(program(body), forked(3), "--stall-after", "3", "--on-stall", "kill")
    assert job.wait() == 1
    report = tracediff.analyze(job.traces)
    assert (verdict(report), report.findings[0].causes[0].code) == ([("rank-stuck", [1])], freeze), job.output()
    for pid in report.ranks["pid"]:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only there does such a process look ended")
def test_a_process_that_outlives_its_main_thread_is_killed_too(run, tmp_path):
    helper = "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[200]).start()"
    helper += "; ctypes.CDLL(None).pthread_exit(None)"
    body = f"""
import pathlib, subprocess
if rank == 1:
    helper = subprocess.Popen([sys.executable, "-c", {helper!r}], start_new_session=True)
    pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(helper.pid))
    time.sleep(1e6)
dist.barrier()
"""
    assert run(program(body), forked(2), "--stall-after", "3", "--on-stall", "kill").wait() == 1
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


@pytest.mark.parametrize("detail", ["default", "collectives"])
def test_what_the_kill_sets_loose_is_no_evidence(run, detail):
    stuck = "subprocess.run(['sleep', '200'])"
    body = (
        f"import subprocess\ndist.barrier()\nif rank == 0:\n    {stuck}\ndist.barrier()\ndist.destroy_process_group()"
    )
    options = ["--stall-after", "3", "--on-stall", "kill", *["--detail", detail] * (detail != "default")]
    job = run(program(body), forked(2), *options)
    assert job.wait() == 1
    report = tracediff.analyze(job.traces)
    assert (verdict(report), report.findings[0].causes[0].code) == ([("rank-stuck", [0])], stuck), job.output()


def test_the_cpu_backend_of_a_mixed_group_keeps_its_own_order(ranks):
    body = """
from torch.testing._internal.distributed import fake_pg
dist.all_reduce(x, group=dist.new_group(backend="cpu:gloo,cuda:fake"))
dist.all_reduce(x, group=dist.new_group(backend="cpu:gloo,cuda:gloo"))
"""
    report = tracediff.analyze(ranks(program(body), 2).succeed().traces)
    assert_quiet(report)
    assert report.collectives.filter(rank=0)["group"].to_list() == ["1/cpu", "2"]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="splitting may need a GPU")
def test_a_split_waits_for_every_member(ranks):
    split = "dist.distributed_c10d._get_default_group().bound_device_id = torch.device('cpu', 0)\n"
    split += (
        "time.sleep(1e6 * (rank == LATE))\ndist.all_reduce(x, group=dist.split_group(split_ranks=[[0, 1], [2, 3]]))"
    )
    split += "\ndist.barrier()"
    assert_quiet(tracediff.analyze(ranks(program(f"LATE = None\n{split}"), 4).succeed().traces))
    assert verdict(ranks(program(f"LATE = 3\n{split}"), 4).report()) == [("rank-stuck", [3])]
