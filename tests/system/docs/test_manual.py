"""The manual against the product."""

import json
import re
from contextlib import nullcontext

import pytest
import yaml
from jsonschema import Draft202012Validator

from docs import reference
from monitor.config.load import load
from monitor.config.schema import json_schema
from monitor.core.errors import UserError
from monitor.tasks.catalogue import TASKS
from tests.services.packages import ROOT
from tests.system.docs.pages import PAGES, found_in_pages

DEPLOYED = [*sorted(ROOT.glob("deploy/*/monitor.yml")), ROOT / "deploy/monitor.yml", ROOT / "deploy/cluster.yml"]


@pytest.mark.parametrize(("page", "example"), found_in_pages(r"```yaml\n(.*?)```"), ids=lambda _: "")
def test_each_configuration_loads(page, example, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", example):
        monkeypatch.setenv(name, "secret")
    (tmp_path / "monitor.yml").write_text(example)
    assert load(tmp_path / "monitor.yml").models, page
    assert schema_errors(example) == []


def schema_errors(text):
    """As an editor reads it, for which a date is text."""
    document = json.loads(json.dumps(yaml.safe_load(text), default=str))
    return [error.json_path for error in Draft202012Validator(json_schema()).iter_errors(document)]


@pytest.mark.parametrize("path", DEPLOYED, ids=lambda path: path.parent.name)
def test_the_schema_takes_each_deployed_configuration(path):
    Draft202012Validator.check_schema(json_schema())
    assert schema_errors(path.read_text()) == []


@pytest.mark.parametrize(
    ("model", "is_right"),
    [
        ("{task: binary, classes: [0, 1], threshold: {1.1: 0.3}, scores: [0, 1000], labels: {grace: 0}}", True),
        ("{task: ranking, k: 5, windows: 1h30m, segments: city, values: [tip, {revenue: {combine: sum}}]}", True),
        ("{max_series: '${NUMBER}', bucket: '${NUMBER}s', fields: {id: [a, b], ts: null}, values: {tip: }}", True),
        ("{task: binary, alerts: [{metric: f1, below: 1, for: 5m}], labels: {mature_after: auto}}", True),
        ("{tusk: binary}", False),
        ("{task: binery}", False),
        ("{bucket: 60}", False),
        ("{windows: [soon]}", False),
        ("{features: [amount]}", False),
        ("{max_series: 99}", False),
        ("{task: binary, alerts: [{below: 1}]}", False),
        ("{segments: {city: {most: 3}}}", False),
    ],
)
def test_the_schema_agrees_with_the_daemon(model, is_right, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBER", "100")
    (tmp_path / "monitor.yml").write_text(text := f"models: {{m: {model}}}")
    assert (schema_errors(text) == []) == is_right
    with nullcontext() if is_right else pytest.raises(UserError):
        load(tmp_path / "monitor.yml")


def test_the_generated_parts_are_current():
    assert [path.name for path, text in reference.current().items() if path.read_text() != text] == [], "make docs"


def test_every_setting_and_every_task_has_its_table():
    marked = {name for _, name in found_in_pages(r"<!-- (?:settings|metrics) (\w+) -->")}
    assert marked == {"Settings", *json_schema()["$defs"], *TASKS} - {"Source"}


def test_each_link_leads_somewhere():
    for page, (path, anchor) in found_in_pages(r"\]\(([\w/.-]*)(?:#([\w-]+))?\)"):
        target = page.parent / path if path else page
        assert target.is_file(), (page, path)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text())} == {page.name for page in PAGES[1:]}
