"""Real ranks that sleep. A loaded machine only adds to a step, so costs are checked against measured times."""

import json
import re

import pytest

import tracediff
from tests.support.cli import tracediff as cli
from tests.support.programs import program

DELAY = 0.4
SLOW = f"time.sleep({DELAY} * (rank == {{}}))"
DDP_JOB = """
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10
    def __getitem__(self, index):
        {load}
        return x
net = Net()
net.register_forward_hook(lambda *_: {forward})
model = DDP(net)
optimizer = sgd(model)
began = time.monotonic()
for step, batch in enumerate(torch.utils.data.DataLoader(Data(), None)):
    if step == 2:
        began = time.monotonic()
    sum(model(batch)).backward()
    optimizer.step()
    time.sleep(0.1)
print('step took', (time.monotonic() - began) / 8)
"""
PIPELINE = f"""
optimizer = sgd(Net())
for step in range(10):
    if step == 2:
        began = time.monotonic()
    if rank > 0:
        dist.recv(x, rank - 1)
    time.sleep(0.03 + {DELAY} * (rank == 1))
    if rank < 2:
        dist.send(x, rank + 1)
    dist.all_reduce(x)
    optimizer.step()
print('step took', (time.monotonic() - began) / 8)
"""
JOBS = {
    "loader": (DDP_JOB.format(load=SLOW.format(2), forward="None"), [2], "loading data"),
    "forward": (DDP_JOB.format(load="pass", forward=SLOW.format(0)), [0], "the forward pass"),
    "moving": (DDP_JOB.format(load="pass", forward=SLOW.format("step % 3")), [], "moves from rank to rank"),
    # The last stage is the last to reach the all-reduce, but only because it waited.
    "stage": (PIPELINE, [1], "rank 1 is slow"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_note_names_the_rank_the_phase_and_the_cost(ranks, name, tmp_path):
    body, culprits, words = JOBS[name]
    # Each rank seems to be on a host of its own, whose clock is far from the others.
    clocks = "import socket\nsocket.gethostname = lambda: f'node{rank}'\nnow = time.time_ns\n"
    clocks += "time.time_ns = lambda: now() + rank * 20 * 10**9\n"
    recorded = "import tracediff\nwith tracediff.record('traces'):\n    dist.init_process_group('gloo')\n"
    job = ranks(program(clocks + recorded + body.replace("\n", "\n    "), init=False), record=None).succeed()
    report = tracediff.analyze(job.traces)
    (note,) = (finding for finding in report.findings if finding.kind == "straggler")
    assert (report.status, note.culprit_ranks, words in note.summary) == ("ok", culprits, True), str(report)
    truth = DELAY / float(re.search(r"step took (\S+)", job.logs())[1])
    assert int(re.search(r"(\d+)%", note.summary)[1]) / 100 == pytest.approx(truth, rel=0.2), str(report)
    assert "Who waited" in report.to_html()

    assert cli("show", job.traces, "--timeline", tmp_path / "timeline.json").returncode == 0
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert not any("own clock" in event["args"]["name"] for event in events if event["ph"] == "M")


def test_a_slow_backward_pass_that_makes_no_call_has_its_line(ranks):
    body = """
    model = Net()
    optimizer = sgd(model)
    model.text.weight.register_hook(lambda _: time.sleep(0.2 * (rank == 1)))
    for step in range(10):
        sum(model(x)).backward()
        dist.barrier()
        optimizer.step()
    """
    (note,) = tracediff.analyze(ranks(program(body)).succeed().traces).findings
    assert (note.culprit_ranks, note.causes[0].code) == ([1], "sum(model(x)).backward()")
