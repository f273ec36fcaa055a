"""A program that follows a release's manual keeps working, or the changelog gives the upgrade step."""

import pytest

from tests.surface.public import KINDS, compare, with_upgrade_step


@pytest.mark.parametrize("kind", KINDS)
def test_a_public_name_is_listed_and_goes_only_with_an_upgrade_step(kind):
    lost, _, new = compare(kind)
    assert sorted(lost) == [], "Programs rely on these: bring them back, or give the upgrade step in CHANGELOG.md"
    assert sorted(new) == [], "If users are to rely on these, put them in the manual and run: make surface"


def test_only_an_upgrade_step_withdraws_a_name():
    names = {("model-monitor replay", "--brief"), ("model-monitor replay", "--html="), ("alerts_firing", "")}
    changelog = "### Fixed\n- `--html` works.\n### Upgrading\n- Drop `--brief` and `model_monitor_alerts_firing`."
    assert with_upgrade_step(names, changelog) == {("model-monitor replay", "--brief"), ("alerts_firing", "")}
