"""The report as one page that needs no network and runs no script."""

import html
import json
import re
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from tracediff._findings import Cause, Finding
from tracediff._render import mesh, text, words
from tracediff._verdict import Verdict

_LINES_AROUND = 3
_MAX_LINES = 24


class SourceLine(NamedTuple):
    number: int
    text: str
    is_cause: bool
    #: The ranks that went to this line, each set with whether it is at fault.
    arrivals: list[tuple[str, bool]]


def _excerpt(report: Verdict, finding: Finding, cause: Cause) -> list[SourceLine]:
    lines = report._analysis.source_lines(cause.file)
    near = [way.line for way in cause.ways if way.line and abs(way.line - cause.line) < _MAX_LINES]
    first, last = min([cause.line, *near]) - _LINES_AROUND, max([cause.line, *near]) + _LINES_AROUND

    def line(number: int) -> SourceLine:
        ways = [way for way in cause.ways if (way.line if way.line in near else cause.line) == number]
        labels = [
            (f"{words.ranks(way.ranks)} {'came here' if way.line == number else way.text}", way.ranks) for way in ways
        ]
        arrivals = [(label, set(ranks) <= set(finding.culprit_ranks)) for label, ranks in labels]
        return SourceLine(number, lines[number - 1][:200].expandtabs(4), number == cause.line, arrivals)

    return (
        [line(number) for number in range(max(first, 1), min(last, len(lines)) + 1)] if cause.line <= len(lines) else []
    )


def _with_code(help_text: str) -> Markup:
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", html.escape(help_text[:1].upper() + help_text[1:])))


def _finalize(value: Any) -> Any:
    return words.printable(value) if type(value) is str else value


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tracediff._render"),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"ranks": words.ranks, "with_code": _with_code}
    return environment.get_template(template).render(**values)


def page(report: Verdict) -> str:
    first = report.first_divergence
    return render(
        "report.html",
        report=report,
        words=words,
        as_set=set,
        picture=json.loads(report._analysis.picture()),
        mesh=mesh.drawing(json.loads(report._analysis.mesh())),
        waiting=json.loads(report._analysis.waiting()),
        stacks=report._facts["stacks"],
        culprits=set(first.culprit_ranks if first else ()),
        excerpt=lambda finding, cause: _excerpt(report, finding, cause),
    )


def embedded(report: Verdict) -> str:
    return framed(page(report), min(900, 200 + 30 * len(text.report(report))))


def framed(document: str, height: int) -> str:
    """For a notebook, in a frame so that neither side's styles reach the other."""
    style = f"width:100%;height:{height}px;border:0;resize:vertical"
    return f'<iframe title="tracediff report" sandbox style="{style}" srcdoc="{html.escape(document)}"></iframe>'
