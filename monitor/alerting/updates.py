"""Decides what one receiver must be told next about one incident.

A receiver is sent an incident's start and its end. In between it is sent an *update* for one of three reasons: a
critical alert has joined the warnings, a change has doubled, or the likely cause of a page has been found.

These functions change nothing. `notification_log` keeps each receiver's `Told` between their calls.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from monitor.alerting.alert import Alert
from monitor.alerting.incidents import Notification, Reason, likely_causes, page_is_over, worst_slice
from monitor.config.limits import Severity


@dataclass(frozen=True)
class Told:
    """What a receiver has been told about an incident, besides its severity. It is stored."""

    worsening: int = 0  # the highest `Alert.worsening`
    fields: tuple[str, ...] = ()  # the features and segment fields that were named together with a drop
    has_cause: bool = False  # an update has named a cause, which happens only once
    pages: int = 1  # see `Notification.pages`
    page_has_ended: bool = False  # the critical alerts were reported as over, while warnings went on

    def after(self, sent: Notification) -> "Told":
        """Return what the receiver knows once it has this notification of firing alerts."""
        named = sent.named_fields if _has_drop(sent.alerts) else set()
        return Told(
            worsening=max(self.worsening, *(alert.worsening for alert in sent.alerts)),
            fields=tuple(sorted({*self.fields, *named})),
            has_cause=self.has_cause or sent.reason == "cause",
            pages=sent.pages,
            page_has_ended=self.page_has_ended and _severity(sent.alerts) != "critical",
        )


class Known(NamedTuple):
    """What a receiver knows of an incident that it takes to be firing."""

    severity: Severity  # an incident of info alerts counts as a warning here
    told: Told


def find_news(told: Told, firing: Sequence[Alert]) -> Reason | None:
    """Return why some firing alerts are worth an update, apart from a rise in their severity."""
    if any(alert.worsening > told.worsening for alert in firing):
        return "doubled"
    if told.has_cause or not _has_drop(firing):
        return None
    # A slice of a feature that has its own alert tells the receiver little more.
    alerting = {alert.key.feature for alert in firing}
    causes = *likely_causes(firing), *(each for each in worst_slice(firing) if each.field not in alerting)
    return "cause" if any(cause.field not in told.fields for cause in causes) else None


def next_notification(
    subject: Notification, unsilenced: list[Alert], known: Known | None, time: int, day: int
) -> tuple[Notification | None, Known | None]:
    """Return the notification that is due, if any, and what the receiver knows afterwards.

    Args:
        subject: The receiver, the incident, and all the alerts whose end the receiver waits for.
        unsilenced: The firing alerts that may notify the receiver.
        known: None if the receiver has not been sent the incident's start.
        time: Now, on the clock of the alerts.
        day: The model's `Timing.day`.
    """
    if known is None:
        if not unsilenced:
            return None, None
        start = replace(subject, alerts=unsilenced)
        return start, Known(_severity(unsilenced), Told().after(start))

    told = known.told
    if not subject.is_firing:
        # An announcement, such as an experiment's verdict, ends without a message.
        if all(alert.ending == "announced" for alert in subject.alerts):
            return None, None
        unreported = [alert for alert in subject.alerts if not (told.page_has_ended and alert.severity == "critical")]
        return replace(subject, alerts=unreported or subject.alerts, pages=told.pages), None

    if known.severity == "critical" and page_is_over(subject.alerts, time, day):
        ended = [alert for alert in subject.alerts if not alert.is_firing]
        end_of_page = replace(subject, alerts=ended, pages=told.pages, still_firing=unsilenced)
        return end_of_page, Known("warning", replace(told, pages=1, page_has_ended=True))

    has_risen = known.severity == "warning" and _severity(unsilenced) == "critical"
    reason: Reason | None = "critical" if has_risen else find_news(told, unsilenced)
    if reason is None:
        return None, known
    # A paging service wakes nobody for a message about a page that is already open. Yesterday's page is forgotten.
    is_old = time - min(alert.started for alert in subject.alerts) > day
    needs_new_page = reason == "doubled" or (has_risen and is_old)
    pages = told.pages + 1 if needs_new_page else told.pages
    update = replace(subject, alerts=unsilenced, reason=reason, pages=pages)
    return update, Known("critical" if has_risen else known.severity, told.after(update))


def _has_drop(alerts: Sequence[Alert]) -> bool:
    return any(alert.key.name == "MetricDrop" for alert in alerts)


def _severity(alerts: Sequence[Alert]) -> Severity:
    return "critical" if any(alert.severity == "critical" for alert in alerts) else "warning"
