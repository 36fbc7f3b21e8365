"""Two runs of one small model, in different layouts, with and without a fault."""

import json
import shutil

import jsonschema
import pytest
import torch

import tracediff
from tests.support.cli import ROOT, TRACES
from tests.support.cli import tracediff as command
from tests.support.no_gpu import gpu_program, needs_stand_in
from tests.support.programs import program

JOB = """
torch.manual_seed(0)
net = model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 4))
batches, parts, shares, rate, half = torch.randn(4, 16, 8), 1, world, 0.01, False
{setup}
optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
for step, batch in enumerate(batches):
    for own in batch.chunk(shares)[rank % shares].chunk(parts):
        with torch.autocast("cpu", enabled=half):
            loss = (model(own) - own[:, :4]).square().mean()
        (loss / parts).backward()
    {before_step}
    optimizer.step()
    optimizer.zero_grad()
print([float(own.detach().sum()) for own in model.parameters() if type(own) is nn.Parameter])
"""
ON_GPU = "torch.set_default_device('cuda')"
MESH = "mesh = dist.init_device_mesh('cpu', (world,))\n"
LAYOUTS = {
    "ddp": "model = DDP(net)",
    "accumulation": "model, parts = DDP(net), 2",
    "bfloat16": "model, half = DDP(net), True",
    "fsdp2": MESH + "from torch.distributed.fsdp import fully_shard\nfully_shard(net, mesh=mesh)",
    "tensor-parallel": MESH
    + "from torch.distributed.tensor import parallel as tp\nshares = 1\n"
    + "tp.parallelize_module(net, mesh, {'0': tp.ColwiseParallel(), '2': tp.RowwiseParallel()})",
}
#: The fault, and its step, stage and first name.
FAULTS = {
    "start": ({"setup": "net[2].weight.data.mul_(1.01)\nmodel = DDP(net)"}, (0, "weights", "2.weight")),
    "module": ({"setup": "net[3].eps = 0.1\nmodel = DDP(net)"}, (0, "forward", "3")),
    "rate": ({"setup": "model, rate = DDP(net), 0.1"}, (0, "optimizer", "0.weight")),
    "clipping": (
        {"setup": "model = DDP(net)", "before_step": "nn.utils.clip_grad_norm_(net.parameters(), 0.01)"},
        (0, "clipping", "4.bias"),
    ),
    "late": (
        {"setup": "model = DDP(net)", "before_step": "net[4].weight.grad.mul_(1 + 2 * (step == 2))"},
        (2, "clipping", "4.weight"),
    ),
}


def job(setup="", before_step=""):
    return JOB.format(setup=setup, before_step=before_step)


def against_one_rank(ranks, **changes):
    one = ranks(program(job(), init=False), 1, {"numbers": True})
    two = ranks(program(job(**changes)), 2, {"numbers": True})
    return tracediff.diff(one.succeed().traces, two.succeed().traces)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_another_layout_is_the_same(ranks, layout):
    if "mesh" in LAYOUTS[layout] and torch.__version__ < "2.6":
        pytest.skip("this layout is not public yet")
    comparison = against_one_rank(ranks, setup=LAYOUTS[layout])
    assert comparison.differ is False, str(comparison)
    assert {"weights", "forward", "gradients", "update"} <= set(comparison.numbers["stage"])
    assert set(comparison.numbers["step"]) == {0, 1, 2, 3}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_first_difference_is_the_fault(ranks, fault):
    changes, expected = FAULTS[fault]
    comparison = against_one_rank(ranks, **changes)
    first = comparison.first_difference
    assert (first.step, first.stage, first.names[0]) == expected, str(comparison)


def test_summaries_change_no_result(ranks):
    source = program(job(LAYOUTS["ddp"]))
    plain, summarised = (ranks(source, 2, record).succeed().logs() for record in (None, {"numbers": True}))
    assert plain == summarised != ""


@needs_stand_in
def test_on_nccl_two_runs_are_compared(ranks):
    jobs = [
        ranks(gpu_program(ON_GPU + job(LAYOUTS[name])), 2, {"numbers": True}, gpu=True)
        for name in ("ddp", "accumulation")
    ]
    comparison = tracediff.diff(*(own.succeed().traces for own in jobs))
    assert comparison.differ is False, str(comparison)


def test_the_shipped_pair_on_each_surface(tmp_path):
    pair = [TRACES / "one-rank", TRACES / "two-ranks"]
    done = command("diff", "--numbers", *pair, "--format", "json")
    found = json.loads(done.stdout)
    jsonschema.validate(found, json.loads((ROOT / "docs/diff.schema.json").read_text()))
    assert (done.returncode, found["first_difference"]["ratio"]) == (1, pytest.approx(0.5))
    assert command("diff", "--numbers", *pair, "--format", "html", "-o", tmp_path / "diff.html").stdout == ""
    page = (tmp_path / "diff.html").read_text()
    assert "<script" not in page and "0.5 times" in page
    assert command("check", pair[1], "--baseline", pair[0], "--numbers").returncode == 1
    assert command("check", pair[1], "--baseline", pair[1], "--numbers").returncode == 0


def test_a_run_without_numbers_says_what_to_do():
    done = command("diff", "--numbers", TRACES / "one-rank", TRACES / "healthy", quiet=False)
    assert done.returncode == 2 and "--numbers" in done.stdout + done.stderr


def test_a_file_that_is_cut_anywhere_is_never_a_difference(tmp_path):
    (path,) = shutil.copytree(TRACES / "one-rank", tmp_path / "cut").glob("*.tdn")
    whole = path.read_bytes()
    for length in range(len(whole) // 2, len(whole), 997):
        path.write_bytes(whole[:length])
        assert not tracediff.diff(TRACES / "one-rank", path.parent).differ


PIPELINE = """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32))
net.add_module("head", nn.Linear(32, 4))
head, batches, trials = net.head, torch.randn(2, 16, 8), ["for shapes"] * (world - 1)
for name in {0: ["2", "3", "head"], 1: ["0", "1"]}[rank] * (world - 1):
    net.add_module(name, nn.Identity())
net.forward = lambda hidden: nn.Sequential.forward(list(net)[:4], hidden)

def loss_of(hidden, target):
    # As a chunked loss does, it runs a backward pass of its own.
    cut = hidden.detach().requires_grad_()
    (loss := (head(cut) - target).square().mean()).backward()
    if trials:
        trials.pop(), head.zero_grad()
    return (hidden * cut.grad).sum()

optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
if world > 1:
    schedule = ScheduleGPipe(PipelineStage(net, rank, 2, "cpu"), 2, loss_of, scale_grads=False)
for batch in batches:
    optimizer.zero_grad()
    if world == 1:
        for part in batch.chunk(2):
            loss_of(net(part), part[:, :4]).backward()
    else:
        schedule.step(*[batch] * (rank == 0), target=batch[:, :4])
    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)
    optimizer.step()
"""


@pytest.mark.skipif(torch.__version__ < "2.16", reason="finding shapes may not run the loss")
def test_a_pipeline_that_clips_each_stage_alone_differs_at_clipping(ranks):
    one, two = (ranks(program(PIPELINE), world, {"numbers": True}) for world in (1, 2))
    comparison = tracediff.diff(one.succeed().traces, two.succeed().traces)
    first = comparison.first_difference
    assert (first.step, first.stage) == (0, "clipping"), str(comparison)
    assert not comparison.numbers.filter(stage="forward", step=0)["differs"].any()


def test_a_file_that_is_cut_short_does_not_pass(tmp_path):
    (file,) = shutil.copytree(TRACES / "one-rank", tmp_path / "cut").glob("*.tdn")
    file.write_bytes(file.read_bytes()[:-10])
    comparison = tracediff.diff(TRACES / "one-rank", tmp_path / "cut")
    assert comparison.differ is None and "a file of AFTER is cut short" in comparison.summary


def test_a_large_mean_does_not_hide_a_difference(ranks):
    setup = "net[1] = nn.Sequential(nn.ReLU(), nn.Dropout({}))"
    runs = [ranks(program(job(setup.format(share)), init=False), 1, {"numbers": True}) for share in (0, 0.3)]
    first = tracediff.diff(*(own.succeed().traces for own in runs)).first_difference
    assert first.names[0] == "1.1" and first.relative_error > 0.15
