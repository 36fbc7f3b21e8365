"""Notes the exception that a thread is handling, since a clean-up that blocks would hide it for good."""

import sys
from typing import Any

from tracediff._core import Journal
from tracediff._record import messages


def note(journal: Journal, error: BaseException | None) -> None:
    """It applies to the next call or snapshot."""
    if error is not None:
        journal.handling(type(error).__name__, messages.redacted(journal, error))


def in_thread(thread: int) -> BaseException | None:
    # Before Python 3.12 it comes with its type and its traceback.
    handled: Any = sys._current_exceptions().get(thread)
    error: BaseException | None = handled[1] if type(handled) is tuple else handled
    return error
