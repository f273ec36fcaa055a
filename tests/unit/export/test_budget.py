"""Tests the budget of Prometheus series, the validity of their exposition, and the terminal's tables."""

import json
import re
import subprocess
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from monitor.export.prometheus.series import PREFIX, expose
from monitor.export.prometheus.sizing import expected_series
from tests.driver import Driver, printed
from tests.running import command, parse_series
from tests.scenario.report.samples import AT_ONCE, DRAW, TASKS, binary, multiclass, report_of, rows, serve
from tests.series import report_series

UNLIMITED = 10**9
MANY = [f"c{at}" for at in range(1000)]


class Scrapes:
    """Scrapes one state of an engine under any `max_series`."""

    def __init__(self, driver):
        self.report, self.view = driver.report(), driver.engine.models["m"].view()
        self.firing = driver.engine.alerts
        self._samples = {}

    def text(self, budget=None):
        settings = self.view.settings.model_copy(update={"max_series": budget} if budget else {})
        return expose(report_series(self.report, {"m": replace(self.view, settings=settings)}, self.firing))

    def series(self, budget=None):
        """Returns the model's series as (name, labels), and how many of each detail it says it dropped."""
        parsed = self._parse(self.text(budget).decode())
        found = [(name, labels) for name, of in parsed.items() for labels, _ in of if "model" in labels]
        assert len({(name, *sorted(labels.items())) for name, labels in found}) == len(found)
        assert parsed["series_exported"] == [({"model": "m"}, len(found))]
        return found, +Counter({labels["detail"]: count for labels, count in parsed["series_dropped"]})

    def _parse(self, text):
        """Like `parse_series`, but parses each distinct line once. Scrapes of one state share nearly all lines."""
        lines = [line for line in text.split("\n") if line and not line.startswith("#")]
        new = [line for line in lines if line not in self._samples]
        families = text_string_to_metric_families("\n".join(new))
        self._samples.update(zip(new, (sample for family in families for sample in family.samples), strict=True))
        found = {}
        for sample in map(self._samples.get, lines):
            found.setdefault(sample.name.removeprefix(PREFIX), []).append((sample.labels, sample.value))
        return found


@contextmanager
def served(folder, settings, events):
    with Driver(folder, AT_ONCE | settings) as driver:
        serve(driver, events)
        yield Scrapes(driver)


def with_everything(folder, task, held="held.jsonl", text=""):
    """Returns settings and events for a model with two versions, segments, a value, limits and a reference."""

    def drawn(seed, **others):
        shops = np.array([f"{text}big", f"{text}big", f"{text}small"] * 200)
        return DRAW["values"](600, seed) | DRAW[task](600, seed) | {"shop": shops} | others

    (folder / held).write_text("\n".join(map(json.dumps, rows(drawn(0, fold=np.arange(600) % 4)))))
    settings = {"segments": "shop", "values": "tip", "windows": ["5m", "1h"], "reference": str(folder / held)}
    settings["alerts"] = [{"metric": "tip", "below": 100}, {"metric": "tip", "above": 0, "segment": "shop"}]
    events = [row for seed in (1, 2) for row in rows(drawn(seed), str(seed), version=f"{text}v{seed}")]
    return TASKS[task] | settings, events


def thousand_classes():
    return {"task": "multiclass", "classes": MANY}, rows(multiclass(1000, skill=4, classes=MANY))


def three_hundred_shops():
    shops = np.arange(6000) % 300
    return {"task": "binary", "segments": {"shop": {"max": 300}}}, rows(binary(6000) | {"shop": shops})


@pytest.mark.parametrize("model", [thousand_classes, three_hundred_shops])
def test_a_large_model_stays_within_the_default_budget(tmp_path, model):
    settings, events = model()
    with served(tmp_path, settings | {"windows": None}, events) as scrapes:
        (kept, dropped), (every, none) = scrapes.series(), scrapes.series(UNLIMITED)
    assert 9500 < len(kept) <= 10_000 < len(every)
    assert (len(kept) + dropped.total(), none) == (len(every), {})
    assert sum(name == "accuracy" for name, _ in kept) == 8
    assert not {"metrics", "comparisons", "confusion", "curves"} & dropped.keys()


def detail_of(name, labels):
    """Classifies a series by the manual's table of details."""
    if labels.get("basis") == "provisional" and re.match(
        "segment_|class_|threshold|curve|best|dist|calibration_[mpc]", name
    ):
        return "provisional_detail"
    if labels.get("basis") == "estimated":
        return "comparisons"
    patterns = {
        "drift_bins": "drift_share",
        "drift": "drift_.*",
        "segments": "segment_(window_.*|accuracy|precision|recall|auc)",
        "segment_extras": "segment_.*",
        "curves": "(threshold|curve|best)_.*|distribution|calibration_(mean_score|positive_rate|cases)",
        "confusion": "confusion",
        "comparisons": "interval|trivial|offline.*|baseline|detectable_drop",
    }
    return next((detail for detail, pattern in patterns.items() if re.fullmatch(pattern, name)), "metrics")


def test_detail_is_dropped_in_the_documented_order_and_counted(tmp_path):
    order = ["provisional_detail", "segment_extras", "drift_bins", "segments", "curves", "confusion", "drift"]
    order += ["comparisons", "metrics"]
    with served(tmp_path, *with_everything(tmp_path, "binary")) as scrapes:
        every, _ = scrapes.series(UNLIMITED)
        whole, reached = Counter(detail_of(*each) for each in every), set()
        edges = [len(every) - sum(whole[detail] for detail in order[:at]) - 1 for at in range(len(order))]
        for budget in [len(every), *edges, *np.geomspace(100, len(every), 40, dtype=int).tolist()]:
            kept, dropped = scrapes.series(budget)
            left, names = Counter(detail_of(*each) for each in kept), Counter(name for name, _ in kept)
            assert len(kept) <= budget
            assert dropped == whole - left
            assert bool(dropped) == (budget < len(every))
            assert dropped.keys() == set(order[: len(dropped)])
            assert not any(left[detail] for detail in order[: max(len(dropped) - 1, 0)])
            assert (names["confusion"] % 4, names["threshold_cases"] % (21 * 4)) == (0, 0)
            assert names["alert_active"] == len(scrapes.firing) > 0
            reached |= dropped.keys()
    assert reached == set(order)


def test_the_shortest_window_goes_first_and_in_it_the_smallest_segment(tmp_path):
    with served(tmp_path, *with_everything(tmp_path, "regression")) as scrapes:
        kept, gone = scrapes.series(UNLIMITED)[0], []
        while any(name == "segment_rmse" for name, _ in kept):
            before, (kept, dropped) = kept, scrapes.series(len(kept) - 1)
            lost = [labels for name, labels in before if name == "segment_rmse" and (name, labels) not in kept]
            gone += [(labels["window"], labels["value"]) for labels in lost if labels["basis"] == "mature"]
    assert gone == [(window, shop) for window in ("5m", "1h") for shop in ("small", "small", "big", "big")]
    assert "curves" not in dropped


def test_the_rarest_classes_go_first_and_after_the_segments(tmp_path):
    with served(tmp_path, *with_everything(tmp_path, "multiclass")) as scrapes:
        kept, dropped = scrapes.series(UNLIMITED)
        while "classes" not in dropped:
            kept, dropped = scrapes.series(len(kept) - 1)
    left = Counter((labels["window"], labels["class"]) for name, labels in kept if name == "class_f1")
    assert {key for key, versions in left.items() if versions < 2} == {("5m", "ant")}
    assert not any(name.startswith("segment_") for name, _ in kept)


@pytest.mark.parametrize("task", TASKS)
def test_the_expected_number_is_a_close_upper_bound(tmp_path, task):
    settings, events = with_everything(tmp_path, task)
    with served(tmp_path, settings, events[:600]) as scrapes:
        every, _ = scrapes.series(UNLIMITED)
        own, per_value = expected_series(scrapes.view.settings)
    of_a_value = sum(labels.get("value") == "big" for _, labels in every)
    assert of_a_value == per_value
    assert 0.9 * own <= len(every) - 2 * of_a_value <= own


def test_the_expected_number_holds_for_many_classes(tmp_path):
    label = np.repeat(MANY[:30], 40)
    probabilities = multiclass(1200, classes=MANY[:30])["probabilities"]
    events = rows({"label": label, "probabilities": probabilities})
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, events)))
    settings = {"task": "multiclass", "classes": MANY[:30], "reference": str(tmp_path / "held.jsonl")}
    with served(tmp_path, settings, events) as scrapes:
        own, _ = expected_series(scrapes.view.settings)
        assert 0.9 * own <= len(scrapes.series(UNLIMITED)[0]) <= own


@pytest.mark.parametrize("task", TASKS)
def test_promtool_finds_no_fault(tmp_path, promtool, task):
    with served(tmp_path, *with_everything(tmp_path, task, text='"\\\n{é} ')) as scrapes:
        assert {"offline", "offline_gap_interval", "interval"} <= {name for name, _ in scrapes.series()[0]}
        scrape = scrapes.text()
    linted = subprocess.run([promtool, "check", "metrics"], input=scrape, capture_output=True)
    assert (linted.returncode, linted.stdout + linted.stderr) == (0, b"")
    assert not re.search(rb" [+-]?(NaN|Inf)$", scrape, re.MULTILINE)


def test_the_series_say_what_the_report_says(tmp_path):
    with served(tmp_path, *with_everything(tmp_path, "binary")) as scrapes:
        parsed, version = parse_series(scrapes.text().decode()), scrapes.report["models"]["m"]["versions"]["v2"]

    def value(name, **wanted):
        wanted |= {"version": "v2", "window": "1h", "basis": "mature"}
        (found,) = (value for labels, value in parsed[name] if all(labels.get(k, v) == v for k, v in wanted.items()))
        return found

    window, offline = version["windows"]["1h"], version["offline"]
    assert value("interval", metric="auc", bound="low") == window["metrics"]["auc"]["low"]
    assert value("trivial", metric="f1") == window["metrics"]["f1"]["trivial"]["value"]
    assert value("offline", metric="auc") == offline["metrics"]["auc"]["value"]
    assert value("offline_gap_interval", metric="auc", bound="high") == offline["window_gaps"]["1h"]["auc"]["high"]
    assert value("threshold_cases", threshold="0.50", outcome="fn") == value("confusion", actual="1", predicted="0")
    assert value("curve_recall", point="07") == window["curve"][7]["recall"]
    assert value("best_threshold", goal="cost") == window["best_thresholds"]["cost"]["threshold"]
    assert value("calibration_mean_score", start="0.3") == window["calibration"][3]["mean_score"]
    positives = window["histograms"]["score_of_positives"]
    assert value("distribution", of="score_of_positives", range="0.95 to 1") == positives[-1]["count"]


def test_check_prints_the_expected_number(tmp_path):
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary, segments: {shop: {max: 300}}}}")
    printed = command("check", tmp_path / "monitor.yml").stdout
    found = re.search(r"up to (\S+), and (\S+) for each segment value, so (\S+) at", printed)
    own, per_value, most = (int(number.replace(",", "")) for number in found.groups())
    assert (per_value, most) == (8 * (16 + 2), own + 302 * per_value)
    assert "`max_series` is 10,000, so with that many segment values some detailed series would be dropped" in printed


ALWAYS = [r"Live against held\.jsonl, which has 600 labelled rows", "mean ± sd of 4 folds", r"^1\. v\d", r"^2\. v\d"]
DETAILS = {
    "binary": [
        "^trivial predictors +sharp_no",
        r"^threshold +tp +fp +fn +tn",
        *(f"^Best {goal}: " for goal in ("F1", "F-beta", "cost per prediction")),
        "^calibration: score",
        "^score of positives",
    ],
    "multiclass": ["^class +labelled +precision +recall +f1 +auc", "^trivial predictors +majority +uniform +random"],
    "regression": [
        "^trivial predictors +mean +median",
        "^error +cases",
        "^absolute error",
        "^relative error.*\n.*\n.*█",
    ],
}


@pytest.mark.parametrize("task", TASKS)
def test_the_terminal_shows_each_part_and_brief_leaves_out_the_details(tmp_path, task):
    report, details = report_of(*with_everything(tmp_path, task)), DETAILS.get(task, [])
    for brief, expected in {False: ALWAYS + details, True: ALWAYS}.items():
        text = printed(report, brief)
        assert [part for part in ALWAYS + details if re.search(part, text, re.MULTILINE)] == expected


def test_the_command_prints_the_figures_and_takes_brief(tmp_path):
    (tmp_path / "monitor.yml").write_text("models: {m: {task: binary}}")
    (tmp_path / "rows.csv").write_text("score,label\n0.9,1\n0.6,0\n0.4,1\n0.1,0\n0.1,0\n")
    whole, brief = (
        command("replay", "monitor.yml", "rows.csv", "--full", *flag, cwd=tmp_path).stdout for flag in ([], ["--brief"])
    )
    best = "Best F1: 0.8000 at a threshold of 0.4, with precision 0.6667 and recall 1.000."
    assert (best in whole, best in brief) == (True, False)
    assert re.search(r"^0\.50 +1 +1 +1 +2 +0\.6000 +0\.5000 +0\.5000 +0\.6667 +0\.5000", whole, re.MULTILINE)
    assert re.search(r"^auc +0\.8333 .* 0\.5000", brief, re.MULTILINE)


def test_a_best_threshold_near_1_is_printed_with_the_digits_that_it_needs():
    label, score = [0, 1], np.array([1 - 1e-9, 1 - 1e-11])
    text = printed(report_of({"task": "binary"}, rows({"label": label, "score": score})))
    assert (score >= float(re.search(r"at a threshold of (\S+),", text)[1])).tolist() == label


@pytest.mark.parametrize(("text", "shown"), [("[b]:x:[/]", "[b]:x:[/]"), ("\x1b[31m\n", r"\x1b[31m\n")])
@pytest.mark.parametrize("size", [3, 15])
def test_users_text_stays_text(tmp_path, text, shown, size):
    classes, held = [f"{text}c{at}" for at in range(size)], tmp_path / f"{text.replace('/', '')}.jsonl"
    useless = multiclass(600, skill=0, classes=classes)
    held.write_text("\n".join(map(json.dumps, [*rows(useless), {"label": text}])))
    events = rows(useless, version=f"{text}a") + rows(useless, version=f"{text}b")
    output = printed(report_of({"task": "multiclass", "classes": classes, "reference": str(held)}, events))
    assert "\x1b" not in output
    file, name = re.escape(shown.replace("/", "")), re.escape(shown)
    for part in [
        f"Live against {file}.jsonl",
        f"1 rows of {file}.jsonl are left out",
        rf"2\. {name}[ab] ",
        f"version {name}a does not beat",
        rf"commonest\sclass,\s{name}c",
        rf"\n{name}c\d+ +\d+ +0\.\d+",
        rf"\n{name}c\d+ +{name}c\d+ +\d+" if size > 10 else rf"predicted +{name}c0",
    ]:
        assert re.search(part, output), part
