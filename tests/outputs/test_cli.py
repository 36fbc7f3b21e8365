"""The commands on the shipped traces."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.cli import TRACEDIFF, TRACES, as_json, on_terminal, read_until, tracediff
from tests.support.synthetic import write_grid

SHIPPED = {
    "skipped-loss": (1, "autograd-divergence", [1], "if has_images:"),
    "nan-continue": (1, "step-shift", [2], "if loss.isnan():"),
    "early-stopping": (1, "op-mismatch", [1], "if loss < 0.04:"),
    "local-plateau": (1, "replica-drift", [2], "scheduler.step(validation_loss)"),
    "cpu-metric": (1, "no-backend", [], "print(accuracy.compute())"),
    "padded-validation": (
        0,
        "sample-coverage",
        [],
        "seen = torch.cat([accelerator.gather(batch) for batch in loader])",
    ),
    "one-gpu-id": (1, "world-size-mismatch", [], None),
    "trainer-alone": (0, None, None, None),
    "healthy": (0, None, None, None),
    "healthy-with-norm": (0, None, None, None),
    "lucky-stop": (0, "latent-divergence", [], "if latest < 0.01:"),
    "slow-loader": (0, None, None, None),
    "one-rank": (0, None, None, None),
    "two-ranks": (0, None, None, None),
}


def test_every_shipped_trace_is_listed():
    assert sorted(SHIPPED) == sorted(path.name for path in TRACES.iterdir() if path.is_dir())


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_trace_gives_its_verdict_in_every_format(name):
    status, *expected = SHIPPED[name]
    findings = as_json("analyze", TRACES / name)["findings"]
    found = [(f["kind"], f["culprit_ranks"], f["causes"][0]["code"] if f["causes"] else None) for f in findings]
    assert found == [tuple(expected)] * bool(expected[0])
    for format_name in ("text", "markdown", "html"):
        done = tracediff("analyze", TRACES / name, "--format", format_name)
        verdict = "a fault was found" if status else "no fault found"
        assert (done.returncode, verdict in done.stdout.lower()) == (status, True), format_name
        assert not expected[0] or expected[0] in done.stdout
    assert len(tracediff("analyze", TRACES / name).stdout.splitlines()) <= 28
    assert tracediff("show", TRACES / name, "--syncs", "--samples").returncode == 0


def test_the_first_case_says_all_that_its_owner_needs():
    (finding,) = as_json("analyze", TRACES / "skipped-loss")["findings"]
    assert (finding["step"], finding["blocked_ranks"], finding["collective"]["op"]) == (3, [0, 2, 3], "all_reduce")
    assert finding["backward"]["parameters_without_gradient"] == ["image_head.bias", "image_head.weight"]
    assert {"name": "MseLossBackward0", "culprit": 0, "others": 1} in finding["backward"]["nodes"]
    assert "find_unused_parameters" not in finding["help"]


def test_colour_is_only_for_a_terminal_that_wants_it():
    for environment, coloured in (({}, True), ({"NO_COLOR": "1"}, False)):
        process, reader = on_terminal("analyze", TRACES / "healthy", **environment)
        assert (b"\x1b[" in read_until(reader, b"journals"), process.wait()) == (coloured, 0)
        os.close(reader)
    assert "\x1b" not in tracediff("analyze", TRACES / "skipped-loss").stdout


@pytest.mark.skipif(sys.platform != "linux", reason="needs a sparse file")
def test_a_long_analysis_shows_progress_and_stops_on_ctrl_c(tmp_path):
    with (tmp_path / "endless.log").open("w") as log:
        log.write("starting\n")
        log.truncate(1 << 40)
    process, reader = on_terminal("analyze", tmp_path)
    try:
        read_until(reader, b"reading")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    finally:
        process.kill()
        os.close(reader)
        (tmp_path / "endless.log").unlink()


def test_strict_counts_a_warning(tmp_path):
    (write_grid(tmp_path, fault=None) / "nccl_trace_rank_3").unlink()
    assert [tracediff("analyze", tmp_path, *flags).returncode for flags in ((), ("--strict",))] == [0, 1]


@pytest.mark.parametrize("command", ["", "run", "analyze", "check", "show", "diff", "explain"])
def test_help_opens_with_examples(command):
    assert tracediff(*command.split(), "--help").stdout.startswith(f"Examples:\n  tracediff {command}")


@pytest.mark.parametrize(
    "flags", [("--jobs", "0"), ("--run", "other"), ("-o", "no/such/folder"), ("--rank-pattern", "(")]
)
def test_bad_usage_is_status_2(flags):
    assert tracediff("analyze", TRACES / "healthy", *flags).returncode == 2


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*TRACEDIFF, "analyze", TRACES / "healthy"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_analysis_imports_neither_torch_nor_polars():
    code = "import sys, tracediff; str(tracediff.analyze(sys.argv[1])); print({'torch', 'polars'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code, TRACES / "skipped-loss"]) == b"set()\n"
