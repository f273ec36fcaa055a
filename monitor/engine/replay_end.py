"""Tells a model where its replay ends, and runs its last checks."""

from monitor.core.times import MAX_TIME, floor
from monitor.engine.checking import count_records, view_after_selection
from monitor.engine.pipeline import ModelPipeline, StepResult


def keep_all_buckets(model: ModelPipeline) -> None:
    """Keeps buckets from being deleted. The limits on versions and segment values still use `retention`."""
    model.aggregator.settings = model.settings.model_copy(update={"retention": MAX_TIME})


def end_at(model: ModelPipeline, last_prediction: int) -> None:
    """Stops the windows at the bucket of the last prediction's timestamp, however long outcomes go on."""
    model.aggregator.end = floor(last_prediction, model.timing.bucket) + model.timing.bucket
    model.checks.end_at(last_prediction)


def finish(model: ModelPipeline, timeless: bool) -> StepResult:
    """Runs the last checks. `timeless` means that no prediction had a `ts`.

    If every prediction has its outcome, all the predictions become mature, and are checked as such.
    """
    aggregator, maturity, result = model.aggregator, model.aggregator.maturity, StepResult()

    def check() -> None:
        result.extend(model.check(is_live=False))
        result.add_due(model.alerts.notify(model.clock.time))

    aggregator.is_final = True
    total = model.view().total()
    if timeless or not len(total):
        maturity.advance_to(aggregator.end)
        model.experiments.check(view_after_selection(model), model.isolation)
        return result
    if (total.labelled == total.labellable).all():
        checked_until = maturity.state.until
        if checked_until is None:
            checked_until = max(aggregator.end - aggregator.lookback, aggregator.activity.first)
        records = count_records(model, checked_until, aggregator.end)
        for window_end in model.schedule.sweep(checked_until, aggregator.end, records):
            maturity.advance_to(floor(window_end, model.timing.bucket))
            check()
        maturity.advance_to(aggregator.end)
    check()
    return result
