"""Tests which alert a rejected event counts for."""

import json
from dataclasses import replace

from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MINUTE
from monitor.runtime.replay.run import replay
from tests.driver import START, Driver, records

MODEL = {"task": "binary", "windows": ["15m"]}
FLEET = {"models": {f"m{at}": MODEL for at in range(12)}}


def scored(model, size):
    return [{"id": at, "model": model, "score": 0.9, "ts": START} for at in range(size)]


def alerts(report):
    return [(alert["name"], alert["model"], alert["ending"]) for alert in report["alerts"]]


def test_an_unknown_model_raises_one_alert_that_names_it(tmp_path):
    with Driver(tmp_path, FLEET, {"all": {}}) as driver:
        driver.feed(scored("m0", 5000) + scored("fraud-v2", 40))
        driver.advance(START + MINUTE)
        driver.restart()
        assert alerts(driver.report()) == [("RejectedEvents", None, None)]
        assert "40 of the latest events" in (summary := driver.report()["alerts"][0]["summary"])
        assert "'fraud-v2'" in summary
        for minutes in (30, 61, 62):
            driver.feed(scored("m1", 10), at=START + minutes * MINUTE)
        assert alerts(driver.report()) == [("RejectedEvents", None, "recovered")]
        assert [sent.is_firing for sent in driver.notifications] == [True, False]


def test_the_only_model_has_the_alert_itself(tmp_path):
    with Driver(tmp_path, MODEL) as driver:
        driver.feed(scored("fraud-v2", 40))
        driver.advance(START + MINUTE)
        assert alerts(driver.report()) == [("RejectedEvents", "m", None)]
        assert "'fraud-v2'" in driver.report()["alerts"][0]["summary"]


def test_unreadable_messages_alert_only_as_a_share_of_all_events(tmp_path):
    with Driver(tmp_path, FLEET) as driver:
        driver.feed(scored("m0", 5000) + [b"{"] * 20)
        driver.advance(START + MINUTE)
        assert alerts(driver.report()) == []
        driver.feed([b"{"] * 500)
        assert alerts(driver.report()) == [("RejectedEvents", None, None)]


def test_unreadable_messages_on_the_topic_of_one_model_are_that_models(tmp_path):
    with Driver(
        tmp_path, {"models": {"own": MODEL | {"predictions": {"topics": ["scores"]}}, "other": MODEL}}
    ) as driver:
        driver.ingest(driver.decoder.decode(replace(records(None, [b"{"] * 40, START), topic="scores")), START)
        driver.advance(START + HOUR // 2)
        assert alerts(driver.report()) == [("RejectedEvents", "own", None)]


def test_a_replay_raises_one_alert_too(tmp_path):
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, scored("a", 50) + scored("typo", 40))))
    report = replay(dict.fromkeys("ab", ModelSettings(task="binary")), [tmp_path / "rows.jsonl"])
    assert alerts(report) == [("RejectedEvents", None, None)]
