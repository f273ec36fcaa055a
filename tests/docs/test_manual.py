"""The manual against the product."""

import re
from pathlib import Path

import pytest

from monitor.config.load import load
from monitor.metrics.catalogue import CATALOGUE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def found_in_pages(pattern):
    return [(page, found) for page in PAGES for found in re.findall(pattern, page.read_text(), re.DOTALL)]


@pytest.mark.parametrize(("page", "example"), found_in_pages(r"```yaml\n(.*?)```"), ids=lambda _: "")
def test_each_configuration_loads(page, example, tmp_path, monkeypatch):
    for name in re.findall(r"\$\{(\w+)\}", example):
        monkeypatch.setenv(name, "secret")
    (tmp_path / "monitor.yml").write_text(example)
    assert load(tmp_path / "monitor.yml").models, page


def test_each_link_leads_somewhere():
    for page, (path, anchor) in found_in_pages(r"\]\(([\w/.]*)(?:#([\w-]+))?\)"):
        target = page.parent / path if path else page
        assert target.is_file(), (page, path)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], page


def test_the_readme_lists_every_page():
    assert {*re.findall(r"\(docs/([\w-]+\.md)\)", PAGES[0].read_text())} == {page.name for page in PAGES[1:]}


def test_every_metric_is_described():
    names = {metric.name.replace("_at_k", "_at_<k>") for metrics in CATALOGUE.values() for metric in metrics}
    assert names <= {*re.findall(r"`([\w<>]+)`", (ROOT / "docs/metrics.md").read_text())}
