"""The selectors at the top of a dashboard."""

from grafana_foundation_sdk.builders.dashboard import CustomVariable, DatasourceVariable, QueryVariable
from grafana_foundation_sdk.models.dashboard import VariableOption, VariableRefresh, VariableSort

from dashboards.panels import DATASOURCE
from dashboards.promql import MODEL, series

Variable = CustomVariable | DatasourceVariable | QueryVariable

_SO_FAR = 'basis="provisional"'


def datasource() -> DatasourceVariable:
    """Without a current value Grafana takes the first by name. Both the text and the value have to be `default`."""
    default = VariableOption(text="default", value="default")
    return DatasourceVariable("datasource").label("Data source").type("prometheus").current(default)


def options(name: str, title: str, expr: str, label: str | None = None) -> QueryVariable:
    """A label's values, in the order of the query, whose result has no other label. The first is the default.

    One with a backtick is left out, since it would end the string that `chosen` puts it in.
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


def names(name: str, title: str, selector: str, label: str | None = None) -> QueryVariable:
    """Every value that the label had in the time range, alphabetically."""
    return options(name, title, seen(label or name, selector), label).sort(VariableSort.ALPHABETICAL_ASC)


def seen(label: str, selector: str) -> str:
    return f"max by ({label}) (max_over_time({selector}[$__range]))"


def any_of(variable: QueryVariable) -> QueryVariable:
    return variable.multi(True).include_all(True).all_value(".*").current(VariableOption(text="All", value="$__all"))


def models(*tasks: str) -> QueryVariable:
    matchers = [f'task=~"{"|".join(tasks)}"'] if tasks else []
    return names("model", "Model", series("model_info", *matchers))


def versions() -> QueryVariable:
    """The busiest first, and last those that have stopped within the time range."""
    traffic = series("window_predictions", MODEL, _SO_FAR)
    return options("version", "Version", f"sort_desc(max by (version) ({traffic}) or 0 * {seen('version', traffic)})")


def windows() -> QueryVariable:
    """The shortest first, which is the one with the fewest predictions."""
    return options("window", "Window", f"sort({seen('window', series('window_predictions', MODEL, _SO_FAR))})")


def basis() -> CustomVariable:
    return (
        CustomVariable("basis")
        .label("Tables and curves show")
        .description("Mature: the newest window whose labels are in. Provisional: the window that ends now.")
        .values("mature,provisional")
        .current(VariableOption(text="mature", value="mature"))
    )
