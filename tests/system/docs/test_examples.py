"""The jobs of docs/examples.md, from sample events to a notification."""

import json
import re

import numpy as np
import pytest
import yaml

from monitor.core.times import now
from tests.running import command, produce
from tests.services.packages import ROOT
from tests.services.waiting import wait_for
from tests.system.docs import jobs

EXAMPLES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/examples.md").read_text(), re.DOTALL)
FRAUD, CHURN, REVIEW, DELIVERIES, RECOMMENDER, _ = EXAMPLES
SAMPLES = {
    FRAUD: (jobs.fraud, ["payments.jsonl", "--outcomes", "chargebacks.jsonl"]),
    CHURN: (jobs.churn, ["scores.csv", "--outcomes", "cancellations.csv"]),
    REVIEW: (jobs.review, ["posts.jsonl", "--outcomes", "reviews.jsonl"]),
    DELIVERIES: (jobs.deliveries, ["orders.csv"]),
    RECOMMENDER: (jobs.recommender, ["slates.jsonl", "--outcomes", "clicks.jsonl"]),
}


def write_samples(example, folder):
    """Gives the arguments that name them."""
    write, arguments = SAMPLES[example]
    write(folder, np.random.default_rng(0), now())
    return arguments


@pytest.fixture
def watch(start_daemon, start_webhook):
    """Starts a daemon that checks more often than once a minute, so that the test need not wait."""

    def start(settings):
        webhook = start_webhook()
        models = {name: model | {"check_every": "2s"} for name, model in settings["models"].items()}
        return start_daemon(settings | {"notify": [{"webhook": webhook.url}], "models": models}), webhook

    return start


def heard(webhook, name):
    """The alerts of the first notification that has one of that name."""

    def alerts():
        return next((its for body in webhook.bodies if name in names(its := body["alerts"])), None)

    return wait_for(alerts, name, 180)


def names(alerts):
    return {alert["labels"]["alertname"] for alert in alerts}


@pytest.mark.parametrize("example", SAMPLES, ids=["fraud", "churn", "review", "deliveries", "recommender"])
def test_init_drafts_it_but_for_the_marked_lines(example, tmp_path):
    unmarked = re.sub(r"(?m)^.*# added.*\n", "", re.sub(r"\S+\} +# was (\S+)", r"\1}", example))
    drafted = command("init", *write_samples(example, tmp_path), cwd=tmp_path)
    assert yaml.safe_load(drafted.stdout) == yaml.safe_load(unmarked), drafted.stderr


def test_a_version_that_misses_fraud_warns_before_its_labels_are_mature(watch, kafka, tmp_path):
    write_samples(FRAUD, tmp_path)
    # All records get one time. The early check looks twice a day, so its first look must see the chargebacks too.
    settings, produced_at = yaml.safe_load(FRAUD), now() // 1000
    for side, name in {"predictions": "payments", "outcomes": "chargebacks"}.items():
        topic = settings["models"]["payments"][side]["topics"] = kafka.topic()
        events = map(json.loads, (tmp_path / f"{name}.jsonl").read_text().splitlines())
        produce(kafka.address, topic, events, lambda _: produced_at)
    _, webhook = watch(settings | {"kafka": {"bootstrap_servers": kafka.address}})
    assert "gbm-13" in heard(webhook, "EarlyDrop")[0]["annotations"]["suspects"]


def test_slow_deliveries_are_traced_to_their_city_and_a_rush_hour_raises_nothing(watch, tmp_path):
    daemon, webhook = watch(yaml.safe_load(DELIVERIES))
    sent = command("send", *write_samples(DELIVERIES, tmp_path), "--url", daemon.url, cwd=tmp_path)
    assert sent.returncode == 0, sent.stderr
    # Depending on the time of day, the first window to fire in all traffic is too thin to name a suspect itself.
    suspects = [alert["annotations"].get("suspects") for alert in heard(webhook, "MetricDrop")]
    assert any(each.startswith("city=Osaka") for each in filter(None, suspects))

    def first_suspects():
        drops = [alert for alert in daemon.report()["alerts"] if alert["name"] == "MetricDrop"]
        return {alert["suspects"][0]["value"] for alert in drops if alert["suspects"]}

    # A notification is sent at the commit, and the report is rebuilt after that.
    assert wait_for(first_suspects, "the drop in the report") == {"Osaka"}
    assert webhook.statuses == ["firing"]


def test_the_better_recommender_wins(watch, tmp_path):
    daemon, webhook = watch(yaml.safe_load(RECOMMENDER))
    sent = command("send", *write_samples(RECOMMENDER, tmp_path), "--url", daemon.url, cwd=tmp_path)
    assert sent.returncode == 0, sent.stderr
    [decided] = heard(webhook, "ExperimentDecided")
    assert decided["annotations"]["summary"].startswith("Experiment slates-test: two-tower wins.")
