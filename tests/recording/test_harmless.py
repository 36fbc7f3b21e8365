"""The job does with the recorder exactly what it does without."""

import os
import signal
import subprocess
import sys

import pytest
import torch

import tracediff
from tests.support.programs import program
from tests.support.ranks import loopback, wait_until
from tests.support.verdicts import assert_quiet

TRAIN = """
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Tanh(), nn.Linear(8, 8))
{wrap}
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
torch.manual_seed({seed})
for batch in torch.utils.data.DataLoader(torch.randn(24, 8), batch_size=4, shuffle=True):
    loss = model(batch).pow(2).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("=", loss.item().hex())
for weight in model.parameters():
    print("=", (weight.full_tensor() if hasattr(weight, "full_tensor") else weight).detach().view(torch.int32).tolist())
print("=", dict(torch._dynamo.utils.counters["frames"]), dict(torch._dynamo.utils.counters["graph_break"]).values())
dist.barrier()
"""
MESH = "mesh = dist.device_mesh.init_device_mesh('cpu', (world,))\n"
WRAPPERS = {
    "ddp": "model = DDP(net)",
    "fsdp2": MESH + "from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net, mesh=mesh)",
    "fsdp1": "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, wrap\n"
    + "model = FSDP(net, device_id=torch.device('cpu'), auto_wrap_policy=wrap.ModuleWrapPolicy({nn.Linear}))",
    "dtensor": MESH
    + "from torch.distributed.tensor.parallel import *\n"
    + "model = parallelize_module(net, mesh, {'0': ColwiseParallel(), '3': RowwiseParallel()})",
    "compile": """
class Broken(nn.Sequential):
    def forward(self, x):
        x = super().forward(x)
        total = x.detach().sum()
        dist.all_reduce(total)
        dist.barrier()
        return x / total.abs()
model = torch.compile(DDP(Broken(net)), backend="aot_eager")
""",
}
STEPS = """
model = DDP(Net())
optimizer = sgd(model)
def train(steps):
    for step in range(steps):
        sum(model(x)).backward()
        optimizer.step()
"""


def results(job):
    return [line for line in job.logs().splitlines() if line.startswith("=")]


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_losses_weights_and_compilations_are_identical(ranks, wrapper):
    if wrapper.startswith("fsdp") and torch.__version__ < "2.8":
        pytest.skip("FSDP does not run on the CPU")
    source = program(TRAIN.format(wrap=WRAPPERS[wrapper], seed=0 if wrapper == "dtensor" else "rank"))
    plain = ranks(source, 2, record=None).succeed()
    recorded = ranks(source, 2, record={"checksum_every": 1}).succeed()
    # FSDP1 keeps each layer's weight and bias in one parameter.
    assert len(results(plain)) == (18 if wrapper == "fsdp1" else 22) and results(recorded) == results(plain)
    assert "tracediff" not in recorded.logs()
    report = tracediff.analyze(recorded.traces)
    assert_quiet(report)
    assert report.ranks["optimizer_steps"].to_list() == [6, 6] and report.ranks["collectives"].min() > 6


@pytest.mark.parametrize(
    "ending",
    [
        "sys.exit(7)",
        "dist.all_reduce(x, group=dist.new_group(backend='cuda:gloo'))",
        "x.sum().backward()",
        "os.kill(os.getpid(), 15); time.sleep(60)",
        "signal.signal(15, lambda *_: sys.exit(9)); time.sleep(0.5); os.kill(os.getpid(), 15); time.sleep(60)",
        "os.abort()",
    ],
    ids=["exit", "refused-collective", "failed-backward", "sigterm", "own-handler", "abort"],
)
def test_the_job_ends_as_it_would_have(run, ending):
    source = program(f"import signal\nprint('=', signal.getsignal(15), signal.getsignal(2), flush=True)\n{ending}")
    job = run(source, [sys.executable, "job.py"], environment={"RANK": "0", "WORLD_SIZE": "1"})
    status = job.wait()
    environment = os.environ | loopback() | {"RANK": "0", "WORLD_SIZE": "1"}
    plain = subprocess.run([sys.executable, "job.py"], cwd=job.folder, env=environment, capture_output=True, text=True)
    assert status == (128 - plain.returncode if plain.returncode < 0 else plain.returncode) != 0
    for line in plain.stdout.splitlines() + plain.stderr.splitlines():
        assert line in job.output() or not (line.startswith("=") or "RuntimeError" in line)


@pytest.mark.skipif(sys.platform != "linux", reason="gloo's threads cannot be told apart")
def test_gloos_threads_have_freed_their_tensors_when_python_shuts_down(run):
    # Registered before torch is imported, this runs after the recorder's own handlers.
    last = "import atexit\natexit.register(lambda: print('= held:', sum(ref() is not None for ref in sent)))\n"
    body = """
import pathlib, weakref
dist.barrier()
print([name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")])
sent, large, gathered = [], torch.ones(4_000_000), [torch.empty(4_000_000)]
for _ in range(30):
    tensor = large.detach()
    sent.append(weakref.ref(tensor))
    dist.all_gather(gathered, tensor, async_op=True)
del tensor
"""
    alone = {"RANK": "0", "WORLD_SIZE": "1"}
    job = run(last + program(body), [sys.executable, "job.py"], "--detail", "collectives", environment=alone)
    status = job.wait()
    if "= held:" in job.output() and "gloo_" not in job.output():
        pytest.skip("this build of torch does not name its threads")
    assert (status, "= held: 0" in job.output()) == (0, True), job.output()


def test_no_line_runs_after_a_fatal_signal(ranks):
    job = ranks(program("os.kill(os.getpid(), 15)\nopen('went-on', 'w').close()"), 1)
    assert (job.join(), (job.folder / "went-on").exists()) == ([-signal.SIGTERM], False)


@pytest.mark.parametrize(
    "trouble",
    [
        # A limit on file size fails writes just as a full disk does, and needs no privileges.
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))",
        "import shutil; shutil.rmtree('traces')",
        "import tracediff._record.context as context; context.describe = None",
    ],
    ids=["full-disk", "deleted-folder", "recorder-fault"],
)
def test_trouble_in_the_recorder_costs_one_warning(ranks, trouble):
    job = ranks(program(f"{STEPS}train(2)\n{trouble}\ntrain(50)\nprint('= trained')"), 1).succeed()
    assert (job.logs().count("tracediff: warning"), results(job)) == (1, ["= trained"]), job.logs()


def test_a_recorder_that_gave_up_is_not_taken_for_a_dead_rank(ranks):
    trouble = "if rank == 1:\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))"
    report = tracediff.analyze(ranks(program(f"{STEPS}{trouble}\ntrain(100)\ndist.barrier()")).succeed().traces)
    assert (report.status, [finding.kind for finding in report.findings]) == ("ok", ["damaged-input"])


def test_a_folder_that_cannot_be_written_costs_one_warning(ranks, run):
    job = ranks(program(STEPS + "train(2)"), 1, record={"folder": "job.py/traces"}).succeed()
    assert job.logs().count("tracediff: warning") == 1
    launched = run("print('trained')", [sys.executable, "job.py"], "-o", "job.py/traces")
    assert (launched.wait(), launched.output().count("warning"), "trained" in launched.output()) == (0, 1, True)


def test_the_users_own_profiler_sees_everything(ranks):
    body = """
train(3)
for round in range(3):
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=1, warmup=1, active=2)) as profile:
        for step in range(4):
            train(1)
            profile.step()
    print("=", sum(event.name == "c10d::allreduce_" for event in profile.events()))
    train(5)
dist.barrier()
"""
    job = ranks(program(STEPS + body), 2).succeed()
    assert results(job) == ["= 2"] * 6
    assert_quiet(tracediff.analyze(job.traces))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_loader_workers_are_no_ranks(run, method):
    source = f"""
import torch
if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    loader = torch.utils.data.DataLoader(torch.ones(8), num_workers=2, multiprocessing_context="{method}")
    for batch in loader:
        torch.distributed.all_reduce(batch)
    # Ending a worker must not end its parent.
    import multiprocessing, time
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
    child.start(), time.sleep(0.3), child.terminate(), child.join(), time.sleep(0.5)
    assert child.exitcode == -15
"""
    job = run(source, [sys.executable, "job.py"], environment={"RANK": "0", "WORLD_SIZE": "1"})
    assert job.wait() == 0, job.output()
    report = tracediff.analyze(job.traces)
    assert (report.findings, report.ranks["collectives"].to_list()) == ([], [8])
    assert len(list(job.traces.rglob("*.tdj"))) == 2


def test_asyncio_gets_its_signals(ranks):
    body = """
import asyncio, pathlib
async def main():
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(15, stop.set)
    await asyncio.to_thread(dist.all_reduce, x)
    await asyncio.sleep(0.5)
    pathlib.Path("ready").touch()
    await stop.wait()
    print("= stopped")
asyncio.run(main())
"""
    job = ranks(program(body), 1)
    wait_until((job.folder / "ready").exists)
    os.kill(job.processes[0].pid, signal.SIGTERM)
    assert results(job.succeed()) == ["= stopped"]


@pytest.mark.parametrize("first", ["coverage", "tracediff"])
def test_coverage_sees_every_line(run, first):
    coverage = pytest.importorskip("coverage")
    measured = "import torch\nfor step in range(2):\n    torch.distributed.barrier()\nprint('done')\n"
    opening = "import torch\ntorch.distributed.init_process_group('gloo')\n"
    if first == "coverage":
        source, command = opening + "import measured\n", ["-m", "coverage", "run", "--include", "*/measured.py"]
    else:
        around = "import coverage\nc = coverage.Coverage(include='*/measured.py')\nc.start()\nimport measured\n"
        source, command = opening + around + "c.stop()\nc.save()\n", []
    source = f"open('measured.py', 'w').write({measured!r})\n{source}"
    job = run(source, [sys.executable, *command, "job.py"], environment={"RANK": "0", "WORLD_SIZE": "1"})
    assert job.wait() == 0, job.output()
    data = coverage.CoverageData(job.folder / ".coverage")
    data.read()
    assert sorted(data.lines(str((job.folder / "measured.py").resolve()))) == [1, 2, 3, 4]
    assert tracediff.analyze(job.traces).ranks["collectives"].to_list() == [2]


def test_no_tensor_is_kept_alive(ranks):
    body = """
import weakref
def step(name):
    tensors = {name: torch.ones(4, requires_grad=True)}
    for name in tensors:
        hidden = tensors[name] * 2
        hidden.sum().backward()
        dist.all_reduce(hidden.detach())
        alive = weakref.ref(hidden)
        del hidden
        assert alive() is None
step("weight")
"""
    assert tracediff.analyze(ranks(program(body), 1).succeed().traces).ranks["collectives"].to_list() == [1]


def test_the_users_sitecustomize_and_path_stay(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True\n")
    source = "import sitecustomize, sys\nassert sitecustomize.MINE and not any('_launch' in p for p in sys.path)"
    job = run(source, [sys.executable, "job.py"], environment={"PYTHONPATH": str(tmp_path)})
    assert job.wait() == 0, job.output()
