"""Puts the native kernel in front of the tap, on a torch whose private layouts it knows."""

import functools
import os
from typing import Any

import torch

from tracediff import _core
from tracediff._record import torch_versions
from tracediff._record.torch_versions import DispatcherOp

#: Setting it keeps to the slower path.
OFF_VARIABLE = "TRACEDIFF_NO_NATIVE_KERNEL"
#: The letter by which the kernel knows each type of argument.
_KINDS = {"Tensor": "T", "List[Tensor]": "L", "List[List[Tensor]]": "N", "List[int]": "I", "int": "i", "bool": "b"}
_KINDS |= {"ProcessGroup": "G", "ReduceOp": "R"}
_TEST_NUMBER = 31

is_in_use = False


def works() -> bool:
    return OFF_VARIABLE not in os.environ and torch_versions.NATIVE_KERNEL_IS_TESTED and _passes_self_test()


@functools.cache
def _passes_self_test() -> bool:
    return all(torch_versions.native_symbols()) and _core.holds_in_a_copy(_self_test)


def register(namespace: str, ops: list[DispatcherOp], first_number: int = 0) -> Any:
    """Each op must already have a kernel at `PYTHON_KERNEL_KEY`. Returns the library that holds the new ones."""
    library = torch.library.Library(namespace, "IMPL", "BackendSelect")
    symbols, key = torch_versions.native_symbols(), torch_versions.key_number(torch_versions.PYTHON_KERNEL_KEY)
    for number, op in enumerate(ops, first_number):
        kinds = "".join(_KINDS.get(kind.rpartition(".")[2], "-") for kind in op.types)
        _core.register_native_kernel(symbols, key, torch_versions.address_of(library.m), op.name, number, kinds)
    return library


def _self_test() -> bool:
    """Calls an op of its own through the kernel, and sees that each kind of argument is read as it was given."""
    dist, classes = torch.distributed, "__torch__.torch.classes.c10d"
    library = torch.library.Library("tracediff_test", "DEF")
    library.define(
        f"call(Tensor[][] a, Tensor[] b, Tensor c, {classes}.ProcessGroup group, {classes}.ReduceOp op, int[] splits, "
        "int root, bool flag) -> int"
    )
    library.impl("call", lambda *arguments: arguments[-2] + 1, torch_versions.PYTHON_KERNEL_KEY)
    native = register("tracediff_test", list(torch_versions.dispatcher_ops("tracediff_test")), _TEST_NUMBER)
    group, ops = dist.ProcessGroup(dist.HashStore(), 0, 1), dist.ReduceOp
    readings = []
    with torch_versions.without_torch_function(), torch_versions.without_torch_dispatch():
        single, double = (torch.empty(2, 3, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64))
        usual: list[Any] = [single, 4, True, torch.classes.c10d.ReduceOp()]
        others = [double, 5, False, *([ops(ops.MAX).boxed()] if hasattr(ops, "boxed") else [])]
        variants = [usual, usual, *([*usual[:at], new, *usual[at + 1 :]] for at, new in enumerate(others))]
        for tensor, root, flag, op in variants:
            arguments = [[single[0]]], [single, single], tensor, group.boxed(), op, [7, 8], root, flag
            if torch.ops.tracediff_test.call.default(*arguments) != root + 1:
                return False
            readings.append(_core.latest_native_call())
    groups, keys, sizes = zip(*readings, strict=True)
    expected = [1, 3, -1, 2, 2, 3, 2, 2, 3, -1, 2, 2, 3, -1, -1, -1, 2, 7, 8, -1, -1, -1]
    is_read = set(groups) == {torch_versions.address_of(group)} and all(own == expected for own in sizes)
    return is_read and keys[0] == keys[1] and len(set(keys)) == len(variants) - 1 and native is not None
