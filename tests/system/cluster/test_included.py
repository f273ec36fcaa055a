"""The workers of a cluster agree on what replaces a wrong included file."""

import json

from monitor.config.load import read_configuration
from monitor.runtime.cluster.config import ClusterConfig
from monitor.runtime.cluster.worker import Worker
from tests.services.waiting import wait_for


def test_a_worker_that_never_saw_the_good_file_runs_its_last_good_settings(tmp_path, kafka, postgres):
    topics = {"predictions": kafka.topic(), "outcomes": kafka.topic(), "group": kafka.topic()}
    settings = {"kafka": {"bootstrap_servers": kafka.address} | topics, "include": "team-*.yml"}
    settings |= {"state": postgres.database(), "cluster": {"shards": 1, "session_timeout": "6s"}}
    (config := tmp_path / "monitor.yml").write_text(json.dumps(settings))
    (risk := tmp_path / "team-a.yml").write_text("models: {z: {task: binary, tags: {team: risk}}, y: }")
    (tmp_path / "team-b.yml").write_text("models: {x: {task: binary}}")
    with Worker(lambda: read_configuration(config)) as first:
        wait_for(lambda: first.election.service, "an evaluator")
        fingerprint = ClusterConfig.from_settings(first.settings).fingerprint
        risk.write_text("models: {z: {task: binary, bucket: 5m, tags: {team: risk}}}")
        with Worker(lambda: read_configuration(config)) as second:
            assert ClusterConfig.from_settings(second.settings).fingerprint == fingerprint
            assert "cannot be continued" in second.settings.files.wrong[0].error
        first.reload()
        alerts = wait_for(lambda: (service := first.election.service) and service.snapshot.alerts, "the alert")
        assert [alert.tags for alert in alerts.values() if alert.file] == [{"team": "risk"}, {}]
