"""Notes each module as it is built, so that parameters can be named."""

from torch import nn
from torch.compiler import is_dynamo_compiling

from tracediff._record import guard, layouts, lifecycle, models, origins
from tracediff._record.patches import Patches, Probe
from tracediff._record.session import Session


def _install(patches: Patches) -> None:
    patches.on_removal(nn.modules.module.register_module_parameter_registration_hook(_note_parameter).remove)
    patches.on_removal(nn.modules.module.register_module_buffer_registration_hook(_note_buffer).remove)
    patches.on_removal(nn.modules.module.register_module_module_registration_hook(_note_module).remove)


@guard.never_compiled
def _note_module(module: object, name: str, value: object) -> None:
    if not is_dynamo_compiling():
        guard.shielded(models.note_module, module)


@guard.never_compiled
def _note_parameter(module: object, name: str, value: object) -> None:
    if not is_dynamo_compiling():
        guard.shielded(models.note_module, module)
        lifecycle.recording(_note_origin, value, name)


def _note_origin(session: Session, parameter: object, name: str) -> None:
    # Sharding registers each parameter again in every step.
    if not session.steps:
        origins.note(session, parameter, name)


@guard.never_compiled
def _note_buffer(module: object, name: str, value: object) -> None:
    if not is_dynamo_compiling():
        guard.shielded(models.note_module, module)
        lifecycle.recording(layouts.note_buffer, module, name)


PROBE = Probe(
    "modules",
    install=_install,
    changes="Registers torch's global hooks for new parameters, buffers and submodules.",
)
