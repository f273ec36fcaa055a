"""A file gives the same events however people and their tools save it, or an error that names the cause."""

import bz2
import gzip
import io
import json
from datetime import UTC, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.ingest.batch import Batch
from monitor.ingest.decoder import Decoder
from monitor.ingest.files import formats, reader
from monitor.ingest.files.headers import Headers
from tests.driver import column

CSV = "id,ts,score,label,city\n007,2026-03-01T12:00:00Z,0.25,0,São Paulo\n7,2026-03-01T12:00:01Z,0.875,1,Faro\n"
ROWS = [
    {"id": "007", "ts": "2026-03-01T12:00:00Z", "score": 0.25, "label": 0, "city": "São Paulo"},
    {"id": 7, "ts": "2026-03-01T12:00:01Z", "score": 0.875, "label": 1, "city": "Faro"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
NOON = 1_772_366_400 * 10**6


def parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


PARQUET = parquet(
    ID=["007", "7"],
    ts=pa.array([NOON * 1000 + 1, (NOON + 10**6) * 1000], pa.timestamp("ns", "Asia/Tokyo")),
    score=[Decimal("0.250"), Decimal("0.875")],
    label=[False, True],
    features=[{"city": "São Paulo"}, {"city": "Faro"}],
)
SAVED = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": CSV.replace(",", ";"),
    "decimal-commas.csv": CSV.replace(",", ";").replace(".", ","),
    "tabs.txt": CSV.replace(",", "\t").replace(".", ","),
    "quoted.csv": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "padded.csv": CSV.replace(",", " , "),
    "title.csv": "Scores, March\n\n" + CSV + ",,,,\n\n",
    "padded-title.csv": "Scores for March,,,,\n,,,,\n" + CSV,
    "mixed-line-ends.csv": CSV.replace("\n", "\r\n", 1),
    "capitals.csv": CSV.replace("id,ts,score", "ID,Ts,Score"),
    "pandas-index.csv": "".join(f"{at or ''},{line}\n" for at, line in enumerate(CSV.splitlines())),
    "concatenated.csv": CSV.replace("\n7", "\nid,ts,score,label,city\n7"),
    "plain.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip(),
    "no-suffix": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "plain.csv.gz": gzip.compress(CSV.encode(), mtime=0),
    "plain.csv.bz2": bz2.compress(CSV.encode()),
    "plain.jsonl.zst": zstandard.compress(LINES.encode()),
    "typed.parquet": PARQUET,
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        model = ModelSettings.model_validate({"task": "binary", "segments": "city"} | settings)
        batch = Batch()
        for records in reader.Files([(path, "prediction")], Headers.for_models([model])).read():
            batch.extend(Decoder({"m": model}).decode(records))
        return batch

    return read


def rejects(batch):
    return [(reject.origin.rpartition("/")[2], reject.reason) for reject in batch.rejects]


@pytest.mark.parametrize("name", SAVED)
def test_every_form_gives_the_same_events(read, name):
    batch = read(name, SAVED[name])
    assert batch.rejects == []
    assert column(batch, "ts") == [NOON, NOON + 10**6]
    assert column(batch, "output") == [[0.25], [0.875]]
    assert column(batch, "value", "outcome_fields") == [0, 1]
    assert column(batch, "segment_0") == ["São Paulo", "Faro"]
    assert column(batch, "id_hi") == column(read("reference.jsonl", LINES), "id_hi")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.csv",
            'Title\nid,score,city\n1,0.5,"two\nlines"\n\n2,high,x\n3,0.5\n4,0.5,x,y\n5,0.5,x\n',
            [("a.csv, line 6", "bad_score"), ("a.csv, line 7", "bad_row"), ("a.csv, line 8", "bad_row")],
        ),
        (
            "a.jsonl",
            '{"id":\n\n[]\n' + LINES,
            [("a.jsonl, line 1", "invalid_json"), ("a.jsonl, line 3", "not_an_object")],
        ),
        ("a.parquet", parquet(id=[1, 2, 3], score=[0.5, 7, 0.5]), [("a.parquet, row 2", "bad_score")]),
    ],
    ids=["csv", "json", "parquet"],
)
def test_a_bad_row_is_named_by_its_line_and_the_rest_are_read(read, monkeypatch, name, content, expected):
    monkeypatch.setattr(reader, "ROW_BATCH_SIZE", 2)
    batch = read(name, content)
    assert (rejects(batch), len(column(batch, "ts"))) == (expected, 2)


def test_no_line_is_lost_between_blocks(read, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE_LENGTH", 200)
    assert column(read("a.jsonl", LINES * 50), "position") == list(range(1, 101))


def test_a_comma_that_may_mark_thousands_is_not_guessed_at(read):
    batch = read("a.csv", 'id,prediction\n1,"1,234"\n2,5.5\n', task="regression")
    assert (rejects(batch), column(batch, "output")) == ([("a.csv, line 2", "bad_prediction")], [[5.5]])


@pytest.mark.parametrize(("other", "expected"), [("5,5", [[5.5]]), ("5.5", [[1.234], [5.5]])])
def test_a_point_that_may_mark_thousands_is_not_guessed_at(read, other, expected):
    batch = read("a.csv", f"id;prediction\n1;1.234\n2;{other}\n", task="regression")
    assert column(batch, "output") == expected
    assert ["thousands separators" in reject.detail for reject in batch.rejects] == [True] * (2 - len(expected))


def test_columns_are_found_under_the_names_in_fields(read):
    content = parquet(day=[datetime(2026, 3, 1, 12, tzinfo=UTC)], id=[1], **{"P (fraud)": [0.75]})
    batch = read("a.parquet", content, fields={"score": "p (fraud)", "ts": "day"})
    assert (column(batch, "output"), column(batch, "ts")) == ([[0.75]], [NOON])


@pytest.mark.parametrize("name", ["empty.csv", "empty.jsonl"])
def test_an_empty_file_has_no_rows(read, name):
    assert read(name, "") == Batch()


UNREADABLE = {
    "latin.csv": (CSV.encode("latin-1"), "UTF-8"),
    "wide.csv": (CSV.encode("utf-16"), "UTF-8"),
    "wide-unmarked.csv": (CSV.replace("ã", "a").encode("utf-16-le"), "UTF-8"),
    "wide.jsonl": (LINES.encode("utf-16"), "UTF-8"),
    "headless.csv": (CSV.partition("\n")[2], "name your columns under `fields`"),
    "twice.csv": (CSV.replace("label", "score"), "2 columns are called score"),
    "open-quote.csv": (CSV.replace("São", '"São'), "line 2.*quotation mark"),
    "book.xlsx": (b"PK", "it is not an .xlsx workbook"),
    "book.xls": (b"", "save it as CSV"),
    "cut.csv.gz": (SAVED["plain.csv.gz"][:-20], "[Tt]runcated"),
    "cut.parquet": (PARQUET[:-20], "Parquet"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_is_named_with_the_cause(read, name):
    content, words = UNREADABLE[name]
    with pytest.raises(UserError, match=f"Cannot read .*{name}: .*{words}"):
        read(name, content)
