"""How tokens are fetched, kept and renewed, and what each failure says."""

import itertools
import json
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor.config.kafka import KafkaSettings
from monitor.core.errors import UserError
from monitor.core.times import DAY, MINUTE, SECOND, monotonic_us
from monitor.ingest.kafka.connection import client_class
from monitor.ingest.kafka.login import login_for
from monitor.ingest.kafka.registry import RegistryDown, registry_for
from monitor.ingest.kafka.tokens import LoginError, fetch_oauth_token, sign_msk_token
from tests.services.identity import (
    TokenServer,
    jwt,
    make_certificate,
    use_made_up_aws_credentials,
    verify_msk_token,
)
from tests.services.waiting import wait_for
from tests.unit.ingest.registry import StandIn, framed


def kafka(**keys):
    return KafkaSettings(bootstrap_servers="127.0.0.1:1", **keys)


def fetch(server, **more):
    return fetch_oauth_token(kafka(oauth=server.login(**more)).oauth)


def reply(status, **body):
    return status, json.dumps(body).encode()


@pytest.fixture
def server():
    with TokenServer() as server:
        yield server


@pytest.fixture
def skip(monkeypatch):
    """A function that moves the login's clock by some seconds. The clock stands still otherwise."""
    times = [monotonic_us()]
    for module in ("login", "tokens"):
        monkeypatch.setattr(f"monitor.ingest.kafka.{module}.monotonic_us", lambda: sum(times))
    monkeypatch.setattr("monitor.ingest.kafka.login.MAX_WAIT_FOR_RENEWAL", MINUTE)
    return lambda seconds: times.append(seconds * SECOND)


def test_the_request_has_the_scopes_and_the_audience(server):
    token = fetch(server, scope=["read", "write"], audience="brokers")
    assert server.requests == [{"grant_type": "client_credentials", "scope": "read write", "audience": "brokers"}]
    assert [token.text] == server.issued
    assert token.text not in repr(token)


def test_a_provider_that_takes_the_secret_only_in_the_form_gets_it_there(server):
    server.takes_header = False
    assert [fetch(server, scope=[]).text] == server.issued
    assert [sorted(form) for form in server.requests] == [["grant_type"], ["client_id", "client_secret", "grant_type"]]


@pytest.mark.parametrize(("lifetime", "reused_for"), [(100, 50), (3600, 300)])
def test_all_threads_share_a_token_until_it_is_renewed(server, skip, lifetime, reused_for):
    server.lifetime = lifetime

    def tokens():
        with ThreadPoolExecutor(8) as threads:
            return {*threads.map(lambda _: login_for(kafka(oauth=server.login())).token().text, range(8))}

    login_for(kafka(oauth=server.login()))
    first = tokens()
    skip(reused_for - 1)
    assert tokens() == first == {*server.issued}
    skip(1)
    assert tokens() == {server.issued[1]} != first
    assert len(server.requests) == 2


def test_the_old_token_serves_through_an_outage_until_it_expires(server, skip, caplog):
    server.lifetime = 100
    login = login_for(kafka(oauth=server.login()))
    old, server.reply = login.token(), reply(503)
    for _ in range(99):
        skip(1)
        assert login.token() == old
    # The attempts came at 50, 51, 53, 57, 65, 80 and 95 seconds.
    assert len(server.requests) == 1 + 7
    assert caplog.text.count("Cannot renew Kafka's token, which has 50 s left") == len(caplog.records) == 1
    skip(1)
    with pytest.raises(LoginError, match=f"^the token server 127.0.0.1:{server.server_port} answered 503$"):
        login.token()
    server.reply = None
    skip(10)
    assert (login.token().text, login.problem) == (server.issued[1], None)


def test_a_server_that_hangs_holds_no_caller(server, skip, monkeypatch):
    login, release = login_for(kafka(oauth=server.login())), threading.Event()
    old = login.token()
    for name in ("MAX_WAIT", "MAX_WAIT_FOR_RENEWAL"):
        monkeypatch.setattr(f"monitor.ingest.kafka.login.{name}", SECOND // 20)
    server.reply = 200, (b"" for _ in iter(release.wait, True))
    skip(600)
    assert login.token() == old
    wait_for(lambda: len(server.requests) == 2, "the request")
    server.reply = 200, (b"" for _ in iter(release.wait, True))
    skip(3000)
    with pytest.raises(LoginError, match="gave no answer within"):
        login.token()
    release.set()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (None, r"401 \(invalid_client\): check `client_id` and `client_secret`"),
        (reply(400, error="invalid_scope", error_description="hush"), r"\(invalid_scope\): check `scope`"),
        (reply(403, error="hush"), "answered 403$"),
        ((502, b"<html>hush"), "answered 502$"),
        (reply(200, id_token="hush"), "no usable access_token"),
        (reply(200, access_token="hush\x01logicalCluster=other"), "no usable access_token"),
        (reply(200, access_token="hush", expires_in=0), "a token that has expired"),
        ((200, itertools.repeat(b"hush" * 1000)), "answered over 256 KiB"),
        ((200, b"hush", ("Content-Encoding", "gzip")), "gave no answer"),
    ],
)
def test_a_failure_is_explained_without_a_secret(server, answer, words):
    server.reply, server.secret = answer, "another"
    with pytest.raises(LoginError, match=words) as raised:
        login_for(kafka(oauth=server.login())).token()
    assert "hush" not in str(raised.value)


def test_a_server_that_is_down_or_slow_is_named(server, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(LoginError, match=rf"{address} gave no answer \(ConnectionError\)"):
            fetch(server, token_url=f"http://{address}")
        not_listening.listen()
        monkeypatch.setattr("monitor.ingest.kafka.tokens.TIMEOUT_SECONDS", 0.05)
        with pytest.raises(LoginError, match=r"gave no answer \(ReadTimeout\)"):
            fetch(server, token_url=f"http://{address}")


def test_the_secret_follows_no_redirect_and_takes_no_proxy_to_loopback(server, monkeypatch):
    with TokenServer() as other:
        monkeypatch.setenv("http_proxy", other.url)
        monkeypatch.setenv("no_proxy", "")
        server.reply = 307, b"", ("Location", other.url)
        with pytest.raises(LoginError, match="307, and no redirect is followed"):
            fetch(server)
        server.reply = 307, itertools.repeat(b" " * 4000), ("Location", other.url)
        with pytest.raises(LoginError, match="answered over 256 KiB"):
            fetch(server)
    assert other.requests == []


def test_the_servers_certificate_is_verified(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    tls = make_certificate(tmp_path / "ca.pem", tmp_path / "key.pem")
    with TokenServer(tls) as server:
        with pytest.raises(LoginError, match=r"a private CA goes in `kafka\.oauth\.ca_file`"):
            fetch(server)
        assert server.requests == []
        assert [fetch(server, ca_file=tls[0]).text] == server.issued


def test_the_lifetime_comes_from_the_reply_or_else_from_the_token(server):
    def lifetime(token, **more):
        server.reply = reply(200, access_token=token, **more)
        return fetch(server).lifetime

    in_an_hour = jwt({"exp": time.time() + 3600})
    assert lifetime(in_an_hour, expires_in="90") == 90 * SECOND
    assert 59 * MINUTE < lifetime(in_an_hour) <= 60 * MINUTE
    assert lifetime("opaque") == 5 * MINUTE
    assert lifetime("opaque", expires_in=1e15) == DAY


def test_any_reply_gives_a_token_or_a_login_error(server):
    choose, outcomes = random.Random(0).choice, set()
    odd = [None, True, -1, 1e308, 10**400, "", "nan", "inf", "a.b.c", "é", "..", [], {}, [[1]], "invalid_client"]
    for _ in range(150):
        token = choose([choose(odd), jwt({"exp": choose(odd)}), jwt(choose(odd))])
        status, body = reply(choose([200, 200, 400]), access_token=token, expires_in=choose(odd), error=choose(odd))
        server.reply = status, choose([body, body, body[: choose(range(len(body)))], b"[" * 5000])
        try:
            outcomes.add(fetch(server).lifetime <= DAY)
        except LoginError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_the_registry_gets_the_token_and_reading_waits_while_there_is_none(server, skip, monkeypatch):
    headers = []
    with StandIn({"/schemas/ids/1": {"schema": '"string"'}}) as stand_in:
        monkeypatch.setattr(stand_in.RequestHandlerClass, "log_message", lambda self, *_: headers.append(self.headers))
        oauth = server.login(extensions={"logicalCluster": "lkc-1", "identityPoolId": "pool-1"})
        with_token = {"url": stand_in.url, "oauth": True, "logical_cluster": "lsrc-1"}
        registry, server.reply = registry_for(kafka(oauth=oauth, schema_registry=with_token)), reply(503)
        with pytest.raises(RegistryDown, match=r"token server .* answered 503"):
            registry.read(framed(1, b"\x04t1"))
        server.reply = None
        skip(1)
        assert registry.read(framed(1, b"\x04t1")) == "t1"
        assert registry_for(kafka(oauth=oauth, schema_registry=stand_in.url)).read(framed(1, b"\x04t1")) == "t1"
    names = ("Authorization", "target-sr-cluster", "Confluent-Identity-Pool-Id")
    sent = [[each[name] for name in names] for each in headers]
    assert sent == [[f"Bearer {server.issued[0]}", "lsrc-1", "pool-1"], [None] * 3]


def test_no_proxy_sees_the_token_for_a_registry_on_loopback(server, monkeypatch):
    with StandIn({"/schemas/ids/1": {"schema": '"string"'}}) as stand_in, StandIn({}) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        registry = registry_for(kafka(oauth=server.login(), schema_registry={"url": stand_in.url, "oauth": True}))
        assert (registry.read(framed(1, b"\x04t1")), proxy.asked) == ("t1", [])


def test_an_msk_token_has_a_right_signature_for_the_configured_region(monkeypatch, tmp_path):
    use_made_up_aws_credentials(monkeypatch, tmp_path)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "made/up+session=")
    token = sign_msk_token(kafka(msk_iam={"region": "ap-south-1"}).msk_iam)
    assert verify_msk_token(token.text, "ap-south-1")["X-Amz-Security-Token"] == "made/up+session="
    assert 14 * MINUTE < token.remaining <= 15 * MINUTE


def test_aws_credentials_that_cannot_be_had_are_explained(monkeypatch, tmp_path):
    use_made_up_aws_credentials(monkeypatch, tmp_path)
    settings = kafka(msk_iam={"region": "eu-west-1"}).msk_iam
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(LoginError, match=r"cannot get AWS credentials \(ProfileNotFound\)"):
        sign_msk_token(settings)
    # A real search that finds nothing would go on to the sources that are on the network.
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: None)
    with pytest.raises(LoginError, match="found no AWS credentials"):
        sign_msk_token(settings)


def test_without_the_extra_the_settings_load_and_reading_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer", None)
    settings = kafka(msk_iam={"region": "eu-west-1"})
    with pytest.raises(UserError, match=r"pip install '\.\[msk\]'"):
        client_class(settings)
