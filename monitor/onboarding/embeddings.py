"""Finds embeddings for `init`: fields whose values are lists of equally many fractional numbers, also as JSON text."""

from collections import Counter
from itertools import islice

import numpy as np

from monitor.config.model import MAX_EMBEDDING_LENGTH, MAX_EMBEDDINGS
from monitor.onboarding.profile import ATOMIC_KEYS, FieldProfile
from monitor.onboarding.roles import USUAL_NAMES, USUAL_WORDS, Roles

TRIED_ROWS = 200
MIN_SHARE_ALIKE = 0.9
"""At least this share of the lists must hold numbers, and have the same length."""
MIN_UNNAMED_LENGTH = 4
"""A shorter list, such as a pair of coordinates, must be named as an embedding."""
EMBEDDING_WORDS = {"embedding", "embeddings", "emb", "embed", "vector", "vec"}
OUTPUT_WORDS = {
    *ATOMIC_KEYS,
    *USUAL_NAMES["items"],
    *USUAL_WORDS["score"],
    *USUAL_WORDS["prediction"],
    *("scores", "logits", "quantiles", "forecasts", "shap"),
}
"""A list with one of these words in its name is what the model gave, unless it is also named as an embedding."""


def reserve_embeddings(predictions: Roles) -> None:
    """Sets aside as many embeddings as a model may have."""
    found = [column for column in predictions.unassigned if 0 < embedding_length(column) <= MAX_EMBEDDING_LENGTH]
    predictions.reserved["embeddings"] = found[:MAX_EMBEDDINGS]


def embedding_length(column: FieldProfile) -> int:
    """Returns how many numbers the field's vectors have, or 0 if it is no embedding."""
    is_named = bool(EMBEDDING_WORDS & {*column.words})
    if not column.is_structure or (OUTPUT_WORDS & {*column.name.split("_")} and not is_named):
        return 0
    tried = [value for _, value in islice(column.structures(), TRIED_ROWS) if value]
    lists = [each for each in tried if isinstance(each, list) and {*map(type, each)} <= {int, float}]
    length, count = max(Counter(map(len, lists)).items(), key=lambda item: item[1], default=(0, 0))
    if count < MIN_SHARE_ALIKE * len(tried) or length < (2 if is_named else MIN_UNNAMED_LENGTH):
        return 0
    if is_named:
        return length
    vectors = [each for each in lists if len(each) == length and float in map(type, each)]
    with np.errstate(invalid="ignore", over="ignore"):
        table = np.array(vectors or [[0]], object).clip(-1e300, 1e300).astype(float)
        are_probabilities = (table >= 0).all() and np.allclose(table.sum(axis=1), 1, atol=0.01)
        return length if (table % 1 > 0).any() and not are_probabilities else 0
