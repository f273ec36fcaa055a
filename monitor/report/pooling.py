"""Notes on the predictions whose version or segment value has no metrics of its own."""

from collections.abc import Iterator, Sequence

from monitor.events.batch import MISSING, OTHER
from monitor.join.records import MAX_VERSIONS
from monitor.report.schema import ModelReport, Periods
from monitor.windows.view import View

MAX_NAMED = 5

_Values = Sequence[tuple[str, Periods]]


def pooling_notes(model: ModelReport, view: View) -> Iterator[str]:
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
