"""NCCL watchdog lines in job logs."""

import pytest

import tracediff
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
