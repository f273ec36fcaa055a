"""Builds the report's `fairness` from the summaries of the segments, and notes a reference group that is absent."""

from collections import Counter
from collections.abc import Iterator

from monitor.config.spelling import MISSING
from monitor.report.schema import ModelReport, Ratio, SegmentReport, VersionReport
from monitor.report.serialize import UNDEFINED_FIGURE
from monitor.tasks.fairness import RATIOS
from monitor.windows.view import ModelView

MAX_GROUPS_LISTED = 10


def fairness_of(version: VersionReport, view: ModelView) -> dict[str, dict[str, dict[str, Ratio]]]:
    """Returns the ratios of all that is mature, by field, group and rate.

    While nothing of the version is mature, only the selection rate has a ratio, which is that of all predictions.
    """
    return {
        field: {group: _ratios(segment, view) for group, segment in version["segments"][field].items()}
        for field in view.settings.fairness
    }


def _ratios(segment: SegmentReport, view: ModelView) -> dict[str, Ratio]:
    figures, ratios = (segment["mature"] or segment["total"])["metrics"], dict[str, Ratio]()
    for rate, name in RATIOS.items():
        metric = view.metrics[name]
        # The name may be that of a business value.
        is_known = metric.compares_groups and (segment["mature"] or not metric.needs_labels)
        figure = figures[name] if is_known else UNDEFINED_FIGURE
        ratios[rate] = {"ratio": figure["value"], "low": figure["low"], "high": figure["high"]}
    return ratios


def fairness_notes(model: ModelReport) -> Iterator[str]:
    for field, reference in model["reference_groups"].items():
        seen = Counter[str]()
        for version in model["versions"].values():
            seen.update({group: each["total"]["predictions"] for group, each in version["segments"][field].items()})
        # Another note says that a field is always missing.
        if reference not in seen and seen.keys() - {MISSING}:
            names = [repr(group) for group, _ in seen.most_common(MAX_GROUPS_LISTED)]
            more = f", and {len(seen) - len(names):,} more" if len(seen) > len(names) else ""
            yield (
                f"no prediction has the {field} {reference!r}, which `fairness` names as the reference group, so the "
                "fairness ratios are undefined and their limits cannot fire. The groups so far are "
                f"{', '.join(names)}{more}."
            )
