"""torch's own NCCL backend, on the stand-in for a GPU."""

import pytest

import tracediff
from tests.support.cli import ROOT, forked, torchrun
from tests.support.no_gpu import gpu_program, needs_stand_in
from tests.support.verdicts import assert_quiet, verdict

pytestmark = needs_stand_in
MIXED = "cpu:gloo,cuda:nccl"
RUN_AHEAD = """
for step in range(9):
    if (rank, step) == (1, 3):
        time.sleep(1e6)
    dist.all_reduce(y)
y.item()
"""
QUICK_ABORT = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1000"}
CAPTURE = (
    "with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):\n    for _ in range(6):\n        dist.all_reduce(y)\n"
)


@pytest.fixture
def ranks(ranks):
    return lambda *arguments, **options: ranks(*arguments, **options, gpu=True)


def test_the_stand_in_computes_what_the_cpu_does(ranks):
    assert ranks((ROOT / "tests/jobs/stand_in_check.py").read_text(), 2).succeed().logs().count("passed") == 12


def first(report):
    finding = report.findings[0]
    return finding.kind, finding.culprit_ranks, finding.collective and finding.collective.seq


def test_run_names_the_rank_and_the_call_that_the_others_ran_ahead_of(run):
    job = run(gpu_program(RUN_AHEAD), torchrun(3), "--stall-after", "3", "--on-stall", "kill", gpu=True)
    assert job.wait() == 1
    report = tracediff.analyze(job.traces)
    assert first(report) == ("rank-stuck", [1], 4), job.output()
    assert report.collectives.filter(rank=0)["state"].to_list() == ["finished"] * 3 + ["pending"] * 6
    assert "error[rank-stuck]: rank 1" in job.output() and "#4 on group default" in job.output()
    assert report.findings[0].causes[0].code in ("time.sleep(1e6)", "if (rank, step) == (1, 3):")


def test_a_skipped_call_is_found_though_the_others_block_on_a_later_line(ranks):
    body = "for step in range(5):\n    if (rank, step) != (1, 2):\n        dist.all_reduce(y)\ny.item()"
    job = ranks(gpu_program(body))
    report = job.report()
    assert first(report) == ("step-shift", [1], 3), str(report)
    assert report.findings[0].causes[0].line == job.line_of("if (rank, step)")


def test_a_healthy_job_with_transfers_and_subgroups_is_quiet(ranks):
    body = """
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    for step in range(3):
        dist.all_reduce(y, group=pairs[rank // 2])
        (dist.recv if rank % 2 else dist.send)(y, rank ^ 1)
        time.sleep(1.5 * (step == 1))
        dist.all_reduce(x)
        dist.all_reduce(y)
    dist.barrier()
    """
    assert_quiet(tracediff.analyze(ranks(gpu_program(body, MIXED), 4).succeed().traces))


@pytest.mark.parametrize(
    "before",
    [
        "[dist.all_reduce(x) for _ in range(3)]",
        CAPTURE,
        "dist.send(y, 1) if rank == 0 else dist.recv(y, 0) if rank == 1 else None",
    ],
    ids=["cpu-calls", "capture", "transfer"],
)
def test_what_torch_counts_differently_does_not_make_pending_calls_look_finished(ranks, before):
    report = ranks(gpu_program(before + RUN_AHEAD, MIXED)).report()
    assert first(report) == ("rank-stuck", [1], 4), str(report)
    states = report.collectives.filter(rank=2, device="cuda")["state"].to_list()
    assert states == ["finished"] * 3 + ["pending"] * 6


def test_completions_are_learnt_in_a_block_that_begins_after_the_first_calls(ranks):
    body = "import tracediff\ndist.all_reduce(x), dist.all_reduce(y), dist.all_reduce(x)\n"
    body += "with tracediff.record('traces', stall_after=1):" + RUN_AHEAD.replace("\n", "\n    ")
    report = ranks(gpu_program(body, MIXED), record=None).report()
    assert verdict(report) == [("rank-stuck", [1])], str(report)
    assert report.collectives.filter(rank=0)["state"].to_list() == ["finished"] * 3 + ["pending"] * 6


def test_a_device_that_stops_within_a_call_is_named(ranks):
    body = """
    for step in range(6):
        if (rank, step) == (2, 3):
            y.item(), gpu.no_gpu_stop_in_next_collective()
        dist.all_reduce(y)
    y.item()
    """
    assert first(ranks(gpu_program(body)).report()) == ("device-stuck", [2], 4)


def test_a_device_that_stops_before_a_call_leaves_only_suspects(ranks):
    body = RUN_AHEAD.replace("time.sleep(1e6)", "torch.cuda._sleep(10**15)")
    report = ranks(gpu_program(body)).report()
    assert (first(report), report.findings[0].suspect_ranks) == (("collective-unfinished", [], 4), [0, 1, 2])


@pytest.mark.parametrize("after", ["", "assert y.item() == 2**9"], ids=["runs-on", "fails-on-the-result"])
def test_what_follows_a_timeout_is_a_consequence(ranks, after):
    body = RUN_AHEAD.replace("1e6", "14") + after
    job = ranks(
        gpu_program(body, options="timeout=datetime.timedelta(seconds=6)"),
        2,
        record={"stall_after": 300},
        environment=QUICK_ABORT,
    )
    job.join()
    report = tracediff.analyze(job.traces)
    assert (first(report), len(verdict(report))) == (("rank-stuck", [1], 4), 1), str(report)
    assert "timeout of 6 s" in str(report)


def test_the_evidence_is_saved_before_a_timeout_that_was_lowered_later(ranks):
    body = "dist.barrier()\ndist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=6))"
    report = ranks(gpu_program(body + RUN_AHEAD), record={"stall_after": 300}).report()
    assert first(report) == ("rank-stuck", [1], 5), str(report)


def test_a_host_that_spins_while_it_waits_for_its_gpu_is_stalled(run):
    body = "gpu.no_gpu_spin_while_waiting()\ndist.barrier()\ntorch.cuda._sleep(10**15)\ny.item()"
    job = run(gpu_program(body), forked(1), "--stall-after", "3", "--on-stall", "kill", gpu=True)
    assert job.wait() == 1
    assert "error[job-stalled]" in job.output() and "waiting for its GPU" in job.output()


def test_a_split_group_that_lacks_a_member_is_named_though_nothing_hangs(ranks):
    body = """
    made = {pair: dist.new_group(pair) for pair in sorted([(0, 1), (1, 2)], reverse=rank == 2)}
    for pair in [(0, 1), (1, 2)]:
        if rank in pair:
            dist.all_reduce(y, group=made[pair])
    dist.barrier()
    """
    report = ranks(gpu_program(body)).report()
    assert verdict(report) == [("group-mismatch", [2])], str(report)


def test_recording_adds_no_host_synchronisation_and_uses_no_other_gpu(ranks):
    body = """
    model, x = DDP(Net().cuda()), x.cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(20):
        sum(model(x)).backward()
        optimizer.step()
        time.sleep(2 * (step == 9))
    print(f"counts {gpu.no_gpu_host_syncs()} {gpu.no_gpu_contexts()}", flush=True)
    dist.barrier()
    """
    plain, recorded = (ranks(gpu_program(body), 2, record=options).succeed() for options in (None, {}))
    counts = [[line for line in job.logs().splitlines() if "counts" in line] for job in (plain, recorded)]
    assert counts[0] == counts[1] and counts[0][1].endswith(" 2")
    assert tracediff.analyze(recorded.traces).fingerprints["step"].n_unique() >= 16


def test_a_nan_on_a_gpu_is_known_at_the_hang_that_follows(ranks):
    body = """
    model, x = DDP(Net().cuda()), x.cuda()
    for step in range(4):
        (sum(model(x)) * (float("nan") if (rank, step) == (1, 2) else 1)).backward()
        sgd(model).step()
    time.sleep(1e6) if rank else dist.barrier()
    """
    report = ranks(gpu_program(body), 2).report()
    assert [finding.step for finding in report.findings if finding.kind == "not-finite"] == [2], str(report)


def test_a_collective_from_the_engines_device_thread_has_the_line_of_its_backward_pass(ranks):
    body = """
    class Reduced(torch.autograd.Function):
        forward = staticmethod(lambda context, tensor: tensor + 1)
        backward = staticmethod(eval("lambda context, gradient: dist.all_reduce(gradient)"))
    def train():
        Reduced.apply(y.clone().requires_grad_()).backward(y)
    if rank != 1:
        train()
    dist.barrier()
    """
    job = ranks(gpu_program(body))
    report = job.report()
    assert first(report) == ("op-mismatch", [1], 1), str(report)
    assert report.collectives.filter(rank=0, seq=1)["line"].to_list() == [job.line_of(".backward(y)")]


@pytest.mark.parametrize(("late", "kind"), [("time.sleep(1e6)", "rank-stuck"), ("sys.exit()", "rank-exited")])
def test_a_rank_outside_a_new_group_is_still_awaited_by_its_split(ranks, late, kind):
    job = ranks(gpu_program(f"dist.barrier()\nif rank == 2:\n    {late}\ndist.new_group([0, 1])\ndist.barrier()"))
    report = job.report()
    assert verdict(report) == [(kind, [2])], str(report)
    assert "needs all of ranks 0-2" in str(report) and "network" not in str(report)


def graph_job(captured_at, replays):
    return gpu_program(f"""
    graph, two = None, y.repeat(2)
    for step in range({replays}):
        if step == {captured_at}:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(y)
                dist.all_reduce(two)
        if graph is None:
            dist.all_reduce(y)
            dist.all_reduce(two)
        else:
            graph.replay()
    dist.barrier()
    """)


def test_ranks_may_capture_at_different_steps(ranks):
    report = tracediff.analyze(ranks(graph_job("1 + rank", 6)).succeed().traces)
    assert_quiet(report)
    assert report.ranks["collectives"].to_list() == [13] * 3


def test_a_replay_too_few_is_found(ranks):
    job = ranks(graph_job(1, "5 - (rank == 2)"))
    report = job.report()
    assert first(report) == ("op-mismatch", [2], 9), str(report)
    assert report.findings[0].causes[0].line == job.line_of("for step in")


def test_a_captured_step_counts_at_each_replay_and_not_when_captured(ranks):
    body = """
    optimizer = sgd(Net())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(y)
        optimizer.step()
    for _ in range(3):
        graph.replay()
    dist.barrier()
    """
    report = tracediff.analyze(ranks(gpu_program(body), 2).succeed().traces)
    assert report.collectives.filter(rank=0)["step"].to_list() == [0, 1, 2, 3]


def test_replays_before_a_call_that_finished_have_finished(ranks):
    report = ranks(gpu_program(CAPTURE + "graph.replay()" + RUN_AHEAD)).report()
    assert first(report) == ("rank-stuck", [1], 10)
    assert report.collectives.filter(rank=0)["state"].to_list() == ["finished"] * 9 + ["pending"] * 6


def test_a_rank_that_never_replays_a_graph_is_named(ranks):
    body = """
    dist.all_reduce(y)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(y)
    for step in range(5):
        if (rank, step) == (1, 3):
            time.sleep(1e6)
        graph.replay()
    y.item()
    """
    report = ranks(gpu_program(body)).report()
    assert first(report) == ("rank-stuck", [1], 5), str(report)


@pytest.mark.parametrize("when", ["connecting", "calling"])
def test_a_ranks_own_nccl_error_makes_it_the_culprit(ranks, when):
    fault = "rank == 2 and gpu.no_gpu_exhaust_memory()"
    calls = "dist.all_reduce(y)\ny.item()"
    source = gpu_program(calls, before_init=fault) if when == "connecting" else gpu_program(f"{fault}\n{calls}")
    job = ranks(source)
    job.processes[2].join(60)
    report = job.report()
    assert verdict(report) == [("rank-raised", [2])], str(report)
    assert "Cuda failure 2 'out of memory'" in str(report) and "network" not in str(report)


def test_a_failed_kernel_singles_its_rank_out_though_no_peer_got_further(ranks):
    body = "dist.barrier()\ntime.sleep(1e6 * (rank != 1)), y[y.long() + 7].item()"
    report = ranks(gpu_program(body)).report()
    assert verdict(report) == [("rank-raised", [1])] and "CUDA_LAUNCH_BLOCKING" in report.findings[0].help, str(report)


def test_two_ranks_on_one_gpu_are_named_though_they_never_got_to_a_collective(ranks):
    job = ranks(gpu_program("", device="0"), 2)
    job.join()
    report = tracediff.analyze(job.traces)
    assert (verdict(report), report.findings[0].suspect_ranks) == ([("shared-gpu", [])], [0, 1]), str(report)
    assert "uses cuda:0" in str(report)


def test_a_rank_that_may_wait_in_another_library_is_not_accused(ranks):
    body = "sys.modules['mpi4py.MPI'] = sys\ndist.barrier()\ntime.sleep(1e6) if rank == 1 else dist.barrier()"
    report = ranks(gpu_program(body)).report()
    assert verdict(report) == [("rank-stuck", [])] and "has loaded mpi4py" in str(report), str(report)


def test_an_op_of_symmetric_memory_is_a_collective(ranks):
    """The stand-in has no such memory, so the op gets a kernel that communicates nothing."""
    body = """
    library = torch.library.Library("symm_mem", "IMPL")
    library.impl("one_shot_all_reduce", lambda tensor, op, group_name: tensor.clone(), "CPU")
    for _ in range(3):
        torch.ops.symm_mem.one_shot_all_reduce(x, "sum", dist.group.WORLD.group_name)
    dist.barrier()
    """
    report = tracediff.analyze(ranks(gpu_program(body), 2).succeed().traces)
    assert_quiet(report)
    assert report.collectives.filter(rank=1, backend="symm_mem")["op"].to_list() == ["all_reduce"] * 3
