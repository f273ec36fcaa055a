"""Which mature windows lack too many of their labels to be judged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from monitor.core.arrays import Bools, Ints
from monitor.windows.view import Window


@dataclass(frozen=True)
class Inhibition:
    """What is held neither raises an alert nor ends one. Asking takes work, so ask only with something to say."""

    before: int  # the outcomes' history starts here
    everything: bool
    doubtful_versions: Callable[[], list[int]]

    def covers(self, window: Window, versions: Ints) -> Bools:
        if window.basis != "mature":
            return np.zeros(versions.shape, bool)
        return np.isin(versions, self.doubtful_versions()) | (self.everything or window.start < self.before)
