"""Tests what receivers are sent while an incident goes on, from findings that each test writes out."""

import msgspec
import pytest

from monitor.alerting import templates
from monitor.alerting.notification_log import AlertHistory, NotificationLog, Router
from monitor.alerting.receivers.payloads import alertmanager_firing, webhook_body
from monitor.alerting.routing import Silence, Silences
from monitor.alerting.tracker import AlertTracker, TrackerState
from monitor.checks.findings import AlertKey, Breach, Change, Evidence, Recovered, StillBreached, Suspect
from monitor.core.times import DAY, HOUR, iso
from monitor.report.build import alert_report

SEVERITIES = {"MetricDrop": "critical", "MetricDecay": "info"}
AUC, RECALL = (AlertKey("MetricDrop", "v1", metric) for metric in ("auc", "recall"))
AUC_DECAY, RECALL_DECAY = (AlertKey("MetricDecay", "v1", metric) for metric in ("auc", "recall"))
BROKEN = AlertKey("FeatureBroken", "v1", feature="amount")
REGION, AMOUNT, AGE = Suspect("region", "north"), Suspect("amount", "__missing__"), Suspect("age", "over 60")


class Desk:
    """A tracker with its receivers. Its state goes through JSON at every check, as it would through a restart."""

    def __init__(self, **routes):
        self.routes, self.silences = routes or {"all": {}}, Silences()
        self.state, self.log = TrackerState(), NotificationLog()
        self.now, self.sent, self.records, self.ended = 0, [], [], []

    def check(self, after, *findings):
        """Each finding is a function of the time."""
        self.now += after
        self.state, self.log = (
            msgspec.json.decode(msgspec.json.encode(each), type=type(each)) for each in (self.state, self.log)
        )
        router = Router(self.routes, self.silences, self.log)
        self.tracker = AlertTracker("fraud", self.state, DAY, router)
        self.ended += self.tracker.record([finding(self.now) for finding in findings], self.now, {}, self.now)
        due = self.tracker.notify(self.now)
        self.sent += due.notifications
        self.records += due.records
        history = AlertHistory([*self.tracker.firing_alerts.values()], self.ended)
        router.for_alertmanagers({"alertmanager": {}}, history, (), self.now)

    @property
    def listed(self):
        return [(record.status, record.severity) for record in self.records]

    @property
    def at_alertmanager(self):
        return [alertmanager_firing(alert, self.now, HOUR) for alert in self.log.firing_at("alertmanager")]


def fires(key, value=0.8, onset=0, suspects=()):
    severity, change = SEVERITIES.get(key.name, "warning"), Change(onset, 0.9, value, 0.9 - value)
    return lambda now: Breach(key, now, severity, f"It is {value}.", suspects, change=change)


def stays(key, value=0.8, doubled=False, suspects=(), causes=()):
    evidence = Evidence(f"It is {value}.", suspects, Change(0, 0.9, value, 0.9 - value), causes)
    return lambda now: StillBreached(key, now, evidence, doubled)


def ends(key, ending="recovered"):
    return lambda now: Recovered(key, now, ending=ending)


def test_an_alert_follows_its_evidence_without_a_notification():
    desk = Desk()
    desk.check(HOUR, fires(AUC))
    for value in (0.75, float("nan"), 0.82):
        desk.check(HOUR, stays(AUC, value, suspects=(AGE,)))
    report = alert_report(desk.tracker.firing_alerts[AUC], silenced=False)
    assert report["values"] == {"usual": 0.9, "fired": 0.8, "now": 0.82, "worst": 0.75}
    assert (report["onset"], report["summary"], report["suspects"][0]["field"]) == (iso(0), "It is 0.82.", "age")
    assert desk.listed == [("firing", "critical")]
    assert [each["annotations"]["summary"] for each in desk.at_alertmanager] == ["It is 0.82."]


def test_metrics_that_double_hours_apart_are_one_update_and_a_later_doubling_is_another():
    desk = Desk()
    desk.check(HOUR, fires(AUC), fires(RECALL))
    desk.check(3 * DAY, stays(AUC, 0.78), stays(RECALL, 0.65, doubled=True))
    assert [alert.announced_size for alert in desk.tracker.firing.values()] == pytest.approx([0.12, 0.25])
    desk.check(5 * HOUR, stays(AUC, 0.6, doubled=True))
    desk.check(2 * DAY)
    assert desk.listed == [("firing", "critical"), ("worse", "critical")]

    update, body = desk.sent[1], webhook_body(desk.sent[1])
    assert templates.title(update) == "[CRITICAL] fraud: MetricDrop and 1 more alert, much worse"
    assert templates.text(update).splitlines()[:3] == [
        "Much worse than last reported.",
        "It is 0.65.",
        f"Began at {iso(0)}: usual 0.9, when fired 0.8, now 0.65, worst 0.65.",
    ]
    assert (body["status"], body["notification"]["status"]) == ("firing", "worse")
    assert body["alerts"][0]["annotations"]["summary"] == "Much worse than last reported. It is 0.65."

    desk.check(DAY, stays(AUC, 0.2, doubled=True))
    # Alertmanager notifies only of labels that it has not seen.
    assert len({each["labels"]["id"] for each in desk.at_alertmanager}) == 4
    desk.check(DAY, ends(AUC), ends(RECALL))
    assert [(sent.status, sent.pages) for sent in desk.sent] == [
        ("firing", 1),
        ("worse", 2),
        ("worse", 3),
        ("resolved", 3),
    ]
    assert (desk.at_alertmanager, desk.log.told) == ([], {})


@pytest.mark.parametrize(("recall", "hears"), [(0.79, False), (0.72, True)])
def test_a_receiver_hears_of_a_doubling_only_if_its_own_alerts_share_it(recall, hears):
    desk = Desk(recall={"metric": "recall"})
    desk.check(HOUR, fires(AUC), fires(RECALL))
    desk.check(2 * DAY, stays(AUC, 0.6, doubled=True), stays(RECALL, recall))
    assert [sent.status for sent in desk.sent] == (["firing", "worse"] if hears else ["firing"])


def test_a_silence_holds_an_update_back_until_it_ends():
    desk = Desk()
    desk.check(HOUR, fires(AUC))
    desk.silences.add(Silence("id", {}, 0, 3 * DAY))
    desk.check(2 * DAY, stays(AUC, 0.6, doubled=True))
    assert (len(desk.sent), len(desk.at_alertmanager)) == (1, 1)
    desk.silences.expire(3 * DAY)
    desk.check(DAY)
    assert ([sent.reason for sent in desk.sent], len(desk.at_alertmanager)) == ([None, "doubled"], 2)


def test_decay_is_one_notice_that_neither_swallows_a_drop_nor_holds_it_open():
    desk = Desk()
    desk.check(HOUR, fires(AUC_DECAY))
    desk.check(HOUR, fires(AUC))
    desk.check(HOUR, ends(AUC))
    desk.check(90 * DAY, fires(RECALL_DECAY))
    desk.check(9 * DAY, stays(AUC_DECAY, 0.6, doubled=True))
    assert desk.listed == [("firing", "info"), ("firing", "critical"), ("resolved", "critical"), ("worse", "info")]
    assert len({record.incident for record in desk.records}) == 2


def test_a_drop_that_persists_ends_its_page_at_once_and_a_later_drop_pages_again():
    desk = Desk()
    desk.check(HOUR, fires(BROKEN), fires(AUC), fires(RECALL))
    desk.check(DAY, ends(AUC))
    desk.check(6 * DAY, ends(RECALL, "persisted"), fires(RECALL_DECAY))
    end = desk.sent[1]
    assert templates.title(end) == "[RESOLVED] fraud: MetricDrop and 1 more alert, not recovered"
    for words in ("Not recovered", "It goes on as MetricDecay", "Still firing: FeatureBroken (amount)"):
        assert words in templates.text(end)
    desk.check(20 * DAY, fires(AUC, onset=27 * DAY))
    desk.check(DAY, ends(BROKEN))
    assert desk.listed == [
        *(("firing", "critical"), ("resolved", "critical"), ("firing", "info")),
        *(("firing", "critical"), ("resolved", "warning")),
    ]
    assert desk.records[3].incident != desk.records[0].incident == desk.records[4].incident


@pytest.mark.parametrize(("hours", "ends_sent"), [(5, ["critical"]), (30, ["critical", "warning"])])
def test_a_warning_delays_the_end_of_a_page_by_at_most_a_day(hours, ends_sent):
    desk = Desk()
    desk.check(HOUR, fires(BROKEN), fires(AUC))
    desk.check(HOUR, ends(AUC))
    desk.check(hours * HOUR)
    desk.check(HOUR, ends(BROKEN))
    assert desk.listed[1:] == [("resolved", severity) for severity in ends_sent]


@pytest.mark.parametrize(("onset", "expected"), [(2 * HOUR, ("worse", 2)), (4 * DAY, ("firing", 1))])
def test_a_drop_joins_a_broken_feature_only_if_they_began_together_and_pages_either_way(onset, expected):
    desk = Desk()
    desk.check(HOUR, fires(BROKEN))
    desk.check(5 * DAY, fires(AUC, onset=onset))
    assert (desk.sent[1].status, desk.sent[1].pages) == expected


@pytest.mark.parametrize(("suspects", "incidents"), [((AMOUNT, REGION), 1), ((AMOUNT,), 2)])
def test_a_later_drop_of_all_traffic_joins_that_of_a_segment_only_if_it_comes_from_there(suspects, incidents):
    desk = Desk()
    desk.check(HOUR, fires(AlertKey("MetricDrop", "v1", "auc", segment="region", value="north")))
    desk.check(3 * DAY, fires(AUC, suspects=suspects))
    assert desk.listed == [("firing", "critical")] * incidents


def test_a_cause_that_is_found_later_is_sent_once():
    desk = Desk()
    desk.check(HOUR, fires(AUC, suspects=(REGION,)))
    desk.check(HOUR, stays(AUC, suspects=(REGION, AMOUNT), causes=(REGION,)))
    assert len(desk.sent) == 1
    for cause in (AMOUNT, AGE, AMOUNT):
        desk.check(HOUR, stays(AUC, suspects=(REGION, cause), causes=(REGION, cause)))
    assert [(sent.reason, sent.pages) for sent in desk.sent] == [(None, 1), ("cause", 1)]
    assert desk.at_alertmanager[1]["annotations"]["suspects"] == "region=north, amount=__missing__"


def test_a_feature_that_was_named_only_for_drifting_is_still_news_as_a_cause():
    desk = Desk()
    desk.check(HOUR, *(fires(AlertKey("FeatureDrift", "v1", feature=s.field), suspects=(s,)) for s in (AMOUNT, AGE)))
    desk.check(HOUR, fires(AUC, suspects=(REGION,)))
    desk.check(HOUR, stays(AUC, suspects=(REGION, AMOUNT), causes=(AMOUNT,)))
    assert [sent.reason for sent in desk.sent] == [None, "critical", "cause"]
    assert (desk.sent[2].named_fields, len(desk.at_alertmanager)) == ({"region", "amount"}, 4)


@pytest.mark.parametrize(("suspects", "updates"), [((REGION,), 1), ((REGION, AMOUNT), 0)])
def test_a_broken_feature_that_joins_a_drop_is_news_unless_it_was_named(suspects, updates):
    desk = Desk()
    desk.check(HOUR, fires(AUC, suspects=suspects))
    desk.check(3 * DAY, fires(BROKEN))
    assert ["Also look at: amount is broken" in templates.text(sent) for sent in desk.sent[1:]] == [True] * updates
