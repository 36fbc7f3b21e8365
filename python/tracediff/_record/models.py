"""Knows the job's parameters by name, and which DDP replicates them.

It holds modules weakly and parameters only by address: even a weak reference to a tensor breaks `swap_tensors`.
"""

import re
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tracediff._record import guard

_WRAPPER_PARTS = re.compile(r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)(\.|$)")


@dataclass(eq=False)
class Replicas:
    """One DDP model."""

    module: "weakref.ref[Any]"
    group: str
    #: Tells apart several models on one group.
    suffix: str


class Parameter(NamedTuple):
    name: str
    replicas: Replicas | None = None


_modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_fsdp_units: "weakref.WeakSet[Any]" = weakref.WeakSet()
_replicas: list[Replicas] = []
_models_on_group: Counter[int] = Counter()
_parameters: dict[int, Parameter] = {}
_outdated = False
_misses = 0


def install() -> None:
    @guard.never_compiled
    def note_module(module: Any, name: str, value: object) -> None:
        if not guard.is_dynamo_compiling():
            guard.shielded(_note_module, module)

    nn.modules.module.register_module_parameter_registration_hook(note_module)
    nn.modules.module.register_module_module_registration_hook(note_module)
    guard.wrap(DistributedDataParallel, "__init__", lambda args, _: args[0], _note_new_ddp)


def _note_module(module: Any) -> None:
    global _outdated
    if id(module) not in _modules:
        _modules[id(module)], _outdated = module, True


def _note_new_ddp(session: object, ddp: Any, result: object, error: BaseException | None) -> None:
    if error is None:
        # Making one is collective, so its number is the same on every rank.
        _models_on_group[id(ddp.process_group)] += 1
        note_ddp(ddp, _models_on_group[id(ddp.process_group)])


def note_ddp(ddp: Any, number: int = 1) -> None:
    global _outdated
    if not any(known.module() is ddp for known in _replicas):
        _replicas[:] = [known for known in _replicas if known.module() is not None]
        suffix = f" of model {number}" if number > 1 else ""
        _replicas.append(Replicas(weakref.ref(ddp), getattr(ddp.process_group, "group_name", ""), suffix))
        _outdated = True


def fsdp_unit(unit: Any) -> str | None:
    """The name of an FSDP2 parameter group or an FSDP1 handle; empty for the root."""
    global _outdated
    if hasattr(unit, "fsdp_params"):
        if unit not in _fsdp_units:
            _fsdp_units.add(unit)
            _outdated = True
        name = unit._module_fqn
    else:
        module = getattr(unit, "_fully_sharded_module", None)
        name = None if module is None else describe(unit.flat_param).name.rpartition(".")[0]
    return None if name is None else _WRAPPER_PARTS.sub("", name).rstrip(".")


def describe(tensor: Any) -> Parameter:
    """An empty name for a leaf that is no parameter."""
    global _misses
    if _outdated:
        _refresh()
    if (known := _parameters.get(id(tensor))) is not None:
        return known
    if not isinstance(tensor, nn.Parameter):
        return Parameter("")
    # Parameters can be swapped in unannounced, but one that belongs to no module must not cost a search each step.
    _misses += 1
    if _misses & (_misses - 1) == 0:
        _refresh()
    return _parameters.get(id(tensor)) or Parameter(f"a parameter of shape {list(tensor.shape)}")


def _refresh() -> None:
    global _outdated, _parameters
    _outdated = False
    parameters: dict[int, Parameter] = {}
    modules = list(_modules.values())
    children = {id(child) for module in modules for child in module.__dict__.get("_modules", {}).values()}
    roots: list[tuple[Any, Replicas | None]] = [(module, None) for module in modules if id(module) not in children]
    roots += [(ddp.module, replicas) for replicas in _replicas if (ddp := replicas.module()) is not None]
    for root, replicas in roots:
        for prefix, module in nn.Module.named_modules(root):
            for name, tensor in module._parameters.items():
                parameters[id(tensor)] = Parameter(_WRAPPER_PARTS.sub("", f"{prefix}.{name}".lstrip(".")), replicas)
    for unit in list(_fsdp_units):
        for sharded in unit.fsdp_params:
            if (tensor := getattr(sharded, "_unsharded_param", None)) is not None:
                parameters[id(tensor)] = Parameter(_WRAPPER_PARTS.sub("", sharded._param_fqn or ""))
    _parameters = parameters


def replicated_by(optimizer: torch.optim.Optimizer) -> list[tuple[Parameter, Any]]:
    """The optimizer's parameters that DDP replicates."""
    if not _replicas:
        return []
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    return [(known, tensor) for tensor in tensors if (known := describe(tensor)).replicas is not None]
