"""Builds the dashboard variables: the selectors for the data sources, tag, model, version, window and basis."""

from grafana_foundation_sdk.builders.dashboard import CustomVariable, DatasourceVariable, QueryVariable
from grafana_foundation_sdk.models.dashboard import VariableHide, VariableOption, VariableRefresh, VariableSort

from dashboards.panels import DATASOURCE
from dashboards.promql import MODEL, selected, series
from monitor.export.grafana import HISTORY_NAME, HISTORY_UID

Variable = CustomVariable | DatasourceVariable | QueryVariable

_PROVISIONAL = 'basis="provisional"'


def datasource() -> DatasourceVariable:
    """Selects Grafana's default data source. Without a current value, Grafana would take the first by name.

    Both the text and the value have to be `default`. The daemon's history is not offered.
    """
    default = VariableOption(text="default", value="default")
    variable = DatasourceVariable("datasource").label("Data source").type("prometheus").current(default)
    return variable.regex(f"/^(?!{HISTORY_NAME})/")


def history() -> DatasourceVariable:
    """Selects the daemon's history, and offers every Prometheus too.

    With a filter by name, the variable would be empty where the history is absent, and its panels would fail.
    """
    return (
        DatasourceVariable("history")
        .label("History")
        .description(
            f"{HISTORY_NAME} draws metrics at the time of the prediction. Any other source draws them at the time of "
            "the scrape."
        )
        .type("prometheus")
        .current(VariableOption(text=HISTORY_NAME, value=HISTORY_UID))
    )


def page() -> QueryVariable:
    """Holds the address of the daemon that has the selected model, for links. The user does not see it."""
    addresses, models = series("page_info"), series("model_info", MODEL)
    now = f"max by (url) ({addresses} and on (job, instance) {models})"
    earlier = f"max_over_time({addresses}[$__range]) and on (job, instance) max_over_time({models}[$__range])"
    variable = query_variable("page", "Page", f"sort_desc({now} or 0 * max by (url) ({earlier}))", "url")
    # A link to the dashboard must not be able to choose where its panels lead.
    variable.build().skip_url_sync = True
    return variable.hide(VariableHide.HIDE_VARIABLE)


def query_variable(name: str, title: str, expr: str, label: str | None = None) -> QueryVariable:
    """Offers the values of one label, in the order of the query's result. The first is the default.

    The result must have no other label. A value with a backtick is left out, because it would end the raw string that
    `promql.selected` puts it in.
    """
    return (
        QueryVariable(name)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"query_result({expr})")
        .regex(f'/^\\{{{label or name}="([^`]*)"\\}} /')
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(VariableSort.DISABLED)
        .allow_custom_value(False)
    )


def label_variable(name: str, title: str, selector: str, label: str | None = None) -> QueryVariable:
    """Offers every value that a label had in the time range, alphabetically."""
    return query_variable(name, title, seen_in_range(label or name, selector), label).sort(
        VariableSort.ALPHABETICAL_ASC
    )


def seen_in_range(label: str, selector: str) -> str:
    return f"max by ({label}) (max_over_time({selector}[$__range]))"


def multi_select(variable: QueryVariable) -> QueryVariable:
    """Lets the user select several values, and selects all by default."""
    return variable.multi(True).include_all(True).all_value(".*").current(VariableOption(text="All", value="$__all"))


def models(*tasks: str) -> QueryVariable:
    matchers = [f'task=~"{"|".join(tasks)}"'] if tasks else []
    return label_variable("model", "Model", series("model_info", *matchers))


def tags() -> QueryVariable:
    return multi_select(label_variable("tag", "Tag", series("tagged_info")))


def tagged_models() -> QueryVariable:
    """Offers the models that have any of the selected tags. Here, All stands for just those models.

    `model_info` has no label `tag`, so it matches only while all tags are selected, and adds the untagged models.
    """
    seen = (seen_in_range("model", series(name, selected("tag"))) for name in ("model_info", "tagged_info"))
    variable = multi_select(query_variable("model", "Model", " or ".join(seen)).sort(VariableSort.ALPHABETICAL_ASC))
    variable.build().all_value = None
    return variable


def versions() -> QueryVariable:
    """Offers the busiest version first. Then come those that stopped within the time range, and then older ones."""
    traffic = series("window_predictions", MODEL, _PROVISIONAL)
    stopped = f"0 * {seen_in_range('version', traffic)}"
    older = f"0 * max by (version) ({series('predictions_total', MODEL)}) - 1"
    return query_variable("version", "Version", f"sort_desc(max by (version) ({traffic}) or {stopped} or {older})")


def windows() -> QueryVariable:
    """Offers the shortest window first, which is recognised by having the fewest predictions."""
    return query_variable(
        "window", "Window", f"sort({seen_in_range('window', series('window_predictions', MODEL, _PROVISIONAL))})"
    )


def basis() -> CustomVariable:
    return (
        CustomVariable("basis")
        .label("Tables and curves show")
        .description("Mature: the newest window with complete labels. Provisional: the window that ends now.")
        .values("mature,provisional")
        .current(VariableOption(text="mature", value="mature"))
    )
