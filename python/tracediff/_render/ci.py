"""What CI systems read: JUnit XML, and GitHub's annotations."""

import xml.etree.ElementTree as ElementTree
from collections.abc import Iterator

from tracediff._findings import Finding
from tracediff._gate import Outcome
from tracediff._render import terminal, text, words
from tracediff._render.words import printable


def junit(outcomes: list[Outcome]) -> bytes:
    def count(status: int) -> str:
        return str(sum(outcome.exit_status == status for outcome in outcomes))

    totals = {"tests": str(len(outcomes)), "failures": count(1), "errors": count(2)}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", {"name": "tracediff", **totals})
    for outcome in outcomes:
        case = ElementTree.SubElement(suite, "testcase", classname="tracediff", name=printable(outcome.name))
        body = terminal.plain(text.report(outcome.report)) if outcome.report else printable(outcome.reason)
        if outcome.exit_status == 0:
            ElementTree.SubElement(case, "system-out").text = body
            continue
        tag = "failure" if outcome.exit_status == 1 else "error"
        findings = outcome.failing or (outcome.report.findings if outcome.report else [])
        kind = findings[0].kind if findings else "numbers-differ" if outcome.exit_status == 1 else "no-traces"
        ElementTree.SubElement(case, tag, message=printable(outcome.reason), type=kind).text = body
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _data(value: str) -> str:
    return printable(value).replace("%", "%25")


def _property(value: str) -> str:
    return _data(value).replace(":", "%3A").replace(",", "%2C")


def _message(finding: Finding) -> list[str]:
    chain = [(f"because {link.text}, at {link.file}:{link.line}", words.values(link)) for link in finding.chain]
    lines = [finding.summary, words.hosts(finding), *(part for link in chain for part in link), finding.help]
    return [line for line in lines if line]


def annotations(outcome: Outcome) -> Iterator[str]:
    findings: list[Finding] = outcome.report.findings if outcome.report else []
    alarms = [finding for finding in findings if finding.severity != "note" or finding in outcome.failing]
    for finding in alarms:
        place = [f"file={_property(cause.file)},line={cause.line}," for cause in finding.causes[:1]]
        title = _property(f"tracediff: {finding.kind}")
        level = "error" if finding.severity == "note" else finding.severity
        yield f"::{level} {''.join(place)}title={title}::{'%0A'.join(map(_data, _message(finding)))}"
    if outcome.exit_status and not outcome.failing and not any(finding.severity == "error" for finding in alarms):
        at = f"file={_property(outcome.place[0])},line={outcome.place[1]}," if outcome.place else ""
        yield f"::error {at}title=tracediff::{_data(outcome.name)}: {_data(outcome.reason)}"
