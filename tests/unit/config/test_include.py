"""Tests `include`, `defaults`, `tags` and `match` as `check` and `replay` load them: any wrong file is an error."""

import os
import re
from pathlib import Path

import pytest

from monitor.config import configuration, include
from monitor.config.load import load
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR
from monitor.onboarding.description import describe_settings
from tests.running import command
from tests.services.packages import ROOT
from tests.system.docs.test_manual import schema_errors

MAIN = "include: [models/*.yml]\n"
HOOK = "webhook: 'http://127.0.0.1:1/'"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Gives a function that writes the main file and `models/NAME.yml` for each keyword, and loads them."""
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()

    def read(main=MAIN, **files):
        Path("monitor.yml").write_text(main)
        for name, text in files.items():
            Path(f"models/{name}.yml").write_text(text)
        return load(Path("monitor.yml"))

    return read


@pytest.fixture
def error(read):
    def error(main=MAIN, **files):
        with pytest.raises(UserError) as raised:
            read(main, **files)
        return str(raised.value)

    return error


def test_mappings_merge_and_the_models_own_value_wins(read):
    defaults = "defaults: {labels: {wait: 2d, grace: 1h}, windows: [1h, 2h], tags: {team: a, tier: b}}\n"
    own = "models: {own: {labels: {wait: 9d}, windows: [3h], tags: {tier: null, area: eu}}}"
    models = read(MAIN + defaults + "models: {plain: }", a=own).models
    found = [(each.labels.wait, each.labels.grace, each.windows, each.tags) for each in models.values()]
    assert found == [
        (2 * DAY, HOUR, ("1h", "2h"), {"team": "a", "tier": "b"}),
        (9 * DAY, HOUR, ("3h",), {"area": "eu", "team": "a"}),
    ]


@pytest.mark.parametrize(
    ("defaults", "own", "alone"),
    [
        ("threshold: 0.7", "threshold: {v2: 0.8}", "threshold: {default: 0.7, v2: 0.8}"),
        ("threshold: 0.7", "threshold: {default: 0.6}", "threshold: 0.6"),
        ("threshold: {v1: 0.7}", "threshold: 0.8", "threshold: 0.8"),
        ("reference: /a.csv", "reference: {v2: /b.csv}", "reference: {default: /a.csv, v2: /b.csv}"),
        ("rows: {per_day: 10, keep: 7d}", "rows: on", "rows: {per_day: 10, keep: 7d}"),
        ("rows: {per_day: 0, keep: 7d}", "rows: on", "rows: {keep: 7d}"),
        ("rows: {keep: 7d}", "rows: off", "rows: off"),
        ("rows: off", "rows: on", "rows: on"),
        ("segments: [a]", "segments: {b: {max: 3}}", "segments: {b: {max: 3}}"),
    ],
)
def test_a_short_form_inherits_what_its_long_form_would(read, defaults, own, alone):
    merged = read(f"defaults: {{{defaults}}}\nmodels: {{m: {{task: binary, {own}}}}}")
    assert merged.models == read(f"models: {{m: {{task: binary, {alone}}}}}").models


def test_null_drops_a_default_that_does_not_suit_a_model(read, error):
    defaults = """defaults:
      scores: [0, 10]
      threshold: 7
      fairness: {sex: M}
      operating_points: {fpr: [0.1]}
      metrics: {missed: {mean: label > predicted}}
      labels: {wait: 2d}
"""
    nulls = "scores: null, threshold: null, fairness: null, operating_points: null, metrics: null"
    dropped = read(f"{defaults}models: {{m: {{task: regression, {nulls}}}}}")
    assert dropped.models == read("models: {m: {task: regression, labels: {wait: 2d}}}").models
    assert "models.m.labels: should be a mapping" in error(f"{defaults}models: {{m: {{task: binary, labels: }}}}")


def test_defaults_may_depend_on_what_each_model_adds(read):
    defaults = """defaults:
      threshold: 0.7
      labels: {join_on: unit}
      costs: {false_positive: 1}
      fields: {amount: txn.amount}
      checks: {metrics: auc, features: amount}
      alerts: [{metric: recall, below: 0.5, segment: sex}]
      fairness: {sex: M}
      metrics: {large: {mean: amount > 5}}
      main_metric: f1
    """
    own = "{task: binary, labels: {wait: 1d}, costs: {false_negative: 2}, features: {amount: numeric}, segments: sex}"
    assert read(MAIN + defaults, a=f"models: {{m: {own}}}").models["m"].costs.false_negative == 2


def test_a_relative_path_starts_at_the_file_that_has_it(read, tmp_path):
    text = "models: {a: {reference: {v1: own.csv}}, b: {}}"
    models = read(MAIN + "defaults: {reference: {default: shared.csv}}", a=text).models
    found = {version: path.resolve() for version, path in models["a"].reference.items()}
    assert found == {"default": tmp_path / "shared.csv", "v1": tmp_path / "models/own.csv"}


def test_each_error_names_its_file_and_line(error):
    main = MAIN + "defaults:\n  bucket: 5m\n  threshold: 0.7\n"
    risk = "models:\n  fraud:\n    task: binary\n    windows:\n      - 1h\n      - 7m\n    labels:\n      wiat: 1d\n"
    lines = error(main, risk=risk, eta="models:\n  eta: {task: regression}\n", torn="models:\n  a: [\n").splitlines()
    assert [line.rpartition(": ")[0] or line for line in lines] == [
        "models/eta.yml has 1 error:",
        "  monitor.yml, line 4: models.eta.threshold (from `defaults`)",
        "models/risk.yml has 2 errors:",
        "  models/risk.yml, line 8: models.fraud.labels.wiat",
        "  models/risk.yml, line 6: models.fraud.windows[1]",
        "models/torn.yml, line 3: not valid YAML",
    ]


@pytest.mark.parametrize("default", ["labels: {wait: soon}", "lables: {}", "tags: {model: x}", "bucket: ${UNSET_}"])
def test_a_wrong_default_is_one_error_of_the_main_file(error, default):
    heading, line = error(f"{MAIN}defaults:\n  {default}", a="models: [a, b, c]").splitlines()
    assert (heading, line.partition(": defaults.")[0]) == ("monitor.yml has 1 error:", "  monitor.yml, line 3")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\nmodels: {m: {}}", "models/b.yml, line 2: models.m: is also defined in models/a.yml, line 1"),
        ("experiments: {e: {model: m, control: a, metrics: auc}}", "experiments.e: is also defined in models/a.yml"),
        ("experiments: {f: {model: n, control: a, metrics: auc}}", "line 1: experiments.f.model: no such model"),
        ("models: {}\ntoken: abc", "line 2: token: this key belongs in the main file"),
        ("models:\nn: {task: binary}", "line 2: n: unknown key; an included file has only"),
        ("", "defines nothing"),
        ("models:\n", "defines nothing"),
        ("- n", "should be a mapping"),
        ("models: {n: {tags: {severity: high}}}", "tags.severity: an alert has a label of this name"),
        ("models: {n: {tags: {job: x}}}", "tags.job: Prometheus uses"),
        ("models: {n: {tags: {cost-centre: x}}}", "ASCII letters, digits and _"),
        ("models: {n: {tags: [risk]}}", "give each tag its value"),
        ("models: {n: {tags: {team: ''}}}", "at least 1 character"),
    ],
)
def test_a_wrong_included_file_is_named(error, text, words):
    good = "models: {m: {task: binary}}\nexperiments: {e: {model: m, control: a, metrics: auc}}"
    found = error(a=good, b=text)
    assert found.startswith("models/b.yml has 1 error")
    assert words in found


@pytest.mark.parametrize(
    ("pattern", "words"),
    [("modles/*.yml", "matches no file"), ("gone.yml", "Cannot read gone.yml"), ("models", "Write models/*.yml")],
)
def test_a_pattern_must_match_a_file(error, pattern, words):
    assert words in error(f"include: {pattern}\nmodels: [m]", a="models: [a]")


def test_backups_hidden_files_and_the_main_file_are_passed_over(read):
    for name in ("a.yml~", "#a.yml#", ".a.yml.swp", "a.yml.bak", "a.yml.orig", "a.yml.dpkg-old"):
        Path("models", name).write_text("models: [a]")
    Path("models/.#a.yml").symlink_to("user@host.123")
    assert [*read("include: [models/*, '*.yml', ./models/a.yml, '**/*.yml']", a="models: [a]").models] == ["a"]


def mount(generation, **files):
    """Updates `models` as the kubelet updates a ConfigMap's volume."""
    Path(f"models/..{generation}").mkdir()
    Path("models/..new").symlink_to(f"..{generation}")
    for name, text in files.items():
        Path(f"models/..{generation}/{name}.yml").write_text(text)
        if not os.path.lexists(f"models/{name}.yml"):
            Path(f"models/{name}.yml").symlink_to(f"..data/{name}.yml")
    Path("models/..new").replace("models/..data")


def test_a_config_map_is_read_once_and_from_one_update(read, monkeypatch):
    mount(1, a="models: {m: {reference: held.csv}}", b="models: [n]")
    main = "include: models/**/*.yml"
    assert read(main).models["m"].reference == {"default": Path("models/held.csv")}

    def read_and_update(path, read_file=include.read_file):
        file = read_file(path)
        if not Path("models/..2").exists():
            mount(2, a="models: [n]", b="models: [m]")
        return file

    monkeypatch.setattr(include, "read_file", read_and_update)
    assert [*read(main).models] == ["n", "m"]


def test_an_included_file_reads_variables_but_shows_none_and_gets_no_secret(read, error, monkeypatch):
    monkeypatch.setenv("TEAM", "hunter2")
    monkeypatch.setenv("TOKEN", "open-sesame")
    main = MAIN + "token: ${TOKEN}"
    assert read(main, a="models: {m: {tags: {team: '${TEAM}'}}}").models["m"].tags == {"team": "hunter2"}
    found = error(main, a="models: {m: {bucket: '${TEAM}', tags: {team: '${TOKEN}'}}}")
    assert "TOKEN holds a secret of the main file" in found
    assert ("${TEAM}" in found, "hunter2" in found, "open-sesame" in found) == (True, False, False)


def test_an_experiments_covariates_change_only_its_own_model(read):
    models = "models: {a: {values: [spend]}, b: {values: [spend]}}\n"
    experiment = "experiments: {e: {model: a, control: v1, metrics: [spend], covariates: {spend: earlier}}}"
    before, after = read(models).models, read(models + experiment).models
    assert [name for name in before if not before[name].is_same(after[name])] == ["a"]


def test_an_experiment_may_be_in_another_file_than_its_model(read):
    experiment = "experiments: {e: {model: m, control: a, metrics: tip, covariates: {tip: before}}}"
    settings = read(a=experiment, b="models: {m: {values: tip, fields: {before: user.tip}}}")
    assert settings.models["m"].covariate_fields == ("before",)


@pytest.mark.parametrize(
    ("match", "words"),
    [
        ("taem: risk", "match.taem: no model has this tag"),
        ("model: [m, n]", "no such model as n"),
        ("alert: 'Drift*'", "no such alert"),
        ("severity: [critical, page]", "should be info"),
        ("team: []", "an empty list"),
    ],
)
def test_a_match_that_could_fit_nothing_is_refused(error, match, words):
    assert words in error(f"{MAIN}notify: [{{{HOOK}, match: {{{match}}}}}]", a="models: {m: {tags: {team: risk}}}")


def test_receivers_that_share_a_url_keep_their_released_names(read):
    receivers = f"notify: [{{{HOOK}, match: {{model: m, severity: info}}}}, {{{HOOK}}}]"
    assert [*read(f"models: [m]\n{receivers}").receivers] == ["webhook-c63912", "webhook-e19031"]


def test_check_says_who_would_not_be_notified(read):
    receivers = f"notify: [{{name: x, {HOOK}, match: {{team: riks}}}}, {{{HOOK}, match: {{model: 'credit-*'}}}}]"
    lines = [*describe_settings(read(MAIN + receivers, a="models: {m: {tags: {team: risk}}, credit-eu: }"))]
    assert {"The `match` of x fits no model.", "No receiver gets the alerts of m."} <= {*lines}


def test_check_and_replay_fail_on_any_wrong_file(read, tmp_path):
    read(a="models: {m: {task: binary}}")
    Path("models/b.yml").write_text("models: {n: {task: binry}}")
    Path("events.csv").write_text("id,model,score\n1,m,0.5\n")
    for words in (["check", "monitor.yml"], ["replay", "monitor.yml", "events.csv"]):
        done = command(*words, cwd=tmp_path)
        assert (done.returncode, "models/b.yml, line 1" in done.stderr) == (2, True)


def test_each_model_is_validated_once(read, monkeypatch):
    names, validate = [], configuration.Configuration.validate
    monkeypatch.setattr(
        configuration.Configuration, "validate", lambda *given: names.append(given[2]) or validate(*given)
    )
    settings = read(**{f"team{team}": f"models: {[f'm{team}-{at}' for at in range(10)]}" for team in range(20)})
    assert names == [*settings.models]
    assert len(names) == 200


def test_the_manuals_example_loads_and_fits_the_schema(read):
    main, risk = re.findall(r"```yml\n(.*?)```", (ROOT / "docs/fleet.md").read_text(), re.DOTALL)
    labels = read(main, risk=risk).models["fraud"].labels
    assert (labels.wait, labels.grace) == (2 * DAY, 6 * HOUR)
    assert schema_errors(main) == schema_errors(risk) == []
    assert schema_errors(main.replace("wait", "wiat")) == ["$.defaults.labels"]
