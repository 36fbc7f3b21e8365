"""The recorder recognises what repeats. What only looks like a repeat must still be seen as it is."""

import tracediff
from tests.support.programs import program
from tests.support.verdicts import assert_quiet, verdict


def test_a_call_that_was_seen_before_runs_no_python_of_the_recorders(ranks):
    body = """
    entered = []
    for turn in range(3):
        sys.setprofile(lambda frame, event, _: entered.append(frame.f_globals["__name__"]))
        dist.all_reduce(x)
        sys.setprofile(None)
        ours, entered[:] = [name for name in entered if name.startswith("tracediff")], []
        assert bool(ours) == (turn == 0), ours
    """
    assert tracediff.analyze(ranks(program(body), 2).succeed().traces).collectives.height == 6


def test_the_arguments_are_read_at_each_call(ranks):
    body = """
    for step in range(20):
        dist.all_reduce(x.int() if (rank, step) == (1, 19) else x)
    """
    assert verdict(ranks(program(body)).succeed().traces) == [("dtype-mismatch", [1])]


def test_a_graph_that_changes_late_with_as_many_nodes_is_found(ranks):
    body = """
    model = DDP(Net())
    for step in range(20):
        losses = model(x)
        (losses[0] + losses[(rank, step) != (1, 19)]).backward()
        dist.barrier()
    """
    finding = ranks(program(body)).report().findings[0]
    assert (finding.kind, finding.culprit_ranks) == ("autograd-divergence", [1])
    assert finding.backward.parameters_without_gradient


def test_a_name_that_a_new_group_reuses_is_another_group(ranks):
    body = """
    for port in (1, 2):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store{port}", rank=rank, world_size=world)
        dist.all_reduce(x)
        dist.destroy_process_group()
    """
    report = tracediff.analyze(ranks(program(body, init=False), 2).succeed().traces)
    assert_quiet(report)
    assert set(report.collectives["seq"]) == {1}
