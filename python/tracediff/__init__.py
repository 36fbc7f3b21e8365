"""Names the rank, the collective and the line behind a hung or diverging distributed PyTorch job.

import tracediff

with tracediff.record("traces/run"):    # or: tracediff run -- torchrun ... train.py
    train()

report = tracediff.analyze("traces/run")
print(report)
report.first_divergence, report.collectives
"""

import importlib

# `tracediff run` loads this package into every Python process of a job, so importing it must cost nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tracediff._analyze import analyze
    from tracediff._core import TracediffError
    from tracediff._diff import Comparison, diff
    from tracediff._findings import Cause, Collective, Finding
    from tracediff._record.block import record
    from tracediff._record.external import collective
    from tracediff._report import Report

    __version__: str

__all__ = [
    "Cause",
    "Collective",
    "Comparison",
    "Finding",
    "Report",
    "TracediffError",
    "analyze",
    "collective",
    "diff",
    "record",
]

_HOMES = {
    "Cause": ("_findings", "Cause"),
    "Collective": ("_findings", "Collective"),
    "Comparison": ("_diff", "Comparison"),
    "Finding": ("_findings", "Finding"),
    "Report": ("_report", "Report"),
    "TracediffError": ("_core", "TracediffError"),
    "analyze": ("_analyze", "analyze"),
    "collective": ("_record.external", "collective"),
    "diff": ("_diff", "diff"),
    "record": ("_record.block", "record"),
    "__version__": ("_core", "VERSION"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tracediff' has no attribute {name!r}")
        module, attribute = _HOMES[name]
        return getattr(importlib.import_module(f"tracediff.{module}"), attribute)

    def __dir__() -> list[str]:
        return list(_HOMES)
