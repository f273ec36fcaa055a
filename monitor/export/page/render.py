"""From contents to HTML. Every value is escaped, and the page's policy lets it run and load nothing but its own.

The scripts and the style sheet.
"""

import secrets
from functools import cache
from importlib.resources import files

import xxhash
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from monitor.core.times import SECOND, about, format_duration
from monitor.export import format
from monitor.export.format import displayable
from monitor.export.page import charts, focus, formats, incidents, tables
from monitor.export.page.contents import PageContents
from monitor.export.page.pane import Pane
from monitor.export.page.status import headline, model_statuses
from monitor.export.terminal import checks, experiments

PLOTLY = "plotly.min.js"
ASSETS = {"page.css": "text/css", **dict.fromkeys((PLOTLY, "charts.js", "page.js"), "text/javascript")}
"""With their media types, in the order that they load."""

VERSIONS_IN_A_FILE = 4
"""Of each model."""


@cache
def asset(name: str) -> str:
    folder = files("plotly") / "package_data" if name == PLOTLY else files("monitor.export.page") / "assets"
    return (folder / name).read_text(encoding="utf-8")


@cache
def digest(name: str) -> str:
    return xxhash.xxh3_64_hexdigest(asset(name).encode())


def live_page(contents: PageContents, model: str, version: str | None, everything: bool) -> str:
    """With one version in detail. The page asks again to refresh itself, or to show another."""
    versions = focus.versions_by_interest(contents, model)
    pane = Pane(contents, model, version if version in versions else next(iter(versions), None))
    return _render(contents, [pane], live=True, everything=everything)


def standalone_page(contents: PageContents) -> str:
    """With every model in detail, and the scripts inside."""
    panes = []
    for name in (standing.name for standing in model_statuses(contents)):
        versions = focus.versions_by_interest(contents, name)[:VERSIONS_IN_A_FILE]
        panes += [Pane(contents, name, version) for version in versions] or [Pane(contents, name, None)]
    return _render(contents, panes, live=False, everything=False)


def _render(contents: PageContents, panes: list[Pane], live: bool, everything: bool) -> str:
    models = model_statuses(contents)
    firing, past = incidents.incident_cards(contents.report["alerts"])
    template = _templates().get_template("page.html")
    return template.render(
        contents=contents,
        report=contents.report,
        live=live,
        everything=everything,
        nonce=secrets.token_hex(16),
        models=models,
        headline=headline(contents, models),
        firing=firing,
        past=past,
        panes=panes,
        experiments={name: displayable(result) for name, result in contents.report["experiments"].items()},
    )


def _shown(value: object) -> object:
    return formats.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("monitor.export.page", "assets"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    filters = (
        *(format.number, format.interval, about, format_duration),
        *(formats.thousands, formats.counted, formats.share, formats.signed, formats.p_value, formats.direction),
        *(formats.moment, formats.sentence, formats.value_name),
    )
    templates.filters |= {each.__name__: each for each in filters}
    templates.globals |= {
        "charts": charts,
        "tables": tables,
        "ASSETS": ASSETS,
        "asset": asset,
        "digest": digest,
        "SECOND": SECOND,
    }
    templates.globals |= {"key": formats.key, "query": formats.query, "period": formats.period}
    templates.globals |= {"baseline_facts": checks.baselines, "experiment_facts": experiments.facts}
    return templates
