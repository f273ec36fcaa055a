"""A login or options with which the client could not connect are refused, by a test that connects nowhere."""

import json
import select
import socket

import pytest

from monitor.config.kafka_rules import require_connectable
from monitor.config.load import load
from monitor.config.secrets import KNOWN_SECRETS
from monitor.core.errors import UserError
from tests.running import command
from tests.services.identity import make_certificate

OAUTH = {"token_url": "https://idp.test/token", "client_id": "monitor", "client_secret": "hush-secret"}
MSK = {"region": "eu-west-1"}
SASL, TLS = {"security_protocol": "SASL_SSL"}, {"security_protocol": "SSL"}
C_SASL, C_TLS = {"security.protocol": "sasl_ssl"}, {"security.protocol": "SSL"}
OIDC = C_SASL | {"sasl.mechanism": "OAUTHBEARER", "sasl.oauthbearer.method": "oidc"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    make_certificate(folder / "cert.pem", folder / "key.pem", password="hush-key")
    (folder / "text").write_text("no certificate")
    return folder


@pytest.fixture
def configure(files, monkeypatch):
    """Loads a `kafka` section whose broker is a socket, and sees that nothing has connected to it."""
    monkeypatch.chdir(files)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"

        def with_keys(**keys):
            document = json.dumps({"kafka": {"bootstrap_servers": address} | keys, "models": ["m"]})
            (path := files / "monitor.yml").write_text(document.replace("LISTENER", address))
            require_connectable(kafka := load(path).kafka)
            return kafka

        yield with_keys
        assert select.select([listener], [], [], 0)[0] == []


def refusal(configure, **keys):
    with pytest.raises(UserError) as raised:
        configure(**keys)
    assert "hush" not in str(raised.value)
    return str(raised.value)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (SASL | {"sasl_mechanism": "OAUTHBEARER"}, "sasl_mechanism: OAUTHBEARER has no way to get a token"),
        ({"sasl_mechanism": "OAUTHBEARER"}, "add `kafka.oauth` or `kafka.msk_iam`"),
        ({"sasl_oauth_token_provider": "my.Provider"}, "takes a Python object"),
        (SASL, "sasl_mechanism: should be one of PLAIN, SCRAM-SHA-256"),
        (SASL | {"sasl_mechanism": "plain"}, "sasl_mechanism: should be one of"),
        (SASL | {"sasl_mechanism": "PLAIN", "sasl_plain_password": "hush"}, "sasl_plain_username: required"),
        (SASL | {"sasl_mechanism": "SCRAM-SHA-512", "sasl_plain_username": "u"}, "sasl_plain_password: required"),
        ({"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "AWS_MSK_IAM"}, "should be SASL_SSL"),
        ({"security_protocol": "TLS"}, "security_protocol: should be one of"),
        (TLS | {"ssl_cafile": "absent"}, "ssl_cafile: cannot read the file: No such file"),
        (TLS | {"ssl_cafile": "."}, "ssl_cafile: cannot read the file: Is a directory"),
        (TLS | {"ssl_cafile": "text"}, "ssl_cafile: holds no certificate"),
        (TLS | {"ssl_certfile": "cert.pem", "ssl_keyfile": "absent"}, "ssl_keyfile: cannot read"),
        (TLS | {"ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem"}, "that key's ssl_password"),
        (TLS | {"ssl_crlfile": "cert.pem"}, "ssl_crlfile: kafka-python cannot load it"),
        ({"sasl_plain_password": ["hush"]}, "sasl_plain_password: should be text"),
        ({"receive_buffer_bytes": "big"}, "should be a whole number"),
        ({"ssl_check_hostname": "maybe"}, "should be of the same kind as its default"),
        ({"isolation_level": "committed"}, "should be one of read_committed"),
        ({"api_version": "new"}, "should be a version of Kafka"),
        ({"request_timeout_ms": 600_000}, "request_timeout_ms (600000), connections_max_idle_ms (540000)"),
    ],
)
def test_what_kafka_python_would_refuse(configure, options, words):
    assert words in refusal(configure, options=options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (C_SASL | {"sasl.mechanisms": "OAUTHBEARER"}, "sasl.mechanisms: OAUTHBEARER has no way to get a token"),
        (OIDC, "sasl.oauthbearer.token.endpoint.url: required"),
        (C_SASL | {"sasl.mechanism": "PLAIN", "sasl.password": "hush"}, "sasl.username: required"),
        (C_SASL | {"sasl.mechanism": "SCRAM"}, "sasl.mechanism: should be one of"),
        (C_TLS | {"ssl.ca.location": "absent"}, "ssl.ca.location failed"),
        (C_TLS | {"ssl.key.location": "key.pem", "ssl.key.password": "hush-not"}, "ssl.key.location failed"),
        (C_TLS | {"ssl.key.location": "key.pem"}, "ssl.key.location failed"),
        (C_TLS | {"ssl.key.pem": "hush-not-a-key"}, "ssl.key.pem failed"),
        ({"reconnect.backoff.ms": 5000}, "`reconnect.backoff.max.ms` must be >="),
    ],
)
def test_what_confluent_would_refuse(configure, options, words):
    assert words in refusal(configure, client="confluent", options=options)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"oauth": OAUTH | {"token_url": "http://idp.test/token"}}, "token_url: should start with https://"),
        ({"oauth": OAUTH | {"token_url": "http://127.0.0.1.idp.test"}}, "token_url: should start with https://"),
        ({"oauth": OAUTH | {"token_url": "http://idp.test\\@127.0.0.1"}}, "with no user or password"),
        ({"oauth": OAUTH | {"token_url": "https://u:hush@idp.test"}}, "with no user or password"),
        ({"oauth": OAUTH | {"client_secret": "hush\nhush"}}, "client_secret: should be one line"),
        ({"oauth": OAUTH | {"client_secret": ["hush"]}}, "client_secret: should be"),
        ({"oauth": OAUTH | {"extensions": {"extension_logicalCluster": "a"}}}, "a name has only letters"),
        ({"oauth": OAUTH | {"extensions": {"logicalCluster": "a\x01b=c"}}}, "one line of ASCII"),
        ({"oauth": OAUTH | {"ca_file": "hush-absent"}}, "ca_file: cannot read"),
        ({"oauth": OAUTH | {"ca_file": "text"}}, "holds no certificate"),
        ({"schema_registry": {"url": "https://r.test", "ca_file": "absent"}}, "schema_registry.ca_file: cannot read"),
        ({"schema_registry": {"url": "https://r.test", "ca_file": "text"}}, "schema_registry.ca_file: holds no"),
        ({"oauth": OAUTH, "msk_iam": MSK}, "not both"),
        ({"oauth": OAUTH, "options": TLS}, "security_protocol: has no login"),
        ({"oauth": OAUTH, "options": {"ssl_cafile": "absent"}}, "ssl_cafile: cannot read"),
        ({"msk_iam": MSK, "options": {"sasl_mechanism": "PLAIN"}}, "`kafka.msk_iam` uses OAUTHBEARER"),
        ({"oauth": OAUTH, "client": "confluent", "options": OIDC}, "method: cannot be used with `kafka.oauth`"),
        ({"msk_iam": {"region": "Ireland"}}, "should be an AWS region"),
        ({"schema_registry": {"url": "https://r.test", "oauth": True}}, "there is no `kafka.oauth`"),
        ({"oauth": OAUTH, "schema_registry": {"url": "http://r.test", "oauth": True}}, "in the clear"),
        ({"oauth": OAUTH, "schema_registry": {"url": "https://u:hush@r.test", "oauth": True}}, "not both"),
        ({"schema_registry": {"url": "https://r.test", "logical_cluster": "lsrc-1"}}, "needs `oauth: true`"),
    ],
)
def test_a_wrong_login_is_explained(configure, keys, words):
    assert words in refusal(configure, **keys)


def test_right_settings_load_in_silence(configure, capfd):
    oauth = OAUTH | {"token_url": "http://LISTENER/token", "client_secret": "hush-another\n"}
    files = {"ssl_cafile": "cert.pem", "ssl_certfile": "cert.pem", "ssl_keyfile": "key.pem", "ssl_password": "hush-key"}
    kafka = configure(oauth=oauth, options=files | SASL | {"sasl_mechanism": "OAUTHBEARER"})
    assert "hush" not in repr(kafka)
    assert KNOWN_SECRETS.hide("with hush-another") == "with ***"
    typed = configure(options={"send_buffer_bytes": "9", "api_version": "3.9", "isolation_level": "READ_COMMITTED"})
    assert [*typed.options.values()] == [9, (3, 9), "READ_COMMITTED"]
    # One file may serve several environments, in some of which the protocol ignores the rest.
    configure(options={"security_protocol": "PLAINTEXT", "sasl_mechanism": "PLAIN", "ssl_cafile": "absent"})
    configure(schema_registry={"url": "http://LISTENER", "ca_file": "absent"})
    configure(schema_registry={"url": "https://LISTENER", "ca_file": "cert.pem"})

    files = {"ssl.ca.location": "cert.pem", "ssl.key.location": "key.pem", "ssl.key.password": "hush-key"}
    configure(client="confluent", msk_iam=MSK, options=files | {"ssl.certificate.location": "cert.pem"})
    own = {"token.endpoint.url": "http://LISTENER/token", "client.id": "monitor", "client.secret": "hush-oidc"}
    configure(client="confluent", options=OIDC | {f"sasl.oauthbearer.{name}": value for name, value in own.items()})
    assert capfd.readouterr().err == ""


def test_only_the_commands_that_use_kafka_need_its_files_and_its_password(tmp_path):
    options = SASL | {"sasl_mechanism": "PLAIN", "sasl_plain_username": "u", "sasl_plain_password": ""}
    kafka = {"bootstrap_servers": "127.0.0.1:1", "options": options | {"ssl_cafile": str(tmp_path / "absent")}}
    settings = {"kafka": kafka, "listen": "127.0.0.1:0", "models": {"m": {"task": "binary"}}}
    (config := tmp_path / "monitor.yml").write_text(json.dumps(settings))
    (events := tmp_path / "events.jsonl").write_text('{"id": 1, "ts": "2026-01-01T00:00:00Z", "score": 0.5}')
    assert command("replay", config, events).returncode == 0
    for name in ("check", "run"):
        done = command(name, config)
        assert done.returncode == 2
        assert "kafka.options.ssl_cafile: cannot read the file" in done.stderr
        assert "kafka.options.sasl_plain_password: required" in done.stderr
