"""Puts the recorder around one of torch's functions."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from tracediff._record import errors, guard, lifecycle
from tracediff._record.patches import Patches
from tracediff._record.torch_versions import Target

Function = Callable[..., Any]
#: Given the call's positional and keyword arguments. What it returns is the token for `After`.
Before = Callable[[tuple[Any, ...], dict[str, Any]], Any]
#: Given the session, the token, the result and the exception. It is not called for a token of None.
After = Callable[..., None]

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def wrap(patches: Patches, target: Target, before: Before, after: After | None = None) -> None:
    replace(patches, target, lambda original: _wrapper(original, before, after))


def wrap_static(patches: Patches, target: Target, before: Before) -> None:
    replace(patches, target, lambda original: staticmethod(_wrapper(original, before, None)))


def wrap_public(patches: Patches, target: Target, before: Before, after: After | None = None) -> None:
    """For a function that the package around its module exports too."""
    package = sys.modules[target.module.rpartition(".")[0]]

    def in_both(original: Function) -> Function:
        wrapper = _wrapper(original, before, after)
        for name in [name for name, value in vars(package).items() if value is original]:
            patches.set(package, name, wrapper)
        return wrapper

    replace(patches, target, in_both)


def replace(patches: Patches, target: Target, make_replacement: Callable[[Function], Function]) -> None:
    """Takes effect once the target's module is imported."""

    def replace_in(module: ModuleType) -> None:
        *path, name = target.name.split(".")
        with errors.ignoring(Exception):
            owner = functools.reduce(getattr, path, module)
            patches.set(owner, name, make_replacement(getattr(owner, name)))
            return
        if target.expected:
            lifecycle.note_missing_hook(f"{target.module}.{target.name}")

    patches.when_imported(target.module, replace_in)


def _wrapper(original: Function, before: Before, after: After | None) -> Function:
    @guard.never_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = None if _is_dynamo_compiling() else guard.shielded(before, args, kwargs)
        if token is None or after is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            lifecycle.recording(after, token, None, error)
            raise
        lifecycle.recording(after, token, result, None)
        return result

    functools.update_wrapper(wrapper, original)
    # `getfullargspec` does not follow `__wrapped__`.
    with errors.ignoring(ValueError, TypeError):
        vars(wrapper)["__signature__"] = inspect.signature(original)
    return wrapper
