"""Names modules and their tensors as a model without wrappers would."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tracediff._record import models, torch_versions


class Named(NamedTuple):
    name: str
    #: The address of the outermost module that holds it.
    root: int


def _walk(module: object, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module
    children = torch_versions.children_of(module)
    for own, child in children:
        is_wrapper = own == "module" and len(children) == 1 and not torch_versions.parameters_of(module)
        inner = name if is_wrapper or torch_versions.WRAPPER_NAMES.fullmatch(own) else f"{name}.{own}".lstrip(".")
        yield from _walk(child, inner, seen)


class Names:
    """For one step. It holds no module."""

    def __init__(self) -> None:
        self._modules: dict[int, Named] = {}
        self._taken: set[str] = set()
        #: The name of each tensor of the models that were opened, by its address.
        self.tensors: dict[int, str] = {}

    def of(self, module: object) -> Named | None:
        return self._modules.get(id(module))

    def open(self, wanted: object) -> list[tuple[str, Any, bool]]:
        """Names the model that holds a module or a parameter. Returns its tensors, each with whether it is a buffer."""
        for root in models.outermost():
            modules = list(_walk(root, "", set()))
            held = [
                (f"{name}.{own}".lstrip("."), tensor, is_buffer)
                for name, module in modules
                for is_buffer, listed in ((False, torch_versions.parameters_of), (True, torch_versions.buffers_of))
                for own, tensor in listed(module)
            ]
            if id(root) not in self._modules and any(one[1] is wanted for one in (*modules, *held)):
                return self._name(root, modules, held)
        return []

    def _name(
        self, root: object, modules: list[tuple[str, Any]], held: list[tuple[str, Any, bool]]
    ) -> list[tuple[str, Any, bool]]:
        # The first model has plain names. So has a further part of it, such as a second stage on this rank.
        label = type([module for name, module in modules if not name][-1]).__name__
        while held and label in self._taken:
            label += "'"
        is_first = bool(held) and not self.tensors
        prefix = "" if held and self._taken.isdisjoint(name for name, _, _ in held) else f"{label}."
        for name, module in modules:
            self._modules.setdefault(id(module), Named(prefix + name if name else "" if is_first else label, id(root)))
        fresh = {id(tensor): (prefix + name, tensor, is_buffer) for name, tensor, is_buffer in reversed(held)}
        named = [one for address, one in reversed(fresh.items()) if address not in self.tensors]
        self._taken |= {label, *(name for name, _, _ in named)} if held else set()
        self.tensors |= {id(tensor): name for name, tensor, _ in named}
        return named
