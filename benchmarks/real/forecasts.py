"""Counts the pages of quantile forecasts on the real regression streams, as they are and with faults in the quantiles.

A stream's model gives only a point. Its quantiles here are that point plus the quantiles of its errors in the same
quarter of the day, over the four weeks before. Each fault lasts a week and leaves the point alone, so that only the
metrics of the quantiles can show it.
"""

import argparse
from functools import reduce

import numpy as np
import yaml

from benchmarks.real import scoring
from benchmarks.real.faults import MEMORY
from benchmarks.real.scoring import Period
from benchmarks.real.streams import SAMPLE, Stream, draft_configurations, model_section, read_stream, replay_stream
from benchmarks.tables import heading, row
from monitor.core.times import DAY, HOUR, WEEK
from monitor.report.schema import Report

QUANTILES = {"p10": 0.1, "p50": 0.5, "p90": 0.9}
HISTORY = 4 * WEEK
FAULTS = {"half as wide": 0.5, "three times as wide": 3}


def with_quantiles(stream: Stream) -> Stream:
    """Adds the quantiles, and leaves out the first weeks, which have no history."""
    point, label = (stream.columns[name].astype(float) for name in ("prediction", "label"))
    day, quarter = stream.ts // DAY, stream.ts % DAY // (6 * HOUR)
    values = np.full((len(point), len(QUANTILES)), np.nan)
    for today, part in np.unique([day, quarter], axis=1).T:
        past = (quarter == part) & (day < today) & (day >= today - HISTORY // DAY)
        if today >= day[0] + HISTORY // DAY and past.any():
            values[(day == today) & (quarter == part)] = np.quantile((label - point)[past], [*QUANTILES.values()])
    columns = stream.columns | dict(zip(QUANTILES, point + values.T, strict=True))
    kept = ~np.isnan(values[:, 0])
    return Stream(stream.ts[kept], {name: cells[kept] for name, cells in columns.items()})


def rescaled(stream: Stream, week: Period, factor: float) -> Stream:
    """Multiplies each quantile's distance from the median in one week."""
    rows = stream.rows_in(week)
    median = stream.columns["p50"][rows]
    for name in ("p10", "p90"):
        stream = stream.with_cells(name, rows, median + factor * (stream.columns[name][rows] - median))
    return stream


def fault_weeks(stream: Stream, random: np.random.Generator) -> list[Period]:
    """Returns weeks that are too far apart for the checks to remember one at the next."""
    first = stream.span.start + SAMPLE + int(random.integers(MEMORY))
    return [Period(start, start + WEEK) for start in range(first, stream.span.end - WEEK, MEMORY + WEEK)]


def incidents(report: Report, metrics: set[str]) -> set[str]:
    drops = (alert for alert in report["alerts"] if alert["name"] == "MetricDrop")
    return {alert["incident"] for alert in drops if alert["metric"] in metrics}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", nargs="+", choices=("metro", "bike"), default=["metro", "bike"])
    parser.add_argument("--replays", type=int, default=2, help="of each stream with each kind of fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    paged = "Incidents of `rmse` or `mae`", "More of `pinball`", "More of the interval"
    heading("Stream", "Months", "Coverage", *paged, *(fault.capitalize() for fault in FAULTS))
    for name in options.streams:
        drafted = model_section(draft_configurations(read_stream(name))["init"])
        model = drafted | {"quantiles": [*QUANTILES.values()], "features": {}}
        stream, configuration = with_quantiles(read_stream(name)), yaml.safe_dump({"models": {"model": model}})
        control, random = replay_stream(stream, configuration), np.random.default_rng(options.seed)
        plans, caught = [fault_weeks(stream, random) for _ in range(options.replays)], []
        for factor in FAULTS.values():
            verdicts = []
            for weeks in plans:
                faulty = reduce(lambda each, week, factor=factor: rescaled(each, week, factor), weeks, stream)
                report = replay_stream(faulty, configuration)
                verdicts += [
                    scoring.paged(report, control, week, Period(week.start - WEEK, week.end)) for week in weeks
                ]
            caught.append(f"{sum(verdicts)} of {len(verdicts)}")
        of_point = incidents(control, {"rmse", "mae"})
        more = (
            len(incidents(control, own) - of_point) for own in ({"pinball"}, {"interval_coverage", "interval_width"})
        )
        coverage = control["models"]["model"]["versions"]["default"]["total"]["metrics"]["interval_coverage"]["value"]
        months = (stream.span.end - stream.span.start) / scoring.MONTH
        row(name, f"{months:.0f}", f"{coverage:.2f}", len(of_point), *more, *caught)


if __name__ == "__main__":
    main()
