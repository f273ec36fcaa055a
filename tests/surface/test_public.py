"""What a release has made public stays, in every later one."""

import pytest

from tests.surface.public import KINDS, listed, present


@pytest.mark.parametrize("kind", KINDS)
def test_no_name_is_lost_and_none_is_new_by_accident(kind):
    promised, found = listed(kind), present(kind)
    assert sorted(promised - found) == [], "Programs rely on these: bring them back"
    assert sorted(found - promised) == [], "If these are to stay for good, run: make surface"
