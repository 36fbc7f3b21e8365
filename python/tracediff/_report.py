"""The report on one run."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from tracediff import _core
from tracediff._verdict import Verdict

if TYPE_CHECKING:
    import polars as pl


class Report(Verdict):
    """What `tracediff.analyze` found. Print it, or let Jupyter show it. Each table is built when first used."""

    def __init__(self, analysis: _core.Analysis, reread: Callable[[], _core.Analysis] | None) -> None:
        super().__init__(analysis, analysis.report())
        self._reread = reread

    def to_html(self) -> str:
        """The page that `--format html` writes."""
        from tracediff._render import html

        return html.page(self)

    @cached_property
    def collectives(self) -> pl.DataFrame:
        """A row for each call of each rank."""
        return self._table("collectives")

    @cached_property
    def autograd(self) -> pl.DataFrame:
        """A row for each autograd node that the torch profiler saw run."""
        return self._table("autograd")

    @cached_property
    def alignment(self) -> pl.DataFrame:
        """A row for each collective of each group, with whether its members agreed."""
        return self._table("alignment")

    @cached_property
    def ranks(self) -> pl.DataFrame:
        """A row for each rank that left a trace."""
        return self._table("ranks")

    @cached_property
    def groups(self) -> pl.DataFrame:
        """A row for each process group."""
        return self._table("groups")

    @cached_property
    def waits(self) -> pl.DataFrame:
        """A row for each rank at each collective: who came last, and how long this rank waited for it."""
        return self._table("waits")

    @cached_property
    def steps(self) -> pl.DataFrame:
        """A row for each step of each rank: where its time went, and how much it communicated."""
        return self._table("steps")

    @cached_property
    def samples(self) -> pl.DataFrame:
        """A row for each rank in each pass over a DataLoader."""
        return self._table("samples")

    @cached_property
    def fingerprints(self) -> pl.DataFrame:
        """A row for each parameter of each rank at each check of the weights."""
        return self._table("fingerprints")

    @cached_property
    def findings_table(self) -> pl.DataFrame:
        """A row for each finding."""
        from tracediff._render.tables import findings_table

        return findings_table(self.findings)

    def _table(self, name: str) -> pl.DataFrame:
        import polars as pl

        if self._reread is not None:
            self._analysis, self._reread = self._reread(), None
        return pl.DataFrame(self._analysis.table(name))

    def __str__(self) -> str:
        from tracediff._render import terminal, text

        return terminal.plain(text.report(self))

    def __repr__(self) -> str:
        return f"<Report {self.run_id!r}: {self.status}, {[finding.kind for finding in self.findings]}>"

    def _repr_html_(self) -> str:
        from tracediff._render import html

        return html.embedded(self)
