"""The report on one run."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tracediff import _core, _manual, _source
from tracediff._findings import BackwardDifference, Collective, Finding, NodeCount, Side, Status

if TYPE_CHECKING:
    import polars as pl

SCHEMA_VERSION = 1


class Report:
    """What `tracediff.analyze` found. Print it, or let Jupyter show it. Each table is built when first used."""

    status: Status
    run_id: str
    #: The number of elastic restarts before the start that this reports on.
    attempt: int
    world_size: int | None
    missing_ranks: list[int]
    #: Root cause first.
    findings: list[Finding]

    def __init__(self, analysis: _core.Analysis, reread: Callable[[], _core.Analysis] | None) -> None:
        self._analysis, self._reread = analysis, reread
        self._facts: dict[str, Any] = json.loads(analysis.report())
        self.status, self.run_id, self.attempt = (self._facts[key] for key in ("status", "run_id", "attempt"))
        self.world_size, self.missing_ranks = self._facts["world_size"], self._facts["missing_ranks"]
        self.findings = [self._finding(raw) for raw in self._facts.pop("findings")]

    def _finding(self, raw: dict[str, Any]) -> Finding:
        causes = _source.choose_causes(raw["causes"], self._analysis.source)
        variant = raw.pop("variant") or _source.name_pattern(raw["kind"], causes, self._analysis.source)
        if variant == _source.EARLY_STOPPING:
            raw["details"].insert(0, "this is early stopping on a value that each rank computes for itself")
        if backward := raw["backward"]:
            backward = BackwardDifference(**backward | {"nodes": [NodeCount(**node) for node in backward["nodes"]]})
        typed = {
            "collective": raw["collective"] and Collective(**raw["collective"]),
            "causes": causes,
            "sides": [Side(**side) for side in raw["sides"]],
            "backward": backward,
            "help": _manual.help_for(raw["kind"], variant, self._facts["wrappers"]),
        }
        return Finding(**raw | typed)

    @property
    def first_divergence(self) -> Finding | None:
        """The first finding that has a collective."""
        return next((finding for finding in self.findings if finding.collective is not None), None)

    def to_dict(self) -> dict[str, Any]:
        """The report as `--format json` writes it."""
        return {
            "schema_version": SCHEMA_VERSION,
            "status": self.status,
            "run_id": self.run_id,
            "attempt": self.attempt,
            "world_size": self.world_size,
            "missing_ranks": self.missing_ranks,
            "findings": [_plain(finding) for finding in self.findings],
            "source": self._facts["source"],
            "stacks": self._facts["stacks"],
        }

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
    def samples(self) -> pl.DataFrame:
        """A row for each rank in each pass over a DataLoader."""
        return self._table("samples")

    @cached_property
    def findings_table(self) -> pl.DataFrame:
        """A row for each finding."""
        from tracediff._render.tables import findings_table

        return findings_table(self.findings)

    def _line(self, file: str, number: int) -> str:
        return "".join(_source.lines_of(self._analysis.source(file))[number - 1 : number]).strip()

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


def _plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, without its deep copy of every list of ranks."""
    if dataclasses.is_dataclass(value):
        return {name: _plain(field) for name, field in vars(value).items()}
    if isinstance(value, list) and value and dataclasses.is_dataclass(value[0]):
        return [_plain(item) for item in value]
    return value
