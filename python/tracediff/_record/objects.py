"""Reads the job's objects without running their code: no property, `__getattr__`, `__len__` or `__hash__`."""

import weakref
from typing import Any, Generic, TypeVar

from tracediff import _core

T = TypeVar("T")


def is_a(value: object, kind: type) -> bool:
    """`isinstance` would ask the value for its `__class__`, and the metaclass for its opinion."""
    return type.__subclasscheck__(kind, type(value))


def attributes(value: object) -> dict[str, Any]:
    """An object's own `__dict__`, or an empty one."""
    own = _core.own_attributes(value)
    return own if type(own) is dict else {}


def items(mapping: object) -> list[tuple[Any, Any]]:
    """Empty for anything but a dict. A subclass's own methods are passed over."""
    return list(dict.items(mapping)) if is_a(mapping, dict) else []  # type: ignore[arg-type]


class Notes(Generic[T]):
    """What the recorder knows of some objects. It adds nothing to them, and keeps none alive."""

    def __init__(self) -> None:
        self._by_address: dict[int, tuple[weakref.ref[Any], T]] = {}
        self._sweep_at = 16

    def get(self, owner: object) -> T | None:
        known = self._by_address.get(id(owner))
        return known[1] if known is not None and known[0]() is owner else None

    def set(self, owner: object, note: T) -> T:
        if len(self._by_address) >= self._sweep_at:
            self._by_address = {key: known for key, known in list(self._by_address.items()) if known[0]() is not None}
            self._sweep_at = 16 + 2 * len(self._by_address)
        self._by_address[id(owner)] = weakref.ref(owner), note
        return note

    def forget(self, owner: object) -> None:
        self._by_address.pop(id(owner), None)
