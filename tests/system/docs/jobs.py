"""Makes traffic for the examples in docs/examples.md. Each function writes files whose events end just before `end`."""

import csv
import json
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from scipy.special import expit

from monitor.core.times import DAY, HOUR, MINUTE, SECOND, floor, iso


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def fraud(folder, random, end, size=120_000):
    """Writes 100 days of payments, and returns them with the truth.

    Payments with a score of 0.5 or more are blocked, but for 2%. In the last 21 days a new version misses much fraud.
    """
    times = np.sort(random.integers(end - 100 * DAY, end, size))
    countries, amounts = random.choice(["DE", "FR", "BR"], size), random.lognormal(3.5, 1, size).round(2)
    is_fraud, is_new = random.random(size) < 0.06, times > end - 21 * DAY
    scores = expit(random.normal(-2.6 + np.where(is_new, 2.6, 3.8) * is_fraud, 1.4)).round(4)
    actions = np.select([scores < 0.5, random.random(size) < 0.02], ["allow", "holdout"], "block")
    disputed = times + (random.triangular(0, 1, 35, size) * DAY).astype(int)
    versions = np.where(is_new, "gbm-13", "gbm-12")
    payments = [
        {
            "payment": {"ref": f"pay-{at}", "amount": amounts[at], "country": countries[at]},
            "createdAt": iso(times[at]),
            "risk": {"score": scores[at], "modelVersion": versions[at], "action": actions[at]},
        }
        for at in range(size)
    ]
    chargebacks = [
        {"case": f"cb-{at}", "payment_ref": f"pay-{at}", "opened": iso(disputed[at])}
        for at in np.argsort(disputed)
        if is_fraud[at] and actions[at] != "block" and disputed[at] < end
    ]
    _write_lines(folder / "payments.jsonl", payments)
    _write_lines(folder / "chargebacks.jsonl", chargebacks)
    truth = {"ts": times, "version": versions, "score": scores, "action": actions, "label": is_fraud}
    return pd.DataFrame(truth | {"amount": amounts})


def churn(folder, random, end, customers=1200, days=90):
    """Writes a score for each customer on each day until they cancel, and returns the scores with the truth.

    New customers keep the number steady.
    """
    start, count = floor(end, DAY) - days * DAY, 2 * customers
    risk, plans = random.normal(size=count), random.choice(["basic", "plus", "pro"], count)
    stays = random.exponential(400 * np.exp(-1.2 * risk))
    scored, cancelled, waiting = [], [], iter(range(customers, count))
    active = {customer: start + int(stays[customer] * DAY) for customer in range(customers)}
    for day in range(start, start + days * DAY, DAY):
        for customer in [customer for customer, leaves in active.items() if leaves < day]:
            cancelled.append((active.pop(customer), customer))
            # Whoever joins is as likely to leave as the customer who left, so that the mix stays the same.
            new = next(waiting)
            risk[new] = risk[customer]
            active[new] = day + int(random.exponential(400 * np.exp(-1.2 * risk[new])) * DAY)
        scored += [(day, customer, leaves) for customer, leaves in active.items()]
    rows = pd.DataFrame(scored, columns=["ts", "customer", "leaves"])
    rows["score"] = expit(-1.6 + 1.2 * risk[rows.customer] + random.normal(0, 0.2, len(rows))).round(4)
    rows["label"] = rows.leaves <= rows.ts + 30 * DAY
    dates = {day: iso(day)[:10] for day in rows.ts.unique().tolist()}
    table = {"customer_id": [f"c-{each}" for each in rows.customer], "scored_on": rows.ts.map(dates)}
    table |= {"plan": plans[rows.customer], "churn_score": rows.score}
    pd.DataFrame(table).to_csv(folder / "scores.csv", index=False)
    cancellations = [
        {"customer_id": f"c-{customer}", "cancelled_at": iso(time)} for time, customer in sorted(cancelled)
    ]
    pd.DataFrame(cancellations).to_csv(folder / "cancellations.csv", index=False)
    return rows


def review(folder, random, end, size=60_000):
    """Writes 10 days of posts, and returns them with the truth.

    Reviewers see 1 in 5 of the posts with a score from 0.3 to 0.7, and 1 in 100 of the rest.
    """
    times = np.sort(random.integers(end - 10 * DAY, end, size))
    scores = expit(random.normal(-2.5, 3.5, size)).round(4)
    is_spam, languages = random.random(size) < scores, random.choice(["en", "es", "ja"], size)
    weights = np.where((scores >= 0.3) & (scores < 0.7), 5, 100)
    reviewed_at = times + random.integers(MINUTE, 4 * HOUR, size)
    is_reviewed = (random.random(size) < 1 / weights) & (reviewed_at < end)
    posts = [
        {"post_id": f"post-{at}", "ts": iso(times[at]), "language": languages[at], "score": scores[at]}
        for at in range(size)
    ]
    reviews = [
        {"post_id": f"post-{at}", "ts": iso(reviewed_at[at]), "label": int(is_spam[at])}
        | {"sample_weight": int(weights[at])}
        for at in np.argsort(reviewed_at)
        if is_reviewed[at]
    ]
    _write_lines(folder / "posts.jsonl", posts)
    _write_lines(folder / "reviews.jsonl", reviews)
    return pd.DataFrame({"ts": times, "score": scores, "label": is_spam, "weight": weights, "reviewed": is_reviewed})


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


def demand(folder, random, end, stores=12, days=70):
    """Writes each morning's forecasts of every store's next seven days, and the sales. Returns the joined forecasts.

    Most of a forecast's error is the luck of its target day, which all horizons share. The quantiles are the true ones.
    """
    start, size = floor(end, DAY) - days * DAY, random.uniform(80, 300, stores)
    usual = size[:, None] * (1 + 0.2 * np.sin(2 * np.pi * np.arange(days + 7) / 7))
    sold = (usual + size[:, None] * random.normal(0, 0.1, usual.shape)).round(1)
    day, store, horizon = (each.ravel() for each in np.mgrid[:days, :stores, 1:8])
    target, own_error = day + horizon, 0.015 * horizon
    median = usual[store, target] + size[store] * random.normal(0, own_error)
    margin = 1.2816 * size[store] * np.hypot(0.1, own_error)
    dates = np.array([iso(start + at * DAY)[:10] for at in range(days + 7)])
    rows = pd.DataFrame({"store": [f"s-{each}" for each in store], "made_at": dates[day], "date": dates[target]})
    rows = rows.assign(made_at=rows.made_at + "T06:00:00Z", horizon=horizon, p10=median - margin, p50=median)
    rows = rows.assign(p90=median + margin).round(1)
    rows.to_csv(folder / "forecasts.csv", index=False)
    rows = rows.assign(ts=start + day * DAY + 6 * HOUR, label=np.where(target < days, sold[store, target], np.nan))
    sales = rows.dropna().drop_duplicates(["store", "date"]).sort_values("date")
    sales[["store", "date", "label"]].rename(columns={"label": "sold"}).to_csv(folder / "sales.csv", index=False)
    return rows
