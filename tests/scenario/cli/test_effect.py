"""`effect`, on published studies and on files with mistakes."""

import json

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests import data
from tests.running import command

DID = "--outcome", "y", "--treated", "treated", "--post", "post"
ROWS = ["1,0,0", "2,0,0", "2,0,1", "3,0,1", "5,1,0", "6,1,0", "9,1,1", "8,1,1"]


def did(folder, lines, *options):
    (folder / "rows.csv").write_text("\n".join(lines))
    return command("effect", "did", folder / "rows.csv", *DID, *options)


def test_card_and_krueger():
    columns = "--outcome", "fte", "--treated", "treated", "--post", "post", "--unit", "store"
    done = command("effect", "did", data.path("card_krueger.csv.gz"), *columns, "--json")
    found = json.loads(done.stdout)
    assert (found["effect"], found["se"]) == pytest.approx((2.75, 1.31), abs=0.005)
    assert (found["n"], found["left_out"]) == (794, {"fte": 26})
    assert "Left out 26 rows with no fte." in done.stderr


def test_lalonde(tmp_path):
    rows, expected = data.table("lalonde.csv.gz"), data.expected()["lalonde"]
    pq.write_table(rows.filter((pc.field("treat") == 1) | (pc.field("sample") == "cps1")), tmp_path / "cps.parquet")
    covariates = expected["cps1"]["linear"]["formula"].replace("+", ",")
    call = "effect", "match", tmp_path / "cps.parquet", "--outcome", "re78", "--treated", "treat"
    found = json.loads(command(*call, "--covariates", covariates, "--json").stdout)
    assert 0 < found["low"] < expected["experimental"]["estimate"] < found["high"]
    assert found["effect"] == pytest.approx(expected["cps1"]["linear"]["att_ties_averaged"])
    assert found["naive"] == pytest.approx(expected["cps1"]["naive"]["estimate"])

    done = command(*call, "--covariates", covariates)
    assert "Without matching, the difference is -8,498." in done.stdout
    assert "still differ in age (+0.40)" in done.stderr


def test_a_spreadsheets_file_with_gaps_and_a_ts_that_is_no_time(tmp_path):
    rows = [f"{y},5;{treated == '1'};{post};week" for y, treated, post in (row.split(",") for row in ROWS)]
    done = did(tmp_path, ["\ufeffSales by week", "Y;Treated;Post;ts", *rows, "n/a;1;1;week", "4;;1;week"])
    assert done.stdout.startswith("Effect on y: 2.000 (95% interval")
    assert "Left out 1 row with no y.\nLeft out 1 row with no treated." in done.stderr


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["y,treated,after", *ROWS], "has no column post; it has y, treated, after."),
        (["a,b,c", *ROWS], "no header has any of the columns y, treated, post"),
        (["y,treated,post", *ROWS[:4], *ROWS[6:]], "No usable row has treated = 1 and post = 0."),
        (["y,treated,post", *ROWS, "3,2,1"], "line 10: treated: '2' is not 0, 1, true or false."),
        (["y,treated,post", "12 kg,1,1", *ROWS], "line 2: y: '12 kg' is not a number."),
        (["y,treated,post", "1,1", *ROWS], "line 2: the row has 2 cells"),
        (["y,treated,post", ",1,1"], "Every row lacks a value, most often of y."),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, lines, words):
    done = did(tmp_path, lines)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
