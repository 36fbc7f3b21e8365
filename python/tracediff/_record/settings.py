"""What to record. `tracediff run` passes it to the ranks in one environment variable."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Literal

Detail = Literal["collectives", "autograd", "full"]
DETAILS = ("collectives", "autograd", "full")

VARIABLE = "TRACEDIFF_SETTINGS"
#: Set by a recording process to its pid and its place, so that helpers do not take themselves for its rank.
PARENT_VARIABLE = "TRACEDIFF_PARENT"
DEFAULT_STALL_AFTER = 300.0
DEFAULT_JOURNAL_MEGABYTES = 64.0


@dataclass(frozen=True)
class Settings:
    folder: str
    detail: Detail = "autograd"
    stall_after: float = DEFAULT_STALL_AFTER
    source: bool = True
    run_id: str = ""
    launch: str = ""
    checksum_every: int = 0
    numbers: bool = False
    #: Ranges with both ends, in place of the usual steps.
    numbers_steps: tuple[tuple[int, int], ...] = ()
    journal_megabytes: float = DEFAULT_JOURNAL_MEGABYTES
    user_packages: tuple[str, ...] = ()
    #: The name of the socket on which `tracediff run` takes a rank's shared memory.
    keeper: str = ""
    #: In hexadecimal. It is never recorded.
    text_key: str = ""

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(**json.loads(os.environ[VARIABLE]))


def parse_steps(text: str) -> tuple[tuple[int, int], ...]:
    """For `0-4,100`. Raises ValueError."""
    ranges = tuple((int(part.partition("-")[0]), int(part.rpartition("-")[2])) for part in text.split(",") if text)
    if any(first > last for first, last in ranges):
        raise ValueError(text)
    return ranges
