"""A wrong included file fails only its own models, and its team is told. The daemon runs in the test's process."""

from contextlib import ExitStack

import pytest
import yaml

from monitor.api.server import serving
from monitor.config.load import read_configuration
from monitor.core.errors import UserError
from monitor.core.times import DAY
from monitor.runtime.daemon.service import Service
from monitor.store.rows import models_with_rows
from tests.running import Daemon, command
from tests.services.waiting import wait_for

FRAUD = {"task": "binary", "threshold": 0.7, "tags": {"team": "risk"}}
SHOP = {"task": "binary", "tags": {"team": "growth"}}
TORN = "models:\n  fraud: {task: binary\n"
AB = {"model": "fraud", "control": "a", "metrics": ["auc"]}


class Fleet(Daemon):
    """A daemon with the files `risk.yml` and `growth.yml`, whose models each have one stored row."""

    def __init__(self, folder):
        super().__init__(folder, {})
        self.folder, self._running = folder, ExitStack()
        (folder / "models").mkdir()
        self.main()
        self.write(risk={"fraud": FRAUD}, growth={"shop": SHOP})

    def main(self, **settings):
        self.configure({"include": ["models/*.yml"], **settings})

    def write(self, experiments=None, **files):
        """Writes each file from its text or its models. None deletes it."""
        for name, content in files.items():
            path = self.folder / "models" / f"{name}.yml"
            document = {"models": content, "experiments": experiments or {}}
            path.write_text(content if isinstance(content, str) else yaml.safe_dump(document))
            if content is None:
                path.unlink()

    def start(self):
        self.stop()
        self.service = self._running.enter_context(Service(lambda: read_configuration(self.config)))
        self._running.enter_context(serving(self.service))
        self.ask(lambda state: None)

    def stop(self):
        self._running.close()

    def ask(self, question):
        return self.service.writer.submit(question).result()

    def reload(self, status=200):
        answer = self.post("/-/reload")
        assert answer.status_code == status, answer.text
        self.ask(lambda state: None)
        return answer.text

    @property
    def models(self):
        return self.service.settings.models

    @property
    def wrong(self):
        return [file.name for file in self.service.settings.files.wrong]

    def rows_after_two_days(self):
        """Returns the models that still have rows once a removed model's have been deleted."""

        def look(state):
            for wall in (state.clock.now(), state.clock.now() + 2 * DAY):
                state.engine._removed_rows.expire(state.database, wall, wall)
            state.changed = True
            return sorted(models_with_rows(state.database))

        return self.ask(look)


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    try:
        fleet.start()
        fleet.predict([{"id": 1, "model": name, "score": 0.6} for name in fleet.models])
        yield fleet
    finally:
        fleet.stop()


def test_only_its_team_is_told_once_and_the_other_files_apply(fleet, start_webhook):
    risk, growth, by_name = start_webhook(), start_webhook(), start_webhook()
    matches = {risk: {"team": "risk"}, growth: {"team": "growth"}, by_name: {"model": ["fr*"]}}
    fleet.main(notify=[{"webhook": hook.url, "match": match} for hook, match in matches.items()])
    fleet.reload()
    pipeline = fleet.ask(lambda state: state.engine.models["fraud"])
    fleet.write(risk=TORN, growth={"shop": SHOP | {"threshold": 0.2}})
    assert "models/risk.yml, line 3: not valid YAML" in fleet.reload()
    assert [fleet.models[name].threshold["default"] for name in ("fraud", "shop")] == [0.7, 0.2]
    assert fleet.ask(lambda state: state.engine.models["fraud"]) is pipeline

    wait_for(lambda: risk.bodies and by_name.bodies, "the notifications")
    labels = {"alertname": "ConfigFileError", "team": "risk", "file": "models/risk.yml", "severity": "warning"}
    assert labels.items() <= risk.bodies[0]["commonLabels"].items()
    assert fleet.series("config_file_wrong", file="models/risk.yml") == [1]
    wait_for(lambda: fleet.series("alert_active", team="risk"), "the alert's series")
    assert "last good settings: fraud." in fleet.report()["notes"][0]

    fleet.write(risk={"fraud": FRAUD | {"bucket": "soon"}})
    fleet.start()
    assert (fleet.models["fraud"].threshold, fleet.wrong) == ({"default": 0.7}, ["models/risk.yml"])
    wait_for(lambda: "models.fraud.bucket" in fleet.report()["alerts"][0]["summary"], "the new error")
    fleet.write(risk={"fraud": FRAUD})
    assert fleet.reload() == "OK\n"
    wait_for(lambda: len(risk.bodies) > 1, "the end")
    assert (risk.statuses, growth.bodies, fleet.series("config_file_wrong")) == (["firing", "resolved"], [], [])


BREAKAGES = {
    "not YAML": {"risk": TORN},
    "cut short": {"risk": ""},
    "indentation": {"risk": "models: {}\nfraud: {task: binary}"},
    "another model is wrong": {"risk": {"new": {"task": "binry"}}},
    "renamed and torn": {"risk": None, "risk2": TORN},
    "renamed and empty": {"risk": None, "risk2": ""},
    "moved to a wrong file": {"risk": {}, "new": {"fraud": FRAUD | {"bucket": "soon"}}},
    "refused by the state": {"risk": {"fraud": FRAUD | {"bucket": "5m", "threshold": 0.1}}},
    "no reference file": {"risk": {"fraud": FRAUD | {"reference": "gone.csv"}}},
    "defined again": {"a": {"fraud": SHOP}},
}


@pytest.mark.parametrize("files", BREAKAGES.values(), ids=BREAKAGES)
def test_a_model_keeps_its_settings_and_its_rows_through_a_reload_and_a_restart(fleet, files):
    before = fleet.models["fraud"]
    fleet.write(**files)
    for apply in (fleet.reload, fleet.start):
        apply()
        assert (fleet.models["fraud"], fleet.wrong) == (before, [f"models/{[*files][-1]}.yml"])
        assert fleet.rows_after_two_days() == ["fraud", "shop"]


def test_a_folder_that_failed_to_mount_removes_nothing(fleet):
    (fleet.folder / "models").rename(fleet.folder / "elsewhere")
    fleet.start()
    assert (sorted(fleet.models), fleet.wrong) == (["fraud", "shop"], ["models/*.yml"])


def test_another_team_can_still_remove_a_model_that_the_main_file_names(fleet):
    fleet.main(notify=[{"webhook": "http://127.0.0.1:1", "match": {"model": "shop"}}])
    fleet.write(risk=TORN, growth=None)
    fleet.reload()
    assert ([*fleet.models], fleet.rows_after_two_days()) == (["fraud"], ["fraud"])


def test_a_file_that_was_never_good_reaches_the_team_that_it_names(fleet):
    fleet.write(new={"eta": {"task": "regresion", "tags": {"team": "maps", "id": "reserved"}}})
    assert "Not monitored: eta." in fleet.reload()
    assert [alert.tags for alert in fleet.ask(lambda state: state.engine.firing)] == [{"team": "maps"}]


def test_no_variable_is_stored_and_a_model_that_cannot_run_is_not_removed(fleet, monkeypatch):
    monkeypatch.setenv("KEY", "correct-horse-battery")
    fleet.write(risk={"fraud": FRAUD | {"predictions": {"where": {"key": "${KEY}"}}}})
    fleet.reload()
    fleet.write(risk=TORN)
    fleet.start()
    assert fleet.models["fraud"].predictions.where == {"key": ("correct-horse-battery",)}
    fleet.stop()
    assert not any(b"correct-horse" in path.read_bytes() for path in fleet.folder.glob("state/**/*") if path.is_file())
    assert command("backup", fleet.config, fleet.folder / "copy").returncode == 0

    monkeypatch.delenv("KEY")
    fleet.start()
    assert ([*fleet.models], fleet.rows_after_two_days()) == (["shop"], ["fraud", "shop"])
    assert "cannot be used either: the environment variable KEY is not set" in fleet.reload()
    fleet.write(risk={})
    fleet.reload()
    assert fleet.rows_after_two_days() == ["shop"]


def test_a_lost_reference_file_stops_no_model(fleet):
    (held := fleet.folder / "models/held.csv").write_text("score,label\n0.9,1\n0.1,0\n")
    fleet.write(risk={"fraud": FRAUD | {"reference": "held.csv"}})
    fleet.reload()
    held.unlink()
    assert "models.fraud.reference" in fleet.reload()
    assert fleet.ask(lambda state: state.references["fraud"])
    fleet.start()
    assert "fraud runs without its `reference`" in fleet.reload()


@pytest.mark.parametrize(
    "main",
    [{"token_guards": "all"}, {"defaults": {"bucket": "5m"}}, {"defaults": {"k": 3}}, {"models": {"fraud": FRAUD}}],
    ids=["its own key", "a default that the state refuses", "a default that a model refuses", "a team's model"],
)
def test_a_wrong_main_file_changes_nothing(fleet, main):
    before = fleet.service.settings
    fleet.write(new={"eta": {"task": "ranking"}})
    fleet.main(**main)
    assert "monitor.yml has" in fleet.reload(400)
    assert fleet.service.settings is before
    with pytest.raises(UserError, match=r"monitor\.yml has"):
        fleet.start()


def test_of_an_experiment_and_its_model_the_one_that_changed_is_wrong(fleet):
    fleet.main(experiments={"ab": AB})
    fleet.reload()
    fleet.write(risk={})
    assert "experiments.ab.model: no such model" in fleet.reload()
    assert (fleet.wrong, [*fleet.service.settings.experiments]) == (["models/risk.yml"], ["ab"])

    fleet.write(risk={"fraud": FRAUD}, new="models: {eta: {task: binary}")
    fleet.main(experiments={"ab": AB, "waits": AB | {"model": "eta"}})
    fleet.reload()
    assert (fleet.wrong, [*fleet.service.settings.experiments]) == (["models/new.yml"], ["ab"])
