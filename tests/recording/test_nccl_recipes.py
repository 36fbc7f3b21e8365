"""The README's job, the recipes and whole frameworks, on torch's NCCL backend and the stand-in for a GPU."""

import sys

import pytest

import tracediff
from tests.support.cli import ROOT, torchrun
from tests.support.no_gpu import gpu_program, needs_stand_in
from tests.support.verdicts import assert_quiet, verdict

pytestmark = needs_stand_in
ON_GPU = {
    "Accelerator(cpu=True)": "Accelerator()",
    "use_cpu=True": "use_cpu=False",
    '"gloo")': '"nccl", device_id=torch.device("cuda", int(__import__("os").environ["RANK"])))',
    'dist.new_group(backend="cuda:gloo")': "None",
    "torch.randn(4, 16), torch.randint(10, (4,))": "torch.randn(4, 16).cuda(), torch.randint(10, (4,)).cuda()",
}


def example(name):
    source = (ROOT / "examples" / name).read_text()
    for on_cpu, on_gpu in ON_GPU.items():
        source = source.replace(on_cpu, on_gpu)
    return source


def test_a_skipped_loss(run):
    job = run(example("skipped_loss.py"), torchrun(3), "--stall-after", "4", "--on-stall", "kill", gpu=True)
    assert job.wait() == 1
    report = tracediff.analyze(job.traces)
    assert verdict(report) == [("autograd-divergence", [1])], job.output()
    assert (report.findings[0].causes[0].code, report.findings[0].collective.op) == ("if has_images:", "all_reduce")
    assert report.collectives["backend"][-1].startswith("nccl")


def test_a_config_that_starts_too_few(run):
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", ROOT / "examples/one_gpu_id.yaml"]
    job = run(example("validation.py"), [*launch, "job.py"], gpu=True)
    assert (job.wait(), verdict(job.traces)) == (1, [("world-size-mismatch", [])]), job.output()


def test_a_trainer_without_a_launcher(run):
    one_gpu = {"CUDA_VISIBLE_DEVICES": "0"}
    job = run(example("trainer.py"), [sys.executable, "job.py"], "--expect-ranks", "2", environment=one_gpu, gpu=True)
    assert (job.wait(), verdict(job.traces)) == (1, [("not-distributed", [])]), job.output()


def test_a_metric_on_the_cpu(ranks):
    assert verdict(ranks(example("cpu_metric.py"), 2, gpu=True).report()) == [("no-backend", [])]


def test_padded_validation(ranks):
    report = tracediff.analyze(ranks(example("validation.py"), gpu=True).succeed().traces)
    assert_quiet(report)
    assert report.samples["repeated"].to_list() == [2] * 3


def test_the_trainer(ranks):
    report = tracediff.analyze(ranks(example("trainer.py"), 2, gpu=True).succeed().traces)
    assert_quiet(report)
    assert report.collectives.filter(purpose="DDP gradient bucket 0")["device"].to_list() == ["cuda"] * 8


def test_deepspeed(ranks):
    pytest.importorskip("deepspeed")
    body = """
    import deepspeed
    model = Net()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    for step in range(5):
        if (rank, step) == (1, 3):
            continue
        engine.backward(sum(engine(torch.randn(4, 8).cuda())))
        engine.step()
    dist.barrier()
    """
    job = ranks(gpu_program(body), 2, gpu=True)
    report = job.report()
    assert report.findings[0].culprit_ranks == [1], str(report) + job.logs()
    assert report.findings[0].causes[0].line == job.line_of("if (rank, step)")
