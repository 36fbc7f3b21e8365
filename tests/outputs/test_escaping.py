"""Names from a trace stay text in every format."""

import html
import json
import os
import re
import xml.etree.ElementTree as ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.cli import on_terminal, read_until, tracediff
from tests.support.programs import program
from tests.support.ranks import Ranks

PRINTABLE = "</script><img src=x>]]> ::error::[bold red]a[/] `b` [c](d) **e** | ##[f]"
NAME = f"{PRINTABLE}\x1b]0;title\x07\x1b[2J\n::warning::g\u202e"
pytestmark = pytest.mark.job

BODY = f"""
net = nn.ModuleDict({{{NAME!r}: nn.Linear(8, 8), "plain": nn.Linear(8, 8)}})
net.forward = lambda x: [layer(x).sum() for layer in net.values()]
model = DDP(net)
losses = model(x)
if rank == 1:  # {PRINTABLE}
    del losses[0]
sum(losses).backward()
raise ValueError({NAME!r})
"""


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    job = Ranks(tmp_path_factory.mktemp("escaping"), program(BODY), record={"run_id": NAME})
    job.join()
    return job.traces


def assert_inert(text):
    assert PRINTABLE in text and not re.search("[\x00-\x09\x0b-\x1f\u202e]|^\\s*::", text, re.MULTILINE)


def test_in_plain_text(traces):
    assert_inert(tracediff("analyze", traces).stdout)
    assert tracediff("analyze", traces).stdout.count("</script>") >= 4


def test_on_a_terminal(traces):
    process, reader = on_terminal("analyze", traces)
    assert_inert(re.sub("\x1b\\[[0-9;]*m|\r", "", read_until(reader, b"from journals").decode()))
    process.wait()
    os.close(reader)


def test_in_json(traces):
    output = tracediff("analyze", traces, "--format", "json").stdout
    assert (json.loads(output)["run_id"], "\x1b" in output) == (NAME, False)


def test_in_markdown(traces):
    rendered = (
        MarkdownIt("commonmark").enable("table").render(tracediff("analyze", traces, "--format", "markdown").stdout)
    )
    assert not re.search("<(img|a|/?script)|<strong>e|<code>b<", rendered)
    assert_inert(html.unescape(rendered))


def test_in_html(traces, open_page):
    page = open_page(tracediff("analyze", traces, "--format", "html").stdout)
    assert page.locator("img, script").count() == 0
    assert_inert(page.inner_text("main").replace("\t", " "))


def test_in_junit_and_on_github(traces, tmp_path):
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md")}
    lines = tracediff("check", traces, "--junit", tmp_path / "out.xml", environment=github).stdout.splitlines()
    assert_inert(ElementTree.parse(tmp_path / "out.xml").find(".//failure").text)
    assert "<img" not in (tmp_path / "summary.md").read_text()
    resumed = lines.index(f"::{lines[0].removeprefix('::stop-commands::')}::")
    assert [line.split()[0] for line in lines[resumed + 1 :]] == ["::error"]
