"""How the numbers of two runs compare."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tracediff import _core

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Difference:
    """Where two runs first differ by more than rounding. docs/diff.schema.json explains the fields."""

    step: int
    stage: str
    names: list[str]
    ratio: float | None
    relative_error: float | None
    tolerance: float | None
    text: str
    file: str | None
    line: int | None


class NumbersResult:
    """The data of a comparison, which is all that its renderers need."""

    def __init__(self, compared: _core.Comparison) -> None:
        self._compared, facts = compared, json.loads(compared.report())
        #: None if it cannot be told.
        self.differ: bool | None = facts["differ"]
        self.summary: str = facts["summary"]
        self.first_difference: Difference | None = facts["first_difference"] and Difference(**facts["first_difference"])
        self.not_compared: list[str] = facts["not_compared"]

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` writes."""
        facts: dict[str, Any] = json.loads(self._compared.report())
        return facts

    @cached_property
    def numbers(self) -> pl.DataFrame:
        """A row for each thing that was compared in each step."""
        import polars as pl

        return pl.DataFrame(self._compared.table())
