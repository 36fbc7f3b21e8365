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


@pytest.mark.parametrize(("table", "notes"), [("torch.full((world, 4), 3)", 1), ("[[3] * 4] * world", 0)])
def test_the_ranks_own_row_of_an_array_is_data_and_that_of_a_list_is_a_role(ranks, table, notes):
    body = f"""
    counts = {table}
    for count in counts[rank]:
        for part in torch.randn(count, 2).split(2):
            dist.all_reduce(x)
    """
    assert len(noted_lines(ranks(program(body)))) == notes


@pytest.mark.parametrize(("other", "notes"), [("first", 1), ("(first + 0 * second)", 0)])
def test_a_backward_pass_in_each_way_must_reach_the_same_modules(ranks, other, notes):
    body = f"""
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.image = nn.Linear(2, 2), nn.Linear(2, 2)
        def forward(self, batch):
            return self.text(batch).sum(), self.image(batch).sum()
    torch.manual_seed(rank)
    model = DDP(Two())
    for step in range(4):
        first, second = model(torch.ones(2))
        if torch.rand(()) < 2:
            (first + second).backward()
        else:
            {other}.backward()
    """
    assert len(noted_lines(ranks(program(body)))) == notes


def test_a_value_that_differs_and_is_only_voted_on_is_agreed(ranks):
    body = """
    def anyone(flag):
        flag = torch.tensor(int(flag))
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)
    def decode(budget):
        while anyone(budget > 0):
            budget -= 1
            yield budget
    answers = [list(decode(budget)) for budget in (2 + rank, 3)]
    """
    assert noted_lines(ranks(program(body))) == []
