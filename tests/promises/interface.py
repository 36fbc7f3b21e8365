"""Lists all that programs may rely on. After adding to it: python -m tests.promises.interface > interface.txt"""

import dataclasses
import inspect

import click

import tracediff
from tests.support.cli import TRACES
from tracediff._cli import cli
from tracediff._manual import ENTRIES


def interface():
    for name in tracediff.__all__:
        public = getattr(tracediff, name)
        yield f"name {name}"
        if dataclasses.is_dataclass(public):
            yield from (f"field {name}.{field.name}" for field in dataclasses.fields(public))
        elif inspect.isfunction(public):
            for position, parameter in enumerate(inspect.signature(public).parameters.values()):
                place = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else position
                yield f"argument {name} {place} {parameter.replace(annotation=parameter.empty)}"
    report = tracediff.analyze(TRACES / "skipped-loss")
    for name in (name for name in dir(report) if not name.startswith("_")):
        yield f"attribute Report.{name}"
        for column, kind in getattr(getattr(report, name), "schema", {}).items():
            yield f"column {name}.{column} {kind.base_type()}"
    for name, command in cli.commands.items():
        for option in (parameter for parameter in command.params if isinstance(parameter, click.Option)):
            for flag in option.opts:
                yield from (f"flag {name} {flag} {choice}".strip() for choice in getattr(option.type, "choices", [""]))
    yield from (f"kind {kind}" for kind in ENTRIES)


if __name__ == "__main__":
    print("\n".join(interface()))
