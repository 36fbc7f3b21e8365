"""The docs show what the commands print today. Run as a module, this brings them up to date."""

import re
import shlex

import pytest

from tests.support.cli import ROOT, tracediff

PAGES = [ROOT / "README.md", ROOT / "traces/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def current(page):
    def rerun(block):
        output = tracediff(*shlex.split(block[1]), cwd=ROOT, environment={"COLUMNS": "150"}).stdout
        return f"```console\n$ tracediff {block[1]}\n{output}```"

    if page.name == "findings.md":
        return tracediff("explain", "--all").stdout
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
