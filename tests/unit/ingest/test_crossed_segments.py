"""Crossed segments, which combine several fields, such as country/device."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from jsonschema import Draft202012Validator
from sklearn.metrics import accuracy_score

from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.config.schema import json_schema
from monitor.core.errors import UserError
from monitor.core.times import MINUTE
from monitor.ingest.decoder import Decoder
from monitor.ingest.files.reference import read_references
from monitor.runtime.replay.run import replay
from tests.driver import START, Driver, column, records, values
from tests.scenario.report.samples import ask

CROSSED = {"task": "binary", "segments": ["country", ["country", "device"]], "labels": {"mature_after": "1m"}}
_random = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "id": range(400),
        "ts": START,
        "score": _random.random(400).round(3),
        "country": _random.choice(["BR", "DE"], 400),
        "device": _random.choice(["iOS", "web"], 400),
    }
)
TABLE["label"] = ((TABLE.score >= 0.5) ^ ((TABLE.country == "BR") & (TABLE.device == "iOS") & (TABLE.id % 4 > 0))) * 1
ACCURACY = {
    "/".join(key): accuracy_score(rows.label, rows.score >= 0.5) for key, rows in TABLE.groupby(["country", "device"])
}


def loaded(folder, model):
    (folder / "monitor.yml").write_text(text := f"models: {{m: {{task: binary, {model}}}}}")
    settings = load(folder / "monitor.yml").models["m"]
    Draft202012Validator(json_schema()).validate(yaml.safe_load(text))
    return settings


@pytest.mark.parametrize(
    "segments",
    ["[[country, device]]", "{country/device: {max: 300}}", "[{country/device: }, device]", "country/device"],
)
def test_each_form_gives_each_pair_its_own_metrics(tmp_path, segments):
    TABLE.rename(columns={"country": "Land", "device": "Device"}).to_csv(tmp_path / "a.csv", index=False)
    report = replay({"m": loaded(tmp_path, f"segments: {segments}, fields: {{country: land}}")}, [tmp_path / "a.csv"])
    found = report["models"]["m"]["versions"]["default"]["segments"]["country/device"]
    assert {value: values(each["total"])["accuracy"] for value, each in found.items()} == pytest.approx(ACCURACY)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("segments: [[country, country]]", "a list of different fields"),
        ("segments: [[]]", "a list of different fields"),
        ("segments: [[country, [a, b]]]", "should be a name"),
        ("segments: [[country, km/h]]", "cannot have / in its name"),
        ("values: [[tip, fare]]", "should be a name"),
    ],
)
def test_a_list_that_crosses_nothing_is_refused(tmp_path, model, words):
    with pytest.raises(UserError, match=words):
        loaded(tmp_path, model)


def test_missing_parts_slashes_and_a_field_with_the_very_name():
    expected = [
        ({"features": {"a": 2.0}, "b": "True"}, "2/true"),
        ({"a": "x", "b": ""}, "x/__missing__"),
        ({}, "__missing__"),
        ({"a": "x/y", "b": "z"}, "x\\/y/z"),
        ({"a": "x", "b": "y/z"}, "x/y\\/z"),
        ({"a": "x", "b": [1]}, "__other__"),
        ({"a": "x" * 100, "b": "y" * 100}, "__other__"),
        ({"a": "x", "b": "y", "a/b": "own"}, "own"),
    ]
    events = [{"id": at, "score": 0.5} | fields for at, (fields, _) in enumerate(expected)]
    batch = Decoder({"m": ModelSettings(task="binary", segments=[["a", "b"]])}).decode(records("prediction", events, 0))
    assert column(batch, "segment_0") == [value for _, value in expected]


@pytest.mark.parametrize("segment", ["country/device", ["country", "device"], "country/device=BR / iOS"])
def test_limits_and_history(tmp_path, segment):
    with Driver(tmp_path, CROSSED | {"alerts": [{"metric": "accuracy", "below": 0.7, "segment": segment}]}) as driver:
        driver.feed(json.loads(TABLE.to_json(orient="records")))
        driver.advance(START + 5 * MINUTE)
        assert [alert["segment"] for alert in driver.report()["alerts"]] == [{"country/device": "BR/iOS"}]
        history = ask(driver, segment="country/device=BR/iOS")["default"]
        assert [point["value"] for point in history if point["value"] is not None] == [
            pytest.approx(ACCURACY["BR/iOS"])
        ]


@pytest.mark.parametrize(("absent", "expected"), [([], {*ACCURACY}), (["device"], {"__missing__"})])
def test_a_reference_has_the_pairs_unless_it_lacks_a_part(tmp_path, absent, expected):
    TABLE.drop(columns=absent).to_csv(tmp_path / "held.csv", index=False)
    model = ModelSettings.model_validate(CROSSED | {"reference": tmp_path / "held.csv"})
    [events] = read_references({"m": model})["m"]["default"].events
    assert {*events.predictions["segment_0"].to_pylist()} == {"BR", "DE"}
    assert {*events.predictions["segment_1"].to_pylist()} == expected
