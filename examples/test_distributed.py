"""A pytest test that fails in seconds, with the report, if its job hangs."""

import subprocess
import sys
from pathlib import Path

import pytest

import tracediff


@pytest.mark.parametrize("script", ["ddp.py", "nan_continue.py"])
def test_training(script, tmp_path):
    record = [sys.executable, "-m", "tracediff", "run", "-o", tmp_path, "--stall-after", "5", "--on-stall", "kill"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    job = subprocess.run([*record, "--", *launch, "--nproc-per-node", "3", Path(__file__).with_name(script)])
    report = tracediff.analyze(tmp_path, expect_ranks=3)
    assert report.status == "ok" and job.returncode == 0, str(report)
