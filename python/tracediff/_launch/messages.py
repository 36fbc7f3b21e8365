"""What the nodes of a job and their judge tell each other. A job on one node uses the same."""

from dataclasses import dataclass, field
from typing import Any

from tracediff._render import text
from tracediff._render.terminal import Line
from tracediff._report import Report


@dataclass
class Heartbeat:
    """From each `tracediff run` to the judge."""

    #: Also the name of its folder.
    launch: str
    host: str
    #: It grows with each writing, which shows that the node is there without comparing clocks.
    beat: int = 0
    #: It changes whenever one of the node's ranks makes progress.
    progress: int = 0
    #: The next three are kept up only while its ranks are quiet.
    cpu_seconds: float | None = None
    dead_pids: list[int] = field(default_factory=list)
    has_unrecorded_processes: bool = False
    #: The last stall for which it has saved its evidence.
    saved_for: int = 0
    #: Its journal has a stall, and does not yet say that the job went on.
    is_stalled: bool = False
    is_stopping: bool = False
    has_ended: bool = False


@dataclass
class Statement:
    """A report, in the forms that each node prints and keeps."""

    data: dict[str, Any]
    lines: list[Line]
    stacks: list[Line]
    #: What it finds, without the times that change from one report to the next. Empty if it finds nothing.
    gist: str
    headline: str

    @classmethod
    def of(cls, report: Report) -> "Statement":
        alarms = [finding for finding in report.findings if finding.severity != "note"]
        gist = [
            (finding.summary, finding.suspect_ranks, finding.causes[:1], [side.ranks for side in finding.sides])
            for finding in alarms
        ]
        headline = "".join(f"{first.severity}[{first.kind}]: {first.summary}" for first in alarms[:1])
        return cls(report.to_dict(), text.report(report), text.stacks(report), repr(gist) * bool(gist), headline)

    @property
    def is_faulty(self) -> bool:
        return bool(self.data["status"] == "faulty")


@dataclass
class Verdict:
    """From the judge to every node."""

    #: Tells this job from earlier ones of the same name.
    job: str
    #: The launch that gives it.
    judge: str = ""
    beat: int = 0
    #: How many stalls there have been, how long the last lasted, and whether it still does.
    stalls: int = 0
    quiet_seconds: float = 0.0
    is_stalled: bool = False
    #: Why `--on-stall kill` does not act on this stall.
    spared_because: str = ""
    kills: bool = False
    #: How many reports there have been, and the last.
    reports: int = 0
    statement: Statement | None = None
    is_final: bool = False
    #: The judge has left while the job goes on.
    has_resigned: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Verdict":
        fields: dict[str, Any] = data | {"statement": data["statement"] and Statement(**data["statement"])}
        return cls(**fields)
