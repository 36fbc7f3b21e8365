"""The manual's examples, as jobs."""

import re
from typing import NamedTuple

from tests.support.programs import program
from tracediff._manual import ENTRIES
from tracediff._manual.pages import example_of


class Example(NamedTuple):
    diff: str
    help: str
    #: An example that several pages share may come out as any of their kinds.
    kinds: list[str]


def _examples():
    by_diff = {}
    for entry in ENTRIES.values():
        for remedy in (remedy for remedy in entry.remedies if remedy.example):
            name = "-".join([entry.kind, *re.findall(r"\w+", remedy.heading.lower())])
            _, example = by_diff.setdefault(remedy.example, (name, Example(example_of(remedy), remedy.help, [])))
            example.kinds.append(entry.kind)
    return dict(by_diff.values())


EXAMPLES = _examples()


def version(example, without):
    """Without its `+` lines an example has the fault, and without its `-` lines it is cured."""
    lines = [line[1:] for line in example.diff.splitlines() if not line.startswith(without)]
    return program("\n".join(lines), init="init_process_group" not in example.diff)
