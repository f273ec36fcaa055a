"""Measures the pages on a metric that is weighted by money: for a fault, on healthy traffic, and on a real stream."""

import argparse
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.special import ndtri

import monitor
from benchmarks.real.scoring import micros
from benchmarks.tables import heading, row
from monitor.core.times import DAY, HOUR
from tests import data

START = 20_454 * DAY
FRAUDS_PER_DAY = 1000
FAULT_DAY = 16
RECALL, FAULTY_DOLLAR_RECALL = 0.62, 0.42
DOLLAR_RECALL = {"mean": "predicted = 1", "where": "label = 1", "weight": "amount", "better": "higher"}
MODEL = {
    **{"task": "binary", "features": {"amount": "numeric"}, "metrics": {"dollar_recall": DOLLAR_RECALL}},
    **{"bucket": "1h", "windows": ["6h", "24h"], "check_every": "6h"},
}


def payments(days: int, sigma: float, seed: int, is_faulty: bool) -> pa.Table:
    """Draws payments with lognormal amounts. From FAULT_DAY, a faulty model misses every fraud above some amount.

    Half of the payments are frauds, since the others cost time and have no part in recall.
    """
    random, size = np.random.default_rng(seed), 2 * FRAUDS_PER_DAY * days
    ts, z = START + np.sort(random.integers(0, days * DAY, size)), random.normal(size=size)
    label = random.random(size) < 0.5
    is_flagged = random.random(size) < np.where(label, RECALL, 0.05)
    if is_faulty:
        is_flagged &= (ts < START + FAULT_DAY * DAY) | (z < sigma + ndtri(FAULTY_DOLLAR_RECALL / RECALL))
    columns = {"id": np.arange(size), "ts": ts, "prediction": is_flagged * 1, "label": label * 1}
    return pa.table(columns | {"amount": 50 * np.exp(sigma * z)})


def drops(report: dict[str, Any], metric: str) -> list[dict[str, Any]]:
    return [alert for alert in report["alerts"] if (alert["name"], alert["metric"]) == ("MetricDrop", metric)]


def _simulate(sigma: float, runs: int, healthy_days: int) -> None:
    hours, on_recall, false_pages = [], 0, 0
    for seed in range(runs):
        report = monitor.evaluate(payments(FAULT_DAY + 7, sigma, seed, is_faulty=True), **MODEL)
        began = [micros(alert["started"]) - START - FAULT_DAY * DAY for alert in drops(report, "dollar_recall")]
        hours += [min(began) // HOUR] if began else []
        on_recall += bool(drops(report, "recall"))
        healthy = monitor.evaluate(payments(healthy_days, sigma, runs + seed, is_faulty=False), **MODEL)
        false_pages += len(drops(healthy, "dollar_recall"))
    caught = f"{len(hours)} of {runs}", ", ".join(map(str, sorted(hours))), f"{on_recall} of {runs}"
    row(sigma, *caught, f"{false_pages} in {runs * healthy_days} days")


def _hotel(days: int) -> None:
    """Replays the bookings with their labels inline, and weights each cancellation by the price of the stay."""
    bookings = data.table("streams/hotel.csv.gz").select(["id", "ts", "score", "label", "adr", "nights"]).to_pandas()
    bookings = bookings[(bookings.ts - bookings.ts.min()).dt.days < days]
    settings = {"task": "binary", "features": {"adr": "numeric", "nights": "numeric"}, "bucket": "1d"}
    settings |= {"windows": ["1d", "7d"], "metrics": {"revenue_recall": DOLLAR_RECALL | {"weight": "adr * nights"}}}
    report = monitor.evaluate(bookings, **settings)
    figures = report["models"]["model"]["versions"]["default"]["total"]["metrics"]
    for name in ("recall", "revenue_recall"):
        print(name, figures[name], [alert["summary"] for alert in drops(report, name)], flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--healthy-days", type=int, default=60)
    parser.add_argument("--hotel-days", type=int, default=365)
    options = parser.parse_args()
    if (data.FOLDER / "streams" / "hotel.csv.gz").is_file():
        _hotel(options.hotel_days)
    heading("Sigma of log amount", "Paged on dollar recall", "After hours", "Paged on recall", "False pages")
    for sigma in (1, 1.5, 2):
        _simulate(sigma, options.runs, options.healthy_days)


if __name__ == "__main__":
    main()
