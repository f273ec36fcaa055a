"""Tests the sentence that says whether to ship, on experiments whose true effects are known."""

import re

import numpy as np
import pytest

from monitor.export.advice import shipping_advice
from monitor.export.format import duration_in_words, listed, percent
from monitor.export.page.render import live_page
from tests.driver import MODEL, printed
from tests.scenario.experiments.trials import Trial, rows
from tests.system.page.pages import contents_of

BOUNDS = r" \([+-][\d.]+% to [+-][\d.]+%(?:, within noise)?\)"
CONTROL = 0.2, 0.5
# Each case has the challengers' rates of `sale` and `kept`, the settings, and the level, label and sentence expected.
# fmt: off
CASES = {
    "a winner": ({"b": (0.3, 0.49)}, {}, "ok", "Winner: b",
                 "Ship b: sale is up 50.0%, and the guardrail kept is down 2.0%."),
    "an untested guardrail": ({"b": (0.3, None)}, {}, "warning", "Winner: b",
                              "Check kept before you ship b: sale is up 50.0%, and the guardrail kept is not "
                              "tested yet."),
    "the control wins": ({"b": (0.1, 0.5)}, {}, "warning", "Control wins",
                         "Keep a, and do not ship b: sale is down 50.0%."),
    "blocked": ({"b": (0.3, 0.3)}, {}, "warning", "Blocked",
                "Do not ship b: the guardrail kept is down 40.0%, although sale is up 50.0%."),
    "blocked in two ways": ({"b": (0.1, 0.5), "c": (0.2, 0.3)}, {}, "warning", "Blocked",
                            "Do not ship b or c: for b, sale is down 50.0%; for c, the guardrail kept is down 40.0%."),
    "one of two is blocked": ({"b": (0.2, 0.5), "c": (0.2, 0.3)}, {}, "warning", "Running",
                              "Do not ship b yet, as there is no verdict: sale is unchanged, and the guardrail kept is "
                              "unchanged; do not ship c: the guardrail kept is down 40.0%."),
    "too early": ({"b": (0.3, 0.5)}, {"min_duration": "3d"}, "info", "Running",
                  "Do not ship b yet, as there is no verdict, with about 3 days to go: sale is up 50.0%, and the "
                  "guardrail kept is unchanged."),
    "ended": ({"b": (0.21, 0.5)}, {"end": "2026-01-01T01:00:00Z"}, "unjudged", "No verdict",
              "Do not ship b on this result, which has no verdict: sale is up 5.0%, and the guardrail kept is "
              "unchanged."),
    "equivalent": ({"b": (0.21, 0.5)}, {"min_effect": 0.1}, "unjudged", "Equivalent",
                   "Ship b only for other reasons, as it gains less than 0.1 in sale: sale is up 5.0%, and the "
                   "guardrail kept is unchanged."),
    "no challenger": ({}, {}, "unjudged", "Collecting", "Do not ship anything yet: sale cannot be tested so far."),
    "invalid": ({"b": (0.3, 0.5)}, {"split": {"a": 3, "b": 1}}, "critical", "Invalid",
                "Do not ship on this result: the arms' shares are not the planned ones, so the arms cannot be "
                "compared."),
}
# fmt: on


def run_trial(folder, challengers, settings, size=2000):
    """Returns a trial in which each arm has exactly its rates."""
    trial, shares = Trial(folder, metrics=["sale", "kept"], **settings), (np.arange(size) + 0.5) / size
    events = []
    for arm, (sale, kept) in {"a": CONTROL, **challengers}.items():
        events += rows(version=arm, sale=1 * (shares < sale), kept=np.nan if kept is None else 1 * (shares < kept))
    trial.hour(events)
    return trial


@pytest.mark.parametrize("case", CASES)
def test_the_page_and_the_terminal_say_whether_to_ship(tmp_path, case):
    challengers, settings, *expected = CASES[case]
    with run_trial(tmp_path, challengers, settings) as trial:
        contents = contents_of(trial)
    level, label, sentence = shipping_advice(contents.report["experiments"]["e"])
    assert [level, label, re.sub(BOUNDS, "", sentence)] == expected
    assert len(re.findall(BOUNDS, sentence)) == len(re.findall("is (?:up|down|unchanged)", sentence))
    assert ("within noise" in sentence) == (" and the guardrail kept is " in sentence and "not tested" not in sentence)
    assert sentence in printed(contents.report, width=400)
    card = live_page(contents, MODEL, None, all_time=False).partition('class="card experiment"')[2]
    assert f'<span class="pill {level}">{label}</span>' in card
    assert f'<p class="verdict {level}">{sentence}</p>' in card.replace("&#39;", "'")


def test_a_change_from_a_control_of_zero_is_in_the_metrics_unit(tmp_path):
    with Trial(tmp_path) as trial:
        signs = np.resize([-1, 1], 1000)
        result = trial.hour(rows(version="a", sale=signs) + rows(version="b", sale=signs + 0.5))
    assert re.fullmatch(r"Ship b: sale is up 0\.5 \(\+0\.\d+ to \+0\.\d+\)\.", shipping_advice(result).sentence)


def test_small_changes_long_lists_and_durations_stay_readable():
    assert [percent(share, "+") for share in (0, 0.00042, -0.123, 25)] == ["+0.0%", "+0.042%", "-12.3%", "+2,500.0%"]
    assert [listed("abcde"[:size], "or") for size in (0, 1, 3, 5)] == ["", "a", "a, b or c", "a, b or 3 more"]
    assert [*map(duration_in_words, (0.2, 4800, 82_800, 3e5))] == ["1 second", "80 minutes", "23 hours", "3 days"]
