"""The pieces of PromQL that the panels share."""

from monitor.export.prometheus.series import PREFIX


def chosen(variable: str, label: str | None = None) -> str:
    """A matcher for a variable's values.

    The string is raw, so Grafana's regex escaping is all it needs. In double quotes, a quote in a name would end it.
    """
    return f"{label or variable}=~`${{{variable}:regex}}`"


MODEL = chosen("model")
VERSION = f"{MODEL}, {chosen('version')}"
WINDOW = f"{VERSION}, {chosen('window')}"
BASIS = f"{WINDOW}, {chosen('basis')}"
MATURE = f'{WINDOW}, basis="mature"'


def series(name: str, *matchers: str) -> str:
    return f"{PREFIX}{name}{{{', '.join(matchers)}}}" if matchers else PREFIX + name


def firing_alerts(*matchers: str) -> str:
    """Those of the chosen models, and the monitor's own, which have no model."""
    return " or ".join(series("alert_active", whose, *matchers) for whose in (MODEL, 'model=""'))


def by(labels: str, name: str, *matchers: str) -> str:
    """With `max`, so that a daemon that is scraped twice is not counted twice."""
    return f"max by ({labels}) ({series(name, *matchers)})"


def labelled(expr: str, label: str, text: str) -> str:
    return f'label_replace({expr}, "{label}", "{text}", "", "")'


def rate(labels: str, counter: str, *matchers: str) -> str:
    return f"max by ({labels}) (rate({series(counter, *matchers)}[$__rate_interval]))"


def total(labels: str, expr: str, span: str = "") -> str:
    """The sum over single daemons and a cluster, of what only the evaluator has. `span` is the range that `expr` reads.

    A former evaluator may still have it too, so of the workers only the largest counts.
    """
    workers = f"last_over_time({series('cluster_evaluator')}[{span}])" if span else series("cluster_evaluator")
    singles, cluster = (f"{expr} {word} on (job, instance) {workers}" for word in ("unless", "and"))
    return f"sum by ({labels}) (({singles}) or max without (instance) ({cluster}))"


def total_rate(labels: str, counter: str, *matchers: str, span: str = "$__rate_interval") -> str:
    return total(labels, f"rate({series(counter, *matchers)}[{span}])", span)


def coverage(labels: str, *matchers: str) -> str:
    """The share of the predictions that have a label, pooled over whatever `labels` leaves out."""

    def pooled(name: str) -> str:
        return f"sum by ({labels}) ({by('model, version, basis', name, *matchers)})"

    return f"{pooled('window_labelled')} / {pooled('window_predictions')}"


def first_of(*cases: tuple[int, str], labels: str = "") -> str:
    """The code of the first case whose query has a series."""
    return " or ".join(f"{code} * group by ({labels}) ({expr})" for code, expr in cases)
