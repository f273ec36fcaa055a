"""Tests a single daemon whose state is in PostgreSQL."""

import secrets
import subprocess
import sys
from urllib.parse import quote

import psycopg
import pytest
import yaml
from psycopg.sql import SQL
from sqlalchemy import make_url

from tests.running import command, produce
from tests.services import programs
from tests.services.waiting import free_port, wait_for

MODELS = {"models": {"m": {"task": "binary"}}}
HALVES = "hunter-first", "hunter-second"
AWKWARD = "@%/:?".join(HALVES)


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def labelled(numbers):
    return [{"id": number, "score": 0.9, "label": 1} for number in numbers]


def total(daemon):
    return daemon.report()["models"]["m"]["versions"]["default"]["total"]


def dump(url):
    return subprocess.check_output([programs.postgres().with_name("pg_dump"), "--format=custom", url])


def written(folder, state):
    config = folder / "monitor.yml"
    config.write_text(yaml.safe_dump(MODELS | {"state": state, "listen": f"127.0.0.1:{free_port()}"}))
    return config


def refusal(done):
    assert done.returncode == 2, done.stderr
    assert not [word for word in ("Traceback", "CREATE TABLE", *HALVES) if word in done.stdout + done.stderr]
    return " ".join(done.stderr.split())


def new_user(url, may_create):
    """Returns the new role's name, and its URL for the same database."""
    name, parts = f"user_{secrets.token_hex(4)}", make_url(url)
    execute(url, SQL(f"CREATE USER {name} PASSWORD {{}}").format(AWKWARD))
    execute(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    if may_create:
        execute(url, f"GRANT CREATE ON SCHEMA public TO {name}")
    return name, f"postgresql://{name}:{quote(AWKWARD, safe='')}@{parts.host}:{parts.port}/{parts.database}"


def test_events_survive_a_kill_and_a_dump_and_a_second_daemon_is_refused(postgres, start_daemon, tmp_path):
    url, copy = postgres.database(), postgres.database()
    daemon = start_daemon(MODELS | {"state": url})
    daemon.predict([{"id": number, "score": 0.9} for number in range(50)])
    assert "Another daemon is using postgresql://127.0.0.1:" in refusal(command("run", written(tmp_path, url)))
    restore = [programs.postgres().with_name("pg_restore"), "--exit-on-error", "--dbname", copy]
    subprocess.run(restore, input=dump(url), check=True)
    daemon.process.kill()
    daemon.process.start()

    for each in (daemon, start_daemon(MODELS | {"state": copy})):
        each.post("/v1/outcomes", [{"id": number, "label": 1} for number in range(30)]).raise_for_status()
        each.wait_until_read(80)
        assert (total(each)["predictions"], total(each)["labelled"]) == (50, 30)


def test_a_restart_of_the_database_loses_and_doubles_nothing(own_postgres, kafka, start_daemon):
    topics = {"predictions": kafka.topic(2), "outcomes": kafka.topic()}
    source = {"bootstrap_servers": kafka.address} | topics
    daemon = start_daemon(MODELS | {"state": own_postgres.database(), "kafka": source})
    produce(kafka.address, topics["predictions"], labelled(range(100)))
    daemon.wait_until_read(100)

    own_postgres.stop()
    produce(kafka.address, topics["predictions"], labelled(range(100, 200)))
    assert daemon.post("/v1/predictions", labelled([200])).status_code == 503
    assert "Cannot update the state in postgresql://127.0.0.1:" in daemon.get("/-/ready").text
    own_postgres.process.start()
    wait_for(lambda: daemon.get("/-/ready").ok, "the daemon to go on")
    daemon.predict(labelled([200]))
    events = daemon.wait_until_read(201)["events"]
    assert (events["read"], events["accepted"], total(daemon)["labelled"]) == (201, 201, 201)

    own_postgres.stop()
    daemon.process.stop()
    assert daemon.process.exit_status == 0
    assert "Traceback" not in daemon.log


def test_it_outlasts_a_server_that_ends_idle_sessions(postgres, start_daemon):
    url = postgres.database()
    for limit in ("idle_in_transaction_session_timeout", "idle_session_timeout"):
        execute(url, f"ALTER DATABASE {make_url(url).database} SET {limit} = '2s'")
    daemon = start_daemon(MODELS | {"state": url})
    daemon.predict(labelled([1]))
    resting = "datname = current_database() AND state = 'idle' AND state_change < now() - interval '3s'"
    wait_for(lambda: execute(url, f"SELECT 1 FROM pg_stat_activity WHERE {resting}"), "a long rest", 30)
    daemon.predict(labelled([2]))
    assert daemon.series("failed_commits_total") == [0]


@pytest.mark.parametrize("options", ["", "ENCODING SQL_ASCII TEMPLATE template0"])
def test_odd_text_is_stored(postgres, start_daemon, options):
    odd = "a\0b\1'\\%s:x é😀"
    models = {odd: {"task": "binary", "segments": ["shop"]}}
    experiments = {odd: {"model": odd, "control": odd, "metrics": ["accuracy"]}}
    daemon = start_daemon({"state": postgres.database(options), "models": models, "experiments": experiments})
    event = {"id": odd, "version": odd, "score": 0.9, "shop": odd}
    daemon.predict([event, event | {"score": odd}])
    daemon.post("/v1/silences", {"model": odd, "for": "1h", "comment": odd}).raise_for_status()
    before = [daemon.get(route).json() for route in ("/v1/silences", "/v1/rejects")]
    daemon.process.kill()
    daemon.process.start()

    assert [daemon.get(route).json() for route in ("/v1/silences", "/v1/rejects")] == before
    daemon.post("/v1/outcomes", {"id": odd, "label": 1}).raise_for_status()
    report = daemon.wait_until_read(3)
    assert report["events"]["rejected"] == 1
    assert report["models"][odd]["versions"][odd]["segments"]["shop"][odd]["total"]["labelled"] == 1


def test_a_password_that_goes_wrong_later_is_shown_nowhere(postgres, start_daemon):
    name, url = new_user(owner := postgres.database(), may_create=True)
    daemon = start_daemon(MODELS | {"state": url})
    daemon.predict(labelled([1]))
    said = [command("check", daemon.config).stdout]
    assert "keeps its state in postgresql://127.0.0.1:" in " ".join(said[0].split())
    for state, words in ((f"{url}2", "requires a restart"), (f"postgresql://{name}:{AWKWARD}@127.0.0.1/x", "%40")):
        daemon.configure(MODELS | {"state": state})
        said.append(daemon.post("/-/reload").text)
        assert words in said[-1]

    execute(owner, f"ALTER USER {name} PASSWORD 'another'")
    execute(owner, f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{name}'")
    said.append(daemon.post("/v1/predictions", labelled([2])).text)
    wait_for(lambda: "password authentication failed" in daemon.get("/-/ready").text, "the cause")
    said += [daemon.get("/-/ready").text, daemon.get("/v1/report").text, daemon.log]
    assert not [word for word in ("Traceback", *HALVES) if word in "".join(said)]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda url: url.replace("%40", "%41"), "password authentication failed for user"),
        (lambda url: f"{url}_absent", '_absent" does not exist'),
        (lambda url: url, "permission denied for schema public"),
        (lambda url: f"{url}?options=-csearch_path%3Dabsent", "no schema has been selected to create in"),
        (lambda url: f"{url}?sslmod=require", 'invalid connection option "sslmod"'),
    ],
)
def test_a_database_that_cannot_be_used_is_explained(postgres, tmp_path, change, words):
    _, url = new_user(postgres.database(), may_create=False)
    said = refusal(command("run", written(tmp_path, change(url))))
    assert "Cannot open the state in postgresql://127.0.0.1:" in said
    assert words in said


@pytest.mark.parametrize("name", ["run", "check"])
def test_without_the_driver_it_names_the_extra(tmp_path, name):
    without = "import runpy, sys; sys.modules['psycopg'] = None; runpy.run_module('monitor', run_name='__main__')"
    config = written(tmp_path, f"postgresql://me:{HALVES[0]}@127.0.0.1:{free_port()}/x")
    done = subprocess.run([sys.executable, "-c", without, name, config], capture_output=True, text=True, timeout=60)
    assert "needs the extra `postgres`: pip install '.[postgres]'" in refusal(done)
