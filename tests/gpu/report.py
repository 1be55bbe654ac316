"""The table that `pytest -m gpu` ends with, in Markdown for a bug report."""

import vitexport

_OUTCOMES = ("passed", "failed", "error", "skipped")


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    reports = [(each, outcome) for outcome in _OUTCOMES for each in terminalreporter.stats.get(outcome, ())]
    terminalreporter.section(f"For a bug report on vitexport {vitexport.__version__}")
    write("| Part | Found |\n|---|---|")
    for finding in vitexport.doctor():
        if finding.status != "absent" or finding.name in ("GPU", "TensorRT"):
            write(_row(finding.name, finding.found))
    write("\n| Test | Result | Figures |\n|---|---|---|")
    for report, outcome in sorted(reports, key=lambda each: getattr(each[0], "start", 0)):
        write(_row(report.nodeid.rpartition("::")[2].removeprefix("test_"), outcome, _figures(report)))


def _figures(report):
    if report.skipped:
        return report.longrepr[2].removeprefix("Skipped: ")
    if report.failed:
        return getattr(getattr(report.longrepr, "reprcrash", None), "message", report.longreprtext)[:400]
    return "; ".join(value for _, value in report.user_properties)


def _row(*cells):
    return "| " + " | ".join(" ".join(cell.replace("|", "\\|").split()) for cell in cells) + " |"
