"""Tests `send`, and CloudEvents over HTTP."""

from monitor.core.times import DAY, iso, now
from tests.driver import version_of
from tests.running import command

MODEL = {"task": "binary", "values": {"spend": {"combine": "sum"}}, "fields": {"id": ["customer", "day"], "ts": "day"}}


def test_files_sent_twice_count_once(start_daemon, tmp_path):
    daemon = start_daemon({"token": "secret", "models": {"m": MODEL | {"outcomes": {"fields": {"ts": None}}}}})
    days = [iso(now() - back * DAY)[:10] for back in (30, 29)]
    scores = [f"00{customer};{day};0,{customer}" for day in days for customer in (2, 8)]
    (tmp_path / "scores.csv").write_text(
        "\n".join(["Churn scores", "Customer;Day;Score", *scores, f"009;{days[0]};7", "x"])
    )
    (tmp_path / "labels.csv").write_text(f"customer,day,label,spend\n008,{days[0]},1,6\n002,{days[1]},1,2\n")
    call = "send", tmp_path / "scores.csv", "--outcomes", tmp_path / "labels.csv", "--url", daemon.url

    assert (command(*call).returncode, daemon.report()["events"]["read"]) == (2, 0)
    first, again = (command(*call, "--token", "secret") for _ in range(2))
    assert first.stdout == "Sent: 6 accepted, 0 duplicate, 0 late, 2 rejected, 0 skipped.\n"
    assert "scores.csv, line 7: rejected (bad_score)" in first.stderr
    assert "scores.csv, line 8: rejected (bad_row)" in first.stderr
    assert (again.returncode, again.stdout.startswith("Sent: 0 accepted, 6 duplicate")) == (0, True)
    total = version_of(daemon.wait_until_read(14))["total"]
    assert (total["predictions"], total["labelled"], total["metrics"]["recall"]["value"]) == (4, 2, 0.5)
    assert total["metrics"]["spend"]["value"] * total["metrics"]["spend"]["n"] == 8


def test_a_file_without_ids_is_explained(start_daemon, tmp_path):
    daemon = start_daemon({"models": {"m": {"task": "binary"}}})
    (tmp_path / "rows.csv").write_text("score,label\n" + "0.9,1\n" * 30)
    done = command("send", tmp_path / "rows.csv", "--url", daemon.url)
    assert (done.returncode, "line 2: rejected (missing_id)" in done.stderr) == (2, True)
    assert "30 rows in all were rejected as missing_id" in done.stderr


def test_cloudevents_in_both_of_https_modes(start_daemon):
    daemon = start_daemon({"models": {"m": {"task": "binary", "predictions": {"format": "cloudevents"}}}})
    attributes = {"specversion": "1.0", "type": "scored", "source": "/x"}
    binary = {f"ce-{name}": text for name, text in attributes.items()} | {"ce-id": "a%20b"}
    daemon.post("/v1/predictions", {"score": 0.9}, headers=binary)
    structured = {"Content-Type": "application/cloudevents+json; charset=utf-8"}
    daemon.post("/v1/predictions", attributes | {"id": "c", "data": {"score": 0.1}}, headers=structured)
    daemon.post("/v1/outcomes", [{"id": "a b", "label": 1}, {"id": "c", "label": 0}])
    assert version_of(daemon.wait_until_read(4))["total"]["confusion"]["counts"] == [[1, 0], [0, 1]]
