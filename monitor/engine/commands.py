"""Carries out the user's commands that change a model: a baseline reset, its undo, and `forget`.

A command that raises UserError has changed no figure. A command's changes become durable with the next commit. The next
`Engine.ingest` notifies the receivers of the alerts that a command has ended. No model may be lent during a command.
"""

from monitor.core.errors import UserError
from monitor.engine.engine import Engine
from monitor.engine.forget.examples import remove_examples
from monitor.engine.forget.plans import plan_removal
from monitor.engine.forget.request import ForgetRequest, Forgotten
from monitor.engine.pipeline import ModelPipeline


def reset_baseline(engine: Engine, name: str, start: int | None, end: int | None) -> int:
    """Accepts a period as a model's new baseline, and returns how many alerts ended."""
    model = _configured_model(engine, name)
    ended, has_new_bins = model.reset_baseline(start, end)
    model.mark_edited()
    if has_new_bins:
        engine.reopen(name)
    engine.alerting.ended.extend(ended)
    engine.alerting.notify_soon()
    return len(ended)


def undo_reset(engine: Engine, name: str, number: int | None = None) -> None:
    """Undoes a model's latest reset. If `number` is given, the latest reset must have that number."""
    _configured_model(engine, name).undo_reset(number)
    engine.reopen(name)


def forget(engine: Engine, request: ForgetRequest, confirm: bool) -> Forgotten:
    """Returns what a request would remove, and removes it if `confirm` is set. The model's inbox must be empty."""
    name, model, alerting = request.model, engine.models.get(request.model), engine.alerting

    # 1. Plan the removal from the saved state.
    if model:
        model.save()
    plan = plan_removal(request, engine.models, engine.database, owes_endings=name in engine.removed_models)
    if not confirm:
        return plan.forgotten

    # 2. Remove the example ids from the alerts, and end the alerts that rest on the removed data.
    engine.removals += 1
    if model:
        model.mark_edited()
    if not request.scope:
        remove_examples(request, model, alerting, engine.database)
    if model:
        keys = [alert.key for alert in plan.forgotten.alerts]
        alerting.ended.extend(model.alerts.end(keys, model.clock.time, "forgotten"))
        alerting.notify_soon()
        model.save()

    # 3. Remove the data, and load the model again.
    plan.carry_out()
    if request.scope:
        engine.reopen(name)
        engine.models[name].aggregator.update_selection(engine.models[name].view())
    elif model and request.is_whole_model:
        engine.reopen(name, save=False)

    # 4. A new version may get a removed version's code. Grafana must still get an annotation of its start.
    left = engine.models[name].aggregator.activity.versions if model else {}
    if annotated := alerting.notification_log.annotated_versions.get(name):
        annotated[:] = [code for code in annotated if code in left]
    return plan.forgotten


def _configured_model(engine: Engine, name: str) -> ModelPipeline:
    if name not in engine.models:
        raise UserError(f"There is no model {name!r}; the models are {', '.join(engine.models)}.")
    return engine.models[name]
