import tracediff


def alarms(report):
    return [finding for finding in report.findings if finding.severity != "note"]


def assert_quiet(report):
    assert (report.status, alarms(report)) == ("ok", []), str(report)


def verdict(source):
    """Each error and warning of a report or a path, as its kind and its culprits."""
    report = source if isinstance(source, tracediff.Report) else tracediff.analyze(source)
    return [(finding.kind, finding.culprit_ranks) for finding in alarms(report)]
