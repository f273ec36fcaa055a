"""The pieces of PromQL that the panels share."""

from monitor.outputs.series import PREFIX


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


def by(labels: str, name: str, *matchers: str) -> str:
    """With `max`, so that a daemon that is scraped twice is not counted twice."""
    return f"max by ({labels}) ({series(name, *matchers)})"


def labelled(expr: str, label: str, text: str) -> str:
    return f'label_replace({expr}, "{label}", "{text}", "", "")'


def rate(labels: str, counter: str, *matchers: str) -> str:
    return f"max by ({labels}) (rate({series(counter, *matchers)}[$__rate_interval]))"


def coverage(labels: str, *matchers: str) -> str:
    """The share of the predictions that have a label, pooled over whatever `labels` leaves out."""

    def total(name: str) -> str:
        return f"sum by ({labels}) ({by('model, version, basis', name, *matchers)})"

    return f"{total('window_labelled')} / {total('window_predictions')}"


def first_of(*cases: tuple[int, str], labels: str = "") -> str:
    """The code of the first case whose query has a series."""
    return " or ".join(f"{code} * group by ({labels}) ({expr})" for code, expr in cases)
