"""Settings of the whole process, for the command and the benchmarks. Importing the package changes none."""

import gc
import resource

OBJECTS_BETWEEN_COLLECTIONS = 500_000
OPEN_FILES = 65_536
"""Each large run of an index keeps two open, and a shell's usual limit is 1,024."""


def suit_batches() -> None:
    """A batch is many objects with no cycles, which the collector would search several times in vain."""
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
