"""Accepts a period as a model's new baseline, and undoes that. `resets` keeps what an acceptance replaces."""

from monitor.alerting.alert import Alert
from monitor.engine.pipeline import ModelPipeline
from monitor.engine.resets import restore_bins


def reset_baseline(model: ModelPipeline, start: int | None, end: int | None) -> tuple[list[Alert], bool]:
    """Accepts a period as the new baseline. Raises UserError, having changed nothing.

    Returns the alerts that ended, and whether the pipeline must be saved and loaded again to fit new feature bins.
    """
    view = model.view()
    baselines, memories = model.aggregator.baselines.copy(view), model.checks.copy_memories()
    reset = model.checks.reset_baselines(view, model.alerts.firing, start, end)
    model.mark_edited()
    ended = model.alerts.end(reset.accepted, model.clock.time, "accepted")
    incidents = tuple(dict.fromkeys(alert.incident for alert in ended))
    model.resets.add(model.clock.time, incidents, baselines, memories, dict(model.codebook.feature_codes))
    return ended, reset.has_new_bins


def undo_reset(model: ModelPipeline, number: int | None) -> None:
    """Restores what the latest reset replaced. Raises UserError, having changed nothing.

    The caller must then save and reload. Alerts that the reset ended fire anew, if their cause is still there.
    """
    saved, view = model.resets.pop(number), model.view()
    ended_alerts = bool(saved.reset.incidents)
    model.aggregator.baselines.restore(saved.baselines, view, ended_alerts)
    model.checks.restore_memories(saved.checks, view, saved.reset.time if ended_alerts else None)
    restore_bins(model.codebook.features, saved.feature_codes)
