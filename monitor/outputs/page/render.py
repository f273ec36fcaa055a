"""From contents to HTML. Every value is escaped, and the page's policy lets it run and load nothing but its own."""

import secrets
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from monitor.outputs import cells, text_checks, text_experiments
from monitor.outputs.page import charts, files, focus, formats, incidents, tables
from monitor.outputs.page.contents import Contents
from monitor.outputs.page.pane import Pane
from monitor.outputs.page.status import headline, standings
from monitor.outputs.validity import displayable
from monitor.times import SECOND, about, format_duration

VERSIONS_IN_A_FILE = 4
"""Of each model."""


def live_page(contents: Contents, model: str, version: str | None, everything: bool) -> str:
    """With one version in detail. The page asks again to refresh itself, or to show another."""
    versions = focus.versions_by_interest(contents, model)
    pane = Pane(contents, model, version if version in versions else next(iter(versions), None))
    return _render(contents, [pane], live=True, everything=everything)


def whole_page(contents: Contents) -> str:
    """With every model in detail, and the scripts inside."""
    panes = []
    for name in (standing.name for standing in standings(contents)):
        versions = focus.versions_by_interest(contents, name)[:VERSIONS_IN_A_FILE]
        panes += [Pane(contents, name, version) for version in versions] or [Pane(contents, name, None)]
    return _render(contents, panes, live=False, everything=False)


def _render(contents: Contents, panes: list[Pane], live: bool, everything: bool) -> str:
    models, alerts = standings(contents), contents.report["alerts"]
    template = _templates().get_template("page.html")
    return template.render(
        contents=contents,
        report=contents.report,
        live=live,
        everything=everything,
        nonce=secrets.token_hex(16),
        models=models,
        headline=headline(contents, models),
        firing=incidents.firing_incidents(alerts),
        past=incidents.past_incidents(alerts),
        panes=panes,
        experiments={name: displayable(result) for name, result in contents.report["experiments"].items()},
    )


def _shown(value: object) -> object:
    return formats.visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("monitor.outputs.page", "assets"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    filters = (
        *(cells.number, cells.interval, about, format_duration),
        *(formats.thousands, formats.counted, formats.share, formats.signed, formats.p_value, formats.direction),
        *(formats.moment, formats.sentence, formats.value_name),
    )
    templates.filters |= {each.__name__: each for each in filters}
    templates.globals |= {"charts": charts, "tables": tables, "files": files, "SECOND": SECOND}
    templates.globals |= {"key": formats.key, "query": formats.query, "period": formats.period}
    templates.globals |= {"baseline_facts": text_checks.baselines, "experiment_facts": text_experiments.facts}
    return templates
