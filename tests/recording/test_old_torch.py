import sys

import pytest
import torch


@pytest.mark.skipif(torch.__version__ >= "2.4", reason="this torch can be recorded")
def test_the_job_runs_and_is_told_why_it_is_not_recorded(run):
    job = run("import torch\nprint(torch.ones(2).sum().item())", [sys.executable, "job.py"])
    assert (job.wait(), job.output().count("recording needs torch 2.4 or later"), "2.0" in job.output()) == (0, 1, True)
