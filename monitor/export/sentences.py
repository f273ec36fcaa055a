"""Puts a model's figures into the sentences that the page and the terminal share.

Each function reads only the report, which may be that of an earlier release's daemon.
"""

from collections import Counter
from collections.abc import Iterator, Mapping

from monitor.core.times import SECOND, about
from monitor.export.format import duration_in_words, listed, number, percent, plural
from monitor.report.schema import BaselineReport, ModelReport, Report, Summary

BASELINE_USES = {"inputs": "drift", "outcomes": "metrics"}
"""What each of a model's two baselines is used for."""


def bias_sentence(model: ModelReport, summary: Summary, period: str = "") -> str | None:
    """Says that a regression runs high or low, and by how much. Returns None unless the bias's interval excludes 0.

    `summary` must be mature, since the labels that come first are seldom a fair sample. `period` names its time, as in
    "in the mature 24h".
    """
    if model["task"] != "regression":
        return None
    bias = summary["metrics"]["bias"]
    value, low, high = bias["value"], bias["low"], bias["high"]
    if value is None or low is None or high is None or low <= 0 <= high:
        return None
    direction, side = ("high", "above") if low > 0 else ("low", "below")
    nearest, furthest = sorted((abs(low), abs(high)))
    size = _mean_label_size(summary)
    share = f", or {percent(abs(value) / size)} of the labels' mean size" if size else ""
    return (
        f"The model runs {direction}{f' {period}' if period else ''}: on average, predictions are {number(abs(value))} "
        f"{side} their labels ({number(nearest)} to {number(furthest)}){share}."
    )


def _mean_label_size(summary: Summary) -> float | None:
    """Returns the mean of |label|, which is MAE / WAPE, or None if the name `wape` is that of a business value."""
    metrics, names = summary["metrics"], list(summary["metrics"])
    # A summary lists the business values after the task's own metrics.
    if "wape" not in names[: names.index("median_ape")]:
        return None
    mae, wape = metrics["mae"]["value"], metrics["wape"]["value"]
    return mae / wape if mae and wape else None


def decay_sentence(report: Report, model: str, version: str) -> str | None:
    """Gives the earlier level of each decayed metric, since the expected value follows the recent past."""
    levels = [
        f"{alert['metric']} was {number(values['usual'])}"
        for alert in report["alerts"]
        if (alert["name"], alert["model"], alert["version"]) == ("MetricDecay", model, version)
        and not (alert["ended"] or alert["segment"])
        and (values := alert.get("values"))
    ]
    return f"The expected values follow the recent past. Before the decay, {listed(levels)}." if levels else None


def time_left_sentence(model: ModelReport, baseline: str) -> str | None:
    """Says how long it is until the checks that use the baseline "inputs" or "outcomes" start, or None if they have."""
    if (seconds := model["baseline"][baseline].get("seconds_left")) is None:
        return None
    subject = "Alerts on drift" if baseline == "inputs" else "Alerts on metric drops"
    if not seconds:
        return f"{subject} can start at the next check."
    left = duration_in_words(seconds, "more ")
    if baseline == "outcomes" and model["mature_after_seconds"] is None:
        return f"{subject} need up to {left} of data, and less if labels come well within `labels.wait`."
    return f"{subject} need about {left} of data."


def version_wait_sentence(model: ModelReport, version: str) -> str | None:
    """Says how long it is until a new version has mature predictions, or None if it has some or that is not known."""
    seconds = model["versions"][version].get("seconds_left")
    if not seconds or model["mature_after_seconds"] is None:
        return None
    return f"Version {version} needs about {duration_in_words(seconds, 'more ')} until its first labels are complete."


def are_labels_missing(model: ModelReport) -> bool:
    """Says whether the mature windows lack so many labels that metric alerts are on hold."""
    return any(version["held"] and version["mature"] for version in model["versions"].values())


def maturity_sentence(model: ModelReport) -> str:
    """Says up to when a model's labels are complete, and how long they take. It is empty while that is not known."""
    if not model["mature_until"]:
        return ""
    seconds = model["mature_after_seconds"]
    delay = f" They take up to {about(round(seconds * SECOND))}." if seconds else ""
    if are_labels_missing(model):
        lack = "many are missing, so the metrics may be wrong"
        return f"Labels should be complete up to {model['mature_until']}, but {lack}."
    return f"Labels are complete up to {model['mature_until']}.{delay}"


def unjoined_sentence(model: ModelReport) -> str | None:
    """Counts the outcomes that are in no metric because they have met no prediction, or returns None if all have."""
    waiting, unmatched = model["waiting_outcomes"], model["unmatched_outcomes"]
    counts = []
    if waiting:
        counts.append(
            f"{waiting:,} outcomes wait for their prediction" if waiting > 1 else "1 outcome waits for its prediction"
        )
    if unmatched:
        counts.append(f"{plural(unmatched, 'outcome')} expired without a prediction")
    return f"{', and '.join(counts)}. Such outcomes are in no metric." if counts else None


def baseline_facts(model: ModelReport) -> Iterator[str]:
    """Yields sentences on the state of each of the model's baselines."""
    if model["versions"] and model["clock"]:
        for name, baseline in model["baseline"].items():
            yield f"The baseline for {BASELINE_USES[name]} {_baseline_state(baseline)}."
            if time_left := time_left_sentence(model, name):
                yield time_left


def _baseline_state(baseline: BaselineReport) -> str:
    if baseline["source"] == "reference":
        return "is the reference file"
    if baseline["state"] == "complete":
        return f"runs from {baseline['start']} to {baseline['end']}, with {baseline['predictions']:,} predictions"
    is_used = baseline["state"] == "growing" and "seconds_left" not in baseline
    return f"is learning: {baseline['progress']:.0%} done{', and in use' if is_used else ''}"


def rejected_sentence(lack: str, noun: str, reasons: Mapping[str, int], is_complete: bool = True) -> str:
    """Sets what is lacking beside the events that were rejected, with the commonest reason first.

    For example: "No prediction was accepted, and 12 events were rejected: 9 as bad_score and 3 as missing_id."
    """
    counts = Counter(reasons)
    amount = f"1 {noun} was" if counts.total() == 1 else f"{counts.total():,} {noun}s were"
    start = f"{lack}, and {'' if is_complete else 'at least '}{amount} rejected"
    if len(counts) == 1:
        return f"{start} as {next(iter(counts))}."
    return f"{start}: {listed([f'{count:,} as {reason}' for reason, count in counts.most_common()])}."
