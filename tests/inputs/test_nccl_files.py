"""What torch's two NCCL backends wrote when rank 1 slept through the fourth collective. See record_nccl.py."""

from pathlib import Path

import pytest

import tracediff

FOLDERS = sorted(Path(__file__).with_name("nccl").iterdir())


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("part", ["dumps", "job.log", "."])
def test_the_absent_rank_is_named_and_no_other(folder, part):
    report = tracediff.analyze(folder / part)
    first = report.findings[0]
    assert report.status != "ok" and (first.culprit_ranks or first.suspect_ranks) == [1], str(report)
