"""The report of an engine as it stands.

Notes on the predictions whose version or segment value has no metrics of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from monitor.alerting.alert import Alert
from monitor.config.limits import Basis
from monitor.config.model import DEFAULT_VERSION
from monitor.config.spelling import lookalike_notes
from monitor.core.times import MIN_TIME, SECOND, iso
from monitor.engine.engine import Counts, Engine
from monitor.engine.pipeline import ModelPipeline
from monitor.experiments.results import Result
from monitor.ingest.batch import MISSING, OTHER
from monitor.join.dictionary import Status
from monitor.join.records import MAX_VERSIONS
from monitor.report.checks import CheckedVersions, baseline_notes, baseline_reports
from monitor.report.comparisons import Comparisons
from monitor.report.schema import AlertReport, EventCounts, ModelReport, Periods, Report, Summary, VersionReport
from monitor.report.serialize import NOTHING
from monitor.report.summaries import Summaries
from monitor.windows.view import ModelView

MAX_NAMED = 5

_Values = Sequence[tuple[str, Periods]]

COARSE_AUC = 0.01
IRREGULARITIES = {
    "conflicting_repeats": (
        "repeated an earlier prediction's id with another output or time, and were left out as duplicates. "
        "If one id is scored again and again, make the id of several fields: `fields: {id: [customer, date]}`"
    ),
    "versions_without_threshold": "are of a version that `threshold` does not name, and were cut at 0.5",
    "probabilities_not_summing_to_1": (
        "have probabilities that do not sum to 1. Their class counts; log loss, AUC and top-k accuracy leave them out"
    ),
    "lists_with_repeated_items": "list an item twice. The repeat keeps its place and gains nothing",
    "unreadable_features": (
        "have a numeric feature that is no plain number, such as 1,200 or 12 kg. Its drift counts that as `__other__`"
    ),
    "late_carried_outcomes": "carry an outcome whose `outcome_ts` is past `labels.wait`, which was left out",
    "late_predictions": (
        "were left out as `late`: their version has predictions of the same time whose ids are forgotten, so they are "
        "probably repeats. Ids are remembered for `labels.wait` + `labels.grace`"
    ),
}


def pooling_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    versions, window = model["versions"], list(view.timing.windows)[-1]
    if shares := _pooled_shares([*versions.items()], window):
        yield (
            f"{shares} are pooled as the version {OTHER}. At most {MAX_VERSIONS} versions have metrics of their own, "
            f"and those that have stopped give way.{_late_starters([*versions.items()])}"
        )
    for field, segment in view.settings.segments.items():
        values = [item for version in versions.values() for item in version["segments"][field].items()]
        if {text for text, _ in values} == {MISSING}:
            yield f"no prediction has the segment {field}. If it has another name there, say so in `fields`."
        if shares := _pooled_shares(values, window):
            yield (
                f"{shares} are pooled as {OTHER} in the segment {field}. The {segment.max:,} values with the most "
                f"traffic have metrics of their own; `segments: {{{field}: {{max: ...}}}}` allows more."
                f"{_late_starters(values)}"
            )


def _pooled_shares(values: _Values, window: str) -> str | None:
    totals = [(text, each["total"]["predictions"]) for text, each in values]
    recent = [(text, each["provisional"][window]["predictions"]) for text, each in values if each["provisional"]]
    if not any(count for text, count in totals if text == OTHER):
        return None
    lately = f", and {_percent(recent)} of those of the last {window}," if any(count for _, count in recent) else ""
    return f"{_percent(totals)} of all predictions{lately}"


def _percent(counts: list[tuple[str, int]]) -> str:
    return f"{100 * sum(count for text, count in counts if text == OTHER) / sum(count for _, count in counts):.3g}%"


def _late_starters(values: _Values) -> str:
    """Names the largest of the values that got their place after others had been pooled."""
    ranked = sorted(values, key=lambda value: -value[1]["total"]["predictions"])
    since = {text: each["since"] for text, each in ranked if "since" in each}
    named = [f"{text} since {time}" for text, time in list(since.items())[:MAX_NAMED]]
    if len(since) > MAX_NAMED:
        named.append(f"{len(since) - MAX_NAMED:,} more since the time in their `since`")
    return f" Counted apart only in part: {', '.join(named)}." if named else ""


def event_counts(counts: Counts) -> EventCounts:
    of = counts.statuses
    return {
        "read": sum(of.values()),
        "accepted": of["accepted"],
        "duplicate": of["duplicate"],
        "late": of["late"],
        "rejected": of["rejected"],
        "skipped": of["skipped"],
        "rejected_by_reason": dict(sorted(counts.reasons.items())),
    }


@dataclass(frozen=True)
class _Section:
    """The part of the report that is about one model."""

    model: ModelReport
    experiments: dict[str, Result]
    notes: list[str]


def build_report(engine: Engine, timeless: frozenset[str] = frozenset(), previous: Report | None = None) -> Report:
    """The models in `timeless` had no times, and get totals only. A model whose part fails keeps that of `previous`."""
    models, notes = {}, []
    experiments: dict[str, Result] = {}
    for name, model in engine.models.items():
        guard = model.watch.guard
        section = guard.run("report", partial(_section, model, name not in timeless)) or _stale(name, model, previous)
        models[name] = section.model | {"failing_checks": sorted(guard.failing)}
        experiments |= section.experiments
        notes += [f"{name}: {note}" for note in (*guard.notes(), *model.notes(), *section.notes)]
    return {
        "events": event_counts(engine.counts),
        "models": models,
        "experiments": experiments,
        "alerts": [alert_report(alert, engine.silences.covers(alert)) for alert in engine.alerts],
        "notes": notes,
    }


def alert_report(alert: Alert, silenced: bool) -> AlertReport:
    key = alert.key
    return {
        "id": alert.id,
        "name": key.name,
        "model": alert.model or None,
        "version": key.version,
        "metric": key.metric,
        "feature": key.feature,
        "segment": {key.segment: key.value or ""} if key.segment else None,
        "window": key.window,
        "experiment": key.experiment,
        "started": iso(alert.started),
        "ended": None if alert.ended is None else iso(alert.ended),
        "ending": alert.ending,
        "severity": alert.severity,
        "summary": alert.summary,
        "suspects": [{"field": suspect.field, "value": suspect.value} for suspect in alert.suspects],
        "silenced": silenced and alert.ended is None,
    }


def _section(model: ModelPipeline, has_times: bool) -> _Section:
    view = model.view()
    comparisons = Comparisons(view, timed=has_times and view.clock != MIN_TIME)
    found = _without_figures(model, view, comparisons.timed)
    found["baseline"] = baseline_reports(model)
    found["versions"] = _versions(comparisons, CheckedVersions(model, view, comparisons.timed))
    found["version_ranking"] = comparisons.ranking()
    experiments = {}
    for name, each in model.experiments.experiments.items():
        if result := model.watch.guard.run(f"experiment {name} in the report", partial(each.result, comparisons.timed)):
            experiments[name] = result
    notes = [*_notes(found, view), *pooling_notes(found, view), *_reference_notes(view), *comparisons.notes()]
    return _Section(found, experiments, [*notes, *baseline_notes(found, view)])


def _stale(name: str, model: ModelPipeline, previous: Report | None) -> _Section:
    goes_on = "Its events are still counted and checked."
    if previous and name in previous["models"] and (old := previous["models"][name])["versions"]:
        experiments = {key: each for key, each in previous["experiments"].items() if each["model"] == name}
        return _Section(old, experiments, [f"its figures are stale: they are those of {old['clock']}. {goes_on}"])
    view = model.view()
    return _Section(_without_figures(model, view, view.clock != MIN_TIME), {}, [f"its figures are missing. {goes_on}"])


def _without_figures(model: ModelPipeline, view: ModelView, timed: bool) -> ModelReport:
    join_stats, after = model.join_stats, model.aggregator.maturity.after
    return {
        "task": model.settings.task,
        "clock": iso(view.clock) if timed else None,
        "mature_until": iso(view.mature_until) if timed and view.mature_until is not None else None,
        "mature_after_seconds": after / SECOND if timed and after is not None else None,
        "waiting_outcomes": join_stats.waiting,
        "unmatched_outcomes": join_stats.unmatched,
        "stored_ids": join_stats.remembered + join_stats.waiting,
        "irregular": join_stats.data_warnings,
        "failing_checks": [],
        "baseline": {},
        "versions": {},
        "version_ranking": None,
    }


class _Windows:
    def __init__(self, view: ModelView, basis: Basis, wanted: bool) -> None:
        lengths = view.timing.windows if wanted else {}
        windows = {name: view.window(length, basis, segments=True) for name, length in lengths.items()}
        self._windows = {name: (iso(w.start), iso(w.end), Summaries(view, w.sample)) for name, w in windows.items()}

    def of(self, version: int, segment: int) -> dict[str, Summary]:
        found = {}
        for name, (start, end, summaries) in self._windows.items():
            found[name] = summaries.of(version, segment)
            found[name]["start"], found[name]["end"] = start, end
        return found


def _versions(comparisons: Comparisons, checks: CheckedVersions) -> dict[str, VersionReport]:
    view, timed = comparisons.view, comparisons.timed
    sample = view.total(segments=True)
    total = Summaries(view, sample, is_total=True)
    mature = _Windows(view, "mature", timed and view.mature_until is not None)
    provisional = _Windows(view, "provisional", timed)

    def periods(*group: int) -> Periods:
        found: Periods = {
            "total": total.of(*group),
            "windows": mature.of(*group),
            "provisional": provisional.of(*group),
        }
        version, segment = group
        if since := (view.codebook.segments[segment] if segment else view.codebook.versions[version]).since:
            found["since"] = iso(since)
        return found

    versions: dict[int, VersionReport] = {
        version: {
            **periods(version, 0),
            **checks.of(version),
            "segments": {field: {} for field in view.settings.segments},
            "mature": comparisons.mature.get(version),
            "offline": comparisons.offline(version),
        }
        for version, segment in sample.groups
        if not segment
    }
    settled = Summaries(view, view.mature_total(segments=bool(view.settings.segments)).sample)
    words = {segment: view.codebook.segments[segment] for _, segment in sample.groups if segment}
    for version, segment in sorted((g for g in sample.groups if g[1]), key=lambda group: words[group[1]].text):
        if (word := words[segment]).field in view.settings.segments:
            versions[version]["segments"][word.field][word.text] = {
                **periods(version, segment),
                "mature": settled.of(version, segment) if version in comparisons.mature else None,
            }
    return dict(sorted((view.codebook.versions[code].text, found) for code, found in versions.items()))


def _notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    young = any(
        v["total"]["labelled"] > (v["mature"]["labelled"] if v["mature"] else 0) for v in model["versions"].values()
    )
    if young and view.settings.labels.absent == "negative":
        yield (
            "totals and provisional windows have too many positives: under `absent: negative`, a prediction counts as "
            "negative only once it is mature. Judge the model by its mature figures."
        )
    bounds = (v["total"]["metrics"].get("auc", NOTHING).get("error_bound") or 0 for v in model["versions"].values())
    if view.settings.scores == "unbounded" and (bound := max(bounds, default=0)) > COARSE_AUC:
        yield f"AUC may be off by {bound:.2g}, since the scores lie close together. Give `scores` their range."
    for field, values in _categories(view).items():
        yield from lookalike_notes(field, values)
    for kind, count in model["irregular"].items():
        yield f"{count:,} predictions {IRREGULARITIES[kind]}."
    if model["versions"] and model["clock"] and not model["mature_until"]:
        yield f"no window is mature yet, since {why_not_mature(model)}."
        if any(limit.basis == "mature" for limit in view.settings.alerts):
            yield (
                "until a window is mature, fixed limits judge only windows in which every prediction has its outcome. "
                "A limit with `basis: provisional` judges the others too."
            )


def _categories(view: ModelView) -> dict[str, list[str]]:
    """The values seen of each segment and categorical feature."""
    codebook = view.codebook
    found = {name: [*codebook.features[codebook.feature_codes[name]].categories] for name in view.settings.features}
    for _, word in codebook.segments.items():
        if word.field in view.settings.segments and word.status is not Status.MERGED:
            found.setdefault(word.field, []).append(word.text)
    return found


def why_not_mature(model: ModelReport) -> str:
    if model["mature_after_seconds"] is None:
        return "the delay of its labels is still being learned. Setting `labels.mature_after` skips that"
    return "it has not been checked since its first events came. A check runs once in each `check_every`"


def _reference_notes(view: ModelView) -> Iterator[str]:
    for file in {each.rejects[0].origin: each for each in view.references.values() if each.rejects}.values():
        first = file.rejects[0]
        yield f"{len(file.rejects):,} rows of {file.source} are left out, such as {first.origin}: {first.detail}."
    for version, file in view.references.items():
        whose = "" if version == DEFAULT_VERSION else f", for version {version},"
        for kind, count in file.irregular.items():
            yield f"{count:,} rows of {file.source}{whose} {IRREGULARITIES[kind]}."
