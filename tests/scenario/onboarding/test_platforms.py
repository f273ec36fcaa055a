"""From a folder of a serving platform's logs to a report, by `init` and `replay`, and what `check` says of them."""

import json
import re
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import pytest
import yaml
from sklearn.metrics import roc_auc_score

from monitor.cli.check import check
from monitor.cli.init import init
from monitor.config.load import load
from monitor.config.model import ModelSettings
from monitor.config.source import OutcomeSource, Source
from monitor.core.errors import UserError
from monitor.core.times import DAY, MINUTE, iso
from monitor.ingest.batch import Records
from monitor.onboarding import bentoml, meeting, samples
from monitor.onboarding.diagnosis import Diagnosis
from monitor.onboarding.infer import infer_configuration
from monitor.onboarding.source_mistakes import find_wrong_layout
from monitor.runtime.replay.run import ReplayCallbacks, replay
from tests.scenario.onboarding import logs
from tests.scenario.onboarding.logs import INPUTS, as_csv, as_json, tensor, write_files

CALLS = logs.make_calls(120)
ROWS = [row for call in CALLS for row in call.rows]
AUC = roc_auc_score([row.label for row in ROWS], [row.score for row in ROWS])
ROUNDS = 80
FEATURES = {"amount": "numeric", "age": "numeric", "country": "categorical"}

CSV = (lambda call: as_csv(call.inputs), lambda call: as_csv([[score] for score in call.scores]))
V1 = (lambda call: {"instances": call.inputs}, lambda call: {"predictions": call.scores})


def both_classes(call):
    return [[round(1 - score, 4), score] for score in call.scores]


def v2_response(call):
    return {"model_name": "fraud", "model_version": "4", "outputs": [tensor("output-0", both_classes(call))]}


@pytest.fixture
def drafted(tmp_path, capsys):
    """Gives the text that `init` prints for some pairs of a path and a message."""

    def run(predictions, outcomes=None):
        known = [] if outcomes is None else [str(write_files(tmp_path / "labels", outcomes))]
        init(str(write_files(tmp_path / "logs", predictions)), known)
        return capsys.readouterr().out

    return run


def model_of(text, tmp_path):
    (tmp_path / "monitor.yml").write_text(text)
    [(name, model)] = load(tmp_path / "monitor.yml").models.items()
    return name, model


def replayed(name, model, *folders):
    # These tests compare figures, which do not depend on how often the checks run.
    return replay({name: model.model_copy(update={"check_every": 365 * DAY})}, folders[:1], folders[1:])


def asked(text):
    """Returns the settings that are marked CHECK, but for the labels' wait, which no sample of two hours can show."""
    return {*re.findall(r"(\w+): .*  # CHECK", text)} - {"wait"}


def assert_same_as_plain_events(tmp_path, name, model, plain):
    report = replayed(name, model, tmp_path / "logs", tmp_path / "labels")
    folders = write_files(tmp_path / "plain", plain), write_files(tmp_path / "plain labels", logs.labels(CALLS))
    as_plain = model.model_copy(update={"predictions": Source(), "outcomes": OutcomeSource(), "fields": {}})
    [version] = report["models"][name]["versions"].values()
    assert (report["events"]["rejected"], version["total"]["labelled"]) == (0, len(ROWS))
    assert version["total"]["metrics"]["auc"]["value"] == pytest.approx(AUC, abs=0.002)
    expected = replayed(name, as_plain, *folders)["models"][name]
    assert {key: report["models"][name][key] for key in ("versions", "clock")} == {
        key: expected[key] for key in ("versions", "clock")
    }


LOGGED = {
    "SageMaker, CSV": (logs.captures, CSV, "blue", True),
    "SageMaker, JSON": (
        logs.captures,
        (
            lambda call: as_json({"instances": call.named_inputs}),
            lambda call: as_json({"predictions": [{"score": score} for score in call.scores]}),
        ),
        "blue",
        False,
    ),
    "KServe, V1 in a bucket": (logs.bucket_records, V1, None, True),
    "KServe, V2 with one tensor": (
        logs.cloud_events,
        (lambda call: {"inputs": [tensor("x", call.inputs)]}, v2_response),
        "4",
        True,
    ),
    "KServe, V2 with a tensor for each input": (
        logs.cloud_events,
        (
            lambda call: {"inputs": [tensor(name, [[row[name]] for row in call.named_inputs]) for name in INPUTS]},
            v2_response,
        ),
        "4",
        False,
    ),
}


@pytest.mark.parametrize(("log", "bodies", "version", "is_positional"), LOGGED.values(), ids=LOGGED)
def test_a_folder_of_calls_gives_the_report_of_plain_events(drafted, tmp_path, log, bodies, version, is_positional):
    outcomes = logs.ground_truth if log is logs.captures else logs.labels
    text = drafted(log(CALLS, *bodies), outcomes(CALLS))
    assert asked(text) == ({"columns"} if is_positional else set()), text
    name, model = model_of(re.sub(r"\b(?:input|x)_(\d)\b", lambda found: INPUTS[int(found[1])], text), tmp_path)
    assert (name, model.task, model.features, [*model.segments]) == ("fraud", "binary", FEATURES, ["country"]), text
    assert_same_as_plain_events(tmp_path, name, model, logs.plain(CALLS, version=version))


def test_bentomls_folder_gives_the_report_of_plain_events(drafted, tmp_path, monkeypatch):
    monkeypatch.setattr(bentoml.tzlocal, "get_localzone_name", lambda: "Asia/Tokyo")
    text = drafted(logs.bentoml(CALLS, "Asia/Tokyo"), logs.labels(CALLS))
    name, model = model_of(text, tmp_path)
    assert (name, asked(text), "version k3x7" in text) == ("fraud", {"zone"}, True), text
    assert model.features == {"risk_score": "numeric", "age": "categorical", "country": "categorical"}
    plain = [(path, row | {"risk_score": row["features"]["amount"]}) for path, row in logs.plain(CALLS)]
    assert_same_as_plain_events(tmp_path, name, model, plain)


def test_bentomls_batches_count_in_full_without_an_id_of_their_own(drafted, tmp_path):
    text = drafted(logs.bentoml(CALLS, "UTC", versions=("k3x7", "m9p2"), has_id=False))
    events = replayed(*model_of(text, tmp_path), tmp_path / "logs")["events"]
    assert (asked(text), events["accepted"], events["read"]) == ({"id", "zone"}, len(ROWS), len(ROWS))
    assert "CHECK: the versions k3x7, m9p2 wrote these rows" in text


def test_two_of_bentomls_monitors_are_not_taken_for_one_model(drafted):
    with pytest.raises(UserError, match="Give the folder of one: churn, fraud"):
        drafted([*logs.bentoml(CALLS, "UTC"), *logs.bentoml(CALLS, "UTC", monitor="churn")])


def test_the_logs_of_a_real_bentoml_server_need_no_edit(tmp_path, capsys):
    folder = Path(__file__).parents[1] / "platforms/bentoml_logs/monitoring"
    init(str(folder))
    name, model = model_of(text := capsys.readouterr().out, tmp_path)
    assert (name, [*model.features], "# CHECK" in text) == ("fraud", ["amount", "country"], False)
    assert replayed(name, model, folder)["events"]["accepted"] == 31


def batches(calls):
    for call in calls:
        rows = [{"score": score} | inputs for score, inputs in zip(call.scores, call.named_inputs, strict=True)]
        yield "a.jsonl", {"request_id": call.id, "at": iso(call.ts), "result": {"predictions": rows}}


def test_lists_of_events_give_the_report_of_plain_events(drafted, tmp_path):
    rows = [row for _, row in logs.labels(CALLS)]
    wrapped = [
        {"specversion": "1.0", "id": "x", "data": {"labels": rows[at : at + 9]}} for at in range(0, len(rows), 9)
    ]
    text = drafted(batches(CALLS), [("a.jsonl", event) for event in wrapped])
    name, model = model_of(text, tmp_path)
    assert (model.predictions.each, model.outcomes.each, asked(text)) == ("result.predictions", "labels", set())
    assert model.features == FEATURES
    assert_same_as_plain_events(tmp_path, name, model, logs.plain(CALLS))


def settings_for(lines):
    text = infer_configuration([message | {"$path": f"/{path}"} for path, message in lines], None, "m").text
    models = yaml.safe_load(text)["models"]
    return {name: ModelSettings.model_validate(model or {}) for name, model in models.items()}, text


@pytest.mark.parametrize(
    ("answer", "task", "fields"),
    [
        (lambda p: int(p > 0.5), "binary", {"prediction": "output"}),
        (lambda p: 90 * p, "regression", {"prediction": "output"}),
        (lambda p: [p / 2, p / 2, 1 - p], "multiclass", {"probabilities": "output"}),
        (lambda p: {"a": p / 2, "b": p / 2, "c": 1 - p}, "multiclass", {"probabilities": "outputs"}),
        (lambda p: [int(p > 0.5), p], "binary", {"prediction": "output[0]", "score": "output[1]"}),
        (lambda p: {"label": int(p > 0.5), "p": p}, "binary", {"prediction": "outputs.label", "score": "outputs.p"}),
        (lambda p: {"label": int(p > 0.5), "score": max(p, 1 - p)}, "binary", {"prediction": "outputs.label"}),
        (lambda p: [f"s{int(p * 90) + at}" for at in range(5)], "ranking", {"items": "output"}),
    ],
)
def test_an_answers_role_comes_from_its_values(tmp_path, answer, task, fields):
    lines = [*logs.cloud_events(CALLS, V1[0], lambda call: {"predictions": [*map(answer, call.scores)]})]
    models, text = settings_for(lines)
    model = models["fraud"]
    assert (model.task, {name: path for name, (path,) in model.predictions.fields.items()}) == (task, fields), text
    assert [*model.features] == ["input_0", "input_1", "input_2"]
    [version] = replayed("fraud", model, write_files(tmp_path, lines))["models"]["fraud"]["versions"].values()
    assert (version["total"]["predictions"], version["total"]["labelled"]) == (len(ROWS), 0)


@pytest.mark.parametrize(
    ("rest", "each"),
    [
        (lambda scores: {"predictions": scores}, "predictions"),
        (lambda scores: {"predictions": [1 - scores[0], scores[0]]}, None),
        (lambda scores: {"results": [{"id": f"x{score}", "score": score} for score in scores]}, "results"),
        (lambda scores: {"results": [{"id": f"x{score}", "score": score} for score in sorted(scores)[::-1]]}, None),
        (lambda scores: {"shelf": [{"sku": f"s{at}", "score": score} for at, score in enumerate(scores)]}, None),
        (
            lambda scores: {"score": scores[0], "events": [{"id": f"x{score}", "score": score} for score in scores]},
            None,
        ),
    ],
)
def test_a_batch_is_told_from_the_parts_of_one_answer(rest, each):
    models, text = settings_for(("a", {"id": call.id} | rest(call.scores)) for call in CALLS)
    assert models["m"].predictions.each == each, text


def test_each_endpoint_gets_its_own_columns():
    narrow = logs.captures(CALLS, lambda call: as_csv(row[:2] for row in call.inputs), CSV[1], endpoint="churn")
    models, _ = settings_for([*logs.captures(CALLS, *CSV), *narrow])
    assert {name: len(model.predictions.columns) for name, model in models.items()} == {"fraud": 3, "churn": 2}


def test_a_line_of_scores_with_no_input_is_split_into_rows(drafted, tmp_path):
    text = drafted(logs.captures(CALLS, lambda call: None, lambda call: as_csv([call.scores])))
    assert replayed(*model_of(text, tmp_path), tmp_path / "logs")["events"]["accepted"] == len(ROWS)


def test_a_transformers_log_is_chosen_if_there_is_no_other(drafted, tmp_path):
    text = drafted(logs.bucket_records(CALLS[:30], *V1, component="transformer"))
    events = replayed(*model_of(text, tmp_path), tmp_path / "logs")["events"]
    assert events["accepted"] == sum(len(call.rows) for call in CALLS[:30])


def test_labels_join_by_a_header_that_the_logger_passes_on(drafted, tmp_path):
    attributes = {"id": lambda call: f"made-up-{call.ts}", "metadata": lambda call: {"X-Order": [call.id]}}
    text = drafted(logs.cloud_events(CALLS, *V1, **attributes), logs.labels(CALLS))
    report = replayed(*model_of(text, tmp_path), tmp_path / "logs", tmp_path / "labels")
    assert report["models"]["fraud"]["versions"]["default"]["total"]["labelled"] == len(ROWS), text


def test_ids_that_no_outcome_names_are_asked_about(drafted):
    text = drafted(logs.cloud_events(CALLS, *V1, id=lambda call: f"made-up-{call.ts}"), logs.labels(CALLS))
    assert re.search("CHECK: no outcome matches a prediction.*must send the header Ce-Id", text)


def test_a_log_of_requests_alone_is_refused_with_its_cause(drafted):
    with pytest.raises(UserError, match="it has no response"):
        drafted(line for line in logs.bucket_records(CALLS[:5], *V1) if "request" in line[0])


@pytest.mark.parametrize("max_skimmed", [1000, 8])
@pytest.mark.parametrize("shorter", ["captures", "labels"])
def test_samples_of_large_folders_meet(drafted, monkeypatch, shorter, max_skimmed):
    """One folder starts three samples before the other, so their first events have nothing in common."""
    monkeypatch.setattr(samples, "SAMPLE_SIZE", 150)
    monkeypatch.setattr(meeting, "MAX_SKIMMED_FILES", max_skimmed)
    calls = logs.make_calls(500, 3 * MINUTE)
    served, known = (calls[300:], calls) if shorter == "captures" else (calls, calls[300:])
    text = drafted(logs.captures(served, *CSV), logs.ground_truth(known))
    assert ("no outcome matches" in text, "wait: " in text, "only a part" in text) == (False, True, True), text


def test_damaged_logs_give_a_draft_or_a_clear_error():
    random, calls = Random(0), CALLS[:6]
    odd = [None, "", "x", -1, 0.5, 1e308, True, [], {}, [[]], [{}], [1, "a"], {"a": [0.5]}, [[0.1], [0.2, 0.3]], "[1,"]

    def damaged(node):
        if random.random() < 0.04:
            return random.choice(odd)
        if isinstance(node, dict):
            return {key: damaged(value) for key, value in node.items()}
        return [*map(damaged, node)] if isinstance(node, list) else node

    sources = [[*log(calls, *bodies)] for log, bodies, _, _ in LOGGED.values()] + [[*batches(calls)]]
    answers = (lambda call: {"predictions": [random.choice(odd) for _ in call.rows]}, lambda call: {"predictions": odd})
    drafts = 0
    for _ in range(ROUNDS):
        lines = random.choice([*sources, [*logs.cloud_events(calls, V1[0], random.choice(answers))]])
        messages = [{key: damaged(value) for key, value in message.items()} for _, message in lines]
        outcomes = [{key: damaged(value) for key, value in row.items()} for _, row in logs.ground_truth(calls)]
        with suppress(UserError):
            drafts += "models" in yaml.safe_load(infer_configuration(messages, outcomes, "m").text)
    assert drafts > ROUNDS / 2


@pytest.fixture
def checked(tmp_path, capsys):
    def run(predicted, observed, **model):
        (tmp_path / "monitor.yml").write_text(yaml.safe_dump({"models": {"fraud": {"task": "binary"} | model}}))
        folders = write_files(tmp_path / "logs", predicted), write_files(tmp_path / "labels", observed)
        with suppress(UserError):
            check(tmp_path / "monitor.yml", str(folders[0]), [str(folders[1])])
        return " ".join(capsys.readouterr().out.split())

    return run


FEW = CALLS[:30]
SOURCES = {
    "sagemaker": ([*logs.captures(FEW, *CSV)], [*logs.ground_truth(FEW)]),
    "kserve": ([*logs.bucket_records(FEW, *V1)], [*logs.labels(FEW)]),
    "each": ([*batches(FEW)], [*logs.labels(FEW)]),
    "plain": ([*logs.plain(FEW)], [*logs.labels(FEW)]),
    "labels by call": ([*logs.bucket_records(FEW, *V1)], [("a.jsonl", {"id": call.id, "label": 1}) for call in FEW]),
    "labels all numbered": (
        [*logs.bucket_records(FEW, *V1)],
        [("a.jsonl", {"id": f"{call.id}:{at}", "label": 1}) for call in FEW for at in range(len(call.rows))],
    ),
}


@pytest.mark.parametrize("name", ["sagemaker", "kserve"])
def test_check_counts_rows_and_finds_no_mistake_in_right_settings(checked, name):
    outcomes = {"format": "sagemaker"} if name == "sagemaker" else {}
    out = checked(
        *SOURCES[name], predictions={"format": name, "columns": [*INPUTS]}, outcomes=outcomes, features=FEATURES
    )
    count = len(SOURCES["plain"][0])
    assert f"fraud: {count} sample predictions" in out
    assert f"{count} predictions, {count} with an outcome" in out
    assert all(f"{field} {field} 100%" in out for field in ("id", "ts", "score", *INPUTS)), out
    assert out.endswith("besides the stored metrics."), out


@pytest.mark.parametrize(
    ("source", "model", "words"),
    [
        (
            "sagemaker",
            {},
            "set `predictions: {format: sagemaker}`. fraud: The outcomes are SageMaker's records: set `o",
        ),
        ("kserve", {}, "are events of KServe's logger: set `predictions: {format: kserve}`."),
        ("kserve", {"predictions": {"format": "cloudevents"}}, "set `predictions: {format: kserve}`."),
        ("each", {}, "set `predictions: {each: result.predictions}`."),
        ("plain", {"predictions": {"format": "kserve"}}, "remove `predictions.format`."),
        ("kserve", {"predictions": {"format": "kserve"}, "features": FEATURES}, "have no names, so the features are"),
        (
            "kserve",
            {"predictions": {"format": "kserve", "where": {"$envelope.namespace": "prod"}}},
            "keeps no event: $envelope.namespace is shop.",
        ),
        ("labels by call", {"predictions": {"format": "kserve"}}, "outcomes name a call with several rows"),
        ("labels all numbered", {"predictions": {"format": "kserve"}}, "add `:0` to the id of a call with one row"),
    ],
)
def test_check_names_the_setting_to_change(checked, source, model, words):
    out = checked(*SOURCES[source], **model)
    assert (words in out, "No prediction has" in out) == (True, False), out


@pytest.mark.parametrize(("name", "advice"), [("sagemaker", True), ("kserve", True), ("each", False)])
def test_a_reject_names_the_format_to_set(tmp_path, name, advice):
    rejects = []
    folder = write_files(tmp_path, SOURCES[name][0])
    replay({"m": ModelSettings(task="binary")}, [folder], callbacks=ReplayCallbacks(rejected=rejects.append))
    assert {f"set `predictions: {{format: {name}}}`" in reject.detail for reject in rejects} == {advice}


def test_kserves_events_on_a_topic_are_known_by_their_headers():
    events = [event for _, event in logs.cloud_events(FEW, *V1)]
    bodies = [json.dumps(event.pop("data")).encode() for event in events]
    headers = [(None, {f"ce_{name}": text for name, text in event.items()}) for event in events]
    records = Records("prediction", bodies, np.arange(len(bodies)), str, topic="logs", envelope=headers.__getitem__)
    sample = Diagnosis({"m": ModelSettings(task="binary")}, [records]).samples["m", "prediction"]
    advice = {find_wrong_layout(sample, "prediction").rstrip("."), *(reject.detail for reject in sample.rejects)}
    assert len(sample.rejects) == len(events)
    assert all(text.endswith("set `predictions: {format: kserve}`") for text in advice), advice
