"""Renders the page's HTML from its contents, with the Jinja templates in `assets`.

There are two forms. The live page shows one version in detail and refreshes itself. The standalone page has every model
and all scripts in one file. Every value is escaped, and the page's content security policy lets it run and load
nothing but its own assets.
"""

import secrets
from dataclasses import replace
from functools import cache
from importlib.resources import files

import xxhash
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from monitor.core.times import SECOND, about, format_duration
from monitor.engine.alerting import ENDED_ALERTS_KEPT
from monitor.export.advice import shipping_advice
from monitor.export.format import (
    ADJUSTED,
    THRESHOLD_GOALS,
    UNDEFINED_RATIO,
    displayable,
    interval,
    listed,
    number,
    percent,
    plural,
    readable_id,
    thousands,
    undefined_sentences,
)
from monitor.export.page import charts, formats, incident
from monitor.export.page.address import Address, is_filterable, query_string
from monitor.export.page.contents import PageContents
from monitor.export.page.drilldown import MAX_COLUMNS, DrillDown
from monitor.export.page.panel import VersionPanel, class_rows, distance_to_limit_ratio
from monitor.export.page.rejects import latest_rejects, reason_rows, shortage_of, shortages
from monitor.export.page.status import ModelStatus, headline, incident_cards, model_statuses, unknown_in_address
from monitor.export.sentences import are_labels_missing, baseline_facts, decay_sentence
from monitor.export.terminal.experiments import experiment_facts
from monitor.report.summaries import COUNTS, TABLE_RATES

LIVE_SCRIPTS = "daemon.js", "drilldown.js", "actions.js"
"""The scripts that a standalone page does without."""
ASSETS = {
    "page.css": "text/css",
    **dict.fromkeys(("ticks.js", "plot.js", "charts.js", "filter.js", "page.js", *LIVE_SCRIPTS), "text/javascript"),
}
"""The style sheet and the scripts with their media types, in the order that they load."""
MAX_CARDS = 24
"""With more models than this, a table replaces the cards, and the tabs that switch the model."""
MAX_STANDALONE_VERSIONS = 4
"""The versions of each model that the standalone page shows in detail."""


@cache
def asset(name: str) -> str:
    """Returns the text of one of `ASSETS`."""
    return (files("monitor.export.page") / "assets" / name).read_text(encoding="utf-8")


@cache
def asset_hash(name: str) -> str:
    """Returns a hash of an asset's content, by which a browser sees that it has changed."""
    return xxhash.xxh3_64_hexdigest(asset(name).encode())


def live_page(contents: PageContents, model: str, version: str | None, all_time: bool) -> str:
    """Renders the daemon's page with one version in detail: `version` if it exists, or else the most interesting.

    The page's script requests it again to refresh itself, or to show another model or version.
    """
    versions = contents.versions_by_interest(model)
    panel = VersionPanel(contents, model, version if version in versions else next(iter(versions), None))
    return _render(contents, model_statuses(contents), [panel], live=True, all_time=all_time)


def standalone_page(contents: PageContents) -> str:
    """Renders one file that needs no network, with every model in detail."""
    # A file gets passed around, so it never has the contents of rejected events.
    contents = replace(contents, shows_rejected_events=False)
    models, panels = model_statuses(contents), []
    for model in models:
        versions = contents.versions_by_interest(model.name)[:MAX_STANDALONE_VERSIONS]
        panels += [VersionPanel(contents, model.name, version) for version in versions]
        if not versions:
            panels.append(VersionPanel(contents, model.name, None))
    return _render(contents, models, panels, live=False, all_time=False)


def drilldown_part(contents: PageContents, found: DrillDown | None, error: str | None = None) -> str:
    """Renders the inside of the live page's drill-down, or the error that kept it from being read."""
    has_labels = found and contents.settings[found.question.model].ml_task.has_labels
    template = _environment().get_template("rows.html")
    return template.render(
        address=contents.address, found=found, error=error, has_labels=has_labels, read_at=contents.taken
    )


def _render(
    contents: PageContents, models: list[ModelStatus], panels: list[VersionPanel], live: bool, all_time: bool
) -> str:
    firing, past = incident_cards(contents.report["alerts"], contents.alerts)
    template = _environment().get_template("page.html")
    return template.render(
        contents=contents,
        report=contents.report,
        live=live,
        all_time=all_time,
        nonce=secrets.token_hex(16),
        models=models,
        headline=headline(contents, models),
        firing=firing,
        past=past,
        chosen=next((card for card in firing + past if live and card.incident.id == contents.address.incident), None),
        panels=panels,
        experiments={name: displayable(result) for name, result in contents.report["experiments"].items()},
    )


def _finalize(value: object) -> object:
    """Escapes the control characters of every string that a template prints, unless it is already HTML."""
    return formats.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("monitor.export.page", "assets"),
        autoescape=True,
        finalize=_finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    filters = (
        *(number, percent, interval, listed, about, format_duration, readable_id),
        *(thousands, plural, formats.share, formats.signed, formats.p_value, formats.direction),
        *(formats.timestamp, formats.restyle_times, formats.value_name, formats.condition_name),
    )
    functions = (
        *(asset, asset_hash, formats.element_id, query_string, formats.time_range),
        *(class_rows, distance_to_limit_ratio, baseline_facts, experiment_facts, undefined_sentences),
        *(shipping_advice, shortages, shortage_of, reason_rows, latest_rejects, unknown_in_address),
        *(Address, is_filterable, incident.keeps_rows, incident.filter_link, incident.example_link),
        *(incident.drift_field, incident.evidence_of, incident.incident_title),
        *(incident.can_accept, incident.silenced_until, decay_sentence, are_labels_missing),
    )
    environment.filters |= {function.__name__: function for function in filters}
    environment.globals |= {function.__name__: function for function in functions}
    environment.globals |= {"charts": charts, "ASSETS": ASSETS, "SECOND": SECOND}
    environment.globals |= {"COUNTS": COUNTS, "TABLE_RATES": TABLE_RATES, "THRESHOLD_GOALS": THRESHOLD_GOALS}
    environment.globals |= {"ADJUSTED": ADJUSTED, "UNDEFINED_RATIO": UNDEFINED_RATIO}
    environment.globals |= {"LIVE_SCRIPTS": LIVE_SCRIPTS, "MAX_COLUMNS": MAX_COLUMNS}
    environment.globals |= {"ENDED_ALERTS_KEPT": ENDED_ALERTS_KEPT, "MAX_CARDS": MAX_CARDS}
    return environment
