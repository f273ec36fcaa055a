"""Tests the comparison of live traffic with a labelled reference file, and of versions with each other."""

import csv
import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sk

from monitor.config.model import ModelSettings
from monitor.core.errors import UserError
from monitor.core.times import HOUR, MINUTE
from monitor.ingest.files.reference import read_references
from tests.driver import START, Driver, alike, values, version_of
from tests.running import command
from tests.scenario.report.samples import AT_ONCE, CLASSES, DRAW, TASKS, binary, regression, report_of, rows, serve
from tests.unit.metrics import oracles
from tests.unit.metrics.oracles import close_to

BINARY = {"task": "binary"}
HELD, OTHER, LIVE = binary(300, 1), binary(200, 2, skill=1), binary(400, 3)
ORACLES = {
    "binary": oracles.binary,
    "multiclass": lambda label, probabilities: oracles.multiclass(np.searchsorted(CLASSES, label), probabilities, [2]),
    "regression": lambda label, prediction: oracles.regression(label, prediction),
    "ranking": lambda items, relevance: oracles.ranking(items, relevance, [1, 3]),
    "values": lambda tip: {"tip": tip.mean()},
}


@pytest.fixture
def write(tmp_path):
    """Writes rows without their ids, and returns the path."""

    def write(events, name="held.csv"):
        path, events = tmp_path / name, [{k: v for k, v in event.items() if k != "id"} for event in events]
        path.parent.mkdir(exist_ok=True)
        with path.open("w", newline="") as file:
            if path.suffix == ".jsonl":
                file.writelines(json.dumps(event) + "\n" for event in events)
            else:
                writer = csv.DictWriter(file, {key: None for event in events for key in event})
                writer.writeheader()
                writer.writerows(events)
        return str(path)

    return write


def compared(settings, *versions, live=LIVE):
    """Returns each version's `offline`, and the report's notes."""
    report = report_of(settings, [row for name in versions for row in rows(live, version=name)])
    return {name: found["offline"] for name, found in report["models"]["m"]["versions"].items()}, report["notes"]


def part(offline, key):
    return values({"metrics": offline[key]})


@pytest.mark.parametrize("task", TASKS)
def test_one_file_serves_every_version_of_any_task(write, task):
    held, live = DRAW[task](300, 1), DRAW[task](200, 2)
    offline, _ = compared(TASKS[task] | {"reference": write(rows(held), "held.jsonl")}, "a", "b", live=live)
    found = offline["a"]
    assert found == alike(offline["b"])
    assert [found[key] for key in ("source", "predictions", "labelled", "rejected")] == ["held.jsonl", 300, 300, 0]
    assert (found["folds"], found["basis"]) == (None, "mature")
    assert values(found) == close_to(ORACLES[task](**held), binning=1e-3)
    assert part(found, "live") == close_to(ORACLES[task](**live), binning=1e-3)
    gaps = {name: part(found, "live")[name] - value for name, value in values(found).items()}
    assert part(found, "gap") == part(found["window_gaps"], "5m") == pytest.approx(gaps)


def test_ids_and_times_are_ignored_and_fields_are_followed(tmp_path):
    (tmp_path / "held.csv").write_text("id,ts,p,truth\n7,soon,0.9,1\n7,,0.8,0\n7,2001-01-01,0.1,0\n")
    settings = BINARY | {"reference": str(tmp_path / "held.csv"), "fields": {"score": "p", "label": "truth"}}
    offline, _ = compared(settings, "a", live={"p": [0.5]})
    assert values(offline["a"]) == close_to(oracles.binary([1, 0, 0], [0.9, 0.8, 0.1]))


@pytest.mark.parametrize("how", ["files", "column", "one file named twice"])
def test_each_version_has_its_own_rows(write, how):
    both = write(rows(HELD, version="a") + rows(OTHER, version="b"))
    files = {"a": write(rows(HELD), "a.csv"), "b": write(rows(OTHER, version="candidate 7"), "b.csv")}
    reference = {"files": files, "column": both, "one file named twice": {"a": both, "b": both}}[how]
    offline, notes = compared(BINARY | {"reference": reference}, "a", "b", "c")
    assert values(offline["a"]) == close_to(oracles.binary(**HELD))
    assert values(offline["b"]) == close_to(oracles.binary(**OTHER))
    assert offline["c"] is None
    assert notes == ["m: `reference` has nothing for version c, only for a, b."]


def test_a_versions_own_file_may_not_be_a_mix_of_other_versions(write):
    mixed = write(rows(HELD, version="a") + rows(OTHER, version="b"))
    with pytest.raises(UserError, match="has rows of the versions a, b, and none of c"):
        compared(BINARY | {"reference": {"c": mixed}}, "c")


@pytest.mark.parametrize("how", ["file", "column"])
def test_a_versions_own_rows_come_before_those_for_all(write, how):
    files = {"a": write(rows(OTHER), "a.csv"), "default": write(rows(HELD), "all.csv")}
    reference = files if how == "file" else write(rows(HELD) + rows(OTHER, version="a"))
    offline, _ = compared(BINARY | {"reference": reference, "threshold": {"a": 0.5, "default": 0.5}}, "a", "b")
    assert (offline["a"]["labelled"], offline["b"]["labelled"]) == (200, 300)


def test_each_version_is_cut_at_its_own_threshold(write):
    offline, notes = compared(BINARY | {"reference": write(rows(HELD)), "threshold": {"a": 0.2, "b": 0.7}}, "a", "b")
    for name, threshold in {"a": 0.2, "b": 0.7}.items():
        assert values(offline[name]) == close_to(oracles.binary(**HELD, served=HELD["score"] >= threshold))
    assert notes == []


def test_folds_give_a_mean_and_a_spread_over_those_that_define_the_metric(write):
    label, score = HELD.values()
    fold = np.arange(300) % 5
    fold[np.flatnonzero(label == 0)[:10]] = 5
    events = rows(HELD | {"fold": fold}) + rows(OTHER)
    found = compared(BINARY | {"reference": write(events), "segments": "city"}, "a")[0]["a"]
    by_fold = [oracles.binary(label[fold == at], score[fold == at]) for at in range(6)]
    for name, spread in found["folds"].items():
        each = [of[name] for of in by_fold if of[name] is not None]
        expected = {"mean": np.mean(each), "sd": np.std(each, ddof=1), "min": min(each), "max": max(each)}
        assert spread == pytest.approx(expected | {"n": len(each)})
    assert (found["folds"]["auc"]["n"], found["folds"]["accuracy"]["n"], found["labelled"]) == (5, 6, 500)


def test_the_fold_column_can_be_ignored(write):
    settings = BINARY | {"reference": write(rows(HELD | {"fold": range(300)})), "fields": {"fold": None}}
    assert compared(settings, "a")[0]["a"]["folds"] is None


def test_the_gap_has_newcombes_interval(write):
    gap = compared(BINARY | {"reference": write(rows(HELD))}, "a")[0]["a"]["gap"]["accuracy"]
    right = [(of["score"] >= 0.5) == of["label"] for of in (LIVE, HELD)]
    (a, (a_low, a_high)), (b, (b_low, b_high)) = (
        (each.mean(), binomtest(each.sum(), len(each)).proportion_ci(method="wilson")) for each in right
    )
    assert gap["low"] == pytest.approx(a - b - np.hypot(a - a_low, b_high - b))
    assert gap["high"] == pytest.approx(a - b + np.hypot(a_high - a, b - b_low))


@pytest.mark.parametrize(("skill", "verdict"), [(0.5, "worse"), (2, "unclear"), (4, "better")])
def test_the_verdict_knows_which_way_is_good(write, skill, verdict):
    gap = compared(BINARY | {"reference": write(rows(HELD))}, "a", live=binary(400, 3, skill))[0]["a"]["gap"]
    assert [gap[name]["verdict"] for name in ("auc", "log_loss", "positive_rate")] == [verdict, verdict, None]


@pytest.mark.parametrize("labels", [{"mature_after": "1h"}, {"absent": "negative", "wait": "1h"}], ids=str)
def test_only_mature_traffic_is_judged(tmp_path, write, labels):
    def sent(columns, *name, **shared):
        events = rows(columns, *name, **shared)
        return [event | {"label": event["label"] or None} for event in events] if "absent" in labels else events

    with Driver(tmp_path, BINARY | {"reference": write(rows(HELD)), "labels": labels, "windows": ["2h"]}) as driver:
        driver.feed(sent(LIVE))
        driver.feed(sent(binary(400, skill=0), "young") + sent(OTHER, "new", version="new"), at=START + 50 * MINUTE)
        early = driver.version()["offline"]
        ranking = driver.model()["version_ranking"]
        if "absent" in labels:
            assert (early["basis"], ranking, part(early, "live")["precision"]) == ("provisional", None, None)
        else:
            assert early["basis"] == ranking["basis"] == "provisional"
        assert not {"better", "worse"} & {gap["verdict"] for gap in early["gap"].values()}

        driver.advance(START + HOUR + 10 * MINUTE)
        found = driver.version()["offline"]
        assert found["basis"] == "mature"
        assert part(found, "live") == close_to(oracles.binary(**LIVE))
        assert part(found["window_gaps"], "2h") == pytest.approx(part(found, "gap"))
        assert set(part(driver.version("new")["offline"], "gap").values()) == {None}
        assert driver.model()["version_ranking"] is None


@pytest.mark.parametrize("name", ["held.csv", "held.jsonl"])
@pytest.mark.parametrize("absent", ["unknown", "negative"])
def test_a_row_without_a_label_is_treated_as_it_is_live(write, name, absent):
    events = rows(HELD) + rows({"score": OTHER["score"]})
    found = compared(BINARY | {"reference": write(events, name), "labels": {"absent": absent}}, "a")[0]["a"]
    filled = {"label": np.append(HELD["label"], [0] * 200), "score": np.append(HELD["score"], OTHER["score"])}
    of_all_rows = {"selection_rate": np.mean(filled["score"] >= 0.5)}
    assert values(found) == close_to(oracles.binary(**(filled if absent == "negative" else HELD)) | of_all_rows)
    assert (found["predictions"], found["labelled"]) == (500, 500 if absent == "negative" else 300)


@pytest.mark.parametrize("versions", [[None], ["a", "b"]], ids=str)
def test_bad_rows_are_left_out_and_each_is_counted_once(tmp_path, write, versions):
    bad = [{"score": 7, "label": 1, "version": "a"}, {"score": 0.5, "label": 2}, {"score": "?", "version": "gone"}]
    path = write(bad + [row for name in versions for row in rows(HELD, version=name)])
    with (tmp_path / "held.csv").open("a") as file:
        file.write("0.5\n")
    offline, notes = compared(BINARY | {"reference": path, "threshold": {"a": 0.5, "b": 0.5}}, "a", "b")
    assert values(offline["a"]) == values(offline["b"]) == close_to(oracles.binary(**HELD))
    assert offline["a"]["rejected"] == 4
    (note,) = notes
    assert note.startswith(f"m: 4 rows of held.csv are left out, such as {path}, line 2: score: 7")


def test_files_of_one_name_each_have_their_note(write):
    reference = {name: write([*rows(HELD), {"score": 7}], f"{name}/held.csv") for name in "ab"}
    assert len(compared(BINARY | {"reference": reference}, "a", "b")[1]) == 2


def test_rows_with_data_warnings_are_counted(write):
    held = DRAW["multiclass"](100)
    held["probabilities"][:7] /= 2
    settings = TASKS["multiclass"] | {"reference": write(rows(held), "held.jsonl")}
    offline, notes = compared(settings, "a", "b", live=DRAW["multiclass"](300))
    (note,) = (note for note in notes if "held.jsonl" in note)
    assert offline["a"]["metrics"]["log_loss"]["n"] == 93
    assert note.startswith("m: 7 rows of held.jsonl have probabilities that do not sum to 1")


def test_the_files_segment_values_take_no_place_from_live_ones(tmp_path, write):
    settings = AT_ONCE | BINARY | {"segments": {"city": {"max": 2}}}
    with Driver(tmp_path, settings) as driver:
        serve(driver, rows(LIVE, city="Faro"))
        driver.restart(settings | {"reference": write(rows(HELD, city="Oslo"))})
        serve(driver, rows(LIVE, "later", city="Porto"))
        assert list(driver.version()["segments"]["city"]) == ["Faro", "Porto"]
        assert driver.total()["predictions"] == 800


UNUSABLE = {
    "missing": (None, "no such file"),
    "empty": ("", "no row with a prediction and its label"),
    "header": ("score,label\n", "no row with a prediction and its label"),
    "unlabelled": ("score,truth\n0.5,1\n", "no row has a value for label"),
    "blank labels": ("score,label\n0.5,\n", "no row has a value for label"),
    "all bad": ("score,label\n7,1\n", "line 2: score: 7"),
    "wrong classes": ("score,label\n0.5,\n0.5,spam\n", "line 3: label: 'spam' is not one of"),
    "many folds": ("score,label,fold\n" + "".join(f"0.5,1,{at}\n" for at in range(101)), "over 100 folds"),
}


@pytest.mark.parametrize(
    ("call", "case"),
    [*(("check", case) for case in UNUSABLE), ("replay", "missing"), ("replay", "unlabelled"), ("run", "empty")],
)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, write, call, case):
    text, words = UNUSABLE[case]
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary, reference: held.csv}}")
    if text is not None:
        (tmp_path / "held.csv").write_text(text)
    done = command(call, tmp_path / "monitor.yml", *[write(rows(LIVE), "live.csv")] * (call == "replay"))
    assert (done.returncode, done.stdout) == (2, "")
    (message,) = done.stderr.splitlines()
    assert message.startswith("models.m.reference: ")
    assert str(tmp_path / "held.csv") in message
    assert words in message


def test_check_and_replay_read_the_file_beside_the_configuration(tmp_path, write):
    write([*rows(HELD), {"score": 7}, {"score": 0.5}])
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary, reference: held.csv}}")
    printed = command("check", tmp_path / "monitor.yml").stdout
    assert f"301 rows of {tmp_path / 'held.csv'}, 300 with an outcome; the file has 1 bad rows" in printed
    report = json.loads(command("replay", tmp_path / "monitor.yml", write(rows(LIVE), "live.csv"), "--json").stdout)
    found = version_of(report)["offline"]
    assert (found["basis"], found["window_gaps"]) == ("mature", {})
    assert found["gap"]["auc"]["value"] == pytest.approx(
        sk.roc_auc_score(*LIVE.values()) - sk.roc_auc_score(*HELD.values())
    )


def test_a_reload_reads_the_file_again_and_keeps_the_old_rows_if_it_cannot(tmp_path, write, start_daemon):
    def labelled():
        return version_of(daemon.report())["offline"]["labelled"]

    daemon = start_daemon({"models": {"m": BINARY | {"reference": write(rows(HELD))}}})
    daemon.post("/v1/predictions", rows(LIVE))
    assert labelled() == 300
    write(rows(OTHER))
    assert (daemon.post("/-/reload").status_code, labelled()) == (200, 200)
    (tmp_path / "held.csv").unlink()
    refused = daemon.post("/-/reload")
    assert refused.status_code == 400
    assert "no such file" in refused.json()["detail"]
    assert (daemon.post("/v1/predictions", rows(LIVE, "more")).json()["accepted"], labelled()) == (400, 200)


def ranked(settings, **versions):
    events = [row for name, columns in versions.items() for row in rows(columns, name, version=name)]
    return report_of(settings, events)["models"]["m"]["version_ranking"]


def test_versions_are_ranked_with_their_gap_to_the_first():
    drawn = {"weak": binary(500, 1, 0.5), "a": binary(500, 2), "b": binary(500, 3)}
    auc = {name: sk.roc_auc_score(*columns.values()) for name, columns in drawn.items()}
    found = ranked(BINARY, **drawn, unlabelled={"score": [0.5]})
    first, second, last = found["versions"]
    assert (found["metric"], found["basis"]) == ("auc", "mature")
    assert [(of["rank"], of["version"]) for of in found["versions"]] == [*enumerate(sorted(auc, key=auc.get)[::-1], 1)]
    assert all(of["low"] < of["value"] == pytest.approx(auc[of["version"]]) for of in found["versions"])
    assert (first["gap"], second["gap"]["verdict"], last["gap"]["verdict"]) == (None, "unclear", "worse")
    assert last["gap"]["value"] == pytest.approx(auc["weak"] - max(auc.values()))


@pytest.mark.parametrize(
    ("settings", "metric", "worse", "better"),
    [
        (BINARY | {"main_metric": "log_loss"}, "log_loss", OTHER, HELD),
        (BINARY, "f1", {"label": [1, 1], "prediction": [1, 0]}, {"label": [1], "prediction": [1]}),
        (TASKS["regression"], "rmse", regression(50, skill=0), regression(50)),
        (TASKS["ranking"], "ndcg_at_3", *({"items": [[1, 2]], "relevance": [[item]]} for item in (2, 1))),
        ({"values": {"wait": {"better": "lower"}}}, "wait", {"wait": [5, 6]}, {"wait": [1, 2]}),
    ],
)
def test_the_ranking_uses_the_main_metric_in_its_own_direction(settings, metric, worse, better):
    found = ranked(settings, a=worse, b=better)
    assert (found["metric"], [of["version"] for of in found["versions"]]) == (metric, ["b", "a"])
    assert ranked(settings, b=better) is None


@pytest.mark.parametrize(
    "source",
    [
        {"format": "cloudevents"},
        {"format": "cloudevents", "fields": {"version": "$envelope.subject"}},
        {"format": "debezium"},
        {"format": "kserve", "columns": ["amount"], "fields": {"score": "output[1]"}},
        {"format": "sagemaker"},
        {"each": "rows"},
    ],
)
def test_the_file_is_plain_rows_whatever_the_format_of_the_live_messages(write, source):
    held = write(rows(HELD, version="v2"))
    plain, wrapped = (
        read_references({"m": ModelSettings.model_validate(BINARY | {"reference": held} | more)})["m"]
        for more in ({}, {"predictions": source})
    )
    assert [*wrapped] == ["v2"]
    assert sum(len(events.predictions) for events in wrapped["v2"].events) == 300
    assert [each.predictions for each in wrapped["v2"].events] == [each.predictions for each in plain["v2"].events]
