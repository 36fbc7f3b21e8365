"""Puts the recorder between torch and its callers in such a way that neither can tell."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

if TYPE_CHECKING:
    from tracediff._record.session import Session

F = TypeVar("F", bound=Callable[..., Any])

#: The session of this process, if it is recording.
current: "Session | None" = None

_eval_frame = torch._C._dynamo.eval_frame
_set_eval_frame = _eval_frame.set_eval_frame
is_dynamo_compiling = torch.compiler.is_dynamo_compiling


def never_compiled(function: F) -> F:
    """Dynamo compiles any frame that runs inside a compiled region, which would add ours to the user's."""
    if hasattr(_eval_frame, "set_code_exec_strategy"):
        strategy = _eval_frame._FrameExecStrategy(_eval_frame._FrameAction.SKIP, _eval_frame._FrameAction.DEFAULT)
        _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        _eval_frame.skip_code(function.__code__)
    return function


@never_compiled
def shielded(action: Callable[..., Any], *arguments: Any) -> Any:
    """Runs recorder code out of Dynamo's sight. If it fails, recording stops and the job goes on."""
    compiler = _set_eval_frame(None)
    try:
        return action(*arguments)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:
        if _raised_by_signal_handler(error):
            raise
        if current is not None:
            current.journal.fail(f"{type(error).__name__}: {error}")
        return None
    finally:
        _set_eval_frame(compiler)


def _raised_by_signal_handler(error: BaseException) -> bool:
    """A handler runs wherever the main thread happens to be; what it raises is meant for the user's code."""
    import signal
    import traceback

    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


@never_compiled
def recording(action: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `action(session, *arguments)`, shielded, if this process is recording."""
    session = current
    return shielded(action, session, *arguments) if session is not None and session.journal.is_open else None


def wrap(
    owner: Any,
    name: str,
    before: Callable[[tuple[Any, ...], dict[str, Any]], Any],
    after: Callable[..., None] | None = None,
) -> None:
    """Calls `before(args, kwargs)`; if that returns a token, then also `after(session, token, result, error)`."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @never_compiled
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        token = None if is_dynamo_compiling() else shielded(before, args, kwargs)
        if token is None or after is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            recording(after, token, None, error)
            raise
        recording(after, token, result, None)
        return result

    setattr(owner, name, functools.wraps(original)(wrapper))


def rebind(original: object, replacement: object, name: str) -> None:
    """For a function that other modules have already imported by name."""
    for module_name, module in list(sys.modules.items()):
        ours = module_name.startswith("torch.distributed") or module_name == "__main__"
        if ours and getattr(module, "__dict__", {}).get(name) is original:
            setattr(module, name, replacement)
