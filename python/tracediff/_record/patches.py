"""A probe is one way in which the recorder enters a job. It makes its changes through `Patches`, which undoes them."""

from __future__ import annotations

import os

from tracediff._record import imports

# Every Python process of a job loads this module, and `typing` is slow to import.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def on_removal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def set(self, owner: object, name: str, value: object) -> None:
        """For a module or a class. If the job has since put something of its own there, that stays."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is value:
                delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)

        self.on_removal(undo)

    def set_default_variable(self, name: str, value: str) -> None:
        if name not in os.environ:
            os.environ[name] = value
            self.on_removal(lambda: os.environ.get(name) == value and os.environ.pop(name))

    def when_imported(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self.on_removal(imports.when_imported(name, action))

    def remove(self) -> None:
        """The latest first. One that fails does not keep the others in place."""
        if self._undo:
            try:
                while self._undo:
                    self._undo.pop()()
            finally:
                self.remove()


class Probe:
    """The manual's list of probes is made from these.

    `install` runs when the recorder is armed, and `start` each time that a process begins a journal.
    """

    def __init__(
        self,
        name: str,
        *,
        changes: str,
        noticeable: str = "",
        versions: str = "",
        install: Callable[[Patches], None] | None = None,
        start: Callable[[Any, Patches], None] | None = None,
        is_essential: bool = False,
        needs_numbers: bool = False,
    ) -> None:
        self.name, self.changes, self.noticeable, self.versions = name, changes, noticeable, versions
        self.install, self.start = install, start
        #: Without it a recording would mislead, so if it fails there is none.
        self.is_essential = is_essential
        self.needs_numbers = needs_numbers
