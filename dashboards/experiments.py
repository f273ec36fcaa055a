"""The Experiments dashboard: one experiment's verdict, and the evidence for it."""

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, variables
from dashboards.layout import Line, board, while_firing
from dashboards.panels import (
    BAD,
    DOTTED,
    GOOD,
    MEASURED,
    NEUTRAL,
    REFERENCE,
    WARNING,
    Words,
    band,
    coloured,
    graph,
    label_status,
    status,
    with_line_at,
)
from dashboards.promql import MODEL, by, chosen, first_of, labelled, series
from dashboards.tables import COUNT, PERCENT, Column, in_words, listing

EXPERIMENT = f"{MODEL}, {chosen('experiment')}"
ARM = f"{EXPERIMENT}, {chosen('version', 'arm')}"
NO_EXPERIMENT = "No experiment is configured, or the monitor is not scraped"
COLLECTING = "No test: there are too few mature cases so far, or the experiment is invalid"

VERDICTS = {"collecting": NEUTRAL, "running": MEASURED, "winner": GOOD, "equivalent": GOOD, "invalid": BAD}
STANDINGS = {"collecting": NEUTRAL, "undecided": MEASURED, "better": GOOD, "worse": BAD, "invalid": NEUTRAL}
_DECIDED = -1


def experiments() -> Dashboard:
    selectors = [
        variables.names("model", "Model", series("experiment_verdict")),
        variables.names("experiment", "Experiment", series("experiment_verdict", MODEL)),
        variables.any_of(
            variables.names("version", "Challenger", series("experiment_metric_verdict", EXPERIMENT), "arm")
        ),
        variables.windows(),
    ]
    by_version = quality.main_metric("The model's main metric by version", f"{MODEL}, {chosen('window')}")
    rows = {
        "Is anything wrong?": [_summary(), [_comparisons()]],
        "The difference over time": [
            [_difference().repeat("version").repeat_direction("h").max_per_row(2)],
            [_guardrails(), by_version],
        ],
        "Can it be trusted?": [[_sample_ratio(), _warnings()]],
    }
    dashboard = board("experiments", "An experiment's verdict, and the evidence for it.", selectors, rows)
    return dashboard.annotation(while_firing("Verdicts", 'alert="ExperimentDecided"', REFERENCE))


def _coded(name: str, matchers: str, colours: dict[str, str], labels: str = "") -> tuple[str, Words]:
    """A query that gives the label `verdict` as a number, and the words for those numbers."""
    cases = [(code, series(name, matchers, f'verdict="{word}"') + " == 1") for code, word in enumerate(colours)]
    words = {code: (word.capitalize(), colour) for code, (word, colour) in enumerate(colours.items())}
    return first_of(*cases, labels=labels), words


def _summary() -> Line:
    verdict, words = _coded("experiment_verdict", EXPERIMENT, VERDICTS)
    known = by("", "experiment_verdict", EXPERIMENT)
    decided = series("experiment_verdict", EXPERIMENT, 'verdict=~"winner|equivalent"') + " == 1"
    guards = ("experiment_metric_verdict", EXPERIMENT, 'role="guardrail"')
    worse, tested = (by("arm, metric", *guards, each) for each in ('verdict="worse"', 'verdict!~"collecting|invalid"'))
    return [
        status(
            "Verdict",
            "Collecting: too few cases to test. Running: no verdict so far. Winner: an arm has won, which may be the "
            "control. Equivalent: no difference that matters. Invalid: the arms' shares are not those planned.",
            verdict,
            words=words,
            empty=NO_EXPERIMENT,
        ),
        label_status(
            "Winner",
            "The arm that is better on the first metric and worse on no guardrail.",
            f"{by('arm', 'experiment_winner', EXPERIMENT)} or on () {labelled(known, 'arm', 'None')}",
            "arm",
            empty=NO_EXPERIMENT,
        ),
        status(
            "Guardrails broken",
            "Comparisons in which a challenger is significantly worse on a guardrail. Zero does not rule out harm: "
            "read the intervals before you ship.",
            f"count({worse}) or 0 * count({tested})",
            colours={0: GOOD, 1: BAD},
            empty="None is set or testable, or the experiment is invalid",
        ),
        status(
            "Sample ratio",
            "Whether the arms have their planned shares. A mismatch means a fault in assignment or logging, and then "
            "no result can be trusted.",
            by("", "experiment_sample_ratio_mismatch", EXPERIMENT),
            words={0: ("As planned", GOOD), 1: ("Mismatch", BAD)},
            empty="Not checked: no split is set",
        ),
        status(
            "A/A check",
            "The control, split in two and tested against itself. If the halves differ, the test is too eager here.",
            by("", "experiment_aa_quiet", EXPERIMENT),
            words={0: ("Halves differ", WARNING), 1: ("Quiet", GOOD)},
            empty="Too few cases yet",
        ),
        status(
            "Time left",
            "Until `min_effect`, or else the present difference, would be detected at the traffic so far; or until "
            "`end`. It is an estimate, and moves with the difference.",
            f"{first_of((_DECIDED, decided))} or {by('', 'experiment_time_left_seconds', EXPERIMENT)}",
            unit="s",
            words={_DECIDED: ("Decided", GOOD)},
            empty="No estimate",
        ),
    ]


def _comparisons() -> table.Panel:
    labels = "arm, metric, role"
    standing, words = _coded("experiment_metric_verdict", ARM, STANDINGS, labels)

    def figure(name: str) -> str:
        return by(labels, f"experiment_{name}", ARM)

    plain = {"control": "Control", "value": "Challenger", "difference": "Difference", "low": "Low", "high": "High"}
    columns = [Column("Verdict", standing, in_words(words))]
    columns += [Column(heading, figure(name)) for name, heading in plain.items()]
    columns += [
        Column("Relative", figure("relative"), PERCENT),
        Column("p", figure("p"), {"unit": "sci", "decimals": 1}),
    ]
    return listing(
        "Each challenger against the control",
        "The first metric decides, and the rest are guardrails. The difference is the challenger minus the control, "
        "on mature cases since the start. Its interval and p hold however often you look, and allow for all rows.",
        {"arm": "Arm", "metric": "Metric", "role": "Role"},
        [*columns, Column("Cases", figure("n"), COUNT)],
        order=["Arm", "Role", "Metric"],
        empty="No challenger has sent a prediction yet",
    ).height(6)


def _unless_invalid(labels: str, name: str, role: str) -> str:
    """A line that is hidden over the whole time range if the experiment is invalid at its end.

    A sample ratio mismatch is found some time after it began, so the intervals from before that are void too.
    """
    invalid = series("experiment_verdict", EXPERIMENT, 'verdict="invalid"')
    return f"{by(labels, f'experiment_{name}', ARM, role)} unless on () ({invalid} @ end() == 1)"


def _difference() -> timeseries.Panel:
    lines = {name: _unless_invalid("", name, 'role="decides"') for name in ("difference", "low", "high")}
    panel = graph(
        "$version minus the control",
        "On the metric that decides, over all mature cases so far. The band narrows as they add up, and once it is "
        "clear of the zero line the arms differ. For a loss or an error, below zero is better.",
        lines,
        unit="short",
        empty=COLLECTING,
        styles={"difference": coloured(MEASURED)} | band("low", "high"),
    )
    return with_line_at(panel, 0).height(10)


def _guardrails() -> timeseries.Panel:
    ends = {"": "relative", " low": "relative_low", " high": "relative_high"}
    lines = {
        "{{arm}} {{metric}}" + end: _unless_invalid("arm, metric", name, 'role="guardrail"')
        for end, name in ends.items()
    }
    panel = graph(
        "Guardrails",
        "Each guardrail's difference as a share of the control's value, between the dotted ends of its interval. The "
        "end on the bad side is the most harm that the data still allow.",
        lines,
        unit="percentunit",
        empty="The experiment has only one metric, is still collecting, or is invalid",
        styles={".* (low|high)": DOTTED},
    )
    return with_line_at(panel, 0)


def _sample_ratio() -> table.Panel:
    units = by("arm", "experiment_units", EXPERIMENT)
    columns = [
        Column("Units", units, COUNT),
        Column("Share", f"{units} / on () group_left () (sum({units}) > 0)", PERCENT),
        Column("Planned", by("arm", "experiment_planned_share", EXPERIMENT), PERCENT),
        Column("Predictions", by("arm", "experiment_predictions", EXPERIMENT), COUNT),
    ]
    text = "Each arm's share of the units, against the `split`. Small gaps are chance: the top row has the test."
    return listing("Arms", text, {"arm": "Arm"}, columns, empty="No arm has sent a prediction yet").height(6)


def _warnings() -> table.Panel:
    none = labelled(by("", "experiment_verdict", EXPERIMENT), "kind", "None")
    return listing(
        "Warnings",
        "Reasons to doubt the result, such as heavy tails or an effect that fades. The report explains each.",
        {"kind": "Warning"},
        f"{by('kind', 'experiment_warning', EXPERIMENT)} or on () {none}",
        empty=NO_EXPERIMENT,
    ).height(6)
