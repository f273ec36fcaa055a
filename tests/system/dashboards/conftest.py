"""Runs the demo once for all dashboard tests, under a real Prometheus, and finds a scrape whose report is known.

The demo has no Kafka, no receiver and no bad event. A second daemon has all three, and the models of `awkward`.
"""

import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from tests.running import Daemon, Webhook, produce
from tests.services import programs
from tests.services.fixtures import require
from tests.services.prometheus import CONFIG, Prometheus
from tests.services.waiting import wait_for
from tests.system.dashboards import awkward
from tests.system.dashboards.viewer import Grafana, Viewer

STORY_SECONDS = 300


@pytest.fixture(scope="session")
def grafana(grafana_library):
    grafana = Grafana(grafana_library)
    with grafana.process:
        yield grafana


@pytest.fixture(scope="session")
def moment(kafka, grafana, tmp_path_factory):
    """Gives the demo's `.report` at the scrape time `.time`.

    The daemons have stopped, and only Prometheus still runs.
    """
    require(programs.prometheus)
    with ExitStack() as kept:
        with ExitStack() as daemons:
            webhook, topic = Webhook(), kafka.topic(2)
            webhook.status = 500
            daemons.callback(webhook.server.server_close)
            daemons.callback(webhook.server.shutdown)
            source = {"bootstrap_servers": kafka.address, "predictions": topic, "outcomes": kafka.topic()}
            settings = awkward.SETTINGS | {"kafka": source, "notify": [{"webhook": webhook.url}]}
            other = _started(daemons, Daemon(tmp_path_factory.mktemp("awkward"), settings, fork=True))
            demo = _started(daemons, Daemon(tmp_path_factory.mktemp("demo"), {}, ["demo"], fork=True))
            prometheus = _started(kept, _prometheus(tmp_path_factory.mktemp("prometheus"), demo, other))
            produce(kafka.address, topic, awkward.events())

            _wait_for_the_story(prometheus)
            reports = {}
            at, report = wait_for(lambda: _scraped(demo, prometheus, reports), "a scrape of a known report")
            # Until both have been scraped again, a sample from before that time may still be on its way.
            wait_for(lambda: prometheus.query(f"min(timestamp(up)) > {at}"), "the next scrapes")
            found = SimpleNamespace(time=at, report=report, prometheus=prometheus, other=other.report())
        yield found


@pytest.fixture(scope="session")
def view(grafana, moment):
    """Gives a function that opens a dashboard at the time of `moment`: `view("drift", model="fraud")`."""
    return partial(Viewer, grafana, moment.prometheus, moment.time)


@pytest.fixture(scope="session")
def view_unscraped(grafana, moment):
    """Gives a function like `view`, for a time at which the daemons are gone and their scrapes fail."""
    wait_for(lambda: moment.prometheus.query("max(up) == 0"), "the scrapes to fail")
    return partial(Viewer, grafana, moment.prometheus, time.time())


def _started(stack, server):
    stack.callback(server.process.kill)
    server.process.start()
    return server


def _prometheus(folder, *daemons):
    prometheus = Prometheus(folder, daemons[0].address)
    config = yaml.safe_load((folder / CONFIG.name).read_text())
    config["scrape_configs"][0]["static_configs"] = [{"targets": [daemon.address for daemon in daemons]}]
    (folder / CONFIG.name).write_text(yaml.safe_dump(config))
    return prometheus


def _wait_for_the_story(prometheus):
    events = [
        'alert_active{model="fraud", alert="FeatureBroken"}',
        'alert_active{model="fraud", alert="MetricDrop"}',
        'experiment_winner{experiment="picks-v2"}',
        "notification_failures_total > 0",
    ]
    everything = " and on () ".join(f"model_monitor_{event}" for event in events)
    wait_for(lambda: prometheus.query(everything), everything, STORY_SECONDS)


def _scraped(demo, prometheus, reports):
    """Returns the time of the last scrape and the report that it was made from, or False if that report was not seen.

    The number of events read identifies a report, since the demo's traffic never pauses.
    """
    report = demo.report()
    reports[report["events"]["read"]] = report
    events = f'model_monitor_events_total{{instance="{demo.address}"}}'
    both = f'sum({events}) or label_replace(max(timestamp({events})), "of", "time", "", "")'
    found = {each["metric"].get("of", "read"): float(each["value"][1]) for each in prometheus.query(both)}
    return found.get("read") in reports and (found["time"], reports[found["read"]])
