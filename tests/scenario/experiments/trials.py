"""Experiments on a Driver, from columns of numbers."""

from itertools import count

import numpy as np

from monitor.core.times import HOUR
from tests.driver import Driver, records

QUIET = {"bucket": "1h", "windows": ["1h"], "labels": {"mature_after": "0"}, "checks": {"metrics": []}}
_ids = count()


def rows(**columns):
    """Each gets a new id, unless `id` is given. NaN is left out."""
    size = max(len(column) for column in columns.values() if np.ndim(column))
    lists = {name: np.asarray(c).tolist() if np.ndim(c) else [c] * size for name, c in columns.items()}
    found = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [{"id": next(_ids)} | {key: value for key, value in row.items() if value == value} for row in found]


def conversions(random, size, rates, shares=None, **others):
    """`rates` has each arm's chance of `sale`, and each of `others` that of another value."""
    arm = random.choice(len(rates), size, p=shares)
    values = {"sale": list(rates.values()), **others}
    drawn = {name: 1 * (random.random(size) < np.take(chances, arm)) for name, chances in values.items()}
    return rows(version=np.take(list(rates), arm), **drawn)


class Trial(Driver):
    """One experiment, "e", whose control is "a". By default it tests the value `sale`."""

    def __init__(self, folder, model=None, **experiment):
        self.of_model = QUIET | ({"values": ["sale", "kept"]} if model is None else model)
        self.experiment = {"control": "a", "metrics": ["sale"]} | experiment
        super().__init__(folder, self.settings(), {"all": {}})

    def settings(self, **changes):
        return self.of_model | {"experiments": {"e": self.experiment | changes}}

    def hour(self, predictions=(), outcomes=(), length=HOUR):
        """They arrive now, and the hour passes. Returns the result."""
        self.feed(predictions, outcomes)
        self.advance(self.now + length)
        return self.result

    def deliver(self, outcomes, arrivals):
        """Each at its own time."""
        self.ingest(self.decoder.decode(records("outcome", outcomes, arrivals)), int(arrivals.max(initial=self.now)))

    @property
    def result(self):
        return self.report()["experiments"]["e"]

    def compared(self, metric=None, arm="b"):
        return self.result["arms"][arm][metric or self.experiment["metrics"][0]]

    @property
    def warnings(self):
        return {warning["kind"]: warning["text"] for warning in self.result["warnings"]}

    @property
    def heard(self):
        """Each notification about the experiment, as (name, whether it fires)."""
        leads = [(notice.alerts[0].key, notice.is_firing) for notice in self.notices]
        return [(key.name, firing) for key, firing in leads if key.experiment]
