"""`check` and `diff`."""

import os
import shutil
import subprocess
import sys
import tarfile
import xml.etree.ElementTree as ElementTree

import pytest

from tests.support.cli import ROOT, TRACES, as_json, tracediff
from tests.support.programs import program
from tests.support.ranks import loopback


def cases(junit):
    return {case.get("name"): case[0].tag for case in ElementTree.parse(junit).iter("testcase")}


def test_each_run_in_an_archive_is_a_case(tmp_path):
    done = tracediff("check", shutil.make_archive(tmp_path / "all", "zip", TRACES), "--junit", tmp_path / "out.xml")
    found = cases(tmp_path / "out.xml")
    assert (done.returncode, len(found), found["healthy"], found["skipped-loss"]) == (1, 14, "system-out", "failure")


def test_no_traces_and_too_few_ranks_never_pass(tmp_path):
    assert tracediff("check", tmp_path, "--junit", tmp_path / "none.xml").returncode == 2
    assert list(cases(tmp_path / "none.xml").values()) == ["error"]
    assert [tracediff("check", TRACES / "healthy", "--expect-ranks", n).returncode for n in (4, 8)] == [0, 1]
    partial = shutil.copytree(TRACES / "healthy", tmp_path / "partial", ignore=shutil.ignore_patterns("rank3*"))
    assert tracediff("check", partial, "--expect-ranks", 4).returncode == 2


def test_github_gets_the_line_and_a_summary(tmp_path):
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    done = tracediff("check", TRACES / "skipped-loss", TRACES / "healthy", environment=github)
    assert done.stdout.splitlines()[-1].startswith("::error file=skipped_loss.py,line=28,title=")
    summary = (tmp_path / "summary.md").read_text()
    assert "**PASS** healthy" in summary and "**FAIL** skipped-loss" in summary and "if has_images:" in summary


def test_a_baseline_fails_an_added_collective():
    assert tracediff("check", TRACES / "healthy", "--baseline", TRACES / "healthy").returncode == 0
    done = tracediff("check", TRACES / "healthy-with-norm", "--baseline", TRACES / "healthy")
    assert done.returncode == 1 and "added (step): all_reduce" in done.stdout and "ddp.py:18" in done.stdout


LOOP = """
model = DDP(Net())
optimizer = sgd(model)
for step in range({steps}):
    sum(model(x)).backward()
    {calls}
    optimizer.step()
dist.barrier()
"""
BASE = "dist.all_reduce(x); dist.broadcast(x, 0)"


@pytest.mark.parametrize(
    ("steps", "calls", "changes"),
    [
        (9, f"time.sleep(0.01 * rank)\n\n    {BASE}", []),
        (4, "dist.all_reduce(x)", ["removed"]),
        (4, "dist.broadcast(x, 0); dist.all_reduce(x)", ["reordered"]),
        (6, "dist.all_reduce(x[0]); dist.broadcast(x, 0)", ["resized"]),
        (6, f"{BASE}; dist.barrier()", ["added"]),
    ],
)
def test_diff_names_the_change_and_nothing_else(ranks, steps, calls, changes):
    before = ranks(program(LOOP.format(steps=4, calls=BASE)), 2).succeed()
    after = ranks(program(LOOP.format(steps=steps, calls=calls)), 2).succeed()
    found = as_json("diff", before.traces, after.traces)["changes"]
    expected = [(change, before.line_of(BASE), [0, 1]) for change in changes]
    assert [(change["change"], change["line"], change["ranks"]) for change in found] == expected
    assert tracediff("diff", before.traces, after.traces).returncode == len(changes)


@pytest.mark.job
def test_the_pytest_example_fails_the_job_that_hangs():
    command = [sys.executable, "-m", "pytest", "-q", ROOT / "examples/test_distributed.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback())
    assert "1 failed, 1 passed" in done.stdout and "AssertionError: error[step-shift]: rank 2" in done.stdout


@pytest.mark.parametrize("other", ["empty", "notes.txt", "hang.tar.xz", "cut-short.tgz"])
def test_every_path_must_give_a_run(tmp_path, other):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("nothing\n")
    for name, mode, source in (("hang.tar.xz", "w:xz", "skipped-loss"), ("cut-short.tgz", "w:gz", "healthy")):
        with tarfile.open(tmp_path / name, mode) as archive:
            archive.add(TRACES / source, source)
    os.truncate(tmp_path / "cut-short.tgz", (tmp_path / "cut-short.tgz").stat().st_size // 2)
    done = tracediff("check", TRACES / "healthy", tmp_path / other)
    assert done.returncode == (1 if other == "hang.tar.xz" else 2), done.stdout


@pytest.mark.parametrize("damage", ["cut", "missing"])
def test_a_run_that_lacks_part_of_a_rank_is_not_compared(tmp_path, damage):
    (file,) = shutil.copytree(TRACES / "healthy", tmp_path / "run").rglob("rank1*.tdj")
    if damage == "cut":
        file.write_bytes(file.read_bytes()[: file.stat().st_size * 3 // 4])
    else:
        file.unlink()
    done = tracediff("diff", TRACES / "healthy", tmp_path / "run")
    assert done.returncode == 2 and "rank 1 is missing or cut short" in done.stderr
