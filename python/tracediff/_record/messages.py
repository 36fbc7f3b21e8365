"""An exception's message, as a recording may keep it."""

import sys

from tracediff._core import Journal
from tracediff._record import errors, models, privacy, torch_versions


def redacted(journal: Journal, error: BaseException) -> str:
    message = privacy.without_secrets(errors.message_of(error).strip())
    return journal.redact(message, _author(error), errors.places_of(error), " ".join(models.known_names()))


def _author(error: BaseException) -> str:
    kind, places = type(error), errors.places_of(error)
    if errors.was_raised_by_statement(error):
        is_torch = torch_versions.writes_its_own_messages(places[0][0])
        # The import system is built into the interpreter, so it has no file whose words could be read.
        if places[0][0].co_filename.startswith("<frozen "):
            return "native"
        return "python" if not is_torch else "torch" if issubclass(kind, RuntimeError) else "native"
    module = vars(type)["__module__"].__get__(kind).partition(".")[0]
    if module == "torch" or kind in (RuntimeError, NotImplementedError):
        return "torch"
    return "native" if module in sys.stdlib_module_names else "python"
