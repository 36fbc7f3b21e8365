"""Profiler traces and dumps that torch itself writes, in gloo jobs that have no tracediff in them."""

import textwrap

import pytest
import torch

import tracediff
from tests.support.programs import program
from tests.support.verdicts import assert_quiet, verdict

JOB = """
import datetime
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
model = DDP(Net())
dist.barrier()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))
os.makedirs("traces", exist_ok=True)
profiler = torch.profiler.profile(record_shapes=True, schedule=torch.profiler.schedule(wait=0, warmup=1, active=99))
profiler.start()
try:
    for step in range(5):
        odd = (rank, step) == (1, 3)
        sum(model(x)).backward()
{step}
        profiler.step()
except RuntimeError:
    pass
profiler.stop()
profiler.export_chrome_trace(f"traces/profile-{{os.getpid()}}.json")
dumps = torch._C._distributed_c10d
if hasattr(dumps, "_dump_fr_trace"):
    open(f"traces/trace_{{rank}}", "wb").write(dumps._dump_fr_trace())
    open(f"traces/trace_{{rank}}.json", "wb").write(dumps._dump_fr_trace_json())
os._exit(0)
"""
CASES = {
    "healthy": (
        "dist.all_gather_object([None] * world, rank)\ndist.broadcast(x, 1)\n"
        "dist.all_to_all_single(torch.empty(3 * rank + 3), torch.ones(6), [rank + 1] * 3, [1, 2, 3])\n"
        "if rank < 2:\n    (dist.send if rank else dist.recv)(x, 1 - rank)",
        [],
    ),
    "op": ("dist.barrier() if odd else dist.all_reduce(x)", [("op-mismatch", [1])]),
    "dtype": ("dist.all_reduce(x.int() if odd else x)", [("dtype-mismatch", [1])]),
    "absent": ("if odd:\n    time.sleep(6)\n    break\ndist.all_reduce(x)", [("missing-collective", [1])]),
}


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_file_gives_the_verdict(ranks, case):
    step, expected = CASES[case]
    source = program(JOB.format(step=textwrap.indent(step, " " * 8)), init=False)
    traces = ranks(source, record=None, environment={"TORCH_FR_BUFFER_SIZE": "2000"}).succeed().traces
    for pattern in ["profile-*", "*"] + ["trace_?", "trace_?.json"] * (torch.__version__ >= "2.8"):
        report = tracediff.analyze(traces.glob(pattern))
        assert verdict(report) == expected, f"{pattern}: {report}"
        assert "other-runs" not in [finding.kind for finding in report.findings], pattern


def test_subgroups_that_a_profile_cannot_tell_apart_accuse_no_one(ranks):
    step = "pair = pair if step else dist.new_group([0, 1])\nif rank < 2:\n    dist.all_reduce(x[0], group=pair)"
    source = program(JOB.format(step=textwrap.indent(step, " " * 8)), init=False)
    traces = ranks(source, record=None, environment={"TORCH_FR_BUFFER_SIZE": "2000"}).succeed().traces
    report = tracediff.analyze(traces.glob("profile-*"))
    assert report.status != "faulty" and not any(finding.culprit_ranks for finding in report.findings), str(report)
    if torch.__version__ >= "2.8":
        assert_quiet(tracediff.analyze(traces.glob("trace_?")))


IN_FLIGHT = """
import glob
os.makedirs("traces", exist_ok=True)
with torch.profiler.profile() as profiler:
    dist.barrier()
    if rank < 2:
        work = dist.all_reduce(x, async_op=True)
        time.sleep({seconds})
    while rank == 2 and len(glob.glob("traces/*.json")) < 2:
        time.sleep(0.05)
    if rank == 2 and {in_window}:
        dist.all_reduce(x)
profiler.export_chrome_trace(f"traces/profile-{{rank}}.json")
if rank == 2 and not {in_window}:
    dist.all_reduce(x)
dist.barrier()
"""


@pytest.mark.parametrize("seconds", [0.1, 1.5])
def test_a_call_that_is_in_flight_when_a_profiler_stops_is_no_hang(ranks, seconds):
    source = program(IN_FLIGHT.format(seconds=seconds, in_window=True))
    assert_quiet(tracediff.analyze(ranks(source, record=None).succeed().traces))


def test_a_call_that_has_long_been_open_in_a_profile_waits_for_the_rank_that_lacks_it(ranks):
    source = program(IN_FLIGHT.format(seconds=3, in_window=False))
    assert verdict(ranks(source, record=None).succeed().traces) == [("missing-collective", [2])]


@pytest.mark.skipif(torch.__version__ < "2.14.1", reason="the recorder does not profile by default")
def test_the_recorders_profiles_ask_for_their_journals(ranks):
    traces = ranks(program("sum(DDP(Net())(x)).backward()"), 2).succeed().traces
    with pytest.raises(tracediff.TracediffError, match="beside a journal"):
        tracediff.analyze(traces.glob("*.json"))
