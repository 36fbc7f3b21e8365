"""The one source of each finding's help, of `tracediff explain`, and of docs/findings.md."""

from collections.abc import Sequence

from tracediff._manual import divergences, evidence, failures, graphs, setup
from tracediff._manual.entry import Entry

ENTRIES: dict[str, Entry] = {
    entry.kind: entry for module in (graphs, divergences, failures, setup, evidence) for entry in module.ENTRIES
}

#: A job uses several at once. How the model is sharded matters most, then who wraps it for the user.
_PRECEDENCE = ("FSDP", "DeepSpeed", "Trainer", "Lightning", "Accelerate")


def help_for(kind: str, variant: str, wrappers: Sequence[str]) -> str:
    remedies = {(remedy.variant, remedy.wrapper): remedy for remedy in ENTRIES[kind].remedies}
    used = [wrapper for wrapper in _PRECEDENCE if wrapper in wrappers]
    keys = [*((case, wrapper) for wrapper in used for case in (variant, "*")), (variant, "")]
    keys += [*(("", wrapper) for wrapper in used), ("", "")]
    return next(remedies[key].help for key in keys if key in remedies)
