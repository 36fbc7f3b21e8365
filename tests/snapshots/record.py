"""Records the jobs whose reports are pinned: each example of the manual, and a few more.

`python -m tests.snapshots.record [NAME...]` records those that are named, or else those that are missing.
"""

import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytorch_lightning  # noqa: F401 - imported once, before the ranks are forked
import torch
import transformers.trainer  # noqa: F401

import tracediff
from tests.support.cli import Run, forked, torchrun
from tests.support.examples import EXAMPLES, version
from tests.support.no_gpu import gpu_program
from tests.support.programs import program
from tests.support.ranks import kill_with_children, loopback

RECORDINGS = Path("tests/snapshots/recordings").absolute()
#: How long a job's journals must have stood still for it to count as hung.
HUNG_SECONDS = 5
STEPS = "for step in range(6):\n    if (rank, step) == (2, 3):\n        {}\n    dist.all_reduce(y)\ny.item()"
JOBS = {name: version(example, without="+") for name, example in EXAMPLES.items()} | {
    "extra-collective": program("dist.all_reduce(x)\nif rank == 0:\n    dist.barrier()"),
    "rank-exited": program(STEPS.format("sys.exit()").replace("(y)\ny.item()", "(x)")),
    "interrupted": program("dist.barrier()\nos.kill(os.getpid(), 15)\ntime.sleep(60)"),
}
ON_GPU = {
    "device-stuck": gpu_program(STEPS.format("y.item(), gpu.no_gpu_stop_in_next_collective()")),
    "collective-unfinished": gpu_program(STEPS.format("torch.cuda._sleep(10**15)")),
    "shared-gpu": gpu_program("", device="0"),
}
FAILS_ONCE = "if rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    raise ValueError('once')"
#: These need `tracediff run`. Each has its source, and the options of torchrun.
LAUNCHED = {
    "waits-for-unseen-in-init": (program("dist.init_process_group('gloo', world_size=3, rank=rank)", init=False), []),
    "unreceived-send": (program("if rank == 0:\n    sent = dist.isend(x, 1)\ndist.barrier()"), []),
    "restarted": (program(FAILS_ONCE, init=False), ["--max-restarts", "1"]),
    "stall-ended": (program("time.sleep(8 * rank)\ndist.barrier()"), []),
}


def be_rank(name, source, environment):
    os.environ.update(environment)
    socket.gethostname = lambda: "node0"
    torch.set_num_threads(1)
    sys.argv = ["job.py"]
    try:
        with tracediff.record("traces", stall_after=1, run_id=name):
            exec(compile(source, "job.py", "exec"), namespace := {"__name__": "__main__"})
        del namespace
    finally:
        os._exit(0)


def record(name, folder):
    os.chdir(folder)
    source = JOBS[name]
    Path("job.py").write_text(source)
    shared, pids = loopback() | {"WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"}, []
    for rank in range(3):
        if (pid := os.fork()) == 0:
            be_rank(name, source, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        pids.append(pid)
    calls, changed = None, time.monotonic()
    while pids and time.monotonic() - changed < HUNG_SECONDS * (4 if "deepspeed" in name else 1):
        time.sleep(0.3)
        pids = [pid for pid in pids if os.waitpid(pid, os.WNOHANG)[0] == 0]
        if (now := sum(path.stat().st_size for path in Path().glob("traces/*.tdj")) >> 9) != calls:
            calls, changed = now, time.monotonic()
    keep(name, "traces")
    for pid in pids:
        kill_with_children(pid)


def record_launched(name, folder):
    gpu = name in ON_GPU
    source, command = (ON_GPU[name], forked(3)) if gpu else (LAUNCHED[name][0], torchrun(2, *LAUNCHED[name][1]))
    on_stall = "report" if name == "stall-ended" else "kill"
    run = Run(folder, source, command, "--stall-after", "4", "--on-stall", on_stall, "--run-id", name, gpu=gpu)
    run.wait()
    keep(name, next(run.traces.iterdir()))


def keep(name, traces):
    shutil.rmtree(RECORDINGS / name, ignore_errors=True)
    shutil.copytree(traces, RECORDINGS / name, ignore=shutil.ignore_patterns("*.json", "*.gz", "*.stacks"))


def main():
    for name in sys.argv[1:] or [name for name in JOBS | LAUNCHED | ON_GPU if not (RECORDINGS / name).exists()]:
        with tempfile.TemporaryDirectory() as folder:
            (record if name in JOBS else record_launched)(name, Path(folder))


if __name__ == "__main__":
    # Run with -c, these functions are not the user's code, and no path of theirs is recorded.
    source = Path(__file__).read_text().partition("\nif __name__")[0]
    os.execv(sys.executable, [sys.executable, "-c", f"{source}\nmain()", *sys.argv[1:]])
