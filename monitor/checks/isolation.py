"""Keeping a check that raises from holding up the events and the other checks."""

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
    """Of one model. Its counts are handed on from engine to engine, so that they are those of the process."""

    model: str
    counts: Counter[str] = field(default_factory=Counter)  # by check
    failing: dict[str, str] = field(default_factory=dict)  # the error of each check that raised when it last ran

    def run(self, check: str, work: Callable[[], T]) -> T | None:
        """None if it raised."""
        try:
            result = work()
        except STORE_ERRORS:
            raise
        except Exception as error:
            if not self.counts[check]:
                log.exception("The check %r of %s failed. All else goes on; please report this", check, self.model)
            self.counts[check] += 1
            self.failing[check] = type(error).__name__
            return None
        self.failing.pop(check, None)
        return result

    def notes(self) -> Iterator[str]:
        for check, error in self.failing.items():
            yield (
                f"the check {check!r} is failing ({error}), so what rests on it is missing, and its alerts stay as "
                "they are. The log has the traceback; please report it."
            )


class NoGuard(CheckIsolation):
    """For a replay, which had better stop than pass with a check missing."""

    def run(self, check: str, work: Callable[[], T]) -> T:
        return work()
