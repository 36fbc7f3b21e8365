"""Knows the job's parameters by name, and which DDP replicates them.

It holds modules weakly and parameters only by address: even a weak reference to a tensor breaks `swap_tensors`.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracediff._record import objects, torch_versions
from tracediff._record.facts import identifier


@dataclass(eq=False)
class Replicas:
    """One DDP model."""

    module: "weakref.ref[Any]"
    group: str
    #: Tells apart several models on one group.
    number: int
    #: Stands for the ranks of its group, or is 0 if those are not known.
    members: int = 0
    #: The parameters that the model had when it was wrapped, if that was seen.
    wrapped: frozenset[str] | None = None
    #: Those of them that required no gradient then, and which DDP therefore never reduces.
    frozen: frozenset[str] = frozenset()

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        return _named_modules(dict(torch_versions.children_of(self.module())).get("module"), "", set())

    def knows(self, name: str) -> bool:
        return self.wrapped is None or name in self.wrapped

    def ignores(self, name: str) -> bool:
        """The job has told DDP to leave it alone."""
        ignored = objects.attributes(self.module()).get("parameters_to_ignore")
        return type(ignored) is set and bool(ignored) and name in {*ignored, *map(_without_wrappers, ignored)}


class Parameter(NamedTuple):
    name: str
    replicas: Replicas | None = None
    #: Stands for the outermost module that holds it. Zero if none is known.
    model: int = 0


class Held(NamedTuple):
    """A parameter or a buffer, where a module holds it now."""

    tensor: Any
    described: Parameter
    module: Any
    is_buffer: bool


_model_numbers: objects.Notes[int] = objects.Notes()
_next_model = itertools.count(1)
#: The models that a backward pass was seen to reach.
trained: set[int] = set()
_modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_fsdp_units: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_replicas: list[Replicas] = []
_models_on_group: Counter[int] = Counter()
_parameters: dict[int, Parameter] = {}
_outdated = False
_misses = 0


def note_module(module: object) -> None:
    global _outdated
    if id(module) not in _modules:
        _modules[id(module)], _outdated = module, True


def note_new_ddp(ddp: object) -> Replicas:
    # Making one is collective, so its number is the same on every rank.
    group = id(objects.attributes(ddp).get("process_group"))
    _models_on_group[group] += 1
    replicas = note_ddp(ddp, _models_on_group[group])
    with torch_versions.without_torch_function():
        needs_gradient = {
            _without_wrappers(prefix + name): torch_versions.requires_grad(tensor)
            for prefix, module in replicas.named_modules()
            for name, tensor in torch_versions.parameters_of(module)
        }
    replicas.wrapped = frozenset(needs_gradient)
    replicas.frozen = frozenset(name for name, needs in needs_gradient.items() if not needs)
    return replicas


def note_ddp(ddp: object, number: int = 1) -> Replicas:
    global _outdated
    for known in _replicas:
        if known.module() is ddp:
            return known
    group = getattr(objects.attributes(ddp).get("process_group"), "group_name", "")
    replicas = Replicas(weakref.ref(ddp), group, number)
    if (registered := torch_versions.registered_group(group)) is not None:
        replicas.members = identifier(sorted(registered.ranks))
    _replicas[:] = [*(known for known in _replicas if known.module() is not None), replicas]
    _outdated = True
    return replicas


def fsdp_unit_name(unit: Any) -> str | None:
    """The name of an FSDP2 parameter group or an FSDP1 handle; empty for the root."""
    global _outdated
    own = objects.attributes(unit)
    name = None
    if "fsdp_params" in own:
        if id(unit) not in _fsdp_units:
            _fsdp_units[id(unit)], _outdated = unit, True
        name = torch_versions.fsdp2_unit_name(unit)
    elif "flat_param" in own:
        name = describe(own["flat_param"]).name.rpartition(".")[0]
    return None if name is None else _without_wrappers(name).rstrip(".")


def describe(tensor: Any) -> Parameter:
    """An empty name for a leaf that is no parameter."""
    global _misses
    if _outdated:
        _refresh()
    if (known := _parameters.get(id(tensor))) is not None:
        return known
    if not objects.is_a(tensor, nn.Parameter) and not torch_versions.is_subclass_parameter(tensor):
        return Parameter("")
    # Parameters can be swapped in unannounced, but one that belongs to no module must not cost a search each step.
    _misses += 1
    if _misses & (_misses - 1) == 0:
        _refresh()
    return _parameters.get(id(tensor)) or Parameter(f"a parameter of shape {list(torch_versions.shape_of(tensor))}")


def known_names() -> list[str]:
    return [parameter.name for parameter in _parameters.values()]


def parameter_groups(optimizer: object) -> list[dict[Any, Any]]:
    groups = objects.attributes(optimizer).get("param_groups")
    listed = groups if type(groups) is list else []
    return [{key: value for key, value in objects.items(group) if type(key) is str} for group in listed]


def stepped_by(optimizer: object) -> list[Any]:
    lists = [group.get("params") for group in parameter_groups(optimizer)]
    return [each for listed in lists if type(listed) is list for each in listed if objects.is_a(each, Tensor)]


def replicated_by(optimizer: object) -> list[tuple[Parameter, Any]]:
    """The optimizer's parameters that DDP replicates."""
    tensors = stepped_by(optimizer) if _replicas else []
    return [(known, tensor) for tensor in tensors if (known := describe(tensor)).replicas is not None]


def held() -> dict[int, Held]:
    """By the address of the tensor. It must not be kept."""
    found: dict[int, Held] = {}
    for root, replicas in _roots():
        model = _model_numbers.get(root) or _model_numbers.set(root, next(_next_model))
        for prefix, module in _named_modules(root, "", set()):
            for is_buffer, listed in ((False, torch_versions.parameters_of), (True, torch_versions.buffers_of)):
                for name, tensor in listed(module):
                    described = Parameter(_without_wrappers(prefix + name), replicas, model)
                    found[id(tensor)] = Held(tensor, described, module, is_buffer)
    return found


def _refresh() -> None:
    global _outdated, _parameters
    _outdated = False
    parameters = {address: one.described for address, one in held().items() if not one.is_buffer}
    for unit in _alive(_fsdp_units):
        for name, tensor in torch_versions.fsdp2_unsharded_parameters(unit):
            parameters[id(tensor)] = Parameter(_without_wrappers(name))
    _parameters = parameters


def outermost() -> list[Any]:
    modules = _alive(_modules)
    children = {id(child) for module in modules for _, child in torch_versions.children_of(module)}
    return [module for module in modules if id(module) not in children]


def _roots() -> Iterator[tuple[Any, Replicas | None]]:
    """The outermost modules, and then those that DDP wraps, whose names take precedence."""
    yield from ((module, None) for module in outermost())
    for replicas in _replicas:
        yield from (
            (child, replicas) for name, child in torch_versions.children_of(replicas.module()) if name == "module"
        )


def _alive(known: "weakref.WeakValueDictionary[int, Any]") -> list[Any]:
    """Safe while another thread builds modules."""
    return [value for reference in known.valuerefs() if (value := reference()) is not None]


def _named_modules(module: object, prefix: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """`Module.named_modules` would hash each module, and call the children's own versions of itself."""
    if id(module) not in seen:
        seen.add(id(module))
        yield prefix, module
        for name, child in torch_versions.children_of(module):
            yield from _named_modules(child, f"{prefix}{name}.", seen)


def _without_wrappers(name: str) -> str:
    return torch_versions.WRAPPER_NAMES.sub("", name)
