"""Tests how the entries of `notify` are named, and how a wrong entry is reported."""

import pytest

from monitor.config.load import load
from monitor.core.errors import UserError

A, B = "webhook: 'http://127.0.0.1/a'", "webhook: 'http://127.0.0.1/b'"


@pytest.fixture
def receivers(tmp_path):
    def read(*entries):
        path = tmp_path / "monitor.yml"
        path.write_text("models: [m]\nnotify:\n" + "".join(f"- {{{entry}}}\n" for entry in entries))
        return load(path).receivers

    return read


def test_a_name_depends_neither_on_the_order_nor_on_the_match(receivers):
    entries = A, B, f"{B}, match: {{feature: f}}", f"name: team, {A}"
    assert receivers(*entries) == receivers(*reversed(entries))
    assert len(receivers(*entries)) == 4
    assert receivers(A).keys() == receivers(f"{A}, match: {{severity: critical}}").keys()


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        (["apprise: 'nosuch://hunter2'"], "notify[0].apprise: not a URL that Apprise can use"),
        ([A, "apprise: 'tgram://hunter2'"], "notify[1].apprise: not a URL that Apprise can use"),
        (["apprise: ''"], "notify[0].apprise: not a URL"),
        (["alertmanager: 'http://[hunter2]'"], "notify[0].alertmanager: should be a URL"),
        (["webhook: 'http://user:hunter2'"], "notify[0].webhook: should be a URL"),
        ([f"{A}, apprise: 'json://127.0.0.1/hunter2'"], "notify[0]: give exactly one"),
        (["name: team"], "notify[0]: give exactly one"),
        ([A, A], "notify[1]: has the same name as notify[0]"),
        ([f"name: x, {A}", f"name: x, {B}"], "notify[1]: has the same name as notify[0]"),
        ([f"{A}, match: {{alert: Drift}}"], "notify[0].match.alert: no such alert"),
        ([f"{A}, match: {{segment: country=BR}}"], "notify[0].match.segment: should be the field alone"),
    ],
)
def test_a_wrong_entry_is_named_and_its_url_is_not(receivers, capfd, entries, words):
    with pytest.raises(UserError) as raised:
        receivers(*entries)
    assert words in str(raised.value)
    assert "hunter2" not in str(raised.value) + capfd.readouterr().err
