"""The chain behind a hang, the values in it, and where it is shown."""

import json

import tracediff
from tests.support.cli import as_json
from tests.support.cli import tracediff as cli
from tests.support.programs import program
from tests.support.ranks import wait_until
from tests.support.verdicts import assert_quiet

RESUME = """
def resume(saved):
    if not saved:
        return 0
    return 4

first = resume([] if rank == 2 else ["checkpoint"])
for step in range(first, {steps}):
    if rank == 2:
        note = "harmless"
    dist.all_reduce(x)
dist.barrier()
"""


def codes(finding):
    return [link.code for link in finding.chain]


def held(link):
    return {(value.name, value.value, tuple(value.ranks)) for value in link.values}


def test_it_leads_from_the_hang_to_start_up_and_every_format_has_it(ranks, tmp_path):
    job = ranks(program(RESUME.format(steps=8)))
    finding = job.report().findings[0]
    assert codes(finding) == [
        "for step in range(first, 8):",
        "if not saved:",
        'first = resume([] if rank == 2 else ["checkpoint"])',
    ]
    assert held(finding.chain[0]) == {("first", "0", (2,)), ("first", "4", (0, 1))}
    assert held(finding.chain[1]) == {("len(saved)", "0", (2,)), ("len(saved)", "1", (0, 1))}
    assert "if rank == 2:" not in [cause.code for cause in finding.causes]
    assert [(host.rank, host.pid) for host in finding.hosts] == [(2, job.processes[2].pid)]

    outputs = [cli("analyze", job.traces, "--format", name).stdout for name in ("text", "markdown", "html")]
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    outputs.append(cli("check", job.traces, environment=github).stdout.splitlines()[-1])
    for output in outputs:
        assert "first = 0 on rank 2, 4 on ranks 0-1" in output and "what resume() returned" in output
        assert f"rank 2 is pid {job.processes[2].pid} on " in output
    assert len(outputs[0].splitlines()) <= 32


def test_start_up_outlives_a_journal_that_wraps(ranks):
    report = ranks(program(RESUME.format(steps=1500)), record={"journal_megabytes": 0.07}).report()
    assert not report.ranks["whole"].any()
    assert "if not saved:" in codes(report.findings[0]), str(report)


def test_no_source_leaves_the_values_out(ranks):
    finding = ranks(program(RESUME.format(steps=8)), record={"source": False}).report().findings[0]
    assert finding.chain and not any(link.values or link.code for link in finding.chain)


def test_a_string_is_kept_only_as_a_hash(ranks):
    body = """
    mode = "train" if rank else "".join(reversed("hush-hush"))
    if mode == "train":
        dist.all_reduce(x)
    dist.barrier()
    """
    job = ranks(program(body))
    values = {tuple(value.ranks): value.value for value in job.report().findings[0].chain[0].values}
    assert values[1, 2] == '"train"' and values[0,].startswith("a string (hash ")
    assert not any(b"hsuh-hsuh" in path.read_bytes() for path in job.traces.iterdir())


def test_reading_values_runs_none_of_the_users_code(ranks):
    body = """
    calls = []
    class Meta(type):
        def __getattribute__(cls, name):
            calls.append("metaclass")
            return super().__getattribute__(name)
    class Rows(list):
        def __len__(self):
            calls.append("len")
            return 1
    class Config(metaclass=Meta):
        @property
        def ready(self):
            calls.append("property")
            return True
        def __getattr__(self, name):
            calls.append("getattr")
            return True
    def decide(config, rows):
        calls.clear()
        if config.ready and config.other and rows:
            dist.barrier()
    decide(Config(), Rows())
    assert calls == ["property", "getattr", "len"], calls
    """
    assert_quiet(tracediff.analyze(ranks(program(body), 2).succeed().traces))


def test_a_conditional_expression_is_a_decision(ranks):
    body = """
    model = DDP(Net())
    for step in range(4):
        text_loss, image_loss = model(x)
        has_images = (rank, step) != (1, 3)
        loss = text_loss + image_loss if has_images else text_loss
        loss.backward()
        dist.barrier()
    """
    job = ranks(program(body))
    cause = job.report().findings[0].causes[0]
    assert cause.line == job.line_of("if has_images else")
    assert held(cause) == {("has_images", "False", (1,)), ("has_images", "True", (0, 2))}


def test_a_librarys_calls_lead_from_the_line_to_the_collective(ranks):
    body = """
    if rank == 1:
        DDP(Net())
    else:
        from torch.distributed.nn.functional import all_reduce
        all_reduce(x)
    """
    sides = ranks(program(body)).report().findings[0].sides
    assert [side.through[0] for side in sides if side.ranks == [0, 2]] == ["functional.all_reduce"]


def test_the_line_is_found_inside_a_stuck_loader_worker(ranks):
    body = """
    class Remote(torch.utils.data.Dataset):
        def __getitem__(self, index):
            if (rank, index) == (1, 2):
                time.sleep(10_000)
            return x[0]
    from torch.utils.data import DataLoader
    loader = DataLoader(Remote(), sampler=range(4), num_workers=2, multiprocessing_context="fork")
    for batch in loader:
        dist.all_reduce(batch)
    """
    job = ranks(program(body), 2)
    job.report()
    wait_until(lambda: tracediff.analyze(job.traces).findings[0].causes[0].line == job.line_of("time.sleep(10_000)"))
    assert "DataLoader worker" in json.dumps(as_json("analyze", job.traces)["findings"][0]["sides"])


STEPS = """
model = DDP(Net())
optimizer = sgd(model)
for step in range(6):
    sum(model(x)).backward()
    {}
    optimizer.step()
dist.barrier()
"""


def test_diff_leads_with_the_first_parting_and_tells_of_an_early_end(ranks):
    good = ranks(program(STEPS.format("pass")), 2).succeed()
    killed = ranks(program(STEPS.format("step == 4 and os.kill(os.getpid(), 9)")), 2)
    killed.join()
    done = cli("diff", good.traces, killed.traces)
    assert done.returncode == 1 and done.stdout.startswith("the second run ended early in step 4"), done.stdout

    changed = ranks(program(STEPS.format("step == 3 and dist.barrier()")), 2).succeed()
    assert cli("diff", good.traces, changed.traces).stdout.startswith("the runs first part in step 3: ranks 0-1")
    found = as_json("diff", good.traces, changed.traces)
    assert (found["first_parting"]["line"], found["ended_early"]) == (changed.line_of("step == 3"), [])
