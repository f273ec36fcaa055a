"""Makes a binary model's events as JSON: UUID ids, 8 features, 50 segment values, and labels out of order.

An event follows from its number alone, so that ten million of them take no memory until they are asked for.
"""

import uuid
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri

from monitor.core.arrays import Floats, Ints
from monitor.core.times import DAY, HOUR, SECOND
from monitor.ingest.batch import Records
from monitor.join.records import mix

START = 20_454 * DAY
FEATURES, SEGMENT_VALUES = 8, 50
MODEL = {"task": "binary", "features": {f"x{n}": "numeric" for n in range(FEATURES)}, "segments": ["country"]}
NESTED_FIELDS = {"id": "request.id", "ts": "request.at", "score": "output.score", "label": "review.result.label"}
"""The setting `fields` for the events of `nested_predictions` and `nested_outcomes`."""
_DASHES = [len(part) for part in str(uuid.UUID(int=0)).split("-")]


def _bits(numbers: Ints, purpose: int) -> np.ndarray:
    return mix(mix(numbers.astype(np.uint64)) + np.uint64(purpose))


def _uniform(numbers: Ints, purpose: int) -> Floats:
    return ((_bits(numbers, purpose) >> np.uint64(12)) + 0.5) / 2**52


def ids(numbers: Ints) -> pa.Array:
    digits = np.frombuffer(np.column_stack([_bits(numbers, 0), _bits(numbers, 1)]).tobytes().hex().encode(), np.uint8)
    dashed = np.insert(digits.reshape(-1, 32), np.cumsum(_DASHES[:-1]), ord("-"), axis=1)
    return pa.array(dashed.view("S36").ravel()).cast(pa.string())


def scores(numbers: Ints) -> Floats:
    """Returns the score of each numbered prediction. The scores follow a Beta(1, 4) distribution."""
    return 1 - _uniform(numbers, 2) ** 0.25


def _json(*parts: object) -> list[bytes]:
    texts = [part if isinstance(part, str) else pa.array(part).cast(pa.string()) for part in parts]
    return pc.binary_join_element_wise(*texts, "").cast(pa.binary()).to_pylist()


def _head(numbers: Ints, times: Ints) -> list[object]:
    iso = pc.replace_substring(pa.array(times, pa.timestamp("us")).cast(pa.string()), " ", "T")
    return ['{"id": "', ids(numbers), '", "ts": "', iso, 'Z", ']


def predictions(numbers: Ints, times: Ints, features: int = FEATURES) -> list[bytes]:
    values = [part for n in range(features) for part in (f'"x{n}": ', ndtri(_uniform(numbers, 10 + n)).round(4), ", ")]
    country = (_uniform(numbers, 3) * SEGMENT_VALUES).astype(int)
    return _json(
        *_head(numbers, times),
        '"score": ',
        scores(numbers),
        ', "features": {',
        *values,
        '"country": "c',
        country,
        '"}}',
    )


def outcomes(numbers: Ints, times: Ints) -> list[bytes]:
    return _json(*_head(numbers, times), '"label": ', (_uniform(numbers, 4) < scores(numbers)).astype(int), "}")


def _nested_head(numbers: Ints, times: Ints) -> list[object]:
    local = pc.replace_substring(pa.array(times + 2 * HOUR, pa.timestamp("us")).cast(pa.string()), " ", "T")
    return ['{"request": {"id": "', ids(numbers), '", "at": "', local, '+02:00"}, ']


def nested_predictions(numbers: Ints, times: Ints, features: int = FEATURES) -> list[bytes]:
    """Returns predictions with nested paths, a zone's offset, text that is not ASCII, and a tenth of features null."""
    values: list[object] = []
    for n in range(features):
        given = pa.array(ndtri(_uniform(numbers, 10 + n)).round(4), mask=_uniform(numbers, 1000 + n) < 0.1)
        values += [f'"x{n}": ', given.cast(pa.string()).fill_null("null"), ", "]
    country = (_uniform(numbers, 3) * SEGMENT_VALUES).astype(int)
    output = ['"version": null, "note": "数量が多い", "output": {"score": ', scores(numbers), '}, "features": {']
    return _json(*_nested_head(numbers, times), *output, *values, '"country": "São Tomé ', country, '"}}')


def nested_outcomes(numbers: Ints, times: Ints) -> list[bytes]:
    labels = (_uniform(numbers, 4) < scores(numbers)).astype(int)
    review = ['"review": {"by": "Zoë", "comment": null, "result": {"label": ', labels, "}}}"]
    return _json(*_nested_head(numbers, times), *review)


class Backlog:
    """The ids that wait for a label, at first those numbered under `waiting`."""

    def __init__(self, waiting: int) -> None:
        self._random, self._unlabelled = np.random.default_rng(0), np.arange(waiting, dtype=np.int32)

    def exchange(self, new: Ints) -> Ints:
        """Adds new ids, and takes out as many, drawn at random from all that wait."""
        waiting = len(self._unlabelled)
        chosen = self._random.choice(waiting + len(new), len(new), replace=False)
        old = chosen[chosen < waiting]
        labelled = np.concatenate([self._unlabelled[old], new[chosen[chosen >= waiting] - waiting]])
        self._unlabelled[old] = np.setdiff1d(new, labelled)
        return labelled


def steady(
    count: int, step: int, waiting: int = 0, apart: int = SECOND // 1000, start: int = START, features: int = FEATURES
) -> Iterator[tuple[list[Records], int]]:
    """Yields `count` predictions in batches of `step`, each batch with its watermark.

    Once `waiting` ids have no label, each batch labels as many as it adds, drawn at random from all that wait.
    """
    backlog = Backlog(waiting)
    for first in range(0, count, step):
        numbers = np.arange(first, min(first + step, count))
        times = start + numbers * apart
        batch = [Records("prediction", predictions(numbers, times, features), numbers, str, times)]
        if len(due := numbers[numbers >= waiting]):
            labelled, known = backlog.exchange(due), np.full(len(due), times[-1])
            batch.append(Records("outcome", outcomes(labelled, known), labelled, str, known))
        yield batch, int(times[-1]) + 1
