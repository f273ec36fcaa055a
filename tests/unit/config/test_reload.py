"""Changes each setting on a daemon that has events, and expects the effect that docs/configuration.md states."""

import json
import re
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from monitor.config.load import load
from monitor.core.errors import UserError
from monitor.core.times import MINUTE, now
from monitor.report.build import build_report
from monitor.runtime.cluster.worker import Worker
from monitor.runtime.daemon.service import Service
from tests.driver import alike, records, values
from tests.running import produce
from tests.services.identity import make_certificate
from tests.services.waiting import free_port, wait_for
from tests.settings import EVERY_SETTING, changed

MANUAL = Path(__file__).parents[3] / "docs" / "configuration.md"
NOBODY = f"127.0.0.1:{free_port()}"
MODEL = {
    "task": "binary",
    "features": {"amount": "numeric"},
    "segments": {"country": {}},
    "values": {"tip": {}},
    "metrics": {"own": {"mean": "label = 1"}},
    "alerts": [{"metric": "recall", "below": 0.1}],
}
BEFORE = {
    "models": {
        **{"m": MODEL, "twin": {"task": "binary", "values": ["tip"]}, "r": {"task": "ranking", "k": [2]}},
        "f": {"task": "regression"},
    },
    "experiments": {"e": {"model": "m", "control": "v1", "metrics": ["accuracy", "tip"]}},
    "notify": [{"webhook": f"http://{NOBODY}"}],
    "grafana": {"url": f"http://{NOBODY}"},
}
SOURCE = {"format": "cloudevents", "where": {"kept": "yes"}, "fields": {"id": "key"}, "each": "rows", "columns": "a"}
TIME = {"format": "us", "zone": "Asia/Tokyo"}
OF_A_MODEL = {
    **{"task": "multiclass", "scores": "unbounded", "classes": ["no", "yes"], "bucket": "5m", "threshold": 0.7},
    **{"labels.absent": "negative", "values.*.combine": "sum", "values.*.absent": "zero", "values.*.better": "lower"},
    **{"beta": 2, "costs.false_positive": 3, "costs.false_negative": 3, "main_metric": "f1", "k": [1, 3]},
    **{"features": {"amount": "categorical", "age": "numeric"}, "segments.*.max": 1, "fields": {"id": "key"}},
    **{f"{kind}.{key}": value for kind in ("predictions", "outcomes") for key, value in SOURCE.items()},
    **{f"{at}time.{key}": value for at in ("", "predictions.", "outcomes.") for key, value in TIME.items()},
    **{"outcomes.label": {"fraud": "1"}, "reference": "held.csv", "baseline": "1h", "retention": "1d"},
    **{"weight": "w", "labels.possible_where": {"kept": "yes"}, "labels.join_on": "unit"},
    "labels.applies_to": "latest",
    "quantiles": [0.1, 0.9],
    "fairness": {"country": "BR"},
    **{"metrics.*.mean": "label = 0", "metrics.*.where": "amount > 1", "metrics.*.weight": "amount"},
    "metrics.*.better": "lower",
    **{"operating_points.fpr": [0.5], "operating_points.top": [0.5]},
    **{"labels.wait": "1h", "labels.grace": "0", "labels.mature_after": "1m", "check_every": "5m"},
    **{"windows": ["10m", "2d"], "expect_every": "1d", "max_series": 100, "checks.sensitivity": "high"},
    **{"checks.metrics": "f1", "checks.features": "amount", "checks.disable": "LabelDrift"},
    **{"checks.resolve_after": "1m", "alerts.*.metric": "f1", "alerts.*.below": 0.2, "alerts.*.above": 0.99},
    **{"alerts.*.window": "2h", "alerts.*.segment": "country", "alerts.*.basis": "provisional"},
    **{"alerts.*.min_n": 50, "alerts.*.for": "1h", "alerts.*.severity": "warning"},
}
OF_AN_EXPERIMENT = {
    **{"model": "twin", "control": "v2", "metrics": ["recall"], "split": {"v1": 1, "v2": 1}, "arms": ["v2"]},
    **{"paired": True, "alpha": 0.01, "min_effect": 0.1, "min_duration": "7d", "cap": {"tip": 9}},
    **{"start": "2020-01-01", "end": "2999-01-01", "covariates": {"tip": "earlier_tip"}},
}
CHANGES = {
    **{"listen": NOBODY, "state": "elsewhere", "token": "sesame", "token_guards": "everything"},
    **{"url": "https://monitor.test", "kserve_listen": "127.0.0.1:2"},
    **{"include": "more.yml", "defaults": {"max_series": 500}, "models.*.tags": {"team": "risk"}},
    **{"rows_disk": "1GB", "models.*.rows.per_day": 2, "models.*.rows.keep": "1d"},
    **{f"models.*.{key}": value for key, value in OF_A_MODEL.items()},
    **{f"experiments.*.{key}": value for key, value in OF_AN_EXPERIMENT.items()},
    **{"notify.*.name": "team", "notify.*.match": {"model": "m"}, "notify.*.webhook": f"http://{NOBODY}/other"},
    **{"notify.*.alertmanager": f"http://{NOBODY}", "notify.*.apprise": f"json://{NOBODY}"},
    **{"grafana.url": f"http://{NOBODY}/other", "grafana.token": "sesame", "grafana.ca_file": "ca.pem"},
}
OF_A_CLUSTER = {"shards": 4, "topic": "another", "advertise": NOBODY, "session_timeout": "1m"}
ALONG_WITH = {
    "token_guards": {"token": "sesame"},
    **{f"models.*.{kind}.columns": {f"models.*.{kind}.each": "rows"} for kind in ("predictions", "outcomes")},
    "models.*.task": {"models.*.classes": ["0", "1"]},
    "models.*.labels.join_on": {"models.*.labels.wait": "7d"},
    "models.*.labels.applies_to": {"models.*.labels.join_on": "unit", "models.*.labels.wait": "7d"},
    "models.*.costs.false_positive": {"models.*.costs.false_negative": 1},
    "models.*.costs.false_negative": {"models.*.costs.false_positive": 1},
    "notify.*.alertmanager": {"notify.*.webhook": None},
    "notify.*.apprise": {"notify.*.webhook": None},
}
OF_KAFKA = {
    "kafka.bootstrap_servers": lambda broker, _: [broker.address, broker.address],
    "kafka.group": lambda *_: "another",
    "kafka.start": lambda *_: "latest",
    "kafka.client": lambda *_: "confluent",
    "kafka.options": lambda *_: {"client_id": "another"},
    "kafka.schema_registry.url": lambda *_: f"http://{NOBODY}/other",
    "kafka.schema_registry.ca_file": lambda *_: "ca.pem",
    "kafka.predictions": lambda broker, topics: [topics["predictions"], broker.topic()],
    "kafka.outcomes": lambda broker, topics: [topics["outcomes"], broker.topic()],
    "models.*.predictions.topics": lambda _, topics: topics["predictions"],
    "models.*.outcomes.topics": lambda _, topics: topics["outcomes"],
}
OF_A_LOGIN = {
    **{"kafka.oauth.token_url": f"http://{NOBODY}/other", "kafka.oauth.client_id": "another"},
    **{"kafka.oauth.client_secret": "another", "kafka.oauth.scope": "another", "kafka.oauth.audience": "another"},
    **{"kafka.oauth.extensions": {"another": "one"}, "kafka.oauth.ca_file": "ca.pem"},
    **{"kafka.schema_registry.oauth": True, "kafka.schema_registry.logical_cluster": "lsrc-1"},
    "kafka.msk_iam.region": "eu-west-2",
}
REMEDIES = {"Restart": "requires a restart", "Refused": "another model name or `state` folder"}


def documented(setting):
    """Return the effect of changing a setting, as the manual's table names it in bold.

    A row names a setting, or the section that holds it. The longest matching name applies.
    """
    rows = re.findall(r"^\| (`.*?) \| \*\*(.*?)\.\*\*", MANUAL.read_text(), re.MULTILINE)
    effects = {name.replace("NAME", "*"): effect for names, effect in rows for name in re.findall("`(.*?)`", names)}
    own = setting.removeprefix("models.*.")
    return effects[max((name for name in effects if fnmatchcase(f"{own}.", f"{name}.*")), key=len)]


class Running:
    def __init__(self, config, service):
        self.config, self.service = config, service

    def reload(self, settings):
        self.config.write_text(json.dumps(settings))
        self.service.reload()

    def post(self, kind, *events):
        """Post events, each written so that it means the same under any of the changed settings."""
        own = ({"model": "m", "key": each["id"], "kept": "yes"} | each for each in events)
        sent = records(kind, [event | {"specversion": "1.0", "data": event, "rows": [event]} for event in own], None)
        assert not self.service.writer.submit(lambda state: state.post(sent)).result()[1]

    def report(self):
        return self.service.writer.submit(lambda state: build_report(state.engine)).result()


@contextmanager
def running(folder, settings):
    folder.mkdir(exist_ok=True)
    (folder / "held.csv").write_text("score,label\n0.9,1\n0.1,0\n")
    (folder / "more.yml").write_text("models: {more: {task: binary}}")
    (config := folder / "monitor.yml").write_text(json.dumps(settings))
    with Service(lambda: load(config)) as service:
        yield Running(config, service)
        assert service.writer.health.failed_commits == 0


def prediction(number, score, began):
    return {"id": number, "score": score, "ts": began, "version": "v1", "country": "BR", "amount": number}


def first_events(daemon, began):
    daemon.post("prediction", *(prediction(number, 0.6, began) for number in (1, 2, 3)))
    daemon.post("outcome", *({"id": number, "label": 1, "tip": 4, "ts": began} for number in (1, 2, 4)))
    daemon.post("prediction", {"id": 1, "model": "r", "items": ["a", "b", "c"], "relevance": ["a"], "ts": began})


def later_events(daemon, began):
    """Post a correction, a first outcome, the prediction for a waiting outcome, and a duplicate of each kind."""
    later = began + MINUTE
    daemon.post("outcome", {"id": 1, "label": 0, "tip": 1, "ts": later}, {"id": 3, "label": 1, "ts": later})
    daemon.post("outcome", {"id": 2, "label": 1, "tip": 4, "ts": began})
    daemon.post("prediction", prediction(4, 0.1, began), prediction(1, 0.6, began))
    daemon.post("outcome", {"id": 1, "model": "r", "relevance": ["b"], "ts": later})
    daemon.post("prediction", {"id": 2, "model": "r", "items": ["a", "b", "c"], "relevance": ["c"], "ts": began})


def totals(report):
    version = report["models"]["m"]["versions"]["v1"]
    return version["total"], version["segments"]["country"]["BR"]["total"], list(version["provisional"])


def test_every_setting_is_tried_and_documented():
    assert sorted([*CHANGES, *OF_KAFKA, *OF_A_LOGIN, *(f"cluster.{key}" for key in OF_A_CLUSTER)]) == sorted(
        EVERY_SETTING
    )
    assert {*map(documented, EVERY_SETTING)} == {*REMEDIES, "At once", "From then on", "Starts again"}


@pytest.mark.parametrize("setting", CHANGES)
def test_a_change_carries_on_or_is_refused_with_the_remedy(tmp_path, monkeypatch, setting):
    # The daemon then takes a snapshot at each reload, instead of after each request too.
    monkeypatch.setattr("monitor.runtime.daemon.snapshot.BURST_SECONDS", 0)
    path = {"models.*.k": "models.r.k", "models.*.quantiles": "models.f.quantiles"}.get(setting, setting)
    after, effect = changed(BEFORE, {path: CHANGES[setting]} | ALONG_WITH.get(setting, {})), documented(setting)
    began = now() - 2 * MINUTE
    with running(tmp_path / "changed", BEFORE) as daemon:
        first_events(daemon, began)
        old = daemon.service.settings
        if effect in REMEDIES:
            with pytest.raises(UserError, match=REMEDIES[effect]):
                daemon.reload(after)
            assert daemon.service.settings == old
        else:
            daemon.reload(after)
            assert daemon.service.settings == load(daemon.config) != old
        later_events(daemon, began)
    # An experiment's result is as of its last check, or else of its loading.
    with running(tmp_path / "changed", BEFORE if effect in REMEDIES else after) as daemon:
        report = daemon.report()

    assert [report["events"][status] for status in ("read", "accepted", "duplicate")] == [14, 12, 2]
    for total in totals(report)[:2]:
        assert (total["confusion"]["counts"], values(total)["tip"]) == ([[0, 1], [1, 2]], 3)
    ranked = values(report["models"]["r"]["versions"]["default"]["total"])
    if setting == "models.*.k":
        assert (ranked["recall_at_1"], ranked["recall_at_3"]) == (0, 1)
    else:
        assert ranked["precision_at_2"] == 0.5
    counted = sum(arm["predictions"] for arm in report["experiments"]["e"]["traffic"].values())
    assert counted <= 1 if effect == "Starts again" else counted == 4

    if effect == "At once" and setting.startswith("models"):
        with running(tmp_path / "from the start", after) as daemon:
            first_events(daemon, began)
            later_events(daemon, began)
            assert list(totals(report)) == alike(list(totals(daemon.report())))


def test_a_reload_loads_only_the_models_that_changed(tmp_path):
    settings = changed(BEFORE, {"models.twin.reference": "held.csv", "models.m.features.age": "numeric"})
    with running(tmp_path, settings) as daemon:
        first_events(daemon, now())

        def loaded_by(edits):
            nonlocal settings
            before, settings = dict(daemon.service.writer.state.engine.models), changed(settings, edits)
            daemon.reload(settings)
            after = daemon.service.writer.state.engine.models
            assert [*after] == [*settings["models"]] == [*daemon.service.snapshot.report["models"]]
            return [name for name, model in after.items() if model is not before.get(name)]

        assert loaded_by({"token": "sesame", "notify.*.name": "team"}) == []
        assert loaded_by({"models.new": {"task": "binary"}}) == ["new"]
        assert loaded_by({"models.r.k": [1]}) == ["r"]
        # That is the default, but setting it keeps a large fleet from abridging the model.
        assert loaded_by({"models.new.max_series": 10_000}) == ["new"]
        assert loaded_by({"experiments.e.alpha": 0.01}) == ["m"]
        # The decoder numbers the features' columns, so their order matters.
        assert loaded_by({"models.m.features": {"age": "numeric", "amount": "numeric"}}) == ["m"]
        (tmp_path / "held.csv").write_text("score,label\n0.9,0\n0.1,1\n")
        assert loaded_by({}) == ["twin"]
        del settings["models"]["r"]
        assert loaded_by({}) == []


def test_a_refused_reload_changes_no_model(tmp_path):
    with running(tmp_path, BEFORE) as daemon:
        first_events(daemon, now())
        models, rows = dict(daemon.service.writer.state.engine.models), daemon.report()["models"]["m"]["stored_rows"]
        with pytest.raises(UserError, match="model r cannot be continued"):
            daemon.reload(changed(BEFORE, {"models.m.rows": "off", "models.r.bucket": "5m"}))
        assert daemon.service.writer.state.engine.models == models
    with running(tmp_path, BEFORE) as daemon:
        assert daemon.report()["models"]["m"]["stored_rows"] == rows == 3


def test_the_kafka_reader_goes_on_unless_its_settings_change(tmp_path, kafka):
    reading = {"bootstrap_servers": kafka.address, "predictions": kafka.topic(), "outcomes": kafka.topic()}
    settings = {"kafka": reading, "models": {"m": {"task": "binary"}}}
    with running(tmp_path, settings) as daemon:
        source = daemon.service.writer.state.source
        reader = source.reader
        daemon.reload(changed(settings, {"models.m.threshold": 0.7}))
        assert source.reader is reader
        daemon.reload(changed(settings, {"kafka.outcomes": kafka.topic()}))
        assert source.reader is not reader


def test_a_changed_login_starts_a_new_reader(tmp_path, monkeypatch):
    monkeypatch.setattr("monitor.ingest.kafka.reader.Reader._run", lambda _: None)
    make_certificate(tmp_path / "ca.pem", tmp_path / "key.pem")
    oauth = {"token_url": f"http://{NOBODY}", "client_id": "first", "client_secret": "first"}
    kafka = {"bootstrap_servers": NOBODY, "oauth": oauth, "schema_registry": {"url": f"http://{NOBODY}"}}
    settings = {"kafka": kafka, "models": {"m": {"task": "binary"}}}
    with running(tmp_path, settings) as daemon:
        for setting, value in OF_A_LOGIN.items():
            instead = {"kafka.oauth": None, "kafka.schema_registry": None} if "msk_iam" in setting else {}
            settings, reader = changed(settings, {setting: value} | instead), daemon.service.writer.state.source.reader
            daemon.reload(settings)
            assert daemon.service.writer.state.source.reader is not reader, setting


def test_no_change_of_kafka_skips_a_record_or_reads_one_again(tmp_path, kafka):
    topics = {"predictions": kafka.topic(), "outcomes": kafka.topic()}
    reading = {"bootstrap_servers": kafka.address, "schema_registry": {"url": f"http://{NOBODY}"}} | topics
    settings = {"kafka": reading, "models": {"m": {"task": "binary"}}}
    with running(tmp_path, settings) as daemon:
        for count, (setting, value) in enumerate({"token": lambda *_: "first", **OF_KAFKA}.items(), 1):
            produce(kafka.address, topics["predictions"], [{"id": count, "score": 0.9}])
            daemon.reload(changed(settings, {setting: value(kafka, topics)}))
            produce(kafka.address, topics["outcomes"], [{"id": count, "label": 1}])
            wait_for(lambda count=count: daemon.report()["events"]["accepted"] == 2 * count, setting)
            assert daemon.report()["events"]["read"] == 2 * count, setting


def test_a_worker_refuses_any_change_of_the_cluster(tmp_path, kafka, postgres):
    topics = {"predictions": kafka.topic(), "outcomes": kafka.topic(), "group": kafka.topic()}
    settings = {"kafka": {"bootstrap_servers": kafka.address} | topics, "models": {"m": {"task": "binary"}}}
    settings |= {"state": postgres.database(), "cluster": {"shards": 2}}
    (config := tmp_path / "monitor.yml").write_text(json.dumps(settings))
    with Worker(lambda: load(config)) as worker:
        old = worker.settings
        for key, value in OF_A_CLUSTER.items():
            config.write_text(json.dumps(changed(settings, {f"cluster.{key}": value})))
            with pytest.raises(UserError, match=REMEDIES[documented(f"cluster.{key}")]):
                worker.reload()
        assert worker.settings == old
