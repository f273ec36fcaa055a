"""Properties that must hold for any event, and regression cases that fuzzing example."""

import json
import math
from bisect import bisect_left
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.ingest import json as ingest_json
from tests.unit.ingest.fuzzing import (
    FIELDS,
    ODD,
    SHARED,
    TASKS,
    TYPED,
    WRAPPING,
    Case,
    case,
    check_counting,
    check_decoding,
    check_path,
    decoded,
    valid,
)

TEXT = st.text('019-:TZ. e"[]{}\\aé,+', max_size=12)
GOOD = {"id": 1, "score": 0.5, "label": 1}
BINARY = {"task": "binary"}
CLOUD = BINARY | {"predictions": {"format": "cloudevents"}}


class Source:
    def __init__(self, draw):
        self._draw = draw

    def below(self, count):
        return self._draw(st.sampled_from(range(count)))

    def text(self):
        return self._draw(TEXT)


cases = st.composite(lambda draw: case(Source(draw)))()


@settings(max_examples=200)
@given(cases)
def test_each_record_is_one_event_reject_or_skip_whatever_is_beside_it(example):
    check_decoding(example)


@settings(max_examples=30)
@given(cases)
def test_what_is_accepted_can_be_counted_and_reported(tmp_path_factory, example):
    check_counting(example, tmp_path_factory.mktemp("state"))


def with_each_odd_value(event, keys):
    """Return a payload for every pair of field and odd value, which random search is slow to cover."""
    written = [json.dumps(event | {"id": f"{key} {at}", key: v}).encode() for key in keys for at, v in enumerate(ODD)]
    return written + [event | {"id": f"{key} {value!r}", key: value} for key in keys for value in TYPED]


@pytest.mark.parametrize("task", TASKS)
def test_each_odd_value_in_each_field(tmp_path, task):
    payloads = with_each_odd_value(valid(task.get("task"), 0), FIELDS)
    # A version's name is printed alike for every task, so one model prints them all.
    check_counting(Case(SHARED | task, "prediction", payloads), tmp_path, 3 if task else None)


@pytest.mark.parametrize("shape", ["cloudevents", "debezium"])
def test_each_odd_value_in_each_part_of_an_envelope(tmp_path, shape):
    envelope = {"specversion": "1.0", "data": {"score": 0.5, "label": 1}, "op": "c", "after": GOOD}
    model = BINARY | {"predictions": {"format": shape}, "outcomes": {"format": shape}}
    check_counting(Case(model, "prediction", with_each_odd_value(envelope, WRAPPING)), tmp_path)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["a", "b.", ".", "[", "]", "[0]", "[12]", "[01]", "[٣]", "[-1]", " ", "\n"])))
def test_any_text_is_a_path(parts):
    check_path("".join(parts))


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, list | dict) else 0


VALUES = st.recursive(TEXT | st.floats(), lambda x: st.lists(x) | st.dictionaries(TEXT, x), max_leaves=8)


@given(st.lists(VALUES, min_size=1, max_size=5))
def test_the_measured_shape_agrees_with_parsing(values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ingest_json, "_MARK_BATCH_SIZE", 7)
        assert ingest_json.json_shape(json.dumps(values).encode()) == (depth(values), len(values))


REGRESSIONS = [
    ({"task": "multiclass", "classes": ["a", "b"]}, {"id": 1, "probabilities": [{}, 1]}, "bad_probabilities"),
    (BINARY, {"id": 1, "map": {b"key": 1}}, "missing_output"),
    (BINARY, GOOD | {"id": Decimal("Infinity")}, "bad_id"),
    (CLOUD, {"specversion": "1.0", "data": GOOD, "$headers": math.nan}, None),
]


@pytest.mark.parametrize(("model", "payload", "reason"), REGRESSIONS)
def test_what_fuzzing_found(model, payload, reason):
    example = Case(model, "prediction", [payload], in_a_file=True)
    assert [reject.reason for reject in decoded(example, [0]).rejects] == ([reason] if reason else [])


def test_nesting_just_short_of_what_the_parser_takes_breaks_nothing_later():
    """Quoting such a value goes deeper into Python's stack than parsing it did."""

    def reasons(field, depths):
        payloads = [f'{json.dumps(GOOD)[:-1]}, "{field}": {"[" * n}{"]" * n}}}'.encode() for n in depths]
        return [each.reason for each in decoded(Case(BINARY, "prediction", payloads), [*range(len(depths))]).rejects]

    first = bisect_left(range(1_000_000), True, key=lambda depth: bool(reasons("unread", [depth])))
    assert first > ingest_json.MAX_DEPTH
    for field, reason in {"id": "bad_id", "label": "bad_label", "ts": "bad_ts", "model": "unknown_model"}.items():
        assert set(reasons(field, range(first - 10, first + 10))) == {reason, "too_deep"}
