"""Healthy runs of jobs that could hang, and of jobs that only look so."""

import json

import pytest

import tracediff
from tests.support.cli import ROOT, TRACES
from tests.support.cli import tracediff as command
from tests.support.programs import program

FOLDER = ROOT / "tests/jobs/latent"
CASES = json.loads((FOLDER / "cases.json").read_text())
STEPS = """
model = DDP(Net())
optimizer = sgd(model)
for step in range(4):
    {before}
    loss = sum(model(x + rank))
    loss.backward()
    optimizer.step()
    {after}
"""


def noted_lines(job):
    report = tracediff.analyze(job.succeed().traces)
    assert report.status == "ok", str(report)
    return [finding.causes[0].line for finding in report.findings if finding.kind == "latent-divergence"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_only_a_real_hazard_gets_a_note(ranks, case):
    lines = noted_lines(ranks((FOLDER / f"{case['name']}.py").read_text(), case["ranks"]))
    assert len(lines) == (case["outcome"] == "latent")
    assert set(lines) <= set(case.get("cause_lines") or [])


@pytest.mark.parametrize(("comment", "notes"), [("", 1), ("  # tracediff: ignore", 0)])
def test_a_comment_accepts_a_decision(ranks, comment, notes):
    source = program(STEPS.format(before="", after=f"if loss.item() > 1e9:{comment}\n        break"))
    assert len(noted_lines(ranks(source))) == notes


def test_a_value_that_a_function_within_the_condition_shares_is_agreed(ranks):
    total = "def total(own):\n    own = own.detach().clone()\n    dist.all_reduce(own)\n    return own\n"
    assert (
        noted_lines(ranks(program(total + STEPS.format(before="", after="if abs(total(loss)) > 1e9:\n        break"))))
        == []
    )


def test_the_number_of_passes_under_no_sync_is_the_ranks_own_affair(ranks):
    passes = """with model.no_sync():
        for _ in range(1 + int(torch.rand(()) * 1e-9)):
            sum(model(x)).backward()"""
    assert noted_lines(ranks(program("torch.manual_seed(rank)" + STEPS.format(before=passes, after="")))) == []


def test_only_the_option_fails_the_check_and_annotates_the_line():
    assert command("check", "--strict", TRACES / "lucky-stop").returncode == 0
    done = command("check", "--latent", TRACES / "lucky-stop", environment={"GITHUB_ACTIONS": "true"})
    assert done.returncode == 1 and "::error file=lucky_stop.py,line=17" in done.stdout
