"""The jobs modelled on public bug reports, against their labels."""

import json
import sys

import pytest

import tracediff
from tests.support.cli import ROOT
from tests.support.ranks import wait_until
from tests.support.verdicts import alarms, assert_quiet

FOLDER = ROOT / "tests/jobs/reported"
CASES = json.loads((FOLDER / "cases.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_verdict_is_the_label(ranks, run, case):
    source, healthy = (FOLDER / f"{case['name']}.py").read_text(), case["outcome"] == "ok"
    if case["launch"] == "python":
        job = run(source, [sys.executable, "job.py"], "--stall-after", "5", "--on-stall", "kill")
        job.wait()
        report = tracediff.analyze(job.traces)
    else:
        job = ranks(source, case["ranks"], environment=case.get("env", {}))
        if case["outcome"] == "crash":
            # A rank may sleep through a stall on its way to the crash.
            wait_until(lambda: any(process.exitcode for process in job.processes), job.logs)
        report = tracediff.analyze(job.succeed().traces) if case["outcome"] in ("ok", "silent") else job.report()
    if healthy:
        assert_quiet(report)
        return
    first = alarms(report)[0]
    assert first.kind == case["kind"], str(report)
    assert first.culprit_ranks in (case["culprits"], case.get("or_culprits")), str(report)
    assert {cause.line for cause in first.causes} & set(case["cause_lines"]), str(report)
    assert not {cause.line for cause in first.causes} & set(case.get("innocent_lines", [])), str(report)
    if "first_seq" in case:
        assert first.collective.seq == case["first_seq"]
    assert all(words in " ".join(str(report).split()) for words in case.get("says", [])), str(report)
    assert not any(words in str(report) for words in case.get("never_says", [])), str(report)
