"""`tracediff.diff()`."""

import os

from tracediff import _core
from tracediff._comparison import NumbersResult
from tracediff._render import comparison, terminal


class Comparison(NumbersResult):
    """What `tracediff.diff` found. Print it, or let Jupyter show it."""

    def to_html(self) -> str:
        """The page that `--format html` writes."""
        from tracediff._render import comparison_page

        return comparison_page.page(self)

    def __str__(self) -> str:
        return terminal.plain(comparison.lines(self))

    def __repr__(self) -> str:
        return f"<Comparison: {self.summary}>"

    def _repr_html_(self) -> str:
        from tracediff._render import html

        return html.framed(self.to_html(), 900)


def diff(before: str | os.PathLike[str], after: str | os.PathLike[str], *, jobs: int | None = None) -> Comparison:
    """Find where the numbers of two runs first differ by more than rounding. Needs no torch.

    Both must have been recorded with `--numbers`. Of several runs in one folder it takes the newest. Raises
    `TracediffError` if a path cannot be read.
    """
    return Comparison(_core.Comparison(os.fspath(before), os.fspath(after), jobs))
