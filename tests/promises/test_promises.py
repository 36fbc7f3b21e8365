"""What a release promised. A failure here is a break: mend the product, and never these files."""

import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

import tracediff
from tests.promises.interface import interface
from tests.support.cli import ROOT, TRACES
from tests.support.synthetic import write_grid

HERE = Path(__file__).parent


def test_the_interface_is_the_listed_one():
    listed, actual = set((HERE / "interface.txt").read_text().splitlines()), set(interface())
    assert listed - actual == set(), "this was promised"
    assert actual - listed == set(), "add this to interface.txt, and so promise it"


def test_reports_follow_the_schema(tmp_path):
    schema = json.loads((ROOT / "docs/report.schema.json").read_text())
    (write_grid(tmp_path) / "nccl_trace_rank_5").unlink()
    for path in (*filter(Path.is_dir, TRACES.iterdir()), tmp_path):
        jsonschema.validate(tracediff.analyze(path).to_dict(), schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tracediff.analyze(tmp_path).to_dict() | {"findings": [{"kind": "deadlock"}]}, schema)


def test_a_recording_of_format_1_opens_whole():
    report = tracediff.analyze(HERE / "format-1")
    (finding,) = report.findings
    assert (finding.kind, finding.culprit_ranks, finding.collective.seq) == ("autograd-divergence", [1], 12)
    assert (finding.causes[0].code, finding.backward.modules) == ("if has_images:", ["image_head"])
    assert report.ranks.select("whole", "collectives", "optimizer_steps").rows() == [
        (True, 12, 3 + (rank == 1)) for rank in range(4)
    ]


def test_a_recording_of_format_2_opens_whole():
    """It has what this format added: a group that is split from its parent, and progress that is no event."""
    assert {path.read_bytes()[8] for path in (HERE / "format-2").iterdir()} == {2}
    report = tracediff.analyze(HERE / "format-2")
    (finding,) = report.findings
    assert (finding.kind, finding.culprit_ranks) == ("rank-stuck", [2])
    assert finding.sides[0].text.startswith("new_group, which needs all of ranks 0-2")
    assert report.ranks.select("whole", "collectives").rows() == [(True, 1)] * 3


def test_a_recording_of_format_3_opens_whole():
    """It has waits and summaries, and beside it a file of numbers of format 1."""
    folder = HERE / "format-3"
    assert {path.read_bytes()[8] for path in folder.glob("*.tdj")} == {3}
    report = tracediff.analyze(folder)
    assert report.status == "ok" and report.ranks.select("whole", "optimizer_steps").rows() == [(True, 4)] * 2
    assert report.fingerprints.filter(step=3)["weights_hash"].n_unique() == 4
    compared = tracediff.diff(folder, folder)
    assert compared.differ is False and set(compared.numbers["step"]) == {0, 1, 2, 3}


def test_a_snapshot_of_format_1_opens_whole():
    (finding,) = tracediff.analyze(HERE / "snapshot-1").findings
    assert (finding.kind, finding.culprit_ranks, finding.causes[0].code) == ("ranks-apart", [2], "if saves:")
    assert finding.details[0] == "saves = True on rank 2, and False on ranks 0-1"


def test_the_stubs_describe_the_core(tmp_path):
    pytest.importorskip("mypy")
    # Reading the types of polars and the like would take most of the time.
    (config := tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\nignore_errors = true\n")
    command = [sys.executable, "-m", "mypy.stubtest", f"--mypy-config-file={config}", "tracediff._core"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout
