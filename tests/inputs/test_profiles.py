"""NCCL profiler traces."""

import re

import pytest

import tracediff
from tests.support.synthetic import profile
from tests.support.verdicts import assert_quiet, verdict


def write(folder, *traces):
    for index, trace in enumerate(traces):
        (folder / f"host_{4000 + index}.17000{index}.pt.trace.json").write_text(trace)
    return folder


def sizes(step):
    return 1024, 1 + step


def test_five_layers_count_once(tmp_path):
    report = tracediff.analyze(write(tmp_path, *(profile(rank, 2, range(3)) for rank in range(2))))
    assert_quiet(report)
    assert report.ranks["collectives"].to_list() == [6, 6]


def test_windows_that_start_at_different_steps_agree(tmp_path):
    assert_quiet(tracediff.analyze(write(tmp_path, *(profile(r, 3, range(r, 5 + r), sizes) for r in range(3)))))


def test_several_files_of_a_rank_are_joined(tmp_path):
    def odd(step):
        return (7, 7) if step == 11 else sizes(step)

    cycles = [profile(r, 3, steps, odd if r == 1 else sizes) for r in range(3) for steps in ((2, 3), (10, 11))]
    report = tracediff.analyze(write(tmp_path, *cycles))
    assert [(f.kind, f.culprit_ranks, f.step) for f in report.findings] == [("shape-mismatch", [1], 11)]


@pytest.mark.parametrize("share", [0.1, 0.5, 0.99])
def test_a_cut_trace_is_a_gap(tmp_path, share):
    traces = [profile(rank, 3, range(4), sizes) for rank in range(3)]
    traces[1] = traces[1][: int(share * len(traces[1]))]
    assert verdict(write(tmp_path, *traces)) == [("damaged-input", [])]


def test_numbers_may_be_written_as_text(tmp_path):
    traces = (re.sub(r'("(?:ts|dur|rank)": )(\d+)', r'\1"\2"', profile(rank, 2, range(3))) for rank in range(2))
    assert tracediff.analyze(write(tmp_path, *traces)).ranks.select("rank", "collectives").rows() == [(0, 6), (1, 6)]


def test_one_rank_of_many_accuses_no_one(tmp_path):
    report = tracediff.analyze(write(tmp_path, profile(3, 8, range(2))))
    assert (report.status, verdict(report)) == ("inconclusive", [("too-little-evidence", []), ("missing-ranks", [])])
