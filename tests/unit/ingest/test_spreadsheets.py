"""Excel workbooks, and inferring the order of day and month from a file's other dates."""

from datetime import UTC, datetime

import pytest
from openpyxl import Workbook

from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.runtime.replay.run import replay
from tests.driver import alike

TIMES = [datetime(2026, 3, day, 14, 5, tzinfo=UTC) for day in (3, 4, 25)]
ROWS = [["007", TIMES[0], 0.25, 0], ["7", TIMES[1], 0.75, 1], ["12345678901234567890", TIMES[2], 0.5, None]]
HEADER = ["id", "ts", "score", "label"]


def replayed(path, **settings):
    model = ModelSettings.model_validate({"task": "binary", "bucket": "1d", "windows": ["7d"]} | settings)
    return replay({"m": model}, [path])


def as_text(folder, pattern, rows=ROWS):
    lines = [f"{key},{time:{pattern}},{score},{'' if label is None else label}" for key, time, score, label in rows]
    (folder / "rows.csv").write_text("\n".join([",".join(HEADER), *lines]))
    return folder / "rows.csv"


def as_workbook(folder, rows):
    book = Workbook()
    book.active.append(["About this export"])
    sheet = book.create_sheet("Data")
    for row in [["Scores for March"], [], [name.title() for name in HEADER], *rows]:
        sheet.append([cell.replace(tzinfo=None) if isinstance(cell, datetime) else cell for cell in row])
    book.save(folder / "rows.xlsx")
    return folder / "rows.xlsx"


def test_a_workbook_gives_the_clean_files_report(tmp_path):
    expected = replayed(as_text(tmp_path, "%FT%TZ"))
    assert expected["events"]["accepted"] == 3
    assert replayed(as_workbook(tmp_path, ROWS)) == alike(expected)


def test_an_id_that_excel_has_rounded_is_refused(tmp_path):
    with pytest.raises(UserError, match="row 4: Excel has kept only 15 digits"):
        replayed(as_workbook(tmp_path, [[1234567890123456789, *ROWS[0][1:]]]))


@pytest.mark.parametrize(
    "pattern", ["%d/%m/%Y %H:%M", "%-m/%-d/%y %-I:%M %p", "%d-%m-%Y %T", "%d.%m.%Y %H:%M", "%d %b %Y %R"]
)
def test_a_later_date_settles_the_order(tmp_path, pattern):
    assert replayed(as_text(tmp_path, pattern)) == alike(replayed(as_text(tmp_path, "%FT%TZ")))


def test_where_none_does_the_setting_is_named_and_settles_it(tmp_path):
    expected = replayed(as_text(tmp_path, "%FT%TZ", ROWS[:2]))
    path = as_text(tmp_path, "%m/%d/%Y %H:%M", ROWS[:2])
    with pytest.raises(UserError, match=r"line 2: ts is 03/03/2026 14:05.*`time: \{format"):
        replayed(path)
    assert replayed(path, time={"format": "%m/%d/%Y %H:%M"}) == alike(expected)


def test_a_short_year_that_may_come_first_is_refused(tmp_path):
    with pytest.raises(UserError, match="ts is 26/03/03"):
        replayed(as_text(tmp_path, "%y/%m/%d"))


def test_rows_that_no_filter_wants_are_counted(tmp_path):
    events = replayed(as_text(tmp_path, "%F"), predictions={"where": {"label": "1"}})["events"]
    assert (events["read"], events["accepted"], events["skipped"]) == (3, 1, 2)


def test_day_numbers_are_not_taken_for_seconds(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("id,ts,score,label\na,46105.58,0.2,0\nb,,0.4,0\nc,46470,0.9,1\n")
    with pytest.raises(UserError, match=r"rows\.csv: line 2: ts is 46105\.58.*time: \{format: s\}"):
        replayed(path)
    path.write_text("id,ts,score,label\na,46105.58,0.2,0\nc,46470,0.9,1\n")
    assert replayed(path, time={"format": "s"})["events"]["accepted"] == 2
    path.write_text("id,ts,score,label\na,46105,0.2,0\nc,172000,0.9,1\n")
    assert replayed(path)["events"]["accepted"] == 2
