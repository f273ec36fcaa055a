"""`kafka.options` are checked against the chosen client, and its secrets stay hidden."""

import json
import sys

import pytest

from monitor.config.load import load
from monitor.config.secrets import KNOWN_SECRETS
from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.core.times import WallClock
from monitor.ingest.kafka.connection import SourceCheckpoint
from monitor.ingest.kafka.reader import Reader
from monitor.runtime.daemon.service import Service


@pytest.fixture
def configure(tmp_path):
    def with_options(options, client="confluent", **more):
        kafka = {"bootstrap_servers": "127.0.0.1:1", "client": client, "options": options}
        (path := tmp_path / "monitor.yml").write_text(json.dumps({"kafka": kafka, "models": {"m": {}}} | more))
        return load(path)

    return with_options


@pytest.mark.parametrize(
    "name",
    [
        "enable.auto.commit",
        "auto.commit.enable",
        "auto.offset.reset",
        "topic.auto.offset.reset",
        "default.topic.config",
        "enable.partition.eof",
        "allow.auto.create.topics",
        "group.id",
        "bootstrap.servers",
        "metadata.broker.list",
    ],
)
def test_an_option_that_exactly_once_depends_on_is_refused(configure, name):
    with pytest.raises(UserError, match=f"kafka.options.{name}: the daemon sets this option itself"):
        configure({name: "true"})


@pytest.mark.parametrize(
    ("client", "options", "words"),
    [
        ("confluent", {"security_protocol": "SSL"}, "its names are like security.protocol"),
        ("kafka-python", {"security.protocol": "SSL"}, "are for `client: confluent`"),
        ("confluent", {"secure.protocol": "SSL"}, "No such configuration property"),
        ("confluent", {"security.protocol": "TLS"}, 'Invalid value "TLS"'),
        ("confluent", {"fetch.wait.max.ms": "-5"}, "outside allowed range"),
        ("confluent", {"isolation.level": ""}, "isolation.level"),
        ("confluent", {"error_cb": "print"}, "takes a Python object"),
        ("confluent", {"client.id": ["a"]}, "should be one text or number"),
        ("java", {"a": "b"}, "has 1 error:\n  kafka.client"),
    ],
)
def test_a_wrong_option_is_explained(configure, client, options, words):
    with pytest.raises(UserError, match=words):
        configure(options, client)


def test_right_options_are_kept_and_their_secrets_hidden(configure, capfd):
    names = ["sasl.password", "ssl.key.password", "sasl.oauthbearer.client.secret", "sasl.oauthbearer.config"]
    secrets = {name: f"hidden-{at}-value" for at, name in enumerate([*names, "ssl.key.pem"])}
    options = secrets | {"security.protocol": "PLAINTEXT", "fetch.wait.max.ms": "50", "sasl.username": "the-user"}
    settings = configure(options)
    assert settings.kafka.options == options
    assert KNOWN_SECRETS.hide(" ".join([*secrets.values(), "the-user"])) == "*** " * len(secrets) + "the-user"
    assert "hidden" not in repr(settings)
    assert capfd.readouterr().err == ""


def test_a_cluster_refuses_confluent(configure):
    with pytest.raises(UserError, match=r"cluster: cannot run with `kafka\.client: confluent`"):
        configure({}, state="postgresql://127.0.0.1/monitor", cluster={})


def test_without_the_extra_the_configuration_loads_and_reading_names_the_extra(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    monkeypatch.delitem(sys.modules, "monitor.ingest.kafka.confluent", raising=False)
    settings = configure({"security.protocol": "SSL"})
    with pytest.raises(UserError, match=r"pip install '\.\[confluent\]'"):
        Reader(settings.kafka, settings.topics, SourceCheckpoint(), WallClock(), lambda: None)


def test_without_the_extra_a_reload_to_that_client_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    monkeypatch.delitem(sys.modules, "monitor.ingest.kafka.confluent", raising=False)
    document = {"state": str(tmp_path), "models": {"m": {"task": "binary"}}}
    with Service(lambda: Settings.model_validate(document)) as service:
        document["kafka"] = {"bootstrap_servers": "127.0.0.1:1", "client": "confluent"}
        with pytest.raises(UserError, match="needs the extra `confluent`"):
            service.reload()
        assert service.settings.kafka is None
