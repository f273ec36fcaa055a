"""Loading a file gives settings, or an error that lists everything wrong with the file."""

import os
from pathlib import Path

import pytest

from monitor.config.load import load
from monitor.core.errors import UserError

SECOND = 10**6
MODELS = "models: {m: {task: binary}}\n"


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "monitor.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path / "monitor.yml")

    return read


@pytest.fixture
def errors(read):
    """Give a function that loads a wrong file and returns the error message for each key path."""

    def errors(text):
        with pytest.raises(UserError) as raised:
            read(text)
        heading, *lines = str(raised.value).splitlines()
        assert f"monitor.yml has {len(lines)} error" in heading
        return dict(line.strip().split(": ", 1) for line in lines)

    return errors


def test_the_defaults(read, tmp_path):
    settings = read(MODELS + "kafka: {bootstrap_servers: 'a:1, b:2'}")
    kafka, model = settings.kafka, settings.models["m"]
    assert (str(settings.listen), settings.state, settings.token) == ("127.0.0.1:8077", tmp_path / "state", None)
    assert (kafka.servers, kafka.group, kafka.start) == (["a:1", "b:2"], "model-monitor", "earliest")
    assert (kafka.predictions, kafka.outcomes) == (("predictions",), ("outcomes",))
    assert [t / SECOND / 86_400 for t in (model.labels.wait, model.labels.grace, model.retention)] == [7, 1, 90]
    assert model.timing.bucket == model.timing.check_every == 60 * SECOND
    assert list(model.timing.windows) == ["15m", "1h", "6h", "24h"]


def test_all_errors_come_at_once_with_their_key_paths(errors, monkeypatch):
    monkeypatch.delenv("UNSET", raising=False)
    found = errors("""
        listen: nowhere
        token: ${UNSET}
        kafka: {start: soon, options: {enable_auto_commit: true, tls: true}}
        notify: [{webhook: example.org}]
        models:
          fraud:
            task: binary
            threshold: {v1: 1.5}
            bucket: 5m
            windows: [1h, 7m]
            labels: {wait: 1h, mature_after: 2h}
            alerts: [{metric: recall, below: 0.5}, {metric: rmse, above: 1, segment: city}]
          eta: {task: regresion}
    """)
    assert set(found) == {
        *("listen", "token", "notify[0].webhook", "models.eta.task"),
        *(f"kafka.{key}" for key in ("bootstrap_servers", "start", "options.enable_auto_commit", "options.tls")),
        *(f"models.fraud.{key}" for key in ("threshold.v1", "windows[1]", "labels.mature_after")),
        *("models.fraud.alerts[1].metric", "models.fraud.alerts[1].segment"),
    }
    assert found["token"] == "the environment variable UNSET is not set"


@pytest.mark.parametrize(
    ("model", "key", "words"),
    [
        ("tresholdd: 0.5", "tresholdd", "unknown key; did you mean threshold?"),
        ("zzz: 1", "zzz", "unknown key"),
        ("wait: 1d", "wait", "unknown key here; it belongs under models.NAME.labels"),
        ("labels: {weight: w}", "labels.weight", "unknown key here; it belongs under models.NAME"),
        ("notify: []", "notify", "it belongs at the top level"),
        ("alerts: [{metric: auc, belwo: 1}]", "alerts[0].belwo", "did you mean below?"),
        ("segments: {country: {maxx: 1}}", "segments.country.maxx", "did you mean max?"),
        ("labels: {wiat: 1d}", "labels.wiat", "did you mean wait?"),
        ("fields: {scor: p}", "fields.scor", "not a field"),
        ("fields: {ts: [day, hour]}", "fields.ts", "only `id`"),
        ("task: regression, threshold: 0.5", "threshold", "only a binary model"),
        ("task: regression, labels: {absent: negative}", "labels.absent", "is for binary"),
        ("task: binary, classes: [a, b, c]", "classes", "two classes"),
        ("task: binary, values: [recall]", "values.recall", "name of a metric"),
        ("task: binary, alerts: [{metric: auc}]", "alerts[0]", "give `below`, `above` or both"),
        ("task: binary, alerts: [{metric: auc, below: 0.9, above: 0.1}]", "alerts[0]", "must be less"),
        ("task: binary, alerts: [{metric: auc, below: nan}]", "alerts[0].below", "finite"),
        ("task: binary, alerts: {metric: auc, below: 0.5}", "alerts", "should be a list"),
        ("alerts: [{metric: auc, below: 0.5}]", "alerts[0].metric", "give it a `task`"),
        ("bucket: 60", "bucket", "write a number and a unit"),
        ("bucket: -1m", "bucket", "not a duration"),
        ("bucket: 1M", "bucket", "not a duration"),
        ("bucket: 0s", "bucket", "too short"),
        ("retention: 99999d", "retention", "longer than 100 years"),
    ],
)
def test_a_mistake_is_named(errors, model, key, words):
    ((path, message),) = errors(f"models: {{m: {{{model}}}}}").items()
    assert path == f"models.m.{key}"
    assert words in message


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("0", 0), ("30s", 30), ("5m", 300), ("6h", 21_600), ("7d", 604_800), ("1.5h", 5400), ("1h 30m", 5400)],
)
def test_durations(read, text, seconds):
    assert read(f"models: {{m: {{labels: {{grace: {text}}}}}}}").models["m"].labels.grace == seconds * SECOND


def test_a_variable_fills_in_a_value_and_adds_no_structure(read, monkeypatch):
    monkeypatch.setenv("SECRET", "a: b # ${CUT}, state: elsewhere")
    monkeypatch.setenv("CUT", "0.8")
    settings = read("token: x${SECRET}\nmodels:\n  m:\n    task: binary\n    threshold: ${CUT}  # ${NOT_READ}")
    assert settings.token.get_secret_value() == "xa: b # ${CUT}, state: elsewhere"
    assert (settings.state.name, settings.models["m"].threshold) == ("state", {"default": 0.8})


def test_an_empty_token_is_an_error_and_not_an_open_door(errors, monkeypatch):
    monkeypatch.setenv("SECRET", "")
    assert list(errors(MODELS + "token: ${SECRET}")) == ["token"]


@pytest.mark.parametrize("line", ["token: 'hunter2", "notify: [{webhook: hunter2}]", "state: mysql://u:hunter2@h"])
def test_an_error_shows_no_secret(read, line):
    with pytest.raises(UserError) as raised:
        read(MODELS + line)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(("given", "expected"), [("data", "etc/data"), ("../data", "data"), ("~/data", "home/data")])
def test_a_relative_path_starts_at_the_files_folder(tmp_path, monkeypatch, given, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", os.fspath(tmp_path / "home"))
    path = Path("etc/monitor.yml")
    path.parent.mkdir()
    path.write_text(f"{MODELS}state: {given}")
    assert load(path).state.resolve() == tmp_path / expected


def test_names_stay_as_they_were_typed(read):
    model = read("models: {007: {task: binary, classes: [no, yes], threshold: {1.10: 0.2}}}").models["007"]
    assert (model.classes, model.threshold) == (("no", "yes"), {"1.10": 0.2})


def test_models_can_share_settings_through_an_anchor(read):
    models = read("models:\n  a: &base {task: binary, bucket: 5m}\n  b: {<<: *base, bucket: 1h}").models
    assert (models["b"].task, models["b"].bucket) == ("binary", 3600 * SECOND)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "at least the key `models`"),
        ("listen: :8077", "models: required"),
        ("models:\n  m: {}\n  m: {}", "line 3: not valid YAML: the key m is given twice"),
        ("models:\n\tm: {}", "line 2: not valid YAML"),
        ("models: {caf\xe9: {}}".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_file_that_is_no_configuration(read, content, words):
    with pytest.raises(UserError, match=words):
        read(content)


def test_settings_that_could_never_apply_are_refused(errors):
    assert "for 70%, write 0.7" in errors("models: {m: {task: binary, alerts: [{metric: recall, below: 70}]}}").pop(
        "models.m.alerts[0].below"
    )
    for key, text in {"model": "n", "severity": "page"}.items():
        found = errors(MODELS + f"notify: [{{webhook: 'http://127.0.0.1/', match: {{{key}: {text}}}}}]")
        assert set(found) == {f"notify[0].match.{key}"}
