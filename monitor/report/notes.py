"""Writes the report's notes about a model's data: what was pooled, left out or is not yet mature, and the remedy.

A note is a sentence that starts in lower case, because `build_report` puts the model's name before it. The comparisons
and the checks write their own notes.
"""

from collections.abc import Iterator, Sequence

from monitor.config.model import DEFAULT_VERSION
from monitor.config.spelling import MISSING, OTHER, lookalike_notes
from monitor.core.times import format_duration
from monitor.ingest.kserve.halves import MAX_WAITING, MAX_WAITING_BYTES
from monitor.join.dictionary import Status
from monitor.join.raw_inputs import TEXT_BYTES
from monitor.join.records import MAX_VERSIONS
from monitor.report.comparisons import featured_metrics
from monitor.report.schema import ModelReport, Periods
from monitor.report.serialize import UNDEFINED_FIGURE
from monitor.windows.view import ModelView

MAX_NAMES_IN_NOTE = 5
MAX_SILENT_AUC_ERROR = 0.01
"""If binning unbounded scores can have moved the AUC by more than this, a note says so."""
_BUSY_UNIT = (
    "since their unit had more events within `labels.wait` + `labels.grace` than the join allows. If many cases "
    "share a unit such as `guest`, leave them out with `where`, or make the unit of several fields"
)
MIN_NOTED_UNMATCHED, MIN_NOTED_UNMATCHED_SHARE = 10, 0.1
"""In a join by unit, a note says so once this many outcomes, and this share of them, have met no prediction."""
MIN_NOTED_LONE, MIN_NOTED_LONE_SHARE = 10, 0.05
"""A note says so once this many of KServe's requests or responses, and this share of them, have stayed alone."""
MIN_NOTED_NULL_SHARE = 0.05
"""A note says so once a custom metric is NULL for more than this share of the predictions that it could count."""
MIN_NOTED_DESIGN_EFFECT = 2
"""From this design effect, at which an interval is 1.4 times as wide, a note says that units repeat."""
_CUT_LIST = (
    "read from the first entry of a longer list. If the entries are the rows of a batch, the other rows are not "
    "counted: set `{}.each` to the list's path. If you want only the first entry, set it to `false`"
)
DATA_WARNINGS = {
    "conflicting_repeats": (
        "repeated an earlier prediction's id with another output or time, and were left out as duplicates. "
        "If one id is scored again and again, make the id of several fields: `fields: {id: [customer, date]}`"
    ),
    "versions_without_threshold": (
        "are of a version that `threshold` does not name, so they were classified with the default threshold of 0.5"
    ),
    "probabilities_not_summing_to_1": (
        "have probabilities that do not sum to 1. Their predicted class is still counted, but log loss, AUC and "
        "top-k accuracy leave them out"
    ),
    "crossed_quantiles": (
        "have crossed quantiles, such as a 0.9 quantile below the 0.5 quantile. Each quantile is scored as it was "
        "served. An interval with crossed ends has the width 0 and covers no label. If all predictions are crossed, "
        "check the order of `quantiles`"
    ),
    "missing_quantiles": (
        "lack a quantile, and are left out of the metrics that need it. If it has another name, point to it with "
        "`fields`"
    ),
    "quantiles_of_wrong_length": (
        "have a list of quantiles whose length differs from the setting `quantiles`. The list was ignored"
    ),
    "lists_with_repeated_items": "list an item twice. The repeat still occupies its rank, and counts as irrelevant",
    "lists_cut_to_first": f"had their output {_CUT_LIST.format('predictions')}",
    "outcome_lists_cut_to_first": f"had their label or value {_CUT_LIST.format('outcomes')}",
    "unread_inline_outcomes": (
        "have a label or a business value in a plain Protobuf field, which was not read, because its 0 may mean "
        '"not known yet". Declare it `optional`. If it is always known, name it, as in '
        "`predictions: {fields: {label: label}}`"
    ),
    "unset_weights": (
        "have the weight 0 in a plain Protobuf field. That counts as not set, so they weigh 1. If 0 is meant, declare "
        "the field `optional`"
    ),
    "unreadable_features": (
        "have a numeric feature that is no plain number, such as 1,200 or 12 kg. Its drift counts that as `__other__`"
    ),
    "unreadable_covariates": "have a covariate that is no number. The experiment takes it as missing",
    "unreadable_embeddings": (
        "have an embedding that is not a flat list of finite numbers. Its drift counts that as `__other__`"
    ),
    "embeddings_of_wrong_length": (
        "have an embedding of the wrong length: it differs from their version's usual length, or is over 4,096 "
        "numbers. If the encoder was changed on purpose, `baseline reset` learns the new one"
    ),
    "zero_embeddings": "have an embedding that is all zeros",
    "late_carried_outcomes": "carry an outcome whose `outcome_ts` is past `labels.wait`, which was left out",
    "labels_not_possible": (
        "got a label although they fail `labels.possible_where`. Those labels are left out, since they are rarely a "
        "random sample. If they are a random sample, change `possible_where` so that their predictions pass"
    ),
    "late_predictions": (
        "were left out as `late`: they are probably repeats, since their version already has predictions from that "
        "time. The ids from that time have expired, so this cannot be checked. Ids are remembered for `labels.wait` "
        "+ `labels.grace`"
    ),
    "replaced_labels": (
        "had their label replaced by a later outcome of their unit, which counts as a correction. If it was another "
        "event, such as the next day's actual or a win-back, shorten `labels.wait` or map it to null in "
        "`outcomes.label`"
    ),
    "busy_unit_predictions": f"were skipped, {_BUSY_UNIT}",
    "busy_unit_outcomes": f"were skipped, {_BUSY_UNIT}. That unit's predictions are missing these outcomes",
    "outcomes_past_grace": (
        "were delivered more than `labels.grace` after their `ts`. By then their unit's oldest predictions had "
        "expired, so those predictions are missing these outcomes. Raise `labels.grace` to the longest time that "
        "delivery takes"
    ),
    "untimed_outcomes": (
        "had no `ts`, and were matched with their unit's predictions by the time at which they arrived. Name their "
        "timestamp under `outcomes.fields`, or set `ts: null` there if they have none"
    ),
}
"""For each data warning, the words that follow "12 predictions" in its note."""
OF_OUTCOMES = ("busy_unit_outcomes", "outcomes_past_grace", "untimed_outcomes", "outcome_lists_cut_to_first")
"""The data warnings that count outcomes instead."""

_NamedPeriods = Sequence[tuple[str, Periods]]
"""Versions or segment values, with their summaries. A segment value appears once for each version that has it."""


def data_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Yields all of this module's notes about one model."""
    yield from _accuracy_notes(model, view)
    for field, values in _categories(view).items():
        yield from lookalike_notes(field, values)
    for kind, count in model["irregular"].items():
        yield f"{count:,} {'outcomes' if kind in OF_OUTCOMES else 'predictions'} {DATA_WARNINGS[kind]}."
    yield from _custom_metric_notes(model, view)
    yield from _unmatched_notes(model, view)
    yield from _half_notes(model, view)
    yield from _repeat_notes(model, view)
    yield from _maturity_notes(model, view)
    yield from _pooling_notes(model, view)
    yield from _reference_notes(view)


def why_not_mature(model: ModelReport) -> str:
    """Completes the sentence "no window is mature, since ..."."""
    if model["mature_after_seconds"] is None:
        return "the delay of its labels is still being learned. To skip this wait, set `labels.mature_after`"
    return "it has not been checked since its first events came. A check runs once in each `check_every`"


def _half_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    if not (halves := model.get("halves")):
        return

    def are_many(lone: int) -> bool:
        return lone >= max(MIN_NOTED_LONE, MIN_NOTED_LONE_SHARE * (lone + halves["paired"]))

    paired, responses, requests = halves["paired"], halves["lone_responses"], halves["lone_requests"]
    if are_many(responses) and view.settings.inputs:
        cause = "Set the logger's `mode` to `all`, and see that its requests are delivered"
        if 2 * (late := halves["late_requests"]) >= responses:
            cause = f"{late:,} of those requests came too late, so look at how they are delivered"
        yield (
            f"{responses:,} of {responses + paired:,} KServe responses were counted without their request, so their "
            f"features count as missing. {cause}."
        )
    if are_many(requests):
        yield (
            f"{requests:,} of {requests + paired:,} KServe requests got no response, and gave no prediction. The "
            "logger sends a response only for status 200, and none under `mode: request`."
        )
    if cut_short := halves["cut_short"]:
        yield (
            f"{cut_short:,} KServe requests or responses could not wait for their other half, since over "
            f"{MAX_WAITING:,} of them or {MAX_WAITING_BYTES >> 20} MiB were waiting. Deliver both halves together."
        )


def _accuracy_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Warns of figures that are known to be biased or coarse."""
    versions = model["versions"].values()
    has_immature_labels = any(
        version["total"]["labelled"] > (version["mature"]["labelled"] if version["mature"] else 0)
        for version in versions
    )
    if has_immature_labels and view.settings.labels.absent == "negative":
        yield (
            "totals and provisional windows have too many positives: under `absent: negative`, a prediction counts as "
            "negative only once it is mature. Judge the model by its mature figures."
        )
    aucs = (version["total"]["metrics"].get("auc", UNDEFINED_FIGURE) for version in versions)
    bound = max((auc.get("error_bound") or 0 for auc in aucs), default=0)
    if view.settings.scores == "unbounded" and bound > MAX_SILENT_AUC_ERROR:
        yield (
            f"AUC may be off by {bound:.2g}, since the scores lie close together. Set `scores` to their range, as "
            "[minimum, maximum]."
        )


def _custom_metric_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Says how many rows each custom metric failed on, and if many were NULL. Only mature data has imputed rows."""
    for name in view.settings.metrics:
        counted = failed = nulls = 0
        for version in model["versions"].values():
            figures = [summary["metrics"][name] for summary in (version["total"], version["mature"]) if summary]
            counted += max(figure["n"] for figure in figures)
            failed += max(figure.get("failed", 0) for figure in figures)
            nulls += max(figure.get("nulls", 0) for figure in figures)
        if failed:
            yield (
                f"{name} failed on {failed:,} predictions, and leaves them out. An expression gave an error, a number "
                f"that is not finite or a negative weight, or it read a numeric feature that is no number or a text of "
                f"over {TEXT_BYTES} bytes."
            )
        if nulls > MIN_NOTED_NULL_SHARE * (counted + nulls):
            yield (
                f"{name} is NULL for {nulls:,} predictions, and leaves them out. Give a missing input a value with "
                "`coalesce`, or leave those predictions out with `where`."
            )


def _unmatched_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Warns if many outcomes of a join by unit meet no prediction. LateOutcomes cannot tell that `wait` is short."""
    labels, outcomes = view.settings.labels, view.health.outcomes.count
    unmatched = model["waiting_outcomes"] + model["unmatched_outcomes"]
    if labels.join_on == "unit" and unmatched >= max(MIN_NOTED_UNMATCHED, MIN_NOTED_UNMATCHED_SHARE * outcomes):
        yield (
            f"{unmatched:,} outcomes found no prediction of their unit in the {format_duration(labels.wait)} before "
            "them, and are left out. If those units were scored, raise `labels.wait`, or look at how each stream "
            "writes its units and its times."
        )


def _repeat_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Names the featured metric whose interval repeated units have widened the most, if they have clearly done so."""
    summaries = [(name, version["mature"] or version["total"]) for name, version in model["versions"].items()]
    widened = [
        (figure.get("design_effect", 1), figure["n"], metric, name)
        for name, summary in summaries
        for metric in featured_metrics(view.settings)
        if (figure := summary["metrics"].get(metric))
    ]
    if widened and max(widened)[0] >= MIN_NOTED_DESIGN_EFFECT:
        effect, cases, metric, version = max(widened)
        yield (
            f"the predictions of one `unit` are alike, so intervals and checks are wider than their counts suggest. "
            f"For {metric} of version {version}, {cases:,} cases are worth {cases / effect:,.0f} independent ones."
        )


def _categories(view: ModelView) -> dict[str, list[str]]:
    """Returns the values that each segment field and categorical feature has had."""
    codebook = view.codebook
    values = {name: [*codebook.features[codebook.feature_codes[name]].categories] for name in view.settings.features}
    for _, entry in codebook.segments.items():
        if entry.field in view.settings.segments and entry.status is not Status.MERGED:
            values.setdefault(entry.field, []).append(entry.text)
    return values


def _maturity_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    if model["versions"] and model["clock"] and not model["mature_until"]:
        yield f"no window is mature yet, since {why_not_mature(model)}."
        if any(limit.basis == "mature" and view.metrics[limit.metric].needs_labels for limit in view.settings.alerts):
            yield (
                "until a window is mature, fixed limits judge only windows in which every prediction has its "
                "outcome. A limit with `basis: provisional` also judges windows that still lack outcomes."
            )


def _pooling_notes(model: ModelReport, view: ModelView) -> Iterator[str]:
    """Says how much traffic is pooled as `__other__`, because its version or segment value is over the limit."""
    versions, longest_window = model["versions"], list(view.timing.windows)[-1]
    if shares := _pooled_shares([*versions.items()], longest_window):
        yield (
            f"{shares} are pooled as the version {OTHER}. At most {MAX_VERSIONS} versions have metrics of their own. "
            "A version that has stopped serving frees its place for a new version."
            f"{_partly_pooled_sentence([*versions.items()])}"
        )
    for field, segment in view.settings.segments.items():
        values = [item for version in versions.values() for item in version["segments"][field].items()]
        if {name for name, _ in values} == {MISSING}:
            yield (
                f"no prediction has the segment {field}. If the events use another name for it, map that name in "
                "`fields`."
            )
        if shares := _pooled_shares(values, longest_window):
            yield (
                f"{shares} are pooled as {OTHER} in the segment {field}. The {segment.max:,} values with the most "
                f"traffic have metrics of their own; `segments: {{{field}: {{max: ...}}}}` allows more."
                f"{_partly_pooled_sentence(values)}"
            )


def _pooled_shares(values: _NamedPeriods, window: str) -> str | None:
    """Returns a phrase such as "3% of all predictions, and 5% of those of the last 1d,", or None if none is pooled."""
    totals = [(name, periods["total"]["predictions"]) for name, periods in values]
    if not any(count for name, count in totals if name == OTHER):
        return None
    phrase = f"{_pooled_percent(totals)} of all predictions"
    recent = [
        (name, periods["provisional"][window]["predictions"]) for name, periods in values if periods["provisional"]
    ]
    if any(count for _, count in recent):
        phrase += f", and {_pooled_percent(recent)} of those of the last {window},"
    return phrase


def _pooled_percent(counts: list[tuple[str, int]]) -> str:
    return f"{100 * sum(count for name, count in counts if name == OTHER) / sum(count for _, count in counts):.3g}%"


def _partly_pooled_sentence(values: _NamedPeriods) -> str:
    """Names the largest of the values that were pooled at first, and got metrics of their own only later."""
    largest_first = sorted(values, key=lambda value: -value[1]["total"]["predictions"])
    since = {name: periods["since"] for name, periods in largest_first if "since" in periods}
    named = [f"{name} since {time}" for name, time in list(since.items())[:MAX_NAMES_IN_NOTE]]
    if len(since) > MAX_NAMES_IN_NOTE:
        named.append(f"{len(since) - MAX_NAMES_IN_NOTE:,} more (see `since` in the JSON report)")
    return f" These were pooled at first, and got their own metrics later: {', '.join(named)}." if named else ""


def _reference_notes(view: ModelView) -> Iterator[str]:
    # Several versions may share one file, whose rejected rows get one note.
    by_first_reject = {file.rejects[0].origin: file for file in view.references.values() if file.rejects}
    for file in by_first_reject.values():
        first = file.rejects[0]
        yield f"{len(file.rejects):,} rows of {file.source} are left out, such as {first.origin}: {first.detail}."
    for version, file in view.references.items():
        for_version = "" if version == DEFAULT_VERSION else f", for version {version},"
        for kind, count in file.data_warnings.items():
            yield f"{count:,} rows of {file.source}{for_version} {DATA_WARNINGS[kind]}."
