"""Pins alert ids to the values that the first release computes.

Ids are public, and reading the same events again must give the same ids. No rename in the code may change them.
"""

import pytest

from monitor.alerting.alert import fire
from monitor.checks.findings import AlertKey, Breach
from monitor.core.times import HOUR
from tests.driver import START

EVERY_FIELD = AlertKey("MetricThreshold", "v1", "recall", "x", "country", "Côte d'Ivoire", "1d", "below 0.7", "e")


@pytest.mark.parametrize(
    ("key", "released_id"),
    [(AlertKey("MetricDrop", "v2", "auc", window="1h"), "22a91ec01ab9cd9c"), (EVERY_FIELD, "dbe7c018c3567e70")],
)
def test_an_alert_has_the_id_that_the_first_release_gives_it(key, released_id):
    assert fire("fraud", Breach(key, START, "warning", "Any summary."), START + HOUR).id == released_id
