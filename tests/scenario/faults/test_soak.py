"""Runs the short form of `make soak`."""

from benchmarks.soak import differences, soak, wrong_notifications


def test_kills_and_a_broker_restart_change_no_count_and_hide_no_incident(own_kafka, tmp_path):
    result = soak(tmp_path, own_kafka, kills=6, restarts=1, incidents=2, seed=0)
    assert result.faults == []
    assert (result.kills.total(), result.notifications) == (6, 4)
    assert min(result.damaged_files.total(), result.rebuilt_files) > 0
    assert min(result.events, result.figures) > 1000


def test_the_soak_would_notice():
    found = {"count": 10**12 + 1, "mean": 0.5001, "rounded": 0.1 + 0.2}
    expected = {"count": 10**12, "mean": 0.5, "rounded": 0.3, "lacking": None}
    assert [fault.split()[0] for fault in differences(found, expected, "")] == ["count", "lacking", "mean"]

    def notification(status, key="k", model="m"):
        return {"groupKey": key, "status": status, "groupLabels": {"model": model}, "alerts": [{"fingerprint": key}]}

    right = [notification("firing"), notification("firing"), notification("resolved")]
    assert not [*wrong_notifications(right, ["m"])]
    for wrong in (
        [],
        right[:2],
        right[::-1],
        [notification("firing", "other"), *right],
        [*right, notification("firing", model="n")],
    ):
        assert [*wrong_notifications(wrong, ["m"])]
