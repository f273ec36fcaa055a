"""Which files a folder or a pattern has, in what order, and how their rows are read."""

import glob
import gzip
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.ingest.files import listing
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.listing import list_files
from monitor.ingest.files.reader import Files

HEADERS = Headers.for_models([ModelSettings(task="binary")])
EVENT = b'{"id": "a", "score": 0.5}\n'


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(*names, content=EVENT):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def names(*predictions):
    return [file.path for file, _ in list_files(predictions).files]


def rows(location, headers=HEADERS):
    return [row for records in Files(list_files([location]).files, headers).read() for row in records.payloads]


def test_files_come_in_the_order_in_which_they_were_written():
    ordered = ["d/a.log.10.gz", "d/a.log.2", "d/a.log", "d/b.log.2026-03-04", "d/b.log.2026-03-05", "d/b.log"]
    ordered += ["d/hour=9/part-2.csv", "d/hour=9/part-10.csv", "d/hour=10/000000_0"]
    write(*random.Random(0).sample(ordered, len(ordered)))
    assert names("d") == ordered


def test_what_holds_no_events_is_left_out_and_counted():
    write("d/a.jsonl", "d/_SUCCESS", "d/.a.jsonl.crc", "d/_temporary/0/b.jsonl", "d/b.jsonl.tmp", "d/README.md")
    write("d/manifest.json", "d/schema/schema.1.log", "d/_day=1/c.jsonl")
    write("d/empty.jsonl", content=b"")
    Path("d/gone").symlink_to("nowhere")
    Path("d/self").symlink_to("self")
    Path("d/schema/up").symlink_to("..")
    Path("d/current.jsonl").symlink_to("a.jsonl")
    os.mkfifo("d/pipe")
    listed = list_files(["d"])
    assert [file.path for file, _ in listed.files] == ["d/_day=1/c.jsonl", "d/a.jsonl"]
    assert listed.notes == [
        "Left out of d: 3 hidden, such as d/.a.jsonl.crc; 1 of another type (d/README.md); "
        "1 unfinished (d/b.jsonl.tmp); 2 reached again by a link, such as d/current.jsonl; 1 empty (d/empty.jsonl); "
        "2 missing or a broken link, such as d/gone; 2 metadata, such as d/manifest.json; 1 not a plain file (d/pipe)."
    ]
    assert names("d/*.tmp", "d/_temporary") == ["d/b.jsonl.tmp", "d/_temporary/0/b.jsonl"]


def test_a_name_that_exists_is_no_pattern():
    write("a[1].jsonl", "a1.jsonl", "*.csv", "b.csv", "run [2]/x.jsonl", "run 2/x.jsonl")
    assert names("a[1].jsonl", "*.csv", "run [2]/*.jsonl") == ["a[1].jsonl", "*.csv", "run [2]/x.jsonl"]
    assert names("a[12].jsonl") == ["a1.jsonl"]


def test_random_patterns_match_what_glob_does():
    generator = random.Random(1)
    for _ in range(40):
        write(
            "/".join([*generator.choices(["a", "b", "ab"], k=generator.randrange(4)), generator.choice("xy") + ".csv"])
        )
    for _ in range(200):
        parts = generator.choices(
            ["*", "**", "a", "a*", "?", "[ab]", "[!a]*", "*.csv", "x*", "["], k=generator.randint(1, 3)
        )
        matches = glob.glob(pattern := "/".join(parts), recursive=True)  # noqa: PTH207
        expected = {str(file) for match in map(Path, matches) for file in (match, *match.rglob("*")) if file.is_file()}
        if parts[-1] == "**" and len(parts) > 1:
            continue  # Python's versions differ on whether `x.csv/**` has the file.
        if expected:
            assert sorted(names(pattern)) == sorted(expected), pattern
        else:
            with pytest.raises(UserError):
                names(pattern)


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("d", r"No file of events is in d\. Left out: 1 hidden \(d/_SUCCESS\)"),
        ("d/*.csv", r"No file of events matches d/\*\.csv\.$"),
        ("e/*.csv", "Cannot list e: No such file"),
        ("e", "Cannot read e: no such file"),
        ("gs://me:hunter2@logs/a", "starts with gs://"),
        ("s3://hunter2@logs/a", "Write a bucket's URL as"),
        ("s3://logs/a?secret_key=hunter2", "only these options"),
    ],
)
def test_a_location_without_files_is_an_error(location, message):
    write("d/_SUCCESS")
    with pytest.raises(UserError, match=message) as raised:
        list_files([location])
    assert "hunter2" not in str(raised.value)


def test_too_many_files_are_refused(monkeypatch):
    write("d/1", "d/2", "d/3")
    monkeypatch.setattr(listing, "MAX_FILES", 2)
    with pytest.raises(UserError, match="d has over 2 files"):
        list_files(["d"])


def test_a_file_belongs_to_the_more_precise_location():
    write("d/a.jsonl", "d/labels/b.jsonl", "d/labels.csv")
    listed = [(file.path, kind) for file, kind in list_files(["d"], ["d/labels", "d/*.csv"]).files]
    assert listed == [("d/a.jsonl", "prediction"), ("d/labels/b.jsonl", "outcome"), ("d/labels.csv", "outcome")]


@pytest.mark.parametrize(
    ("predictions", "outcomes"),
    [("d/**/*.jsonl", "d/labels"), ("d/*/*.jsonl", "d/*/*true*"), ("d/*/*", "d/*/*.gz.jsonl")],
)
def test_an_extension_does_not_make_predictions_of_outcomes(predictions, outcomes):
    write("d/scores/a.jsonl", "d/labels/true.gz.jsonl")
    listed = [(file.path, kind) for file, kind in list_files([predictions], [outcomes]).files]
    assert listed == [("d/scores/a.jsonl", "prediction"), ("d/labels/true.gz.jsonl", "outcome")]


def test_outcomes_that_would_all_be_read_as_predictions_are_refused():
    write("d/production/a.jsonl", "d/production/labels/b.jsonl")
    with pytest.raises(UserError, match="is left to read as outcomes"):
        list_files(["d/production"], ["d/*/labels"])


def test_tiny_files_share_a_batch_and_keep_their_places():
    write(*(f"d/{number}.jsonl" for number in range(300)), content=b"\n" + EVENT)
    [records] = Files(list_files(["d"]).files, HEADERS).read()
    assert list(map(records.origin, records.positions.tolist())) == [f"d/{n}.jsonl, line 2" for n in range(300)]


def test_each_format_is_read_and_an_unreadable_file_is_noted():
    event = json.loads(EVENT)
    write("d/a.log.2026-03-04", content=b"Started\n" + EVENT)
    write("d/b.json", content=json.dumps(event, indent=2).encode())
    write("d/c.json", content=json.dumps([event, event], indent=2).encode())
    write("d/d.jsonl.gz", content=gzip.compress(EVENT)[:-9])
    write(os.fsdecode(b"d/e\xff.log.1.gz"), content=gzip.compress(EVENT))
    write("d/f.csv", content=b'id,score\nx,1\ny,1\n"z,1\n')
    files = Files(list_files(["d"]).files, HEADERS)
    read = [row["id"] if isinstance(row, dict) else row.reason for records in files.read() for row in records.payloads]
    assert read == ["invalid_json", *"aaaaax"]
    truncated, unquoted = files.unreadable.values()
    assert truncated.startswith("Cannot read d/d.jsonl.gz: ")
    assert unquoted.endswith("is a quotation mark left open? It was read up to line 2.")


def test_partitions_become_columns():
    table = pa.table({"id": ["a", "b", "c"], "version": ["v 1", "v/2", None], "score": [0.1, 0.2, 0.3]})
    pq.write_to_dataset(table, "d", partition_cols=["version"])
    assert sorted(rows("d"), key=lambda row: row["id"]) == table.to_pylist()
    write("e/id=b/Version=v3/a.jsonl")
    assert rows("e") == [{"id": "a", "version": "v3", "score": 0.5}]
    assert rows("e/id=b/Version=v3/a.jsonl") == [{"id": "a", "score": 0.5}]


def test_a_row_has_its_path_only_if_a_model_reads_it(tmp_path):
    write("d/a.jsonl")
    reading = Headers.for_models([ModelSettings(task="binary", fields={"version": "$path"})])
    assert rows("d", reading) == [json.loads(EVENT) | {"$path": f"{tmp_path}/d/a.jsonl"}]
    assert rows("d") == [json.loads(EVENT)]
