"""Helpers that run one experiment in the engine on simulated time, and make its events from columns of numbers."""

from itertools import count

import numpy as np

from monitor.core.times import HOUR
from tests.driver import Driver, records

QUIET = {"bucket": "1h", "windows": ["1h"], "labels": {"mature_after": "0"}, "checks": {"metrics": []}}
_ids = count()


def rows(**columns):
    """Makes events from columns and constants. Each event gets a new id unless `id` is given, and NaN is left out."""
    size = max(len(column) for column in columns.values() if np.ndim(column))
    lists = {name: np.asarray(c).tolist() if np.ndim(c) else [c] * size for name, c in columns.items()}
    events = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    return [{"id": next(_ids)} | {key: value for key, value in row.items() if value == value} for row in events]


def conversions(random, size, rates, shares=None, **others):
    """Draws predictions at random. `rates` has each arm's chance of a `sale`, and `others` that of other values."""
    arm = random.choice(len(rates), size, p=shares)
    values = {"sale": list(rates.values()), **others}
    drawn = {name: 1 * (random.random(size) < np.take(chances, arm)) for name, chances in values.items()}
    return rows(version=np.take(list(rates), arm), **drawn)


class Trial(Driver):
    """Drives a model with one experiment, "e", whose control is "a". By default the metric is the value `sale`."""

    def __init__(self, folder, model=None, **experiment):
        self.model_settings = QUIET | ({"values": ["sale", "kept"]} if model is None else model)
        self.experiment = {"control": "a", "metrics": ["sale"]} | experiment
        super().__init__(folder, self.settings(), {"all": {}})

    def settings(self, **changes):
        return self.model_settings | {"experiments": {"e": self.experiment | changes}}

    def hour(self, predictions=(), outcomes=(), length=HOUR):
        """Feeds the events now, lets an hour or `length` pass, and returns the experiment's result."""
        self.feed(predictions, outcomes)
        self.advance(self.now + length)
        return self.result

    def deliver(self, outcomes, arrivals):
        """Feeds outcomes that each have their own arrival time."""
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
    def notified(self):
        """Lists each notification about the experiment as the alert's name and whether it is firing."""
        leads = [(sent.alerts[0].key, sent.is_firing) for sent in self.notifications]
        return [(key.name, firing) for key, firing in leads if key.experiment]
