"""One set of laws, run on the aggregate of every task."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.aggregates import keys
from monitor.aggregates.cells import EMPTY, merge, side_by_side
from tests.unit.metrics.cases import TASKS
from tests.unit.metrics.oracles import close_to

pytestmark = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name or "values")
quick = settings(max_examples=30)


def draw_cases(data, task, least=0):
    return data.draw(st.lists(task.case, min_size=least, max_size=15))


def assert_same(left, right):
    """The same cells with the same counts, and sums that differ by rounding only."""
    assert left.keys.tolist() == right.keys.tolist()
    assert left.sums[0].tolist() == right.sums[0].tolist()
    np.testing.assert_allclose(left.sums, right.sums, rtol=1e-12, atol=1e-12)


@quick
@given(data=st.data())
def test_identity(task, data):
    cells = task.cells(draw_cases(data, task))
    assert_same(cells + EMPTY, cells)
    assert_same(task.cells([]) + cells, cells)


@quick
@given(data=st.data())
def test_commutativity(task, data):
    a, b = (task.cells(draw_cases(data, task)) for _ in range(2))
    assert_same(a + b, b + a)


@quick
@given(data=st.data())
def test_associativity(task, data):
    a, b, c = (task.cells(draw_cases(data, task)) for _ in range(3))
    assert_same((a + b) + c, a + (b + c))


@quick
@given(data=st.data())
def test_any_split_gives_the_same(task, data):
    parts = data.draw(st.lists(st.lists(task.case, max_size=6), max_size=6))
    whole = data.draw(st.permutations([case for part in parts for case in part]))
    assert_same(merge(map(task.cells, parts)), task.cells(whole))


@quick
@given(data=st.data())
def test_taking_back_leaves_no_residue(task, data):
    kept, taken = draw_cases(data, task, least=1), draw_cases(data, task)
    left = merge([task.cells(kept + taken), *(task.cells([case], sign=-1) for case in taken)]).without_empty()

    assert_same(left, task.cells(kept))
    assert task.values(left) == close_to(task.values(task.cells(kept)))
    assert len((left - task.cells(kept)).without_empty()) == 0


@quick
@given(data=st.data())
def test_pooled_versions_are_one_version(task, data):
    cases = draw_cases(data, task)
    versions = [data.draw(st.integers(1, 3)) for _ in cases]
    assert_same(task.cells(cases, versions).pooled(), task.cells(cases, [0] * len(cases)))


@quick
@given(data=st.data())
def test_tables_side_by_side_are_measured_as_each_alone(task, data):
    parts = data.draw(st.lists(st.lists(task.case, max_size=8), min_size=1, max_size=5))
    versions = [[data.draw(st.integers(1, 2)) for _ in cases] for cases in parts]
    tables = list(map(task.cells, parts, versions))
    together, groups = side_by_side(tables)

    assert [keys.group_version(each).tolist() for each in groups] == [sorted(set(each)) for each in versions]
    alone = list(map(task.estimates, tables))
    for name, estimate in task.estimates(together).items():
        for figure in ("value", "variance", "n"):
            expected = np.concatenate([getattr(each[name], figure) for each in alone])
            np.testing.assert_allclose(getattr(estimate, figure), expected, rtol=1e-9, atol=1e-12, err_msg=name)
