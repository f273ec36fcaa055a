"""Builds the PromQL fragments that the panels share. Series names are given without the daemon's prefix."""

from monitor.export.prometheus.series import PREFIX


def selected(variable: str, label: str | None = None) -> str:
    """Returns a label matcher for the values that are selected in a dashboard variable.

    The matcher uses a raw string, so Grafana's regex escaping is all that it needs. In double quotes, a quote in a name
    would end the string.
    """
    return f"{label or variable}=~`${{{variable}:regex}}`"


MODEL = selected("model")
VERSION = f"{MODEL}, {selected('version')}"
WINDOW = f"{VERSION}, {selected('window')}"
BASIS = f"{WINDOW}, {selected('basis')}"
MATURE = f'{WINDOW}, basis="mature"'
NOWCAST = f'{VERSION}, basis="nowcast"'
"""A nowcast has a window of its own, so it is shown whichever window is selected."""


def series(name: str, *matchers: str) -> str:
    return f"{PREFIX}{name}{{{', '.join(matchers)}}}" if matchers else PREFIX + name


def firing_alerts(*matchers: str) -> str:
    """Selects the alerts of the selected models, and the monitor's own alerts, which have no model."""
    return " or ".join(series("alert_active", owner, *matchers) for owner in (MODEL, 'model=""'))


def max_by(labels: str, name: str, *matchers: str) -> str:
    """Aggregates a series by `labels`. `max` keeps a daemon that is scraped twice from counting twice."""
    return f"max by ({labels}) ({series(name, *matchers)})"


def with_label(expr: str, label: str, text: str) -> str:
    """Sets a label to a constant text on every series of `expr`."""
    return f'label_replace({expr}, "{label}", "{text}", "", "")'


def rate(labels: str, counter: str, *matchers: str) -> str:
    return f"max by ({labels}) (rate({series(counter, *matchers)}[$__rate_interval]))"


def total(labels: str, expr: str, span: str = "") -> str:
    """Sums `expr` over single daemons and a cluster, for series that only a cluster's evaluator exports.

    A former evaluator may still have the series, so only the largest value among the workers counts. `span` is the
    range that `expr` reads, if any.
    """
    workers = f"last_over_time({series('cluster_evaluator')}[{span}])" if span else series("cluster_evaluator")
    singles, cluster = (f"{expr} {word} on (job, instance) {workers}" for word in ("unless", "and"))
    return f"sum by ({labels}) (({singles}) or max without (instance) ({cluster}))"


def total_rate(labels: str, counter: str, *matchers: str, span: str = "$__rate_interval") -> str:
    return total(labels, f"rate({series(counter, *matchers)}[{span}])", span)


def coverage(labels: str, *matchers: str) -> str:
    """Returns the labelled share of the predictions that can get a label, pooled over what `labels` leaves out."""

    def pooled(name: str) -> str:
        return f"sum by ({labels}) ({max_by('model, version, basis', name, *matchers)})"

    predictions = pooled("window_predictions")
    return f"{pooled('window_labelled')} / ({predictions} - {pooled('window_unlabellable')} or {predictions})"


def first_match(*cases: tuple[int, str], labels: str = "") -> str:
    """Takes `(code, query)` pairs, and returns the code of the first query that has a series."""
    return " or ".join(f"{code} * group by ({labels}) ({expr})" for code, expr in cases)
