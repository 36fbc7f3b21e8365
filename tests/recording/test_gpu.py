"""What only a GPU shows. One is enough for all but the last test."""

import pytest
import torch

import tracediff
from tests.support.cli import torchrun
from tests.support.programs import program
from tests.support.verdicts import assert_quiet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NCCL = "torch.cuda.set_device(rank % torch.cuda.device_count())\ndist.init_process_group('nccl')\nx = x.cuda()\n"


def on_gpus(run, body, ranks, gpus, *options):
    job = run(program(NCCL + body, init=False), torchrun(ranks), *options, environment={"CUDA_VISIBLE_DEVICES": gpus})
    job.wait()
    return tracediff.analyze(job.traces)


def test_ddp_is_recorded_with_its_gpu_and_its_lines(run):
    body = "model = DDP(Net().cuda())\nfor step in range(4):\n    sum(model(x)).backward()\n    sgd(model).step()"
    report = on_gpus(run, body, 1, "0", "--checksum-every", "1")
    assert_quiet(report)
    buckets = report.collectives.filter(purpose="DDP gradient bucket 0")
    assert buckets.select("device", "file").rows() == [("cuda", "job.py")] * 4 and "nccl" in buckets["backend"][0]
    assert report.ranks["gpu"].to_list() == [0]


def test_fingerprints_never_wait_for_the_gpu(run):
    body = """model = DDP(Net().cuda())
optimizer = sgd(model)
for step in range(8):
    torch.cuda.set_sync_debug_mode('error' if 2 < step < 7 else 'default')
    (sum(model(x)) * (float('nan') if step == 4 else 1)).backward()
    optimizer.step()
torch.cuda.synchronize()"""
    report = on_gpus(run, body, 1, "0")
    assert (report.findings[0].kind, report.findings[0].step) == ("not-finite", 4)
    assert report.fingerprints["step"].unique().sort().to_list() == list(range(8))


def test_two_ranks_on_one_gpu_are_named(run):
    finding = on_gpus(run, "dist.all_reduce(x)", 2, "0", "--stall-after", "20", "--on-stall", "kill").findings[0]
    assert (finding.kind, finding.suspect_ranks) == ("shared-gpu", [0, 1])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_that_the_others_run_ahead_of_is_named(run):
    body = (
        "for step in range(9):\n    time.sleep(1e6 * ((rank, step) == (1, 3)))\n    dist.all_reduce(x)\nx.sum().item()"
    )
    finding = on_gpus(run, body, 2, "0,1", "--stall-after", "20", "--on-stall", "kill").findings[0]
    assert (finding.kind, finding.culprit_ranks, finding.collective.seq) == ("rank-stuck", [1], 4)
