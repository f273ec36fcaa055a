"""Settings of the whole process, for the command and the benchmarks. Importing the package changes none."""

import gc

OBJECTS_BETWEEN_COLLECTIONS = 500_000


def suit_batches() -> None:
    """A batch is many objects with no cycles, which the collector would search several times in vain."""
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
