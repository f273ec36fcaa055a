"""Names the models for which a replay could not have raised an alert, so that `--fail-on-alert` does not pass them."""

from collections.abc import Iterator

from monitor.engine.engine import Engine
from monitor.engine.pipeline import ModelPipeline
from monitor.report.schema import ModelReport, Report


def unjudged_models(engine: Engine, report: Report) -> Iterator[str]:
    """Yields a sentence for each model that could not have raised an alert. Models with no predictions are left out."""
    with_predictions = {name: section for name, section in report["models"].items() if section["versions"]}
    if not with_predictions:
        yield "No alert could fire, since the files hold no prediction. Give the predictions before --outcomes."
    for name, section in with_predictions.items():
        if reason := _why_unjudged(engine.models[name], section):
            yield f"{name}: {reason}"


def _why_unjudged(model: ModelPipeline, report: ModelReport) -> str | None:
    settings = model.settings
    if not report["clock"]:
        return "no alert could fire, since the predictions have no ts. Name their time with `fields: {ts: ...}`."
    if settings.watched and "MetricDrop" not in settings.checks.disable:
        if model.checks.drop_could_fire(model.view()):
            return None
        alone = " To gate on the fixed limits alone, set `checks: {disable: [MetricDrop, MetricDecay]}`."
        return f"no drop could fire, since {_why_no_drop(report)}{alone if settings.alerts else ''}"
    if settings.alerts and not model.checks.threshold_could_fire:
        cause = _why_no_window(report) or "no window has `min_n` cases. Give the limits a longer `window`."
        return f"no fixed limit could fire, since {cause}"
    return None


def _why_no_drop(report: ModelReport) -> str:
    if cause := _why_no_window(report):
        return cause
    if report["baseline"]["outcomes"]["state"] == "learning":
        return "the baseline is not learned. Shorten `baseline`, or give a `reference`."
    return "no window after the baseline's start has enough labelled cases. Use longer `windows`, or more rows."


def _why_no_window(report: ModelReport) -> str | None:
    versions = report["versions"].values()
    if not any(version["total"]["labelled"] for version in versions):
        return "no prediction has an outcome. Check the labels' field and ids with `model-monitor check`."
    if not any(version["mature"] for version in versions) or not report["mature_until"]:
        return "no window is mature. Set `labels.mature_after`."
    if all(version["held"] for version in versions):
        return "the mature windows lack labels. Give the outcomes of the whole period."
    return None
