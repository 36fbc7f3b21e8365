"""The set-up and "is it doing what I think" questions, with the real libraries."""

import sys

import pytest

import tracediff
from tests.support.cli import ROOT, torchrun
from tests.support.cli import tracediff as cli
from tests.support.programs import program
from tests.support.ranks import free_port
from tests.support.verdicts import assert_quiet

pytest.importorskip("accelerate")
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch"]
ALONE = "import torch\ntorch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()"


def example(name):
    return (ROOT / "examples" / name).read_text()


def test_an_accelerate_config_that_starts_too_few_is_named(run):
    job = run(example("validation.py"), [*ACCELERATE, "--config_file", ROOT / "examples/one_gpu_id.yaml", "job.py"])
    assert job.wait() == 1
    finding = tracediff.analyze(job.traces).findings[0]
    assert (finding.kind, finding.culprit_ranks, "gpu_ids" in finding.help) == ("world-size-mismatch", [], True)
    assert "num_processes: 4 in one_gpu_id.yaml" in job.output() and "gpu_ids: 0 in one_gpu_id.yaml" in job.output()


def test_ranks_of_accelerate_launch_are_recorded(run):
    options = ["--multi_gpu", "--num_processes", "2", "--main_process_port", str(free_port())]
    job = run(program("dist.barrier()"), [*ACCELERATE, *options, "--main_process_ip", "127.0.0.1", "job.py"])
    assert job.wait() == 0, job.output()
    report = tracediff.analyze(job.traces)
    assert (report.findings, report.ranks["collectives"].to_list()) == ([], [1, 1])


def test_ranks_that_never_start_are_suspects(run):
    announced = {"RANK": "0", "WORLD_SIZE": "4"}
    job = run(
        program(""), [sys.executable, "job.py"], "--stall-after", "2", "--on-stall", "kill", environment=announced
    )
    # The others may be on nodes that this one cannot see.
    job.wait_for("leaving the job alone")
    finding = tracediff.analyze(job.traces).findings[0]
    assert (finding.kind, finding.culprit_ranks, finding.suspect_ranks) == ("rank-never-started", [], [1, 2, 3])
    assert "WORLD_SIZE=4" in job.output()


def test_a_trainer_without_a_launcher_gets_its_torchrun_command(run):
    job = run(example("trainer.py"), [sys.executable, "job.py"], "--expect-ranks", "2")
    assert job.wait() == 1
    assert "error[not-distributed]" in job.output() and "torchrun --nproc-per-node 2 job.py" in job.output()
    cured = run(example("trainer.py"), torchrun(2), "--expect-ranks", "2")
    assert cured.wait() == 0, cured.output()
    assert_quiet(tracediff.analyze(cured.traces))


def test_a_deliberate_single_process_is_no_fault(run):
    job = run(ALONE, [sys.executable, "job.py"])
    assert (job.wait(), tracediff.analyze(job.traces).findings) == (0, [])


def test_a_missing_backend_blames_no_rank(ranks):
    job = ranks(example("cpu_metric.py"))
    report = job.report()
    (finding,) = report.findings
    assert (finding.kind, finding.culprit_ranks) == ("no-backend", [])
    assert "cpu tensor" in finding.summary and "cuda:gloo" in str(report)
    assert finding.causes[0].line == job.line_of(".compute()")


LOADERS = {
    "plain": "DataLoader(data, 2, sampler=DistributedSampler(data), num_workers=1, multiprocessing_context='fork')",
    "accelerate": "__import__('accelerate').Accelerator(cpu=True).prepare(DataLoader(data, 1))",
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("length", "repeated"), [(10, 2), (9, 0)])
def test_padding_is_counted(ranks, loader, length, repeated):
    body = f"from torch.utils.data import *\ndata = torch.arange({length})\nlist({LOADERS[loader]})\ndist.barrier()"
    report = tracediff.analyze(ranks(program(body)).succeed().traces)
    assert report.samples.select("dataset_length", "repeated", "dropped").rows() == [(length, repeated, 0)] * 3
    assert [finding.kind for finding in report.findings] == ["sample-coverage"] * bool(repeated)


def test_show_folds_steps_and_lists_the_syncs(ranks):
    job = ranks(example("early_stopping.py"))
    finding = job.report().findings[0]
    job.close()
    assert "Have them agree first" in finding.help
    assert finding.causes[0].line == job.line_of("if loss <")
    assert " x |" in cli("show", job.traces).stdout
    syncs = cli("show", job.traces, "--syncs").stdout
    assert (
        f"job.py:{job.line_of('.backward()')} " in syncs and "all_reduce (DDP)" in syncs and "Optimizer steps" in syncs
    )
