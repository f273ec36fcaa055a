"""Works out the report's `seconds_left`: how long a new model or a new version must wait before it can be judged.

All durations are event time. While the labels' delay is being learned, it is taken to be `labels.wait`, so a wait for
labels is then an upper bound.
"""

from monitor.baseline.model import WindowGrid
from monitor.baseline.placement import INPUTS, OUTCOMES
from monitor.core.times import SECOND, ceil
from monitor.engine.pipeline import ModelPipeline
from monitor.report.schema import ModelReport
from monitor.windows.view import ModelView


def with_time_left(report: ModelReport, model: ModelPipeline, view: ModelView) -> ModelReport:
    """Returns the report with `seconds_left` on each baseline and each version that is still waiting."""
    baselines, versions = dict(report["baseline"]), dict(report["versions"])
    for name, baseline in report["baseline"].items():
        if (left := _until_judged(model, view, name)) is not None:
            baselines[name] = {**baseline, "seconds_left": left / SECOND}
    if view.settings.expects_outcomes:
        names = {code: entry.text for code, entry in view.codebook.versions.items() if entry.text in versions}
        for code, span in model.aggregator.activity.versions.items():
            if code in names and (left := _until_mature(model, view, span.first + 1)) is not None:
                versions[names[code]] = {**versions[names[code]], "seconds_left": left / SECOND}
    return {**report, "baseline": baselines, "versions": versions}


def _until_judged(model: ModelPipeline, view: ModelView, name: str) -> int | None:
    """Returns the time until the shortest window can first be judged against a baseline, or None once it can."""
    baselines, timing = model.aggregator.baselines, view.timing
    if baselines.inputs is None:
        return None
    if baselines.uses_reference:
        end = ceil(model.aggregator.activity.first + 1, timing.bucket)
    else:
        # The outcomes' period is placed only once labels mature, and nearly always with that of the inputs.
        period = ((baselines.outcomes if name == OUTCOMES else None) or baselines.inputs).period
        end = WindowGrid.first_judged_end(period, timing.shortest)
    if name == INPUTS:
        # A provisional window ends with the bucket that is still filling.
        return None if view.now >= end else max(end - timing.bucket - view.clock, 0)
    return _until_mature(model, view, end)


def _until_mature(model: ModelPipeline, view: ModelView, end: int) -> int | None:
    """Returns the time until the predictions before `end` are mature, or None once they are."""
    delay, bucket = model.aggregator.maturity.mature_after, view.timing.bucket
    end = ceil(end, bucket)
    left = max(end + (view.settings.labels.wait if delay is None else delay) - view.clock, 0)
    if view.mature_until is None:
        return left
    # While no outcomes come, maturity falls further behind the clock than the delay.
    return None if view.mature_until >= end else max(left, end - view.mature_until - bucket)
