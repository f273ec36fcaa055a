"""Plans and carries out the removal of a period or a version, of a whole model, and of some ids' rows.

Creating a plan changes no figure, and raises UserError if the removal cannot be done exactly. A plan is valid until the
model next takes events.
"""

from collections.abc import Mapping

from monitor.aggregates.deltas import combine
from monitor.aggregates.statistics import Stat
from monitor.core.errors import UserError
from monitor.core.times import MAX_TIME, MIN_TIME
from monitor.engine.forget.joins import StoredJoins
from monitor.engine.forget.learned import alerts_resting_on, release_codes, unlearn
from monitor.engine.forget.request import ForgetRequest, Forgotten
from monitor.engine.forget.totals import TotalsRemoval, in_stored_spelling, require_whole_buckets
from monitor.engine.pipeline import ModelPipeline
from monitor.experiments.experiment_set import DECIDED_ALERT
from monitor.experiments.removal import ExperimentRemoval
from monitor.experiments.state import ExperimentSetState, ExperimentState, experiment_owner
from monitor.join.contribution import Contribution
from monitor.join.dictionary import DictState
from monitor.join.scope import Scope
from monitor.rows.reader import RowSelection
from monitor.store.buckets import BucketStore, delete_owner, read_total
from monitor.store.cluster import shard_watermarks
from monitor.store.database import Database
from monitor.store.inbox import clear_inbox
from monitor.store.rows import delete_rows
from monitor.store.state import StateStore, delete_documents, stored_models

_SHARED_WITH_WORKERS = ("shape", "versions", "segments", "experiments", "delayed settings", "clock")
"""The documents that a cluster keeps of a model that is forgotten, since events that are under way depend on them."""


class ScopePlan:
    """Removes a period or a version from a model that has just been saved."""

    def __init__(self, name: str, model: ModelPipeline, database: Database, scope: Scope, with_outcomes: bool) -> None:
        self._with_outcomes = with_outcomes
        self._name, self._model, self._database = name, model, database
        self.scope = scope = in_stored_spelling(scope, model.codebook.versions)
        view, experiments = model.view(), model.experiments.counting
        require_whole_buckets(scope, [view.buckets, *(each.buckets.stored for _, each in experiments)])
        self._joins = StoredJoins(name, model, database)
        self._totals = TotalsRemoval(view, model.aggregator.activity, scope, self._joins)
        self._traffic = traffic = self._totals.traffic()
        self._experiments: list[ExperimentRemoval] = []
        self.forgotten = Forgotten()
        if not (predictions := self._totals.predictions):
            return

        remembered = len(self._joins.count(scope).versions)
        all_remembered = remembered == sum(predictions.values())
        self._experiments = [ExperimentRemoval(*each, scope, traffic, all_remembered) for each in experiments]
        affected = {each.name: each for each in self._experiments if each.is_affected}
        of_experiments = [
            alert
            for key, alert in model.alerts.firing_alerts.items()
            if (removal := affected.get(key.experiment or "")) and (removal.loses_evidence or key.name != DECIDED_ALERT)
        ]
        periods = model.aggregator.baselines.state.periods
        baselines = [name for name, period in periods.items() if traffic.count(period.start, period.end)]
        self._on_windows = alerts_resting_on(traffic, model)
        alerts = [*self._on_windows, *of_experiments]
        rows = model.rows.count(RowSelection(scope.start, scope.end, scope.version))
        self.forgotten = Forgotten(predictions, remembered, [*affected], baselines, alerts, rows)

    def carry_out(self) -> None:
        """Removes the scope from every stage. The caller ends the alerts, and saves and loads the model."""
        if not self.forgotten.predictions:
            return
        model, scope, buckets = self._model, self.scope, self._model.view().buckets
        before = buckets.read(MIN_TIME, MAX_TIME, segments=True)
        # 1. Take the predictions that the join remembers out of it, and subtract their cells. The rows go too.
        contribution = Contribution(model.settings, model.codebook)
        for removal in self._joins.remove(scope, self._with_outcomes):
            parts = contribution.count_removal(removal.undone)
            buckets.add(
                combine([*parts, *(part for each in removal.changes for part in contribution.count_change(each))])
            )
            for experiment in self._experiments:
                experiment.subtract(removal)
        # 2. Remove the cells of the older ones. In a cluster, events that are under way may hold any code.
        after, owns_codes = self._totals.finish(), model.joiner is not None
        model.encoder.binning.forget(scope)
        for experiment in self._experiments:
            experiment.finish(self._joins.predictions(), may_drop_arms=owns_codes)
        for state in model.experiments.drop_idle():
            delete_owner(self._database, experiment_owner(self._name, state))
        # 3. Drop what was learned from them.
        unlearn(model, self._traffic, after, self._on_windows)
        if owns_codes:
            release_codes(model, before, after)


class ModelPlan:
    """Removes all of a model. `model` has just been saved, or is None if the model has left the configuration.

    With `keeps_alerts`, the model's incidents stay, so that their end can still be sent.
    """

    def __init__(self, name: str, model: ModelPipeline | None, database: Database, keeps_alerts: bool) -> None:
        self._kept_documents = ["alerts"] if keeps_alerts else []
        self._name, self._model, self._database = name, model, database
        store = StateStore(database, name)
        self._experiments = store.load("experiments", ExperimentSetState())
        versions = store.load("versions", DictState()).entries
        counted, predictions = read_total(BucketStore(database, name)).select(Stat.PREDICTIONS), dict[str, int]()
        for code, count in zip(counted.versions.tolist(), counted.count.tolist(), strict=True):
            predictions[versions[code - 1].text] = round(count)
        self.forgotten = Forgotten(
            predictions,
            remembered=model.join_stats.remembered if model else 0,
            experiments=[*self._experiments.experiments],
            baselines=[*model.aggregator.baselines.state.periods] if model else [],
            alerts=[*model.alerts.firing_alerts.values()] if model else [],
            rows=model.rows.summary().kept if model else 0,
        )

    def carry_out(self) -> None:
        """Deletes the model's state. The caller loads a configured model again, without saving it."""
        name, database, experiments = self._name, self._database, self._experiments
        for state in (*experiments.experiments.values(), *(removed.state for removed in experiments.removed)):
            delete_owner(database, experiment_owner(name, state))
        for shard in shard_watermarks(database):
            delete_owner(database.for_shard(shard), name)
            delete_rows(database.for_shard(shard), name)
            delete_documents(database.for_shard(shard), name)
        is_shared = self._model is not None and self._model.joiner is None
        delete_owner(database, name)
        delete_rows(database, name)
        clear_inbox(database, name)
        delete_documents(database, name, [*self._kept_documents, *(_SHARED_WITH_WORKERS if is_shared else [])])
        if is_shared:
            store = StateStore(database, name)
            experiments.experiments = {key: _emptied(state) for key, state in experiments.experiments.items()}
            experiments.removed = []
            dictionaries = {document: store.load(document, DictState()) for document in ("versions", "segments")}
            for entry in (entry for each in dictionaries.values() for entry in each.entries):
                entry.merged = entry.since = 0
            store.save({"experiments": experiments, **dictionaries})


class IdsPlan:
    """Removes some ids' rows and sampled vectors from a model that has just been saved. The join keeps their hashes."""

    def __init__(self, name: str, model: ModelPipeline, database: Database, ids: frozenset[str]) -> None:
        self._joins, self._selection = StoredJoins(name, model, database), RowSelection(ids=ids)
        self._binning, self._ids = model.encoder.binning, ids
        self.forgotten = Forgotten(rows=model.rows.count(self._selection))

    def carry_out(self) -> None:
        self._joins.remove_rows(self._selection)
        self._binning.forget_vectors(self._ids)


def plan_removal(
    request: ForgetRequest, models: Mapping[str, ModelPipeline], database: Database, owes_endings: bool
) -> ScopePlan | ModelPlan | IdsPlan:
    """Returns a request's plan. `owes_endings` says that the model has left, and its alerts are still to be ended."""
    name = request.model
    if model := models.get(name):
        if request.scope:
            return ScopePlan(name, model, database, request.scope, request.with_outcomes)
        if request.ids is not None:
            return IdsPlan(name, model, database, request.ids)
    elif name not in (stored := stored_models(database)):
        raise UserError(f"There is no model {name!r}; the models are {', '.join(sorted({*models, *stored}))}.")
    elif request.scope or request.ids is not None:
        raise UserError(f"The model {name} has left the configuration. Forget all of it, or put it back first.")
    return ModelPlan(name, model, database, keeps_alerts=model is not None or owes_endings)


def _emptied(state: ExperimentState) -> ExperimentState:
    return ExperimentState(
        state.serial, state.slot, state.definition, MIN_TIME, state.arms, state.thresholds, state.min_duration
    )
