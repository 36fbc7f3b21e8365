"""The shape of a manual entry."""

from typing import NamedTuple


class Remedy(NamedTuple):
    """One piece of help.

    `example` is a diff: without its `+` lines it has the fault, and without its `-` lines it is cured. The tests run
    it both ways, after the preamble in `pages`.
    """

    help: str
    example: str = ""
    #: The case that it is for, as the core or `_source` names it; `*` for every case, and empty for any other.
    variant: str = ""
    #: The library that it is worded for; empty for any other.
    wrapper: str = ""
    #: The heading that it gets in the manual.
    when: str = ""


class Entry(NamedTuple):
    kind: str
    title: str
    meaning: str
    remedies: tuple[Remedy, ...]
