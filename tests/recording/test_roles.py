"""Hangs in jobs whose ranks have different roles, so that they differ in every healthy step too."""

import pytest

from tests.support.programs import program

#: The job, its ranks, the start of the summary, the first line, the group that diverged, and some of the help.
JOBS = {
    "leaders": (
        """
        node = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
        leaders, leader = dist.new_group([0, 2]), rank // 2 * 2
        for step in range(8):
            dist.reduce(x, leader, group=node)
            if rank == leader:
                if (rank, step) != (2, 5):
                    dist.all_reduce(x, group=leaders)
            dist.broadcast(x, leader, group=node)
            dist.barrier()
        """,
        4,
        "rank 2 skipped a call of all_reduce",
        "if (rank, step) != (2, 5):",
        [0, 2],
        "on a group of just those ranks",
    ),
    "experts": (
        """
        experts = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
        replicas = [dist.new_group(members) for members in ([0, 2], [1, 3])][rank % 2]
        def combine(tokens):
            if not tokens:
                return x
            dist.all_to_all_single(x.clone(), x, group=experts)
            return x
        for step in range(8):
            dist.all_reduce(combine(4 * ((rank, step) != (3, 5))), group=replicas)
            dist.barrier()
        """,
        4,
        "rank 3 skipped a call of all_to_all",
        "if not tokens:",
        [2, 3],
        "on a group of just those ranks",
    ),
    "equal-calls-hide-the-skip": (
        """
        weights, rollouts = dist.new_group([0, 1]), dist.new_group([0, 1])
        def learn(step):
            for layer in range(4):
                if layer > 0 or step < 4:
                    dist.broadcast(x, 0, group=weights)
            dist.recv(x, 1, group=rollouts)
        def act(step):
            for layer in range(4):
                dist.broadcast(x, 0, group=weights)
            dist.send(x, 0, group=rollouts)
        for step in range(8):
            [learn, act][rank](step)
        """,
        2,
        "rank 0 skipped a call of broadcast",
        "if layer > 0 or step < 4:",
        [0, 1],
        "the other ranks never test line",
    ),
    "learner": (
        """
        def learn():
            for step in range(8):
                if step == 5:
                    break
                dist.broadcast(x, 0)
        def act():
            for step in range(8):
                dist.broadcast(x, 0)
        if rank == 0:
            learn()
        else:
            act()
        dist.barrier()
        """,
        3,
        "rank 0 disagreed with the others",
        "if step == 5:",
        [0, 1, 2],
        "the other ranks never test line",
    ),
    "first-stage": (
        """
        def forward(is_empty):
            if is_empty:
                return
            if rank > 0:
                dist.recv(x, rank - 1)
            if rank < 2:
                dist.send(x, rank + 1)
        for step in range(8):
            forward((rank, step) == (0, 5))
            dist.barrier()
        """,
        3,
        "rank 0 skipped a call of send",
        "if is_empty:",
        [0, 1, 2],
        "Make the transfer in both cases",
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_rank_that_left_its_own_routine_is_the_culprit(ranks, name):
    body, world, summary, line, group, help = JOBS[name]
    report = ranks(program(body), world).report()
    first = report.findings[0]
    assert first.summary.startswith(summary) and help in first.help, str(report)
    assert (first.causes[0].code, first.collective.ranks) == (line, group), str(report)
