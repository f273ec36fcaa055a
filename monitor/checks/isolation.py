"""Keeps a check that raises an error from holding up the events and the other checks.

The runner, the experiments and the report each run their parts through a model's `CheckIsolation`. A part that fails
is logged once, counted in `check_failures_total`, and named in the report until it works again.
"""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from monitor.store.database import STORE_ERRORS

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class CheckIsolation:
    """Catches and counts the errors of one model's checks.

    A `strict` isolation lets every error through, since a replay should stop rather than pass with a check missing. The
    daemon passes `counts` to the new isolation whenever it reloads, so the counts cover the life of the process.
    """

    model: str
    strict: bool = False
    counts: Counter[str] = field(default_factory=Counter)  # how often each check has failed
    failing: dict[str, str] = field(default_factory=dict)  # the error's type, for each check whose last run failed

    def run(self, check: str, work: Callable[[], T]) -> T | None:
        """Returns the result of `work`, or None if it raised. An error of the database is always raised again."""
        try:
            result = work()
        except Exception as error:
            if self.strict or isinstance(error, STORE_ERRORS):
                raise
            if not self.counts[check]:
                log.exception("The check %r of %s failed. Other checks continue; please report this", check, self.model)
            self.counts[check] += 1
            self.failing[check] = type(error).__name__
            return None
        self.failing.pop(check, None)
        return result

    def notes(self) -> Iterator[str]:
        """Yields a note for the report about each failing check."""
        for check, error in self.failing.items():
            yield (
                f"the check {check!r} is failing ({error}). Its figures are missing, and its alerts can neither start "
                "nor end. The log has the traceback; please report it."
            )
