"""Builds the Experiments dashboard, which shows one experiment's verdict and the evidence for it."""

from grafana_foundation_sdk.builders import table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import quality, variables
from dashboards.layout import PanelLine, alert_regions, build_dashboard
from dashboards.panels import (
    BAD,
    DOTTED,
    GOOD,
    MEASURED,
    NEUTRAL,
    REFERENCE,
    WARNING,
    ValueTexts,
    band,
    fixed_colour,
    label_stat_panel,
    stat_panel,
    time_series,
    with_line_at,
)
from dashboards.promql import MODEL, first_match, max_by, selected, series, with_label
from dashboards.tables import COUNT, PERCENT, Column, as_coloured_text, table_panel

EXPERIMENT = f"{MODEL}, {selected('experiment')}"
ARM = f"{EXPERIMENT}, {selected('version', 'arm')}"
NO_EXPERIMENT = "No experiment is configured, or the monitor is not scraped"
COLLECTING = "No test: there are too few mature cases so far, or the experiment is invalid"

METRIC_VERDICTS = {"collecting": NEUTRAL, "undecided": MEASURED, "better": GOOD, "worse": BAD, "invalid": NEUTRAL}
_DECIDED = -1
"""Stands in for the time left once there is a verdict."""


def experiments() -> Dashboard:
    selectors = [
        variables.label_variable("model", "Model", series("experiment_verdict")),
        variables.label_variable("experiment", "Experiment", series("experiment_verdict", MODEL)),
        variables.multi_select(
            variables.label_variable("version", "Challenger", series("experiment_metric_verdict", EXPERIMENT), "arm")
        ),
        variables.windows(),
    ]
    by_version = quality.main_metric("The model's main metric by version", MODEL)
    rows = {
        "Is anything wrong?": [_summary(), [_comparisons()]],
        "The difference over time": [
            [_difference().repeat("version").repeat_direction("h").max_per_row(2)],
            [_guardrails(), by_version],
        ],
        "Can it be trusted?": [[_sample_ratio(), _warnings()]],
    }
    dashboard = build_dashboard("experiments", "An experiment's verdict, and the evidence for it.", selectors, rows)
    return dashboard.annotation(alert_regions("Verdicts", 'alert="ExperimentDecided"', REFERENCE))


def _metric_verdicts(labels: str) -> tuple[str, ValueTexts]:
    """Returns a query for each comparison's verdict as a number, and the text to show for each number."""
    cases = [
        (code, series("experiment_metric_verdict", ARM, f'verdict="{word}"') + " == 1")
        for code, word in enumerate(METRIC_VERDICTS)
    ]
    texts = {code: (word.capitalize(), colour) for code, (word, colour) in enumerate(METRIC_VERDICTS.items())}
    return first_match(*cases, labels=labels), texts


def _verdict() -> tuple[str, ValueTexts]:
    """Returns a query for the experiment's verdict as a number, and the text to show for each number.

    The verdict `winner` may name the control, and no series says which arm that is. The challengers' comparisons tell
    the two cases apart. If `max_series` has dropped those comparisons, the panel claims neither case.
    """

    def is_verdict(word: str) -> str:
        return series("experiment_verdict", EXPERIMENT, f'verdict="{word}"') + " == 1"

    winner = series("experiment_winner", EXPERIMENT)
    losers = max_by("arm", "experiment_metric_verdict", EXPERIMENT, 'role="decides"', 'verdict="worse"')
    arms = max_by("arm", "experiment_predictions", EXPERIMENT)
    cases = [
        ("Collecting", NEUTRAL, is_verdict("collecting")),
        ("Running", MEASURED, is_verdict("running")),
        ("Challenger wins", GOOD, f"{winner} and on (arm) {series('experiment_metric_verdict', EXPERIMENT)}"),
        ("Control wins", WARNING, f"{winner} and on () (count({losers}) == count({arms}) - 1)"),
        ("See Winning arm", NEUTRAL, is_verdict("winner")),
        ("Equivalent", NEUTRAL, is_verdict("equivalent")),
        ("Invalid", BAD, is_verdict("invalid")),
    ]
    texts = {code: (text, colour) for code, (text, colour, _) in enumerate(cases)}
    return first_match(*((code, expr) for code, (_, _, expr) in enumerate(cases))), texts


def _summary() -> PanelLine:
    verdict, texts = _verdict()
    known = max_by("", "experiment_verdict", EXPERIMENT)
    decided = series("experiment_verdict", EXPERIMENT, 'verdict=~"winner|equivalent"') + " == 1"
    guards = ("experiment_metric_verdict", EXPERIMENT, 'role="guardrail"')
    worse, tested = (
        max_by("arm, metric", *guards, matcher) for matcher in ('verdict="worse"', 'verdict!~"collecting|invalid"')
    )
    return [
        stat_panel(
            "Verdict",
            "Collecting: too few cases to test. Running: no verdict yet. Challenger wins: a challenger is better on "
            "the first metric, and worse on no guardrail. Control wins: every challenger is worse, so keep the "
            "control. Equivalent: the difference is smaller than `min_effect`. Invalid: the arms' shares do not "
            "match `split`.",
            verdict,
            texts=texts,
            empty=NO_EXPERIMENT,
        ),
        label_stat_panel(
            "Winning arm",
            "The name of the arm that has won. Verdict says whether it is a challenger or the control.",
            f"{max_by('arm', 'experiment_winner', EXPERIMENT)} or on () {with_label(known, 'arm', 'None')}",
            "arm",
            empty=NO_EXPERIMENT,
        ),
        stat_panel(
            "Guardrails broken",
            "Comparisons in which a challenger is significantly worse on a guardrail. Zero does not rule out harm: "
            "read the intervals before you ship.",
            f"count({worse}) or 0 * count({tested})",
            colours={0: GOOD, 1: BAD},
            empty="None is set or testable, or the experiment is invalid",
        ),
        stat_panel(
            "Sample ratio",
            "Whether the arms have their planned shares. A mismatch means a fault in assignment or logging, and then "
            "no result can be trusted.",
            max_by("", "experiment_sample_ratio_mismatch", EXPERIMENT),
            texts={0: ("As planned", GOOD), 1: ("Mismatch", BAD)},
            empty="Not checked: no split is set",
        ),
        stat_panel(
            "A/A check",
            "The control is split into two random halves, which are tested against each other. If the halves differ, "
            "the experiment may find false winners on this data.",
            max_by("", "experiment_aa_quiet", EXPERIMENT),
            texts={0: ("Halves differ", WARNING), 1: ("No difference", GOOD)},
            empty="Too few cases yet",
        ),
        stat_panel(
            "Time left",
            "The estimated time until `min_effect`, or else the present difference, would be detected at the traffic "
            "so far; or the time until `end`. The estimate changes as the difference changes.",
            f"{first_match((_DECIDED, decided))} or {max_by('', 'experiment_time_left_seconds', EXPERIMENT)}",
            unit="s",
            texts={_DECIDED: ("Decided", GOOD)},
            empty="No estimate",
        ),
    ]


def _comparisons() -> table.Panel:
    labels = "arm, metric, role"
    verdict, texts = _metric_verdicts(labels)

    def figure(name: str) -> str:
        return max_by(labels, f"experiment_{name}", ARM)

    plain = {"control": "Control", "value": "Challenger", "difference": "Difference", "low": "Low", "high": "High"}
    columns = [Column("Verdict", verdict, as_coloured_text(texts))]
    columns += [Column(heading, figure(name)) for name, heading in plain.items()]
    columns += [
        Column("Relative", figure("relative"), PERCENT),
        Column("p", figure("p"), {"unit": "sci", "decimals": 1}),
    ]
    return table_panel(
        "Each challenger against the control",
        "The first metric decides, and the others are guardrails. Difference is the challenger minus the control, "
        "over all mature cases. Low to High is its confidence interval. The interval and p stay valid however often "
        "you look, and are corrected for the number of comparisons.",
        {"arm": "Arm", "metric": "Metric", "role": "Role"},
        [*columns, Column("Cases", figure("n"), COUNT)],
        order=["Arm", "Role", "Metric"],
        empty="No challenger has sent a prediction yet",
    ).height(6)


def _unless_invalid(labels: str, name: str, role: str) -> str:
    """Returns a query that is empty over the whole time range if the experiment is invalid at its end.

    A sample ratio mismatch is detected some time after it begins, so the earlier intervals are void too.
    """
    invalid = series("experiment_verdict", EXPERIMENT, 'verdict="invalid"')
    return f"{max_by(labels, f'experiment_{name}', ARM, role)} unless on () ({invalid} @ end() == 1)"


def _difference() -> timeseries.Panel:
    lines = {name: _unless_invalid("", name, 'role="decides"') for name in ("difference", "low", "high")}
    panel = time_series(
        "$version minus the control",
        "The difference in the deciding metric, over all mature cases so far. The band is its confidence interval, "
        "which narrows as cases arrive. The arms differ once the band no longer includes zero. For a loss or an "
        "error, below zero is better.",
        lines,
        unit="short",
        empty=COLLECTING,
        styles={"difference": fixed_colour(MEASURED)} | band("low", "high"),
    )
    return with_line_at(panel, 0).height(10)


def _guardrails() -> timeseries.Panel:
    ends = {"": "relative", " low": "relative_low", " high": "relative_high"}
    lines = {
        "{{arm}} {{metric}}" + end: _unless_invalid("arm, metric", name, 'role="guardrail"')
        for end, name in ends.items()
    }
    panel = time_series(
        "Guardrails",
        "Each guardrail's difference, as a share of the control's value. The dotted lines are the ends of its "
        "confidence interval. The end on the bad side is the largest harm that is still plausible.",
        lines,
        unit="percentunit",
        empty="The experiment has only one metric, is still collecting, or is invalid",
        styles={".* (low|high)": DOTTED},
    )
    return with_line_at(panel, 0)


def _sample_ratio() -> table.Panel:
    units = max_by("arm", "experiment_units", EXPERIMENT)
    tested = max_by("arm", "experiment_share", EXPERIMENT)  # It allows for weights, but exists only with a `split`.
    columns = [
        Column("Units", units, COUNT),
        Column("Share", f"{tested} or {units} / on () group_left () (sum({units}) > 0)", PERCENT),
        Column("Planned", max_by("arm", "experiment_planned_share", EXPERIMENT), PERCENT),
        Column("Predictions", max_by("arm", "experiment_predictions", EXPERIMENT), COUNT),
    ]
    text = (
        "Each arm's share of the units, and its planned share from `split`. Small gaps are normal. The Sample ratio "
        "panel says whether a gap is significant."
    )
    return table_panel("Arms", text, {"arm": "Arm"}, columns, empty="No arm has sent a prediction yet").height(6)


def _warnings() -> table.Panel:
    none = with_label(max_by("", "experiment_verdict", EXPERIMENT), "kind", "None")
    return table_panel(
        "Warnings",
        "Reasons to doubt the result, such as heavy tails or an effect that fades. `model-monitor report` explains "
        "each warning.",
        {"kind": "Warning"},
        f"{max_by('kind', 'experiment_warning', EXPERIMENT)} or on () {none}",
        empty=NO_EXPERIMENT,
    ).height(6)
