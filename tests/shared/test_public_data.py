"""Other people's traces and generators, which lie beside the checkout where they are at hand."""

import subprocess
import sys

import pytest

import tracediff
from tests.inputs.test_discovery import FORMS
from tests.support.cli import ROOT
from tests.support.cli import tracediff as cli
from tests.support.verdicts import assert_quiet, verdict

SHARED = ROOT.parent / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "data").is_dir(), reason="needs the shared data")
HANGS = {"nvrx-gpu_error_1st": [12, 14], "nvrx-lock_gil_1st": [9, 14]}
SAMPLES = {
    "hta-trace_diff": 60,
    "hta-df_index_resolver": 2020,
    "hta-negative_queue_length_values_check": 85,
    "hta-ns_resolution_trace": 35,
    "hta-nccl_parser_config": 21,
    "hta-cpu_only": 10,
    "hta-distributed_info_unavailable": 6,
    "hta-rank_unavailable": 6,
    "tracelens-b200": 1,
}


def accused(report):
    return sorted({rank for finding in report.findings for rank in finding.culprit_ranks + finding.suspect_ranks})


@pytest.mark.parametrize("name", HANGS)
def test_a_real_nccl_hang_blames_the_injected_ranks(name, tmp_path):
    folder = SHARED / "data" / name
    report = tracediff.analyze(folder)
    assert (accused(report), report.findings[0].culprit_ranks) == (HANGS[name], HANGS[name])
    assert len(str(report).splitlines()) <= 24 and "at fault" in report.to_html() and len(report.waits)
    assert cli("check", folder, "--junit", tmp_path / "out.xml").returncode == 1
    assert (cli("show", folder).returncode, cli("diff", folder, folder).returncode) == (0, 0)


@pytest.mark.parametrize("form", FORMS)
def test_so_does_a_copy_in_another_form(form, tmp_path):
    (tmp_path / "set").mkdir()
    for file in (SHARED / "data/nvrx-gpu_error_1st").iterdir():
        (tmp_path / "set" / file.name).write_bytes(file.read_bytes())
    assert verdict(FORMS[form](tmp_path / "set")) == [("device-stuck", [12, 14])]


def test_a_healthy_profile_is_ok():
    report = tracediff.analyze(SHARED / "data/param-dlrm-8")
    assert_quiet(report)
    assert report.ranks["collectives"].to_list() == [8] * 8 and len(report.autograd)


def test_thinned_traces_are_inconclusive():
    assert tracediff.analyze(SHARED / "data/hta-sampled-2of128").status == "inconclusive"


@pytest.mark.parametrize("name", SAMPLES)
def test_a_single_rank_gives_its_count_and_accuses_no_one(name):
    report = tracediff.analyze(SHARED / f"data/single-rank-samples/{name}.json.gz")
    assert (len(report.collectives), accused(report), report.status != "faulty") == (SAMPLES[name], [], True)


@pytest.mark.parametrize("culprit", [0, 13])
@pytest.mark.parametrize("fault", ["none", "missing", "op", "shape", "dtype"])
def test_a_generated_fault_blames_the_culprit_alone(tmp_path, fault, culprit):
    options = ["--ranks=32", "--entries=40", f"--fault={fault}", f"--culprit={culprit}"]
    subprocess.run([sys.executable, SHARED / "tools/make_dumps.py", tmp_path / "set", *options], check=True)
    assert [culprits for _, culprits in verdict(tmp_path)] == [[culprit]] * (fault != "none")
