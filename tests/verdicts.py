"""What the end-to-end tests demand of a report."""


def _explained(report):
    return f"{report.reason}\n{report.script_output}\n{report.findings}\n{report.not_checked}"


def assert_sound(report, in_order=""):
    """`in_order` is a topic that must really have been checked."""
    raised = [finding for finding in report.findings if finding.severity != "note"]
    assert (report.verdict, raised) == ("same", []), _explained(report)
    assert any(entry.startswith(in_order) for entry in report.checked), _explained(report)


def assert_found(report, cause, severity="error"):
    """That cause alone, with one of its lines marked `# here`."""
    raised = [finding for finding in report.findings if finding.severity != "note"]
    assert [(finding.cause, finding.severity) for finding in raised] == [(cause, severity)], _explained(report)
    assert report.verdict == ("different" if severity == "error" else "same"), _explained(report)
    assert any("# here" in place.text for place in raised[0].locations), _explained(report)
    return raised[0]


def assert_not_checked(report, words):
    assert_sound(report)
    assert any(words in entry for entry in report.not_checked), _explained(report)
