"""Mistakes in the settings of the automatic checks."""

import pytest

from monitor.config.load import load
from monitor.core.errors import UserError


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("features: [amount]", "features: give each feature its kind"),
        ("features: {amount: number}", "features.amount: should be 'numeric', 'categorical' or 'embedding'"),
        ("checks: {metrics: [rmse]}", "checks.metrics[0]: 'rmse' cannot be watched; choose from accuracy,"),
        ("checks: {metrics: positive_rate}", "checks.metrics[0]: 'positive_rate' cannot be watched"),
        ("checks: {features: [amount]}", "checks.features[0]: 'amount' cannot be watched; choose from none"),
        ("checks: {disable: [Drift]}", "checks.disable[0]: should be 'MetricDrop',"),
        ("checks: {sensitivity: 3}", "checks.sensitivity: should be 'low', 'normal' or 'high'"),
        ("sensitivity: low", "sensitivity: unknown key here; it belongs under models.NAME.checks"),
        ("baseline: 7", "baseline: '7' is not a duration"),
    ],
)
def test_a_mistake_is_named(tmp_path, setting, message):
    (tmp_path / "monitor.yml").write_text(f"models:\n  m:\n    task: binary\n    {setting}")
    with pytest.raises(UserError) as raised:
        load(tmp_path / "monitor.yml")
    assert f"models.m.{message}" in str(raised.value)
