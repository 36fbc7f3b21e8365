"""Faults that look like other faults, and healthy jobs that look like faults."""

import pytest

import tracediff
from tests.support.programs import program
from tests.support.verdicts import assert_quiet, verdict

REDUCTIONS = {
    "ddp": ("model = DDP(Net())", "sum(model(x)).backward()"),
    "by-hand": ("", "dist.all_reduce(torch.ones(50))"),
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_unrelated_calls_of_one_op_are_no_shape_mismatch(ranks, reduction):
    setup, step = REDUCTIONS[reduction]
    body = f"{setup}\nfor step in range(4 + (rank == 1)):\n    {step}\ndist.all_reduce(torch.ones(1))"
    report = ranks(program(body)).report()
    assert verdict(report) == [("op-mismatch", [1])] and "equally often" in report.findings[0].help, str(report)


@pytest.mark.parametrize("step", [0, 3])
def test_two_arms_that_are_meant_for_each_other_can_differ_in_shape(ranks, step):
    body = f"""
    for step in range(4):
        if rank == 1:
            dist.all_reduce(torch.ones(5 if step == {step} else 3))
        else:
            dist.all_reduce(torch.zeros(3))
    """
    assert verdict(ranks(program(body)).report()) == [("shape-mismatch", [1])]


def test_a_shift_is_counted_in_steps_and_not_in_function_calls(ranks):
    body = """
    def wanted(step):
        return (rank, step) != (1, 3)
    def train(step):
        if wanted(step):
            dist.all_reduce(x)
    for step in range(8):
        train(step)
    dist.barrier()
    """
    (finding,) = ranks(program(body)).report().findings
    assert (finding.kind, finding.culprit_ranks, finding.step) == ("step-shift", [1], 3)
    assert finding.sides[1].text.endswith("1 step ahead")


def training(condition, afterwards="pass"):
    return program(f"""
    model = DDP(Net())
    optimizer = sgd(model)
    for step in range(6):
        sum(model(x)).backward()
        if {condition}:
            optimizer.step()
        {afterwards}
    """)


@pytest.mark.parametrize(("world", "step"), [(2, 3), (3, 0), (3, 5)])
def test_a_skipped_optimizer_step_is_traced_to_its_branch(ranks, world, step):
    job = ranks(training(f"(rank, step) != (1, {step})", "dist.all_reduce(torch.ones(1))"), world).succeed()
    report = tracediff.analyze(job.traces)
    assert verdict(report) == [("skipped-optimizer-step", [1])]
    assert (report.findings[0].step, report.findings[0].causes[0].line) == (step, job.line_of("if (rank, step)"))


@pytest.mark.parametrize(
    "source",
    [
        training("step % 2"),
        training("step % world == rank", "[dist.broadcast(p.data, step % world) for p in model.parameters()]"),
    ],
    ids=["all-skip", "one-steps-for-all"],
)
def test_replicas_that_stay_alike_raise_no_alarm(ranks, source):
    assert_quiet(tracediff.analyze(ranks(source).succeed().traces))


def test_shards_of_different_lengths_are_not_tallied_as_one_dataset(ranks):
    body = "list(torch.utils.data.DataLoader(range(rank, 25, world)))\ndist.barrier()"
    report = tracediff.analyze(ranks(program(body)).succeed().traces)
    assert (report.findings, report.samples["repeated"].to_list()) == ([], [None] * 3)


def making_groups(groups, afterwards="pass"):
    """Rank 2's backend connects to no one as it makes a group, like NCCL by default and gloo by chance."""
    return program(f"""
    import torch.testing._internal.distributed.fake_pg
    dist.barrier()
    for members in {groups}:
        dist.new_group(members, backend="fake" if rank == 2 else "gloo")
    {afterwards}
    """)


@pytest.mark.parametrize("afterwards", ["pass", "dist.barrier()", "time.sleep(600)"])
def test_a_rank_that_got_through_a_miscounted_group_has_not_skipped_it(ranks, afterwards):
    report = ranks(making_groups("[[0, 1]] * (rank < 2) + [[0, 1, 2]]", afterwards)).report()
    assert verdict(report) == [("group-mismatch", [2])], str(report)


def test_a_rank_that_counted_right_and_left_has_skipped_its_group(ranks):
    report = ranks(making_groups("[[0, 1]] + [[0, 1, 2]] * (rank < 2)")).report()
    assert verdict(report) == [("rank-exited", [2])], str(report)


def test_a_rank_that_is_cut_off_while_connecting_is_not_put_down_to_the_network(ranks):
    # Rank 0 connects to no one, and takes the store with it.
    body = """
    import torch.testing._internal.distributed.fake_pg
    dist.barrier()
    dist.new_group(backend="gloo" if rank else "fake")
    """
    report = ranks(program(body), 2).report()
    assert verdict(report) == [("collective-unfinished", [])], str(report)
    assert "when rank 0 finished" in report.findings[0].summary and "dist.barrier()" in report.findings[0].help
