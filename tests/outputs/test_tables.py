"""The tables and the example notebook."""

import re

import polars as pl
import pytest

import tracediff
from tests.support.cli import ROOT, TRACES
from tests.support.synthetic import profile, write_grid

TABLES = (
    "collectives",
    "steps",
    "autograd",
    "alignment",
    "ranks",
    "groups",
    "waits",
    "samples",
    "fingerprints",
    "findings_table",
)


def test_every_source_gives_the_same_columns_and_the_docs_name_each(tmp_path):
    (tmp_path / "profile.json").write_text(profile(0, 1, range(2)))
    sources = [TRACES / "skipped-loss", TRACES / "one-gpu-id", tmp_path / "profile.json", write_grid(tmp_path / "d")]
    reports = [tracediff.analyze(source) for source in sources]
    manual = (ROOT / "docs/notebooks.md").read_text()
    for name in TABLES:
        schemas = [getattr(report, name).schema for report in reports]
        assert schemas == [schemas[0]] * 4
        section = manual.partition(f"### {name}\n")[2].partition("\n#")[0]
        first_cells = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(schemas[0]), name


def test_the_tables_join_on_their_keys():
    report = tracediff.analyze(TRACES / "skipped-loss")
    joined = report.collectives.join(report.alignment, on=["group_id", "seq"]).join(
        report.groups, on=["group_id", "group"]
    )
    assert len(joined.join(report.ranks, on="rank")) == len(report.collectives)
    mismatched = joined.filter(status="mismatched").select("rank", "seq", "autograd_node").sort("rank").rows()
    seq = report.findings_table["seq"].item()
    assert mismatched == [(rank, seq, None if rank == 1 else "AccumulateGrad") for rank in range(4)]
    assert sorted(report.autograd.filter(node="MseLossBackward0", step=3)["rank"]) == [0, 2, 3]


def test_waits_name_the_straggler():
    waits = tracediff.analyze(TRACES / "healthy").waits.filter(pl.col("op") == "all_reduce")
    assert waits.group_by("last_rank").agg(pl.col("waited").sum()).sort("waited")["last_rank"][-1] == 2
    assert waits["same_clock"].all() and waits.filter(rank=pl.col("last_rank"))["waited"].max().total_seconds() == 0


def test_clocks_of_unknown_hosts_are_flagged(tmp_path):
    assert not tracediff.analyze(write_grid(tmp_path)).waits["same_clock"].any()


def test_errors_have_one_root(tmp_path):
    for call in (lambda: tracediff.analyze(tmp_path), lambda: tracediff.analyze(TRACES, jobs=0)):
        with pytest.raises(tracediff.TracediffError):
            call()


def test_the_example_notebook_runs():
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": ROOT / "examples"}}).execute()
    shown = [output["data"] for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert "autograd-divergence" in shown[0]["text/html"] and len(shown) >= 6


def test_steps_show_slow_loading_and_repeated_reductions():
    report = tracediff.analyze(TRACES / "slow-loader")
    steps = report.steps
    assert steps.select("rank", "step").rows() == [(rank, step) for rank in range(2) for step in range(1, 8)]
    assert steps.select("clock", "backward_passes", "reductions").unique().rows() == [("host", 2, 2)]
    assert steps["bytes"].median() == 2 * 4 * (64 * 256 + 256 + 256 + 1)
    parts = sum(part.sum().total_seconds() for part in steps[:, "loading":"other"])
    assert parts == pytest.approx(steps["total"].sum().total_seconds(), abs=1e-3)
    assert steps["loading"].min().total_seconds() >= 0.08 > steps["forward"].median().total_seconds()
