"""Each example of the manual, run with its fault and then with its cure."""

import re

import pytest

import tracediff
from tests.support.cli import forked
from tests.support.cli import tracediff as cli
from tests.support.examples import EXAMPLES, version
from tests.support.programs import program
from tests.support.verdicts import alarms
from tracediff._manual import ENTRIES


# Only `tracediff run` can tell that ranks are idle, so that example has a test of its own.
@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "job-stalled"])
def test_the_help_cures_the_fault(ranks, name):
    example = EXAMPLES[name]
    broken = ranks(version(example, without="+"))
    report = broken.report()
    broken.close()
    assert report.findings, broken.logs()
    assert re.sub(r"line \d+", "that line", report.findings[0].help) == example.help, str(report)
    # The help that follows from a chain is listed on one page, and several kinds give it.
    assert report.findings[0].kind in example.kinds or (report.findings[0].chain and "op-mismatch" in example.kinds)

    cured = tracediff.analyze(ranks(version(example, without="-")).succeed().traces)
    assert (cured.status, alarms(cured)) == ("ok", []), str(cured)
    assert report.findings[0].kind not in [finding.kind for finding in cured.findings]


def test_the_help_cures_a_job_that_is_idle(run):
    sources = (version(EXAMPLES["job-stalled"], without) for without in "+-")
    broken, cured = (run(source, forked(2), "--stall-after", "4", "--on-stall", "kill") for source in sources)
    assert (broken.wait(), "error[job-stalled]" in broken.output()) == (1, True), broken.output()
    assert cured.wait() == 0, cured.output()


def test_explain_prints_a_page_or_a_guess():
    assert "find_unused_parameters" in cli("explain", "autograd-divergence").stdout
    typo = cli("explain", "dedlock")
    assert (typo.returncode, "did you mean deadlock" in typo.stderr) == (2, True)


def test_no_help_advises_what_nccl_forbids_or_ignores():
    helps = {kind: " ".join(remedy.help for remedy in entry.remedies) for kind, entry in ENTRIES.items()}
    assert "start all the calls with `async_op=True`" not in helps["deadlock"]
    assert not any("TORCH_NCCL_DUMP_ON_TIMEOUT" in text for text in helps.values())
    assert "set_reduce_scatter_unused_params" in helps["autograd-divergence"]


def test_fsdp2s_own_setting_cures_an_unused_parameter_as_the_help_says(ranks):
    body = """
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(Net())
    model.set_reduce_scatter_unused_params(True)
    for step in range(4):
        sum(model(x, images=(rank, step) != (1, 3))).backward()
    """
    assert alarms(tracediff.analyze(ranks(program(body)).succeed().traces)) == []
