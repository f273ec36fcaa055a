"""Customers are scored daily, and their cancellations come by customer: in a replay, and to a daemon."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

from monitor import Client
from tests.driver import values
from tests.running import command

CUSTOMERS, DAYS, WAIT = 400, 50, pd.Timedelta(days=14)
FIRST_DAY = pd.Timestamp("2026-01-01")


def churn_job(random):
    """Returns the daily scores of the customers who are still there, and the cancellations."""
    risk = random.beta(2, 5, CUSTOMERS)
    leaves = FIRST_DAY + pd.to_timedelta(np.round(24 * random.exponential(8 / risk**2).clip(max=1000)), "h")
    customers = pd.DataFrame({"customer": np.arange(CUSTOMERS), "risk": risk, "cancelled_at": leaves})
    scores = customers.merge(pd.DataFrame({"day": pd.date_range(FIRST_DAY, periods=DAYS)}), how="cross")
    scores = scores[scores.day < scores.cancelled_at]
    scores = scores.assign(score=(scores.risk + random.normal(0, 0.05, len(scores))).clip(0, 1).round(3))
    return scores, customers[customers.cancelled_at < FIRST_DAY + pd.Timedelta(days=DAYS) + 2 * WAIT]


@pytest.mark.parametrize("applies_to", ["all", "latest"])
def test_precision_and_recall_equal_those_of_a_table_join(tmp_path, applies_to):
    scores, cancellations = churn_job(np.random.default_rng(0))
    scores[["customer", "day", "score"]].sample(frac=1, random_state=0).to_csv(tmp_path / "scores.csv", index=False)
    cancellations[["customer", "cancelled_at"]].to_csv(tmp_path / "cancellations.csv", index=False)
    model = {
        "task": "binary",
        "threshold": 0.4,
        "bucket": "1d",
        "fields": {"unit": "customer"},
        "predictions": {"fields": {"id": ["customer", "day"], "ts": "day"}},
        "outcomes": {"fields": {"ts": "cancelled_at"}, "label": 1},
        "labels": {"wait": "14d", "absent": "negative", "join_on": "unit", "applies_to": applies_to},
    }
    (tmp_path / "monitor.yml").write_text(yaml.safe_dump({"models": {"m": model}}))
    files = tmp_path / "scores.csv", "--outcomes", tmp_path / "cancellations.csv"
    report = json.loads(command("replay", tmp_path / "monitor.yml", *files, "--json").stdout)

    churned, flagged = scores.cancelled_at <= scores.day + WAIT, scores.score >= 0.4
    if applies_to == "latest":
        churned &= scores.day == scores.groupby("customer").day.transform("max")
    found = report["models"]["m"]
    total = found["versions"]["default"]["total"]
    assert (total["predictions"], total["labelled"]) == (len(scores), len(scores))
    assert (values(total)["precision"], values(total)["recall"]) == pytest.approx(
        (churned[flagged].mean(), flagged[churned].mean())
    )
    assert report["events"]["accepted"] == len(scores) + len(cancellations)
    unmatched = len(cancellations) - scores[churned].customer.nunique()
    assert found["waiting_outcomes"] + found["unmatched_outcomes"] == unmatched > 0


def test_the_client_labels_history_that_was_sent_from_files(tmp_path, start_daemon):
    daemon = start_daemon({"models": {"m": {"task": "binary", "labels": {"wait": "2d", "join_on": "unit"}}}})
    rows = [f"{unit}{day},{unit},2026-01-0{day},0.9" for unit in ("ann", "bob") for day in range(1, 6)]
    (tmp_path / "scores.csv").write_text("\n".join(["id,unit,ts,score", *rows]))
    (tmp_path / "left.csv").write_text("unit,ts,label\nann,2026-01-04,1\nann,,1\n")
    files = tmp_path / "scores.csv", "--outcomes", tmp_path / "left.csv", "--url", daemon.url
    assert "11 accepted, 0 duplicate, 0 late, 1 rejected" in command("send", *files).stdout
    assert "0 accepted, 11 duplicate" in command("send", *files).stdout
    with Client(daemon.url) as client:
        client.log_outcome(unit="bob", label=0, ts="2026-01-02")
    daemon.wait_until_read(25)
    assert daemon.report()["models"]["m"]["versions"]["default"]["total"]["confusion"]["counts"] == [[0, 2], [0, 3]]
