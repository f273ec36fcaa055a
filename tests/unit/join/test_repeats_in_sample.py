"""Tests that repeated predictions do not change the bins that are fitted to a model's first predictions."""

import numpy as np
import pytest

from monitor.core.times import HOUR
from monitor.join.embeddings import MIN_VECTORS
from tests.driver import START, Driver

SETTINGS = {"task": "binary", "features": {"amount": "numeric"}, "bucket": "1h", "windows": ["1h"], "baseline": "2d"}


@pytest.mark.parametrize("size", [30, 1000])
def test_repeats_leave_the_bins_as_they_are(size, tmp_path):
    amounts = np.random.default_rng(0).lognormal(3, 1, 300).tolist()
    events = [{"id": str(at), "ts": START + at * HOUR, "score": 0.5, "amount": each} for at, each in enumerate(amounts)]
    found = []
    for copies in (1, 3):
        sent = [event for event in events for _ in range(copies)]
        with Driver(tmp_path / str(copies), SETTINGS) as driver:
            for at in range(0, len(sent), size + 1):
                driver.feed(sent[at : at + size + 1], at=START, commit=False)
            codebook = driver.engine.models["m"].codebook
            feature = codebook.features[codebook.feature_codes["amount"]]
            found.append(feature.bins_of_numbers(np.array(amounts)).tolist())
    assert found[0] == found[1]


def test_repeats_leave_an_embeddings_bins_as_they_are(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(2 * MIN_VECTORS, 8)).tolist()
    events = [{"id": str(at), "ts": START + at * HOUR, "score": 0.5, "text": each} for at, each in enumerate(vectors)]
    found = []
    for copies in (1, 3):
        with Driver(tmp_path / str(copies), SETTINGS | {"features": {"text": "embedding"}}) as driver:
            driver.feed([event for event in events for _ in range(copies)], commit=False)
            codebook = driver.engine.models["m"].codebook
            projections = codebook.features[codebook.embedding_codes["text"].start].projections
            assert projections
            found.append(repr(projections))
    assert found[0] == found[1]
