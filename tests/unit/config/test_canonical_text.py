"""The canonical spelling of values, and the report's note on values that differ only by case or width."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.config.spelling import canonical_text, crossed_parts, crossed_value, lookalike_notes

SPELLINGS = {
    "2": ["2.0", "2.00", " 2 ", "2\0\0"],
    "0": ["-0.0", "0.0", "-0"],
    "12345678901234567890": ["12345678901234567890.0"],
    "100000": ["1E+05"],
    "1e-05": ["0.00001", "1E-05"],
    "0.1": [str(float(np.float32(0.1))), f"{0.1:.17g}"],
    "true": ["True", "TRUE"],
    "São Paulo": ["Sa\u0303o\xa0Paulo"],
    "2026-03-04": ["2026-03-04T00:00:00", "2026-03-04 00:00:00"],
    "2026-03-04T12:00:00": ["2026-03-04 12:00:00.000", "2026-03-04T12:00:00Z", "2026-03-04T14:00:00+02:00"],
    "__missing__": ["", " ", "NULL", "nan", "<NA>", "NaT", "\\N", "#N/A"],
}
APART = ["007", "7", "+7", "1.10", "1.1", "1e5", "0.12345678901234567891", "GERMANY", "NA", "None", "t", "1", "yes"]


@pytest.mark.parametrize("canonical", SPELLINGS)
def test_spellings_of_one_value(canonical):
    assert {canonical_text(text) for text in [canonical, *SPELLINGS[canonical]]} == {canonical}


def test_what_may_be_another_value_is_left_alone():
    assert [canonical_text(text) for text in APART] == APART


@given(st.text("019.-+eE :T", max_size=8) | st.floats().map(str) | st.floats(width=32).map(str))
def test_a_canonical_text_stays_as_it_is(text):
    assert canonical_text(canonical_text(text)) == canonical_text(text)


@given(st.lists(st.text("a/\\", min_size=1, max_size=4), min_size=2, max_size=3))
def test_a_crossed_value_gives_its_parts_back(parts):
    assert crossed_parts(crossed_value(parts)) == parts


def test_the_note_names_values_that_differ_by_case_or_width():
    wide = "\uff29\uff2f\uff33"
    assert lookalike_notes("os", ["Android", "7", "007", "1.1", "1.10"]) == []
    [note] = lookalike_notes("os", ["iOS", "Android", wide, "IOS", "web", "Web", "web"])
    assert f"counted apart: 'IOS' and 'iOS' and '{wide}'; 'Web' and 'web'." in note
    [note] = lookalike_notes("code", [case(f"x{at}") for at in range(100) for case in (str.lower, str.upper)])
    assert "; 95 more like them." in note
