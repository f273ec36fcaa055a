"""Builds the dashboard variables: the selectors for data source, model, version, window and basis."""

from grafana_foundation_sdk.builders.dashboard import CustomVariable, DatasourceVariable, QueryVariable
from grafana_foundation_sdk.models.dashboard import VariableOption, VariableRefresh, VariableSort

from dashboards.panels import DATASOURCE
from dashboards.promql import MODEL, series

Variable = CustomVariable | DatasourceVariable | QueryVariable

_PROVISIONAL = 'basis="provisional"'


def datasource() -> DatasourceVariable:
    """Selects Grafana's default data source. Without a current value, Grafana would take the first by name.

    Both the text and the value have to be `default`.
    """
    default = VariableOption(text="default", value="default")
    return DatasourceVariable("datasource").label("Data source").type("prometheus").current(default)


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


def versions() -> QueryVariable:
    """Offers the busiest version first. Versions that stopped within the time range come last."""
    traffic = series("window_predictions", MODEL, _PROVISIONAL)
    return query_variable(
        "version", "Version", f"sort_desc(max by (version) ({traffic}) or 0 * {seen_in_range('version', traffic)})"
    )


def windows() -> QueryVariable:
    """Offers the shortest window first, which is recognised by having the fewest predictions."""
    return query_variable(
        "window", "Window", f"sort({seen_in_range('window', series('window_predictions', MODEL, _PROVISIONAL))})"
    )


def basis() -> CustomVariable:
    return (
        CustomVariable("basis")
        .label("Tables and curves show")
        .description("Mature: the newest window whose labels are in. Provisional: the window that ends now.")
        .values("mature,provisional")
        .current(VariableOption(text="mature", value="mature"))
    )
