"""Tests, without a browser, what a daemon's page shows of rejected events and of an unknown address."""

import requests

FRAUD = {"task": "binary"}


def test_the_daemon_gives_rejected_events_only_to_its_token_and_names_an_unknown_address(start_daemon):
    daemon, token = start_daemon({"token": "sesame", "models": {"fraud": FRAUD}}), {"Authorization": "Bearer sesame"}
    daemon.post("/v1/predictions", [{"id": "bad", "score": "<b>private"}, {"id": "good", "score": 0.5}], headers=token)
    daemon.wait_until_read(2)
    public = daemon.get("/").text
    assert ("bad_score" in public, "private" in public, "There is no model" in public) == (True, False, False)
    assert "&lt;b&gt;private" in requests.get(daemon.url, headers=token, timeout=30).text
    unknown = daemon.get("/", model="<i>churn").text
    assert "There is no model &#34;&lt;i&gt;churn&#34;, only fraud. The page shows fraud instead." in unknown
    assert "fraud has no version &#34;v9&#34;." in daemon.get("/", model="fraud", version="v9").text
