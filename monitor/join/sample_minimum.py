"""Extends the sampling period of a feature or an embedding until its sample has the minimum size."""

import numpy as np

from monitor.core.arrays import Array, Ints


def earliest_until_filled(times: Ints, ids: Array, versions: Array, sample: Array, lacking: int) -> Ints:
    """Returns the earliest rows, of which at most `lacking` are new to the sample. `ids` and `versions` are hashes.

    The join has not yet taken out the repeats, and a sample keeps a prediction only once. So a repeat fills no place.
    """
    if lacking <= 0:
        return np.empty(0, np.int64)
    order = np.argsort(times, kind="stable")
    seen = set(zip(sample["id_hi"].tolist(), sample["version_hash"].tolist(), strict=True))
    enough = len(seen) + lacking
    for count, key in enumerate(zip(ids[order].tolist(), versions[order].tolist(), strict=True)):
        seen.add(key)
        if len(seen) > enough:
            return order[:count]
    return order
