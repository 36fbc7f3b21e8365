"""Logs as users have them. The meaning of each message is tested in rust/core/src/read/log."""

import bz2
import json
import lzma
import os
import re
import subprocess

import pytest

import tracediff
from tests.support.cli import torchrun
from tests.support.cli import tracediff as command
from tests.support.programs import program
from tests.support.ranks import PATIENCE_SECONDS, loopback
from tests.support.synthetic import signal_line, timeout_lines, world_of, write_dumps
from tests.support.verdicts import verdict

HANG = {rank: timeout_lines(rank, 42) for rank in (0, 1, 3)} | {2: [signal_line(2, 41, 41)]}
DRESSINGS = {
    "plain": lambda rank, line: f"{line}\n",
    "slurm": lambda rank, line: f" {rank // 2}: {line}\nepoch 3 | loss 0.25\n",
    "torchrun-crlf": lambda rank, line: f"[default{rank}]:{line}\r\n",
    "ray-colour": lambda rank, line: (
        f"\x1b[36m(Worker pid=77)\x1b[0m {line.replace('Watchdog', chr(27) + '[31mWatchdog')}\n"
    ),
    "after-a-progress-bar": lambda rank, line: f" 40%|████ | 4/10\r{line}\n",
    "from-a-web-page": lambda rank, line: line.replace(" ", "\xa0") + "\n",
    "kubectl": lambda rank, line: f"[pod/job-{rank}/pytorch] 2026-01-02T03:04:05.123456789Z {line}\n",
    "docker": lambda rank, line: json.dumps({"log": line + "\n", "stream": "stderr"}) + "\n",
    "mpirun": lambda rank, line: f"[1,{rank}]<stderr>:{line}\n",
    "no-rank-prefix": lambda rank, line: line.partition(":")[2] + "\n",
}


def log(ranks, dress=DRESSINGS["plain"]):
    return "".join(dress(rank, lines[index]) for index in (0, 1) for rank, lines in ranks.items() if index < len(lines))


@pytest.mark.parametrize("dressing", DRESSINGS)
@pytest.mark.parametrize("files", ["one", "one-a-rank"])
def test_the_rank_that_never_enqueued_is_named(tmp_path, dressing, files):
    for name, ranks in ({"slurm-77.out": HANG} if files == "one" else {f"{r}.err": {r: HANG[r]} for r in HANG}).items():
        (tmp_path / name).write_bytes(b"\xff starting\n" + log(ranks, DRESSINGS[dressing]).encode())
    report = tracediff.analyze(tmp_path)
    assert (verdict(report), report.findings[0].collective.backend_seq) == ([("missing-collective", [2])], 42)
    assert "tracediff run" in report.findings[0].help


def test_a_silent_rank_is_only_a_suspect(tmp_path):
    (tmp_path / "job.log").write_text(log({rank: HANG[rank] for rank in (0, 1, 3)}))
    finding = tracediff.analyze(tmp_path).findings[0]
    assert (finding.culprit_ranks, finding.suspect_ranks, "silent" in finding.summary) == ([], [2], True)


def test_different_calls_at_one_number_are_a_mismatch(tmp_path):
    (tmp_path / "job.log").write_text(log(HANG | {2: timeout_lines(2, 42, "BROADCAST")}))
    assert verdict(tmp_path) == [("op-mismatch", [2])]


def test_a_log_stands_in_for_a_lost_dump_of_the_same_run(tmp_path):
    dumps = [dump.issue("0", "all_reduce", done=False) for dump in world_of(4, calls=41)]
    (write_dumps(tmp_path, (dump.content() for dump in dumps)) / "nccl_trace_rank_2").unlink()
    (tmp_path / "job.log").write_text(log(HANG | {2: timeout_lines(2, 42, "BROADCAST")}))
    report = tracediff.analyze(tmp_path)
    assert [(finding.kind, finding.culprit_ranks) for finding in report.findings] == [("op-mismatch", [2])]


FORMS = {
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "utf-16": lambda data: data.decode().encode("utf-16"),
    "utf-16-big-endian": lambda data: ("\ufeff" + data.decode()).encode("utf-16-be"),
    "leading-nuls": lambda data: bytes(200_000) + data,
    "xz-cut-short": lambda data: lzma.compress(data + os.urandom(50_000).hex().encode())[:-1000],
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_in_any_form_gives_the_same_verdict(tmp_path, form):
    (tmp_path / "paste").write_bytes(FORMS[form](log(HANG).encode()))
    assert verdict(tmp_path) == [("missing-collective", [2])]


@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_a_pipe_is_read_once_also_for_the_page(path):
    done = command("analyze", path, "--format", "html", input=log(HANG))
    assert (done.returncode, "rank 2 never issued" in done.stdout) == (1, True)


def test_a_log_with_no_sign_of_failure_is_inconclusive(tmp_path):
    (tmp_path / "job.log").write_text("epoch 1 loss 0.3\n")
    report = tracediff.analyze(tmp_path)
    assert (report.status, "no sign of a failure" in report.findings[0].summary) == ("inconclusive", True)
    assert [finding.severity for finding in report.findings] == ["note"] and "tracediff run" in str(report)


def test_a_file_that_is_skipped_says_why(tmp_path):
    (tmp_path / "weights.bin").write_bytes(b"\x01\x00\x02")
    with pytest.raises(tracediff.TracediffError, match=r"weights\.bin is neither text nor"):
        tracediff.analyze(tmp_path)


def test_a_number_in_a_logs_name_is_no_rank(tmp_path):
    (tmp_path / "slurm-3.out").write_text("ValueError: no good\n")
    assert verdict(tmp_path) == [("rank-raised", [])]


@pytest.mark.job
@pytest.mark.parametrize(
    ("fault", "kind"), [("{}['label']", "rank-raised"), ("os.kill(os.getpid(), 9)", "rank-killed")]
)
def test_the_output_of_a_real_job(tmp_path, fault, kind):
    (tmp_path / "job.py").write_text(program(f"dist.barrier()\nif rank == 1:\n    {fault}\ndist.barrier()"))
    options = {"cwd": tmp_path, "env": os.environ | loopback(), "timeout": PATIENCE_SECONDS}
    output = subprocess.run(torchrun(2), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options).stdout
    (tmp_path / "job.log").write_bytes(output)
    assert verdict(tmp_path / "job.log") == [(kind, [1])], output.decode()


TRACEBACK = """Traceback (most recent call last):
  File "/proj/train.py", line 31, in <module>
    main()
  File "/proj/train.py", line 12, in main
    batch = shards[index]
IndexError: list index out of range"""
PREFIXES = {
    "logger": lambda second: f"2026-03-04 10:11:{second:02},120 ERROR [worker.py:88] ",
    "journald": lambda second: f"Mar 04 10:11:{second:02} node7 python[4121]: ",
    "compose": lambda second: "trainer-1  | ",
    "ci": lambda second: f"train\tRun the job\t2026-03-04T10:11:{second:02}.1234567Z ",
    "engine": lambda second: f"(Engine_3 pid=4121) ERROR 03-04 10:11:{second:02} [core.py:710] ",
}


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_traceback_is_found_behind_any_prefix(tmp_path, prefix):
    lines = ["step 1", "step 2", *TRACEBACK.splitlines()]
    (tmp_path / "job.log").write_text("".join(f"{PREFIXES[prefix](at)}{line}\n" for at, line in enumerate(lines)))
    report = tracediff.analyze(tmp_path)
    assert report.status == "faulty" and "IndexError: list index out of range" in str(report), str(report)
    assert report.findings[0].causes[0].line == 12


def test_a_traceback_that_the_job_outlived_is_no_error(tmp_path):
    logged = [
        f"[rank0]:W0304 10:11:02.000000 4121 torch/_dynamo/convert_frame.py:1] {line}"
        for line in TRACEBACK.splitlines()
    ]
    (tmp_path / "job.log").write_text("\n".join([*logged, *(f"step {step} loss 2.5" for step in range(200)), "done"]))
    assert tracediff.analyze(tmp_path).status != "faulty"


@pytest.mark.parametrize(("before", "after"), [("0531", "0601"), ("0430", "0501"), ("0228", "0301"), ("1231", "0101")])
def test_two_nodes_across_the_end_of_a_month_are_one_run(tmp_path, before, after):
    for node, stamp, ranks in (("a", f"{before} 23:59:58", (0, 1)), ("b", f"{after} 00:00:01", (2, 3))):
        text, count = re.subn(r"(?<=\[[EW])\d{3,4} \d\d:\d\d:\d\d", stamp, log({rank: HANG[rank] for rank in ranks}))
        assert count
        (tmp_path / f"node-{node}.log").write_text(text)
    assert verdict(tmp_path) == [("missing-collective", [2])]
