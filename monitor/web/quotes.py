"""The report for a reader who may not see the contents of events."""

from starlette.datastructures import Headers

from monitor.daemon.service import Service
from monitor.report.schema import Report
from monitor.web.access import may_read_events


def readable_report(report: Report, service: Service, headers: Headers) -> Report:
    """Returns `report` itself if the request may see all of it, and otherwise a copy that quotes no row."""
    if may_read_events(service.settings, headers):
        return report
    files = (file for by_version in service.writer.session.references.values() for file in by_version.values())
    notes = report["notes"]
    for reject in {file.rejects[0].detail: file.rejects[0] for file in files if file.rejects}.values():
        notes = [note.replace(reject.detail, f"{reject.reason} (its contents are withheld)") for note in notes]
    return report if notes == report["notes"] else {**report, "notes": notes}
