"""A hint names a key only for a likely typo."""

import pytest

from monitor.config.load import load
from monitor.config.typos import intended_name
from monitor.core.errors import UserError

NAMES = ["wait", "threshold", "check_every", "id", "p10", "feature_1", "state", "stats"]


@pytest.mark.parametrize(
    ("word", "intended"),
    [("wiat", "wait"), ("wai", "wait"), ("WAIT", "wait"), ("tresholdd", "threshold"), ("check-every", "check_every")],
)
def test_a_typo_is_recognised(word, intended):
    assert intended_name(word, NAMES) == intended


@pytest.mark.parametrize("word", ["weight", "white", "holdout", "ip", "p90", "feature_2", "statu", ""])
def test_another_word_or_a_tie_gets_no_hint(word):
    assert intended_name(word, NAMES) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: {m: {labels: {weigth: w}}}", "labels.weigth: unknown key"),
        ("models: {m: {contrl: a}}", "m.contrl: unknown key"),
        ("models: {m: {}}\nexperiments: {e: {contrl: a}}", "e.contrl: unknown key; did you mean control?"),
        ("models: {m: {}}\ndefaults: {labels: {wiat: 1d}}", "labels.wiat: unknown key; did you mean wait?"),
        ("models: {m: {}}\ntask: binary", "task: unknown key here; it belongs under models.NAME"),
    ],
)
def test_only_the_keys_of_the_same_section_are_suggested(tmp_path, text, message):
    (tmp_path / "monitor.yml").write_text(text)
    with pytest.raises(UserError) as refused:
        load(tmp_path / "monitor.yml")
    assert any(line.endswith(message) for line in str(refused.value).splitlines()), refused.value
