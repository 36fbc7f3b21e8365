"""The recorder in a torch that is not as it expects, in a job that imported torch its own way, and within bounds."""

import sys

import pytest
import torch

import tracediff
from tests.support.cli import TRACEDIFF
from tests.support.programs import program
from tests.support.verdicts import assert_quiet

ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
PEAK = "import resource\npeak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is counted in Linux's units")


def test_a_missing_target_and_a_hook_that_fails_are_noted_and_the_rest_is_recorded(ranks):
    body = """
    import tracediff
    torch.cuda.graphs.CUDAGraph = None
    torch.nn.modules.module.register_module_parameter_registration_hook = None
    with tracediff.record("traces"):
        dist.barrier()
    """
    job = ranks(program(body), 2, record=None)
    report = tracediff.analyze(job.succeed().traces)
    (note,) = report.findings
    assert (note.kind, report.ranks["collectives"].to_list(), job.logs().strip()) == ("partial-history", [1, 1], "")
    assert "modules" in note.summary and "torch.cuda.graphs.CUDAGraph.capture_begin" in note.summary


def test_a_hook_that_fails_inside_the_jobs_import_does_not_reach_it(run):
    source = """
import torch
from tracediff._record import patches, torch_versions, wrapping
wrapping.wrap(patches.Patches(), torch_versions.Target("late", "Moved.method"), print)
open("late.py", "w").write("LOADED = True")
from late import LOADED
torch.distributed.init_process_group("gloo")
"""
    job = run(source, [sys.executable, "job.py"], environment=ALONE)
    assert (job.wait(), "could not hook late.Moved.method" in job.output()) == (0, True), job.output()


def test_a_panic_in_the_watcher_costs_one_warning(run, monkeypatch):
    panicking = """
from tracediff._cli import main
from tracediff._launch import monitor
def panic(self):
    raise type("PanicException", (BaseException,), {})("index out of bounds")
monitor.Monitor.poll = panic
main()
"""
    monkeypatch.setattr("tests.support.cli.TRACEDIFF", [TRACEDIFF[0], "-c", panicking])
    job = run("import sys, time\ntime.sleep(1)\nsys.exit(7)", [sys.executable, "job.py"])
    assert (job.wait(), job.output().count("no longer watching"), "Traceback" in job.output()) == (7, 1, False)


@pytest.mark.parametrize("reference", ["helper.start", "helper.starters[0]"])
def test_a_reference_to_init_that_is_older_than_the_block_is_recorded(ranks, reference):
    body = f"""
    import tracediff, types
    helper = sys.modules["helper"] = types.ModuleType("helper")
    exec("from torch.distributed import init_process_group as start\\nstarters = [start]", vars(helper))
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    with tracediff.record("traces"):
        {reference}("gloo", rank=rank, world_size=world)
        dist.barrier()
    """
    report = tracediff.analyze(ranks(program(body, init=False), record=None).succeed().traces)
    assert_quiet(report)
    assert report.ranks.select("rank", "collectives").rows() == [(0, 1), (1, 1), (2, 1)]


@pytest.mark.skipif(torch.__version__ < "2.14.1", reason="the profiler cannot be restarted")
@pytest.mark.parametrize(
    ("detail", "work", "event"),
    [
        ("full", "model(x)", "aten::linear"),
        ("full", "model(x), count % 500 or dist.barrier()", "aten::linear"),
        ("autograd", "torch.autograd.grad(model(x).sum(), [model.weight])", "AddmmBackward0"),
    ],
    ids=["no-events", "few-events", "unmarked-passes"],
)
def test_the_profiler_lets_go_of_old_events_in_a_job_without_steps(ranks, detail, work, event):
    body = f"""
    model, count = nn.Linear(8, 8), 0
    end = time.process_time() + 5
    while time.process_time() < end:
        count += 1
        {work}
    print(count)
    """
    job = ranks(program(body), 1, record={"detail": detail, "stall_after": 300}).succeed()
    kept = sum(file.read_text().count(f'"{event}"') for file in job.traces.rglob("*.pt.trace.json"))
    assert kept < int(job.logs()) / 2


@on_linux
def test_a_checksum_takes_little_memory(ranks):
    body = """
    model = DDP(nn.Linear(5000, 10_000, bias=False, dtype=torch.bfloat16))
    optimizer = sgd(model)
    # This resets the peak.
    open("/proc/self/clear_refs", "w").write("5")
    status = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
    before = status()
    optimizer.step()
    print(status() - before)
    """
    job = ranks(program(body), 1, record={"checksum_every": 1}).succeed()
    assert int(job.logs()) < 60
