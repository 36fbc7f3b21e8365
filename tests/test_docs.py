"""The docs show what the commands print today. Run as a module, this brings them up to date."""

import re
import shlex
import textwrap

import pytest

from tests.support.cli import ROOT, tracediff

PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "traces/README.md", *sorted((ROOT / "docs").glob("*.md"))]


PROBES_HEAD = """# Probes

These are all the ways in which the recorder enters a job. The list is made from the code, in
[_record/probes](../python/tracediff/_record/probes). Each probe is removed when a `tracediff.record` block ends.
"""


def probes_page():
    from tracediff._record import probes

    sections = [PROBES_HEAD]
    for probe in (*probes.BEFORE_TORCH, *probes.PROBES):
        facts = {"Changes": probe.changes, "The job could notice": probe.noticeable, "Only on": probe.versions}
        items = [f"- **{label}:** {text}" for label, text in facts.items() if text]
        lines = [textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items]
        sections.append(f"## {probe.name[0].upper()}{probe.name[1:]}\n\n" + "\n".join(lines) + "\n")
    return "\n".join(sections)


def current(page):
    def rerun(block):
        output = tracediff(*shlex.split(block[1]), cwd=ROOT, environment={"COLUMNS": "150"}).stdout
        return f"```console\n$ tracediff {block[1]}\n{output}```"

    if page.name == "findings.md":
        return tracediff("explain", "--all").stdout
    if page.name == "probes.md":
        return probes_page()
    return re.sub(r"```console\n\$ tracediff ([^\n]*)\n.*?```", rerun, page.read_text(), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_output_is_current_and_its_links_lead_somewhere(page):
    assert page.read_text() == current(page)
    for path, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", re.sub("```.*?```", "", current(page), flags=re.S)
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or re.search(f"^#+ {anchor.replace('-', '[- ]')}$", target.read_text(), re.I | re.M), anchor


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(current(page))
