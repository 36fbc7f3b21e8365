"""Runs code once a module has been imported, without importing it."""

from __future__ import annotations

import sys

from tracediff._record import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def when_imported(name: str, action: Callable[[ModuleType], object]) -> Callable[[], None]:
    """`action` runs inside the job's own import, and so must not fail. The result stops the watch."""
    watcher = _Watcher(name, action)
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, watcher)
    return watcher.stop


class _Watcher:
    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action, self._busy = name, action, False

    def stop(self) -> None:
        self._name = ""
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._busy:
            return None
        import importlib.util

        self._busy = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._busy = False
        loader = spec and spec.loader
        if not loader:
            return spec
        execute = loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            # A loader may serve other modules too, and a module may be reloaded.
            if module.__name__ == name and self._name:
                self._name = ""
                vars(loader).pop("exec_module", None)
                self._action(module)

        # A loader that cannot be changed costs the hook, and not the import.
        with errors.ignoring(AttributeError, TypeError):
            loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
