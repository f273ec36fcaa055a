"""Small files that expand to too much, read by a command whose memory and CPU time are capped."""

import bz2
import gzip
import io
import json
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from openpyxl import Workbook

from monitor.core.errors import UserError
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files
from tests.scenario.limits.capped import capped_command

MIB = 1 << 20
SHEET = "xl/worksheets/sheet1.xml"
HEADER = b'<row><c t="inlineStr"><is><t>id</t></is></c><c t="inlineStr"><is><t>score</t></is></c></row>'
NOISE = np.random.default_rng(0).bytes(MIB)


def compressed(compress, head, filling, mebibytes):
    """Build a large compressed file cheaply, from repeated frames, which decompress as one stream."""
    return compress(head) + compress(filling * (MIB // len(filling))) * mebibytes


def workbook(*rows, padding=b""):
    """Build a workbook. `rows` is the sheet's XML in pieces. `padding` enlarges the file, as a picture would."""
    Workbook().save(empty := io.BytesIO())
    with ZipFile(empty) as parts, ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as archive:
        for name in {*parts.namelist()} - {SHEET}:
            archive.writestr(name, parts.read(name))
        archive.writestr("xl/media/image1.png", padding)
        with archive.open(SHEET, "w") as sheet:
            sheet.write(b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData>')
            sheet.writelines([HEADER, *rows, b"</sheetData></worksheet>"])
    return file.getvalue()


def long_cell(mebibytes):
    return [b'<row><c t="inlineStr"><is><t>', *[b"x" * MIB] * mebibytes, b"</t></is></c></row>"]


def parquet(extra, **options):
    file = io.BytesIO()
    table = pa.table({"score": pa.repeat(0.5, len(extra)), "extra": extra})
    pq.write_table(table, file, compression="zstd", store_schema=False, **options)
    return file.getvalue()


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def in_one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


BY_PREFIX = {"use_dictionary": False, "column_encoding": {"extra": "DELTA_BYTE_ARRAY"}}
BOMBS = {
    "line.jsonl.gz": (lambda: compressed(gzip.compress, b'{"id": "', b"x", 1000), "over 500 times its size"),
    "blank.csv.bz2": (lambda: compressed(bz2.compress, b"id,score\n", b"\n", 1000), "over 500 times its size"),
    "rows.csv.zst": (lambda: compressed(zstandard.compress, b"id,score\n", b"1,0\n", 5000), "over 500 times its size"),
    "short-line.jsonl.gz": (lambda: compressed(gzip.compress, b'{"id": "', b"x", 60), "longer than 16 MiB"),
    "cell.csv.gz": (lambda: compressed(gzip.compress, b"id,score\n", b"x", 60), "longer than 16 MiB"),
    "quoted.csv.gz": (
        lambda: compressed(gzip.compress, b'id,score\n"', b"x" * 63 + b"\n", 60),
        "field larger than field limit",
    ),
    "one-row.csv.gz": (
        lambda: compressed(gzip.compress, b"id,score\n", b'"' + b"x" * 60 + b'\n",', 60),
        "row at line 2 is longer than 16 MiB",
    ),
    "columns.csv.gz": (lambda: compressed(gzip.compress, b"id,score", b",x", 2), "the limit is 20,000"),
    "cell.xlsx": (lambda: workbook(*long_cell(70)), "over 100 times its size"),
    "cell-and-picture.xlsx": (lambda: workbook(*long_cell(70), padding=NOISE), "an entry of over 16 MiB"),
    "far-row.xlsx": (lambda: workbook(b'<row r="2000000000"><c><v>1</v></c></row>'), "over 1,048,576 rows"),
    "damaged.xlsx": (lambda: workbook(b"<row><c>"), "the workbook is damaged"),
    "text.parquet": (lambda: parquet(repeated("x" * MIB, 2000)), "over 1,000 times its size"),
    "nested.parquet": (lambda: parquet(in_one_list(repeated("x" * MIB, 2000))), "over 1,000 times its size"),
    "prefixes.parquet": (lambda: parquet(pa.repeat("x" * MIB, 80), **BY_PREFIX), "over 1,000 times its size"),
    "nulls.parquet": (lambda: parquet(in_one_list(pa.nulls(9_000_000, pa.int8()))), "over 1,000 times its size"),
    "row.parquet": (lambda: parquet(pa.array(["x" * 17 * MIB])), "a row would expand to over 16 MiB"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_file_past_a_limit_is_refused(tmp_path, name):
    make, words = BOMBS[name]
    (tmp_path / name).write_bytes(make())
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary}}")
    done = capped_command("replay", tmp_path / "monitor.yml", tmp_path / name)
    assert (done.returncode, words in done.stderr) == (2, True), done.stderr[-1000:]


def read(path):
    return Files([(path, "prediction")], Headers(frozenset({"id", "score"}), frozenset(), frozenset())).read()


def test_a_large_compressed_file_of_an_ordinary_ratio_is_read_whole_in_parts(tmp_path):
    lines = [f"{at},0.5,{NOISE[at * 999 : at * 999 + 999].hex()}{'x' * 100_000}\n" for at in range(800)]
    (tmp_path / "a.csv.zst").write_bytes(zstandard.compress(("id,score,note\n" + "".join(lines)).encode()))
    sizes = [len(records.payloads) for records in read(tmp_path / "a.csv.zst")]
    assert (sum(sizes), max(sizes) < 200) == (800, True)


def test_a_file_that_begins_to_expand_only_later_is_refused_then(tmp_path):
    line = json.dumps({"id": 1, "note": "x" * (MIB - 30)}).encode() + b"\n"
    start = zstandard.compress(json.dumps({"id": NOISE[:200_000].hex()}).encode() + b"\n")
    (tmp_path / "a.jsonl.zst").write_bytes(start + zstandard.compress(line) * 1000)
    with pytest.raises(UserError, match="over 500 times its size"):
        sum(1 for _ in read(tmp_path / "a.jsonl.zst"))


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"row_group_size": 7}, {"version": "1.0"}])
def test_measuring_parquet_changes_no_row(tmp_path, options):
    rows = [
        {"id": f"p{at}", "tags": [("k", "v" * at)], "items": [{"sku": "a"}] * (at % 3), "none": None, "raw": b"\xff"}
        for at in range(30)
    ]
    kinds = {"id": pa.large_string(), "tags": pa.map_(pa.string(), pa.string()), "none": pa.null(), "raw": pa.binary()}
    schema = pa.schema(kinds | {"items": pa.list_(pa.struct({"sku": pa.string()}))})
    pq.write_table(pa.Table.from_pylist(rows, schema), tmp_path / "a.parquet", **options)
    found = [row for records in read(tmp_path / "a.parquet") for row in records.payloads]
    assert found == [row | {"tags": dict(row["tags"])} for row in rows]
