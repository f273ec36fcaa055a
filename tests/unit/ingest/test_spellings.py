"""A value means the same however it is spelt or stored."""

import csv
import io
import json
import math
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from sklearn.metrics import roc_auc_score

from monitor import evaluate
from monitor.cli.effect import did
from monitor.config.model import ModelSettings
from monitor.core.times import HOUR, MINUTE
from monitor.ingest import tables
from monitor.ingest.batch import Batch
from monitor.ingest.decoder import Decoder
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files
from monitor.ingest.files.reference import read_references
from tests.driver import START, Driver, column, records, values

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def binary(**settings):
    return ModelSettings.model_validate({"task": "binary"} | settings)


def decode(events, kind="prediction", **settings):
    return Decoder({"m": binary(**settings)}).decode(records(kind, events, START))


def scored(field, given):
    return [{"id": at, "score": 0.5, field: value} for at, value in enumerate(given)]


def read(path, **settings):
    model, batch = binary(**settings), Batch()
    for part in Files([(path, "prediction")], Headers.for_models([model])).read():
        batch.extend(Decoder({"m": model}).decode(part))
    return batch


def hash_of(text):
    return int.from_bytes(xxhash.xxh3_128_digest(text.encode())[:8], "little")


TABLE = pd.DataFrame(
    {
        "id": ["a", "b", "c"],
        "score": [0.25, 0.5, 0.75],
        "plan": [2, None, 3],
        "member": [True, False, None],
        "rate": np.array([0.1, 0.25, np.nan], np.float32),
        "cohort": pd.to_datetime(["2026-03-04", None, "2026-03-05"]),
    }
)
WRITERS = {
    "csv": lambda path: TABLE.to_csv(path, index=False),
    "tsv": lambda path: TABLE.to_csv(path, sep="\t", na_rep="\\N"),
    "jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True, date_format="iso", double_precision=6),
    "xlsx": lambda path: TABLE.to_excel(path, index=False),
    "parquet": TABLE.to_parquet,
}
SEGMENTS = {
    "plan": ["2", "__missing__", "3"],
    "member": ["true", "false", "__missing__"],
    "rate": ["0.1", "0.25", "__missing__"],
    "cohort": ["2026-03-04", "__missing__", "2026-03-05"],
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_table_has_the_same_categories_however_pandas_saves_it(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"table.{suffix}")
    batch = read(path, segments=[*SEGMENTS], features=dict.fromkeys(SEGMENTS, "categorical"))
    for at, expected in enumerate(SEGMENTS.values()):
        assert column(batch, f"segment_{at}") == column(batch, f"feature_{at}") == expected


def test_categoricals_in_memory_are_their_values():
    table = TABLE.astype({"plan": "category", "member": "category"}).assign(band=pd.cut(TABLE.score, [0, 0.5, 1]))
    report = evaluate(table, task="binary", segments=["plan", "member", "band"])
    found = report["models"]["model"]["versions"]["default"]["segments"]
    assert ({*found["plan"]}, {*found["member"]}) == ({*SEGMENTS["plan"]}, {*SEGMENTS["member"]})
    assert len(found["band"]) == 2


def test_typed_and_written_values_are_one_segment_and_leading_zeros_are_not():
    given = [7, 7.0, "7", "7.0", b" 7.0", Decimal("7.00"), "007", True, "True", "TRUE", date(2026, 3, 4)]
    typed = replace(records("prediction", [None] * len(given), START), payloads=scored("plan", given))
    batch = Decoder({"m": binary(segments="plan")}).decode(typed)
    assert column(batch, "segment_0") == ["7"] * 6 + ["007"] + ["true"] * 3 + ["2026-03-04"]


def test_live_json_has_not_drifted_from_a_pandas_hold_out(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        {"id": at, "score": score, "label": int(at % 2), "plan": [1, 2, None][at % 3], "member": at % 5 == 0}
        for at, score in enumerate(random.random(1500).tolist())
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "held.csv", index=False)
    features = {"plan": "categorical", "member": "categorical"}
    with Driver(tmp_path, {"task": "binary", "features": features, "reference": tmp_path / "held.csv"}) as driver:
        driver.feed(rows, at=START + MINUTE)
        driver.advance(START + 10 * MINUTE)
        drift = driver.version()["drift"]
        assert [(drift[name]["distance"], drift[name]["unseen_rate"]) for name in features] == [(0, 0), (0, 0)]
        assert [alert["name"] for alert in driver.report()["alerts"]] == []


@pytest.mark.parametrize("segment", ["plan=2.0", {"plan": 2.0}, "member=True", {"member": True}])
def test_a_limit_finds_its_segment_value_in_any_spelling(tmp_path, segment):
    limit = {"metric": "recall", "below": 0.5, "segment": segment}
    settings = {"task": "binary", "segments": ["plan", "member"], "labels": {"mature_after": "1m"}, "alerts": [limit]}
    with Driver(tmp_path, settings) as driver:
        driver.feed([{"id": at, "score": 0.1, "label": 1, "plan": 2, "member": True} for at in range(40)])
        driver.advance(START + 5 * MINUTE)
        [alert] = driver.report()["alerts"]
    assert alert["segment"] in ({"plan": "2"}, {"member": "true"})


def test_a_threshold_finds_its_version_in_any_spelling_and_the_version_keeps_its_own():
    batch = decode(scored("version", [2, "2", "2.0", "1.0", "1.10", " "]), threshold={"2.0": 0.9, "1.1": 0.9})
    assert column(batch, "served") == [0, 0, 0, 1, 1, 1]
    assert column(batch, "version") == ["2", "2", "2.0", "1.0", "1.10", "default"]


def test_a_hold_out_has_one_version_for_all_its_spellings(tmp_path):
    (tmp_path / "held.csv").write_text("version,score,label\n2.0,0.9,1\n2,0.1,0\n3.0,0.5,1\n")
    [held] = read_references({"m": binary(reference={"2": tmp_path / "held.csv"})})["m"].values()
    assert sum(len(events.predictions) for events in held.events) == 2


def test_filters_classes_and_label_words_in_any_spelling():
    cities = ["São Paulo", "Sa\u0303o\xa0Paulo", "Faro", None]
    assert decode(scored("city", cities), predictions={"where": {"city": cities[1]}}).skipped == 2
    assert decode(scored("city", [None, "", math.nan, "Faro"]), predictions={"where": {"city": ""}}).skipped == 1
    labels = [{"id": at, "label": city} for at, city in enumerate(cities[:3])]
    assert column(decode(labels, "outcome", classes=["Faro", "São Paulo"]), "value", "outcome_fields") == [1, 1, 0]
    assert column(decode([{"id": 1}], "outcome", outcomes={"label": "True"}), "value", "outcome_fields") == [1]


@pytest.mark.parametrize("empty", [None, "", math.nan, "NULL", "\\N"])
def test_an_empty_cell_is_missing_in_every_field(empty):
    optional = ["model", "version", "arm", "unit", "ts", "label", "relevance", "outcome_ts", "plan", "amount"]
    settings = {"segments": "plan", "features": {"amount": "numeric"}}
    for task, event in {"binary": {"id": 1, "score": 0.5}, "ranking": {"id": 1, "items": ["a"]}}.items():
        batch, expected = (
            decode([row], task=task, **settings) for row in (event | dict.fromkeys(optional, empty), event)
        )
        assert str(batch) == str(expected)
    assert [each.reason for each in decode([{"id": empty, "score": 0.5}]).rejects] == ["missing_id"]
    click = {"id": 1, "item": None}
    found, expected = (
        decode([row], "outcome", task="ranking") for row in (click | {"item": empty, "event_id": empty}, click)
    )
    assert str(found) == str(expected)


def test_lists_as_pandas_writes_them_in_a_cell():
    given = [["a", "b"], str(["a", "b"]), str(np.array(["a", "b"]))]
    batch = decode(scored("items", given), task="ranking")
    first, second = column(batch, "output")
    assert (first, [each.reason for each in batch.rejects]) == (second, ["bad_items"])


NUMBERS = {
    "1,234.56": 1234.56,
    "-1,234,567": -1234567,
    "1.234,56": 1234.56,
    "1.234.567": 1234567,
    "1 234,5": 1234.5,
    "1\u202f234": 1234,
    "1'234.5": 1234.5,
    "12,34,567.5": 1234567.5,
    "0,125": 0.125,
    "1234,567": 1234.567,
    "\N{MINUS SIGN}1.5": -1.5,
    "\uff10\uff0e\uff15": 0.5,
    "1.234": 1.234,
}


def test_a_number_that_can_be_read_only_one_way_is_read():
    batch = decode(scored("amount", NUMBERS), features={"amount": "numeric"})
    assert column(batch, "feature_0") == [*NUMBERS.values()]
    batch = decode(scored("prediction", ["1,234", "1,2,3", "12.34.56", "$5"]), task="regression")
    assert len(batch.rejects) == 4
    assert "'1,234' may be 1.234 or 1234" in batch.rejects[0].detail


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "1,234.5", "1.234"], [1234, 1234.5, 1.234]),
        (["1.234", "1.234,5", "1,234"], [1234, 1234.5, 1.234]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "5.5"], [5.5]),
    ],
)
def test_other_numbers_of_a_column_settle_its_separators(tmp_path, delimiter, cells, expected):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["id", "prediction"], *enumerate(cells)])
    (tmp_path / "a.csv").write_text(text.getvalue())
    batch = read(tmp_path / "a.csv", task="regression")
    assert (column(batch, "output"), len(batch.rejects)) == ([[each] for each in expected], len(cells) - len(expected))


@pytest.mark.parametrize(("stored", "hour"), [("UTC", 12), ("Asia/Tokyo", 12), (None, 17)])
def test_the_stated_zone_is_only_for_times_that_have_none(tmp_path, stored, hour):
    times = pa.array([NOON], pa.timestamp("ns", stored))
    pq.write_table(pa.table({"customer": [1], "ts": times, "score": [0.5]}), tmp_path / "a.parquet")
    for key in ("customer", ["customer", "ts"]):
        batch = read(tmp_path / "a.parquet", time={"zone": "America/New_York"}, fields={"id": key})
        assert column(batch, "ts") == [NOON.timestamp() * 10**6 + (hour - 12) * HOUR]


def test_ids_keep_the_hashes_that_stored_predictions_have(tmp_path):
    given = {7: "7", 8.0: "8", "7.0": "7.0", "007": "007", "True": "True", " a": " a"}
    assert column(decode([{"id": key, "score": 0.5} for key in given]), "id_hi") == [*map(hash_of, given.values())]
    pq.write_table(pa.table({"customer": [1], "ts": [NOON], "score": [0.5]}), tmp_path / "a.parquet")
    batch = read(tmp_path / "a.parquet", fields={"id": ["customer", "ts"]})
    assert column(batch, "id_hi") == [hash_of("1\x1f2026-03-01T12:00:00")]


def test_an_effect_has_one_unit_for_all_its_spellings_and_none_for_an_empty_cell(tmp_path, capsys):
    def estimate(spell):
        random = np.random.default_rng(0)
        rows = [
            f"{spell(unit, post)},{unit % 2},{post},{random.random() + unit}" for unit in range(12) for post in (0, 1)
        ]
        (tmp_path / "a.csv").write_text("\n".join(["store,pilot,after,sales", *rows, f"{spell(None, 1)},1,1,5"]))
        did(tmp_path / "a.csv", "sales", "pilot", "after", "store", as_json=True)
        return json.loads(capsys.readouterr().out)

    expected = estimate(lambda unit, post: "" if unit is None else unit)
    assert expected["left_out"] == {"store": 1}
    assert estimate(lambda unit, post: "\\N" if unit is None else float(unit) if post else unit) == expected


STRUCTURED = {"specversion": "1.0", "id": "t1", "source": "/x", "type": "scored", "data": {"score": 0.25}}


@pytest.mark.parametrize(
    ("media", "score"),
    [("application/cloudevents+json; charset=UTF-8", 0.25), (None, 0.25), ("application/json", 0.75)],
)
def test_the_content_type_says_whether_a_cloudevent_is_structured(media, score):
    headers = {"ce_specversion": "1.0", "ce_id": "t1"} | ({"Content-Type": media} if media else {})
    sent = replace(records("prediction", [STRUCTURED | {"score": 0.75}], START), envelope=lambda at: (None, headers))
    batch = Decoder({"m": binary(predictions={"format": "cloudevents"})}).decode(sent)
    assert column(batch, "output") == [[score]]


def test_a_record_that_makes_the_decoder_raise_is_rejected_alone(tmp_path, monkeypatch):
    def faulty(columns):
        if any("poison" in document for document in columns.documents):
            raise ZeroDivisionError
        return sound(columns)

    sound, random = tables.read_ids, np.random.default_rng(0)
    monkeypatch.setattr(tables, "read_ids", faulty)
    rows = [{"score": round(random.random(), 2), "label": at % 2} for at in range(101)]
    sent = records("prediction", [row | {"poison": 1} if at == 70 else row for at, row in enumerate(rows)], START)
    with Driver(tmp_path, {"task": "binary", "fields": {"id": "$key"}}) as driver:
        batch = driver.decoder.decode(replace(sent, envelope=lambda at: (f"k{at}", {})))
        assert [(each.origin, each.reason) for each in batch.rejects] == [("record 70", "undecodable")]
        assert driver.ingest(batch, START)["accepted"] == 100
        del rows[70]
        expected = roc_auc_score([row["label"] for row in rows], [row["score"] for row in rows])
        assert values(driver.total())["auc"] == pytest.approx(expected)


def test_a_last_row_of_totals_is_counted_and_is_no_event(tmp_path):
    (tmp_path / "a.csv").write_text("id,prediction,label\ntotal,1,2\nb,3,4\nGrand Total,4,6\n,,\n")
    batch = read(tmp_path / "a.csv", task="regression")
    assert column(batch, "output") == [[1], [3]]
    assert [(each.origin[-6:], each.reason) for each in batch.rejects] == [("line 4", "bad_row")]


def test_a_version_and_an_arm_are_one_in_any_spelling_and_keep_the_first(tmp_path):
    (tmp_path / "held.csv").write_text("score,label\n0.9,1\n0.1,0\n")
    experiment = {"control": "1", "arms": "2", "metrics": "accuracy"}
    settings = {"task": "binary", "reference": {"2": tmp_path / "held.csv"}, "experiments": {"x": experiment}}
    settings["labels"] = {"mature_after": "1m"}
    with Driver(tmp_path, settings) as driver:
        for given in (["1.0", "2.0", 2], [1, "2", "2.0", "1.0"]):
            driver.feed([row | {"id": f"{given}{row['id']}", "label": 1} for row in scored("version", given)])
        assert driver.feed([{"id": "['1.0', '2.0', 2]0", "score": 0.5, "version": 1}]) == {"duplicate": 1}
        driver.advance(START + HOUR)
        versions = driver.model()["versions"]
        assert {name: each["total"]["predictions"] for name, each in versions.items()} == {"1.0": 3, "2.0": 4}
        assert [bool(each["offline"]) for each in versions.values()] == [False, True]
        arms = driver.report()["experiments"]["x"]["traffic"]
        assert {name: each["predictions"] for name, each in arms.items()} == {"1": 3, "2": 4}
