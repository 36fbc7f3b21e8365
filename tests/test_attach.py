"""`tracediff attach` on real jobs that were started without tracediff."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

import tracediff as api
from tests.support import no_gpu
from tests.support.cli import as_json, torchrun, tracediff
from tests.support.programs import program
from tests.support.ranks import kill_with_children, loopback, wait_until

pytestmark = [pytest.mark.job, pytest.mark.skipif(sys.platform != "linux", reason="attach needs Linux")]
READY = 'open(f"ready{rank}", "w").close()\n'


@pytest.fixture
def job(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(source, ranks, command=None, **environment):
            (tmp_path / "job.py").write_text(source)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            environment = os.environ | loopback() | environment
            process = subprocess.Popen(command or torchrun(ranks), cwd=tmp_path, env=environment, **quiet)
            stack.callback(process.wait)
            stack.callback(kill_with_children, process.pid)
            wait_until(lambda: len(list(tmp_path.glob("ready*"))) == ranks)
            return process.pid

        yield start


def fault(*arguments):
    """On a loaded machine, the ranks may take a while to get to where they hang."""

    def attach():
        report = as_json("attach", "--watch", "1", *arguments)
        return report["status"] == "faulty" and report["findings"][0]

    return wait_until(attach)


def ranks_of(launcher):
    return {int(child.environ()["RANK"]): child for child in psutil.Process(launcher).children()}


def test_the_rank_elsewhere_with_its_branch_and_its_values(job, tmp_path):
    body = f"""
    def train(password=918273, note="a private remark"):
        for step in range(6):
            if step == 3:
                {READY}
                extra = rank == 2
                if extra:
                    dist.barrier()
            dist.all_reduce(torch.ones(1 << 16))
    train()
    """
    launcher = job(program(body), 3)
    finding = fault(launcher)
    assert (finding["kind"], finding["culprit_ranks"]) == ("ranks-apart", [2])
    assert finding["causes"][0]["code"] == "if extra:"
    assert "extra = True on rank 2, and False on ranks 0-1" in finding["details"]

    # Each host saves its own ranks.
    ranks = ranks_of(launcher)
    for name, own in (("a.json", [0, 1]), ("b.json", [2])):
        tracediff("attach", *(ranks[rank].pid for rank in own), "--watch=1", "--no-source", "--save", tmp_path / name)
    assert api.analyze(tmp_path / "a.json").status == "inconclusive"
    assert api.analyze(tmp_path / "a.json", tmp_path / "b.json").findings[0].culprit_ranks == [2]
    saved = (tmp_path / "b.json").read_text()
    assert not any(text in saved for text in ("918273", "private remark", "dist.barrier"))
    assert all(process.status() != psutil.STATUS_STOPPED for process in ranks.values())


@pytest.mark.parametrize(
    "stuck",
    [
        "import ctypes; ctypes.PyDLL(None).sleep(10**6)",
        "next(iter(torch.utils.data.DataLoader(Remote(), sampler=[0], num_workers=1)))",
    ],
    ids=["holding-the-gil", "in-a-worker"],
)
def test_a_stuck_rank(job, stuck):
    body = f"""
    class Remote(torch.utils.data.Dataset):
        def __getitem__(self, index):
            time.sleep(1e6)
    {READY}
    if rank == 1:
        {stuck}
    dist.barrier()
    """
    launcher = job(program(body), 2)
    wait_until(lambda: "sleep" in fault(launcher)["causes"][0]["code"])
    finding = fault(launcher)
    assert (finding["kind"], finding["culprit_ranks"]) == ("rank-stuck", [1])


@no_gpu.needs_stand_in
def test_ranks_that_wait_for_their_gpus_on_an_ordinary_line(job, tmp_path):
    body = f"dist.barrier()\n{READY}time.sleep(1e6) if rank == 1 else dist.all_reduce(y)\ny.item()"
    finding = fault(job(no_gpu.gpu_program(body), 3, **no_gpu.environment(tmp_path)))
    assert (finding["kind"], finding["culprit_ranks"]) == ("rank-stuck", [1])
    assert "waits for its GPU" in str(finding["sides"])


def test_a_quick_loop_is_not_hung_until_a_rank_is_stopped(job):
    launcher = job(program(READY + "while True:\n    dist.all_reduce(x)\n    time.sleep(0.02 * rank)"), 2)
    done = tracediff("attach", launcher, "--watch", "2")
    assert (done.returncode, "the job moved" in done.stdout) == (0, True), done.stdout
    stopped = ranks_of(launcher)[1]
    stopped.send_signal(signal.SIGSTOP)
    assert fault(launcher)["culprit_ranks"] == [1]
    assert stopped.status() == psutil.STATUS_STOPPED


def test_ranks_that_a_script_spawned_itself(job):
    source = f"""
import time, torch, torch.distributed as dist

def work(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    {READY}
    time.sleep(1e6) if rank == 1 else dist.barrier()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""
    assert fault(job(source, 2, [sys.executable, "job.py"]))["culprit_ranks"] == [1]


def test_a_recording_adds_its_calls_before_its_own_stall_is_due(job, tmp_path):
    command = [sys.executable, "-m", "tracediff", "run", "--", *torchrun(2)]
    launcher = job(program(READY + "dist.barrier()\nif rank == 1:\n    time.sleep(1e6)\ndist.barrier()"), 2, command)
    finding = fault(launcher)
    assert (finding["culprit_ranks"], finding["collective"]["seq"]) == ([1], 2)


def test_a_process_that_is_no_job_is_an_error():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        done = tracediff("attach", process.pid)
    assert (done.returncode, "found no rank" in done.stderr) == (2, True)


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="it takes root to give a right up")
def test_without_the_right_to_trace_it_says_what_to_grant(job):
    source = program("import ctypes\nctypes.CDLL(None).prctl(4, 0, 0, 0, 0)\n" + READY + "time.sleep(1e6)")
    without_right = ["setpriv", "--bounding-set=-sys_ptrace", "--inh-caps=-sys_ptrace"]
    command = [*without_right, sys.executable, "-m", "tracediff", "attach", str(job(source, 1))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "SYS_PTRACE" in done.stderr) == (2, True), done.stderr
