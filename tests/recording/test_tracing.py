"""Libraries run untraced where Python allows it. The user's code that they call must be followed all the same."""

import sys

import pytest

from tests.support.programs import program

#: A function of the user's that a library calls, long after Python has specialised that library's code.
CALLED_LATE = """
class Rows(torch.utils.data.Dataset):
    def __getitem__(self, index):
        {before}
        if (rank, index) != (1, 299):
            dist.all_reduce(x)
        return index

next(iter(torch.utils.data.DataLoader(Rows(), batch_size=300, sampler=range(300))))
dist.barrier()
"""
DEEP = """
import threading
sys.setrecursionlimit(200_000)
def descend(depth):
    return depth and descend(depth - 1)
def in_thread():
    thread = threading.Thread(target=descend, args=(100_000,))
    thread.start()
    thread.join()
"""
recurses_freely = pytest.mark.skipif(sys.version_info < (3, 11), reason="each call takes some of the C stack")


@pytest.mark.parametrize(
    "before",
    [
        "pass",
        "index == 100 and torch.compile(lambda y: y + 1, backend='eager')(x)",
        pytest.param("index == 100 and descend(100_000)", marks=recurses_freely),
        pytest.param("index == 100 and in_thread()", marks=recurses_freely),
    ],
    ids=["plain", "compiled", "deep", "deep-in-thread"],
)
def test_a_branch_in_a_function_that_a_library_calls_is_found(ranks, before):
    job = ranks(program(DEEP + CALLED_LATE.format(before=before)), record={"stall_after": 2})
    finding = job.report().findings[0]
    assert (finding.culprit_ranks, finding.chain[0].code) == ([1], "if (rank, index) != (1, 299):"), job.logs()


@pytest.mark.parametrize("install", ["sys.settrace", "sys.setprofile"])
def test_a_hook_of_the_jobs_sees_the_calls_within_libraries(ranks, install):
    body = f"""
    import json
    seen = []
    json.dumps([])
    {install}(lambda frame, event, _: seen.append(frame.f_code.co_name) if event == "call" else None)
    json.dumps([])
    {install}(None)
    print(seen)
    """
    assert ranks(program(body), 1).succeed().logs().strip() == "['dumps', 'encode', 'iterencode']"


def test_a_job_ends_cleanly_with_a_daemon_thread_inside_a_library(run):
    source = """
import copy, threading, torch
def spin():
    while True:
        copy.deepcopy([[[0]] * 100])
threading.Thread(target=spin, daemon=True).start()
"""
    job = run(source, [sys.executable, "job.py"], environment={"RANK": "0", "WORLD_SIZE": "1"})
    assert job.wait() == 0, job.output()
