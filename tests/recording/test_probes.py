"""Probes change nothing that Python code can see, and can all be removed."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tracediff
from tests.support.cli import forked
from tests.support.programs import program
from tests.support.ranks import loopback
from tests.support.verdicts import assert_quiet, verdict

ALONE = {"RANK": "0", "WORLD_SIZE": "1"}


def test_nothing_stays_patched_after_a_block(ranks):
    body = """
    import faulthandler, signal, threading, tracediff
    from tracediff._record import probes

    def train():
        model = DDP(Net())
        optimizer = sgd(model)
        for batch in torch.utils.data.DataLoader(torch.ones(12, 8), 4):
            sum(model(batch)).backward()
            optimizer.step()

    def state():
        modules = {name: module for name, module in list(sys.modules.items()) if name.startswith(("torch", "_signal"))}
        classes = [own for each in modules.values() for own in vars(each).values() if type(own) is type]
        owners = [*modules.values(), *classes]
        owners += [dist.Work, torch.cuda.CUDAGraph]
        ours = lambda value: "tracediff" in str(getattr(getattr(value, "__code__", None), "co_filename", ""))
        members = [own for each in owners for own in list(vars(each).values())]
        functions = [own for own in members if type(own) in (type(train), staticmethod)]
        hooks = [vars(nn.modules.module), vars(sys.modules["torch.optim.optimizer"])]
        return {
            "functions": [own for own in functions if ours(getattr(own, "__func__", own))],
            "wait": vars(dist.Work)["wait"],
            "hooks": {name: len(value) for each in hooks for name, value in each.items() if name.endswith("_hooks")},
            "kernels": torch._C._dispatch_dump("c10d::allreduce_"),
            "finders": [finder for finder in sys.meta_path if "tracediff" in repr(finder)],
            "tracing": (sys.gettrace(), sys.getprofile(), faulthandler.is_enabled()),
            "profiler": torch.autograd._profiler_enabled(),
            "tools": hasattr(sys, "monitoring") and [sys.monitoring.get_tool(tool) for tool in range(6)],
            "caught": [line for line in open("/proc/self/status") if line.startswith("SigCgt")],
            "threads": [thread.name for thread in threading.enumerate()],
            "environment": dict(os.environ),
        }

    train()
    before = state()
    for block in "ab":
        with tracediff.record(block):
            train()
            during = state()
        after = state()
        assert after == before, [(name, before[name], after[name]) for name in before if before[name] != after[name]]
        assert len(during["functions"]) > 20 and during["kernels"] != before["kernels"]
    """
    job = ranks(program(body), 1, record=None).succeed()
    assert [tracediff.analyze(job.folder / block).ranks["optimizer_steps"][0] for block in "ab"] == [3, 3]


def test_ordinary_python_behaves_the_same(run):
    source = (Path(__file__).parents[1] / "jobs/ordinary_python.py").read_text()
    # How often a dict compares colliding keys depends on their hashes.
    environment = ALONE | {"PYTHONHASHSEED": "1"}
    job = run(source, [sys.executable, "job.py"], environment=environment)
    assert job.wait() == 0, job.output()
    options = {"cwd": job.folder, "env": os.environ | loopback() | environment, "capture_output": True, "text": True}
    plain = subprocess.run([sys.executable, "job.py"], **options).stdout
    results = [[line for line in text.splitlines() if line.startswith("=")] for text in (plain, job.output())]
    assert results[0] == results[1] and len(results[0]) == source.count("@shown") and "warning" not in job.output()


def test_the_profiler_runs_once_in_a_healthy_job(ranks):
    body = """
    model, running = DDP(Net()), []
    optimizer = sgd(model)
    for step in range(60):
        sum(model(x)).backward()
        running.append(len(sys.modules["tracediff._record.lifecycle"].current.profiler._windows))
        optimizer.step()
        time.sleep(0.03)
    print(running[-1])
    """
    job = ranks(program(body), 1).succeed()
    assert (job.logs().strip(), len(list(job.traces.glob("*.pt.trace.json")))) == ("1", 1)
    assert len(tracediff.analyze(job.traces).autograd) > 20


#: Ranks that meet through files, and never through torch.
BY_FILES = """
import pathlib, tracediff
calls = 0
def exchange(name):
    global calls
    calls += 1
    with tracediff.collective(name, None, x):
        pathlib.Path(f"{name}-{calls}-{rank}").touch()
        while len(list(pathlib.Path().glob(f"{name}-{calls}-*"))) < world:
            time.sleep(0.1)
for step in range(5):
    if (rank, step) == (1, 3):
        FAULT
    exchange("dispatch")
    exchange("all_reduce")
"""


@pytest.mark.parametrize(
    ("fault", "expected"),
    [("pass", []), ("time.sleep(1e6)", [("rank-stuck", [1])]), ("exchange('combine')", [("op-mismatch", [1])])],
)
def test_a_library_records_its_own_collectives(run, fault, expected):
    source = program(BY_FILES.replace("FAULT", fault), init=False)
    job = run(source, forked(3), "--stall-after", "3", "--on-stall", "kill")
    job.wait()
    report = tracediff.analyze(job.traces)
    assert verdict(report) == expected, job.output()
    if expected:
        assert report.findings[0].collective.seq == 7 and "(rank, step) == (1, 3)" in str(report)
    else:
        assert_quiet(report)
        assert report.collectives["duration"].null_count() == 0 and len(report.collectives) == 30


def test_without_a_recording_the_block_only_runs():
    with tracediff.collective("all_reduce", [0, 1]):
        assert "tensor" in inspect.signature(tracediff.collective).parameters
