"""The native kernel records just what the tap does, and what it has recorded survives the rank."""

import os
import signal
import sys

import psutil
import pytest

import tracediff
from tests.support.cli import forked
from tests.support.no_gpu import gpu_program, needs_stand_in
from tests.support.programs import program
from tests.support.ranks import wait_until
from tracediff._record.native_kernel import OFF_VARIABLE
from tracediff._record.torch_versions import NATIVE_KERNEL_IS_TESTED

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not NATIVE_KERNEL_IS_TESTED, reason="no native kernel")
ALONE = {"RANK": "0", "WORLD_SIZE": "1"}
COUNT = "\nprint('native', sys.modules['tracediff._record.lifecycle'].current.journal.native_call_count(), flush=True)"
WORK = """
from torch.distributed.fsdp import fully_shard
x = x.to(y.device)
model = DDP(nn.Sequential(*(nn.Linear(8, 8) for _ in range(4))).to(y.device), bucket_cap_mb=1e-4)
sharded = nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))).to(y.device)
mesh = dist.device_mesh.init_device_mesh(y.device.type, (world,))
for unit in (*sharded, sharded):
    fully_shard(unit, mesh=mesh)
def reduce_each(metrics):
    for name in metrics:
        dist.all_reduce(y, dist.ReduceOp.MAX if name == "b" else dist.ReduceOp.SUM)
for step in range(8):
    model(x).sum().backward()
    sharded(x).sum().backward()
    reduce_each(["a", "b", f"step{step % 2}"])
    dist.all_gather([y.new_empty(step + 1) for _ in range(world)], y.new_ones(step + 1))
    dist.all_to_all_single(y.new_empty(2 * step, 3), y.new_ones(2 * step, 3), [step, step], [step, step])
    dist.broadcast(y, step % 2, async_op=True).wait()
    (dist.recv if rank else dist.send)(y, 1 - rank)
    try:
        dist.reduce_scatter_tensor(y.new_empty(2 + (step == 6)), y.new_ones(4))
    except (RuntimeError, ValueError):
        pass
    dist.barrier()
"""


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=needs_stand_in)], ids=["gloo", "nccl"])
def test_both_paths_record_the_same(ranks, gpu):
    source = gpu_program(WORK + COUNT) if gpu else program("y = torch.ones(1)" + WORK + COUNT)
    native, slow = (ranks(source, 2, environment=off, gpu=gpu).succeed() for off in ({}, {OFF_VARIABLE: "1"}))
    tables = [tracediff.analyze(job.traces).collectives for job in (native, slow)]
    same = [name for name, kind in tables[0].schema.items() if not kind.is_temporal()]
    assert tables[0].select(same).rows() == tables[1].select(same).rows()
    counts = [int(job.logs().split("native ")[1].split()[0]) for job in (native, slow)]
    assert counts[0] > len(tables[0]) / 2 / 3 and counts[1] == 0


def test_a_collective_that_repeats_runs_no_python_of_the_recorder(ranks):
    body = """
    model, called = DDP(Net()), []
    for step in range(9):
        loss = sum(model(x))
        sys.setprofile(lambda frame, event, _: called.append((step, frame.f_code.co_filename)))
        loss.backward()
        dist.all_reduce(x)
        sys.setprofile(None)
    print({step for step, file in called if file.endswith("context.py")})
    """
    assert ranks(program(body), 1).succeed().logs().strip() in ("{0, 1}", "{0, 1, 2}", "{0, 1, 2, 3}")


def test_a_self_test_that_crashes_costs_only_the_native_kernel(ranks):
    body = """
    import ctypes, tracediff
    from tracediff._record import native_kernel
    native_kernel._self_test = lambda: ctypes.string_at(0)
    with tracediff.record("traces"):
        for _ in range(5):
            dist.barrier()
        print(native_kernel.is_in_use)
    """
    job = ranks(program(body), 1, record=None).succeed()
    assert (job.logs().strip(), tracediff.analyze(job.traces).ranks["collectives"].to_list()) == ("False", [5])


@pytest.mark.parametrize("victim", ["os.kill(os.getpid(), 9)", "os.killpg(0, 9)"], ids=["rank", "whole-group"])
def test_the_last_calls_survive_sigkill_and_no_memory_is_left(run, victim):
    before = set(os.listdir("/dev/shm"))
    job = run(
        program(f"for _ in range(999):\n    dist.all_reduce(x)\n{victim}"),
        [sys.executable, "job.py"],
        environment=ALONE,
    )
    assert job.wait() in (-signal.SIGKILL, 128 + signal.SIGKILL)
    wait_until(lambda: tracediff.analyze(job.traces).ranks["collectives"].to_list() == [999])
    wait_until(lambda: not [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(job.folder)])
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "tracediff" in name]


def test_a_nan_that_arises_in_backward_has_its_rank_late_in_a_job(run):
    body = """
    model = DDP(Net())
    optimizer = sgd(model)
    for step in range(30):
        (sum(model(x)) * 0 + ((rank, step) != (1, 27))).sqrt().backward()
        optimizer.step()
    """
    job = run(program(body), forked(2))
    job.wait()
    finding = tracediff.analyze(job.traces).findings[0]
    assert (finding.kind, finding.culprit_ranks, finding.step) == ("not-finite", [1], 27)
