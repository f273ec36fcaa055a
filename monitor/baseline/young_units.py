"""Says how much repeated units widen what is read from young predictions: EarlyDrop and the nowcasts.

One customer who churns labels a row on each day of a young window, so 30 positives may be three customers. So few show
little of how alike their rows are. The correlation within a unit is therefore also taken from the weeks before.
"""

from collections.abc import Iterable

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.aggregates.units import UNIT_SUMS, UnitTable
from monitor.baseline.period import SEARCHED_DAYS
from monitor.core.arrays import divide
from monitor.stats.design_effects import diluted
from monitor.windows.view import ModelView


def young_design_effects(
    view: ModelView, version: int, start: int, end: int, metrics: Iterable[str]
) -> dict[str, float]:
    """Returns the design effect of each metric of a version, where 0 is all versions. Without units it is empty.

    A label that has not come yet counts as the settings will count it once the prediction is mature.
    """
    cells = view.buckets.read(start, end)
    cells = cells.where(cells.versions == version) if version else cells
    if not cells.holds(UNIT_SUMS).any():
        return {}

    def pooled(cells: Cells) -> Cells:
        return cells.with_imputed().pooled()

    own = view.task.stats_by_group(pooled(cells))
    longer = view.task.stats_by_group(pooled(view.buckets.read(start - SEARCHED_DAYS * view.timing.day, end)))
    tables = [UnitTable(stats.histogram(UNIT_SUMS)) for stats in (own, longer)]
    effects = {}
    for metric in (view.metrics[name] for name in metrics):
        if metric.proxy:
            now, lately = map(metric.proxy, tables)
            correlation = np.clip(divide(lately.design_effect() - 1, lately.repeats - 1), 0, 1)
            effect = np.maximum(now.design_effect_or_bound(), 1 + correlation * (now.repeats - 1))
            effects[metric.name] = float(diluted(effect, now.rows, metric.estimate(own).n)[0])
    return effects
