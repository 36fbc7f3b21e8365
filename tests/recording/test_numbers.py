"""Jobs that train on wrong numbers, and jobs whose ranks differ on purpose. The manual's examples have more."""

import polars as pl
import pytest
import torch

import tracediff
from tests.support.programs import program
from tests.support.verdicts import alarms

BY_HAND = "torch.manual_seed(0)\nmodel = Net()"
AVERAGE = "for p in model.parameters(): dist.all_reduce(p.grad)"
HSDP = """from torch.distributed.fsdp import fully_shard
torch.manual_seed(0)
mesh = dist.device_mesh.init_device_mesh('cpu', (3, 1), mesh_dim_names=('replica', 'shard'))
model = fully_shard(Net(), mesh=mesh)"""
FIRST = "next(model.parameters())"


def training(setup="model = DDP(Net())", loss="sum(model(x + rank))", before="", after="", steps=6):
    lines = ["optimizer.zero_grad()", f"({loss}).backward()", before, "optimizer.step()", after]
    body = "".join(f"    {line}\n" for text in lines for line in text.splitlines())
    return program(f"{setup}\noptimizer = sgd(model)\nfor step in range({steps}):\n{body}")


#: The job, the words of its finding, and its first line.
DRIFTS = {
    "start": (
        training(f"model = DDP(Net())\nif rank == 2:\n    nn.init.zeros_({FIRST})"),
        "before the optimizer had stepped",
        "if rank == 2:",
    ),
    "gradient": (
        training(before=f"if rank == 0:\n    print(step)\nif (rank, step) == (2, 3):\n    {FIRST}.grad.mul_(2)"),
        "in step 3 their gradients differed",
        "if (rank, step) == (2, 3):",
    ),
    "rate-long-after": (
        training(after="if (rank, step) == (2, 41):\n    optimizer.param_groups[0]['lr'] = 1e-05", steps=60),
        "had lr = 1e-05",
        "if (rank, step) == (2, 41):",
    ),
    "by-hand": (
        training(BY_HAND, before=AVERAGE, after=f"if (rank, step) == (2, 1):\n    {FIRST}.data.mul_(2)"),
        "the job gave them one gradient",
        "if (rank, step) == (2, 1):",
    ),
    "transposed": (
        training(
            "net = Net()\nnet.text.weight = nn.Parameter(net.text.weight.data.t().contiguous().t())\nmodel = DDP(net)",
            after="if (rank, step) == (2, 1):\n    net.text.weight.data.mul_(2)",
        ),
        "replicas of text.weight differ",
        "if (rank, step) == (2, 1):",
    ),
    "hsdp": (
        training(HSDP, after=f"if (rank, step) == (2, 1):\n    {FIRST}.data.mul_(2)"),
        "differ after step 1",
        "if (rank, step) == (2, 1):",
    ),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_replicas_that_part(ranks, name):
    if name == "hsdp" and torch.__version__ < "2.6":
        pytest.skip("fully_shard is not public yet")
    source, words, line = DRIFTS[name]
    report = tracediff.analyze(ranks(source).succeed().traces)
    first = report.findings[0]
    assert (report.status, first.kind, first.culprit_ranks) == ("faulty", "replica-drift", [2]), str(report)
    assert words in str(report) and first.causes[0].code == line, str(report)
    versions = report.fingerprints.group_by("step", "parameter").agg(pl.col("weights_hash").n_unique())
    assert versions["weights_hash"].max() == 2


#: The job, its finding and its first lines. Every rank runs the same code.
OUTSIDE_DDP = {
    "unfrozen": (
        training(
            "net = Net()\nnet.text.requires_grad_(False)\nmodel = DDP(net)",
            after="if step == 2:\n    net.text.weight.requires_grad = True",
        ),
        "replica-drift",
        ["net.text.weight.requires_grad = True"],
    ),
    "added": (
        training(
            "model = DDP(Net())\nmodel.module.head = nn.Linear(1, 1)", "model.module.head(sum(model(x + rank))[None])"
        ),
        "unsynchronised-parameter",
        ["model.module.head = nn.Linear(1, 1)", "return torch.optim.SGD(model.parameters(), lr=0.01)"],
    ),
    "beside": (
        program("""
        model, scale = DDP(Net()), nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)
        for step in range(3):
            (sum(model(x + rank)) * scale.exp()).sum().backward()
            optimizer.step()
        """),
        "unsynchronised-parameter",
        ["optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.01)"],
    ),
    "second-model": (
        program("""
        body, head = DDP(nn.Linear(8, 8)), DDP(Net())
        optimizer = sgd(nn.ModuleList([body, head]))
        for step in range(3):
            losses = head.module(body(x + rank))
            sum(losses).backward()
            optimizer.step()
        """),
        "replica-drift",
        ["losses = head.module(body(x + rank))"],
    ),
    **{
        f"through-{inner}": (
            program(f"""
            net = Net()
            model = DDP(net)
            optimizer = sgd(model)
            for step in range(3):
                losses = {inner}(x + rank)
                loss = sum(losses)
                loss.backward()
                optimizer.step()
            """),
            "unreduced-gradients",
            [f"losses = {inner}(x + rank)", "loss.backward()"],
        )
        for inner in ("model.module", "net")
    },
}


@pytest.mark.parametrize("name", OUTSIDE_DDP)
def test_the_line_that_kept_a_gradient_from_ddp(ranks, name):
    source, kind, lines = OUTSIDE_DDP[name]
    report = tracediff.analyze(ranks(source).succeed().traces)
    first = report.findings[0]
    assert (first.kind, [cause.code for cause in first.causes[: len(lines)]]) == (kind, lines), str(report)


def test_a_nan_that_arises_only_in_backward_between_two_checks(ranks):
    loss = "(sum(model(x)) * float((rank, step) != (1, 34))).abs().sqrt()"
    report = tracediff.analyze(ranks(training(loss=loss, steps=38)).succeed().traces)
    first = report.findings[0]
    assert (first.kind, first.culprit_ranks, first.step) == ("not-finite", [1], 34), str(report)
    assert "the backward pass, at the gradient of" in first.summary


HEALTHY = {
    "local-sgd": training(
        loss="sum(model.module(x + rank))",
        after="if step == 5:\n    for p in model.parameters(): dist.all_reduce(p.data)",
    ),
    "trained-apart": training(BY_HAND, before="dist.all_reduce(torch.ones(3))"),
    "ignored-by-ddp": training(
        "net = Net()\nDDP._set_params_and_buffers_to_ignore_for_model(net, ['text.weight'])\nmodel = DDP(net)"
    ),
    "table-of-own-samples": program("""
    model, codes = DDP(Net()), nn.Parameter(torch.zeros(4, 8))
    optimizer = torch.optim.SGD([*model.parameters(), codes], lr=0.01)
    for step in range(4):
        sum(model(x * codes * (1 + rank))).backward()
        optimizer.step()
    """),
    "mask": training("net = Net()\nnet.mask = nn.Parameter(torch.full((2,), -torch.inf), False)\nmodel = DDP(net)"),
    "overflow": program("""
    model, scaler = DDP(Net()), torch.amp.GradScaler('cpu')
    optimizer = sgd(model)
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale(sum(model(x)) * (1e38 if (rank, step) == (1, 2) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    """),
    "join": program("""
    model = DDP(Net())
    optimizer = sgd(model)
    for epoch in range(3):
        with model.join():
            for step in range(2 + rank):
                sum(model(x + rank)).backward()
                optimizer.step()
    """),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_differences_by_design_are_quiet(ranks, name):
    report = tracediff.analyze(ranks(HEALTHY[name]).succeed().traces)
    assert (report.status, alarms(report)) == ("ok", []), str(report)
    assert "finite weights" in str(report)


def test_checksums_see_an_element_that_fingerprints_pass_over(ranks):
    setup = "net = Net()\nnet.wide = nn.Parameter(torch.arange(4096.0), False)\nmodel = DDP(net)"
    setup += "\nnet.wide.requires_grad_()"
    source = training(setup, after="if (rank, step) == (2, 1):\n    net.wide.data[1001] *= -1")
    assert tracediff.analyze(ranks(source).succeed().traces).status == "ok"
    first = tracediff.analyze(ranks(source, record={"checksum_every": 1}).succeed().traces).findings[0]
    assert (first.kind, first.culprit_ranks, first.step) == ("replica-drift", [2], 1)
