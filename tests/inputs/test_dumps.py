"""NCCL Flight Recorder dumps."""

import json

import pytest

import tracediff
from tests.support.synthetic import grid_dump, world_of, write_dumps, write_grid
from tests.support.verdicts import assert_quiet, verdict

KINDS = {"missing": "missing-collective", "op": "op-mismatch", "shape": "shape-mismatch", "dtype": "dtype-mismatch"}


def only_active(entries):
    return [entry for entry in entries if not entry["retired"]]


@pytest.mark.parametrize("culprit", [0, 13])
@pytest.mark.parametrize("fault", KINDS)
@pytest.mark.parametrize("kept", ["all", "wrapped", "only-active"])
def test_the_culprit_alone_is_blamed(tmp_path, kept, fault, culprit):
    def content(rank):
        keep = {"all": list, "wrapped": lambda entries: entries[7 + rank % 5 :], "only-active": only_active}[kept]
        return grid_dump(rank, 32, 40, fault, culprit).content(keep)

    report = tracediff.analyze(write_dumps(tmp_path, map(content, range(32))))
    assert (verdict(report), report.first_divergence.collective.seq) == ([(KINDS[fault], [culprit])], 20)
    assert len(report.findings[0].blocked_ranks) == 31 and len(str(report).splitlines()) <= 24


def test_a_healthy_job_is_ok(tmp_path):
    assert_quiet(tracediff.analyze(write_grid(tmp_path, fault=None)))


@pytest.mark.parametrize("form", [3, 4, 5, "json", "json-crlf-bom"])
def test_every_encoding_gives_the_same_verdict(tmp_path, form):
    contents = [grid_dump(rank, 16, 20, "shape", 5).content() for rank in range(16)]
    if isinstance(form, int):
        write_dumps(tmp_path, contents, form)
    else:
        options = {"encoding": "utf-8-sig", "newline": "\r\n"} if "bom" in form else {}
        for rank, content in enumerate(contents):
            content["pg_status"] = json.loads(json.dumps(content["pg_status"]), parse_int=str)
            (tmp_path / f"trace_{rank}.json").write_text(json.dumps(content, indent=1), **options)
    assert verdict(tmp_path) == [("shape-mismatch", [5])]


@pytest.mark.parametrize("version", ["list", "1.4", "2.1"])
def test_old_versions_are_read(tmp_path, version):
    def downgrade(dump):
        content = dump.content()
        del content["pg_status"]
        for entry in content["entries"] if version != "2.1" else []:
            entry["seq_id"] = entry.pop("collective_seq_id")
            for key in ("process_group", "p2p_seq_id", "is_p2p", "input_dtypes", "output_dtypes"):
                del entry[key]
        older = {"1.4": content | {"version": "1.4", "pg_config": {0: [0, 1, 2]}}, "list": content["entries"]}
        return older.get(version, content)

    dumps = world_of(3, calls=4)
    for rank, dump in enumerate(dumps):
        dump.issue("0", "broadcast" if rank == 1 else "all_reduce", done=False)
    assert verdict(write_dumps(tmp_path, map(downgrade, dumps))) == [("op-mismatch", [1])]


def test_a_rank_shows_in_what_it_completed(tmp_path):
    dumps = world_of(4, calls=10)
    for rank, dump in enumerate(dumps):
        dump.issue("0", "all_reduce", done=rank != 2).issue("0", "all_reduce", done=False)
    assert verdict(write_dumps(tmp_path, (dump.content(only_active) for dump in dumps))) == [("device-stuck", [2])]


def test_a_call_that_all_issued_blames_no_one(tmp_path):
    dumps = [dump.issue("0", "all_reduce", done=False) for dump in world_of(4, calls=3)]
    assert verdict(write_dumps(tmp_path, (dump.content() for dump in dumps))) == [("collective-unfinished", [])]


def test_members_of_finished_batches_stay_scheduled_and_are_no_hang(tmp_path):
    dumps = world_of(2, calls=1)
    for rank, dump in enumerate(dumps):
        dump.issue("0", f"send {rank}->{1 - rank}", batched=True).issue("0", f"recv {rank}<-{1 - rank}", batched=True)
        dump.issue("0", "coalesced")
        dump.issue("0", "_all_gather_base", batched=True).issue("0", "_all_gather_base", 8, batched=True)
        dump.issue("0", "ALLGATHER_coalesced")
    assert_quiet(tracediff.analyze(write_dumps(tmp_path, (dump.content() for dump in dumps))))


def test_a_pipeline_is_followed_to_the_stage_that_stopped(tmp_path):
    dumps = world_of(4, calls=1)
    for rank in (0, 1, 3):
        dumps[rank].issue("0", "recv 3<-2" if rank == 3 else f"recv {rank}<-{rank + 1}", done=False)
    assert verdict(write_dumps(tmp_path, (dump.content() for dump in dumps))) == [("missing-collective", [2])]


def test_a_dump_taken_earlier_than_the_others_is_no_culprit(tmp_path):
    dumps = world_of(3, calls=5)
    for dump in dumps[1:]:
        dump.issue("0", "all_reduce").issue("0", "all_reduce")
    assert_quiet(tracediff.analyze(write_dumps(tmp_path, (dump.content() for dump in dumps))))


@pytest.mark.parametrize("damage", ["missing", "empty", "cut"])
@pytest.mark.parametrize("rank", [5, 11])
def test_a_lost_file_is_a_named_gap(tmp_path, damage, rank):
    file = write_grid(tmp_path, culprit=5) / f"nccl_trace_rank_{rank}"
    file.unlink() if damage == "missing" else file.write_bytes(file.read_bytes()[: 2000 * (damage == "cut")])
    report = tracediff.analyze(tmp_path)
    assert report.missing_ranks == [rank] and (damage == "missing" or file.name in str(report))
    first = report.findings[0]
    expected = ("inconclusive", [], [5]) if rank == 5 else ("faulty", [5], [])
    assert (report.status, first.culprit_ranks, first.suspect_ranks) == expected
