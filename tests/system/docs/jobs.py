"""Makes traffic for the examples in docs/examples.md. Each function writes files whose events end just before `end`."""

import csv
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
from scipy.special import expit

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, floor, iso


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def fraud(folder, random, end, size=40_000):
    """Writes 160 days of traffic. In the last 75 days, the model misses most fraud from Brazil."""
    times = np.sort(random.integers(end - 160 * DAY, end, size))
    countries, amounts = random.choice(["DE", "FR", "BR"], size), random.lognormal(3.5, 1, size)
    is_fraud = random.random(size) < 0.03
    is_seen = is_fraud & ~((countries == "BR") & (times > end - 75 * DAY))
    scores, disputed = expit(random.normal(-4 + 5 * is_seen)), times + random.integers(7 * DAY, 42 * DAY, size)
    payments = [
        {
            "payment": {"ref": f"pay-{at}", "amount": round(amounts[at], 2), "country": countries[at]},
            "createdAt": iso(times[at]),
            "risk": {"score": round(scores[at], 4), "modelVersion": "gbm-12"},
        }
        for at in range(size)
    ]
    chargebacks = [
        {"case": f"cb-{at}", "payment_ref": f"pay-{at}", "opened": iso(disputed[at])}
        for at in np.argsort(disputed)
        if is_fraud[at] and disputed[at] < end
    ]
    _write_lines(folder / "payments.jsonl", payments)
    _write_lines(folder / "chargebacks.jsonl", chargebacks)


def _local(instant):
    return datetime.fromtimestamp(instant / SECOND, UTC).astimezone(ZoneInfo("Asia/Tokyo"))


def deliveries(folder, random, end, size=60_000):
    """Writes 12 days of deliveries. Errors are three times as large at mealtimes.

    For the last day or more, deliveries in Osaka take 50% longer. That starts at 19:00 in Tokyo, whatever the time of
    `end`, because a quiet hour has too few cases to name a suspect.
    """
    slow_since = floor(end - DAY - 10 * HOUR, DAY) + 10 * HOUR
    times = np.sort(random.integers(end - 12 * DAY, end - 2 * HOUR, size))
    hours = np.array([_local(time).hour for time in times])
    is_rush = np.isin(hours, [12, 13, 18, 19, 20])
    kept = random.random(size) < np.select([is_rush, hours < 8], [1, 0.02], 0.3)
    cities, distances = random.choice(["Tokyo", "Osaka", "Kyoto"], size), random.gamma(4, 0.7, size)
    estimates = 15 + 4 * distances + 8 * is_rush
    actual = np.maximum(estimates + random.normal(0, np.where(is_rush, 7.5, 2.5)), 3)
    actual *= np.where((cities == "Osaka") & (times > slow_since), 1.5, 1)
    with (folder / "orders.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["order_id", "ordered_at", "city", "distance_km", "eta_min", "delivered_at", "actual_min"])
        for at in np.flatnonzero(kept):
            ordered, delivered = (f"{_local(times[at] + after):%F %T}" for after in (0, int(actual[at] * MINUTE)))
            numbers = [f"{each[at]:.1f}" for each in (distances, estimates, actual)]
            writer.writerow([700_000 + at, ordered, cities[at], *numbers[:2], delivered, numbers[2]])


def recommender(folder, random, end, size=20_000):
    """Writes 6 days of traffic. Users differ in how much they click, and click a third more often under two-tower."""
    times, users = np.sort(random.integers(end - 6 * DAY, end, size)), random.integers(4000, size=size)
    chances = random.beta(3, 12, 4000)[users] * np.where(users % 2, 4 / 3, 1)
    slates, clicks = [], []
    for at, (time, user) in enumerate(zip(times, users, strict=True)):
        skus = [f"sku-{each}" for each in random.choice(900, 5, replace=False)]
        request = {"request_id": f"req-{at}", "user_id": f"u-{user}", "served_at": iso(time)}
        slate = [{"sku": sku, "rank": place + 1} for place, sku in enumerate(skus)]
        slates.append(request | {"variant": ["control", "two-tower"][user % 2], "slate": slate})
        if random.random() < chances[at] and (clicked := time + random.integers(2 * SECOND, 5 * MINUTE)) < end:
            sku, revenue = (
                skus[min(random.geometric(0.4), 5) - 1],
                round(random.gamma(2, 15) * (random.random() < 0.2), 2),
            )
            clicks.append({"request_id": f"req-{at}", "clicked_at": iso(clicked), "sku": sku, "revenue": revenue})
    _write_lines(folder / "slates.jsonl", slates)
    _write_lines(folder / "clicks.jsonl", clicks)
