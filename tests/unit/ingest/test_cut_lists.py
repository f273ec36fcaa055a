"""Tests which paths with an index are taken to read one row of a batch."""

import pytest

from monitor.config.model import ModelSettings
from monitor.ingest.decoder import Decoder
from monitor.ingest.structs import MIN_TYPED
from tests.driver import START, Driver, records

BINARY, REGRESSION = {"task": "binary"}, {"task": "regression"}
CLASSES = {"task": "multiclass", "classes": ["a", "b"]}
KSERVE = {"specversion": "1.0", "id": "e", "type": "org.kubeflow.serving.inference.response"}


def tensor(shape, *data):
    return {"name": "p", "shape": shape, "data": list(data)}


def verdict(model, fields, event, kind="prediction"):
    """Returns what becomes of an event, which must be the same when it is parsed into a dict and into a Struct."""
    decoder, found = Decoder({"m": ModelSettings.model_validate(model | {"fields": fields})}), set()
    for count in (1, MIN_TYPED):
        batch = decoder.decode(records(kind, [{"id": 1} | event] * count, START))
        warnings = [name for _, events in batch.events for name in events.data_warnings]
        found.add(" ".join({*(reject.reason for reject in batch.rejects), *warnings}))
    [only] = found
    return only


@pytest.mark.parametrize(
    ("model", "fields", "event"),
    [
        (BINARY, {"score": "predictions[0]"}, {"predictions": [0.08, 0.91, 0.4]}),
        (BINARY, {"score": "predictions[0]"}, {"predictions": [0.08, 0.91]}),
        (BINARY, {"score": "predictions[0][1]"}, {"predictions": [[0.9, 0.1], [0.2, 0.8]]}),
        (BINARY, {"score": "r.predictions[0]"}, {"r": {"instances": [1, 2], "predictions": [0.3, 0.7]}}),
        (BINARY, {"score": "outputs[0].data[1]"}, {"outputs": [tensor([2, 2], 0.9, 0.1, 0.2, 0.8)]}),
        (BINARY, {"score": "out.data[0][0]"}, {"out": tensor([2, 1], [0.9], [0.1])}),
        (CLASSES, {"probabilities": "predictions[0]"}, {"predictions": [[0.9, 0.1], [0.2, 0.8]]}),
        (
            REGRESSION | {"predictions": {"format": "cloudevents"}},
            {"prediction": "predictions[0]"},
            KSERVE | {"data": {"predictions": [3, 4]}},
        ),
        (
            REGRESSION | {"features": {"x": "numeric"}, "predictions": {"each": "predictions"}},
            {"prediction": "$element", "x": "$message.instances[0][0]"},
            {"instances": [[1], [2]], "predictions": [3, 4]},
        ),
    ],
)
def test_a_certain_batch_is_rejected(model, fields, event):
    assert verdict(model, fields, event) == "several_rows"


@pytest.mark.parametrize(
    ("model", "fields", "event"),
    [
        (BINARY, {"score": "outputs[0].p"}, {"outputs": [{"p": 0.1}, {"p": 0.9}]}),
        (BINARY, {"score": "outputs[0].data[0]"}, {"outputs": [tensor([3], 0.9, 0.1, 0.2)]}),
        (REGRESSION, {"prediction": "predictions[0]"}, {"predictions": [3, 4]}),
        (CLASSES, {"prediction": "classes[0]"}, {"classes": ["a", "b", "a"]}),
        ({"task": "ranking"}, {"items": "lists[0]"}, {"lists": [["a", "b"], ["c"]]}),
    ],
)
def test_a_possible_batch_is_counted_unless_the_settings_deny_it(model, fields, event):
    assert verdict(model, fields, event) == "lists_cut_to_first"
    assert verdict(model | {"predictions": {"each": False}}, fields, event) == ""


@pytest.mark.parametrize(
    ("model", "fields", "event"),
    [
        (BINARY, {"score": "probabilities[1]"}, {"probabilities": [0.3, 0.7]}),
        (BINARY, {"score": "predictions[0]"}, {"predictions": [0.3, 0.7]}),
        (BINARY, {"score": "predictions[0]"}, {"instances": [[1, 2]], "predictions": [0.3]}),
        (BINARY, {"score": "predictions[0][0]"}, {"predictions": [[0.3, 0.9]]}),
        (
            BINARY,
            {"score": "outputs[0].data[0]"},
            {"outputs": [tensor([1, 2], 0.9, 0.4), tensor([1], 1) | {"name": "q"}]},
        ),
        (BINARY, {"score": "out[0]"}, {"out": [0.3, "fraud"]}),
        (BINARY | {"features": {"x": "numeric"}}, {"x": "inputs[0]"}, {"score": 0.3, "inputs": [1, 2]}),
        (CLASSES, {"prediction": "top[0]"}, {"top": ["b", "a"]}),
        (CLASSES, {"prediction": "predictions[0].label"}, {"predictions": [{"label": "b"}, {"label": "a"}]}),
        (REGRESSION | {"quantiles": [0.1, 0.5]}, {"p10": "q[0]", "p50": "q[1]"}, {"q": [1, 2]}),
    ],
)
def test_a_position_within_one_answer_raises_no_complaint(model, fields, event):
    assert verdict(model, fields, event) == ""


def test_the_report_counts_cut_lists_and_names_the_remedy(tmp_path):
    with Driver(tmp_path, REGRESSION | {"fields": {"prediction": "y[0]", "label": "y[0]"}}) as driver:
        driver.feed([{"id": 1, "y": [1, 2]}, {"id": 2, "y": [1]}], [{"id": 1, "y": [1, 2]}])
        driver.restart()
        assert driver.model()["irregular"] == {"lists_cut_to_first": 1, "outcome_lists_cut_to_first": 1}
        assert all(f"`{kind}.each`" in str(driver.report()) for kind in ("predictions", "outcomes"))


def test_a_list_in_place_of_one_value_is_rejected_with_the_remedy():
    decoder = Decoder({"m": ModelSettings.model_validate(BINARY)})
    [reject] = decoder.decode(records("prediction", [{"id": 1, "score": [0.1, 0.2]}], START)).rejects
    assert reject.detail == "score: [0.1, 0.2] is not a number; if each entry is an event, set `each`"
