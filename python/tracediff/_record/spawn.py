"""`torch.multiprocessing.spawn` catches a rank's exception, so the interpreter never reports it."""

import importlib
from collections.abc import Callable
from typing import Any

from tracediff._record import guard
from tracediff._record.session import Session


def install() -> None:
    module = importlib.import_module("torch.multiprocessing.spawn")
    original = module._wrap

    def _wrap(function: Callable[..., Any], *rest: Any) -> Any:
        def reporting(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                guard.recording(Session.report_error, error)
                raise

        return original(reporting, *rest)

    # The parent pickles it by name, and the child finds its own under that name.
    _wrap.__module__, _wrap.__qualname__ = original.__module__, original.__qualname__
    module._wrap = _wrap  # type: ignore[attr-defined]
