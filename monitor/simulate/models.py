"""The demo's four models, one of each task. Each draws some predictions with their outcomes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import expit, softmax

from monitor.core.arrays import Array, Bools

BROKEN_COUNTRY = "BR"
TOPICS = ("billing", "delivery", "login", "other")
USERS, ITEMS_SHOWN, CANDIDATES = 50_000, 5, 8


@dataclass(frozen=True)
class Rows:
    """Columns by field."""

    served: dict[str, Array]
    features: dict[str, Array]
    outcome: dict[str, Any]


Model = Callable[[Generator, Bools], Rows]
"""Takes, for each prediction, whether the incident is going on."""


def _choice(random: Generator, shares: dict[str, float], count: int) -> Array:
    return random.choice(list(shares), count, p=list(shares.values()))


def fraud(random: Generator, incident: Bools) -> Rows:
    """In the incident, one country's payments come without their amount."""
    count = len(incident)
    size, newness = random.normal(size=(2, count))
    country = _choice(random, {"US": 0.4, BROKEN_COUNTRY: 0.25, "DE": 0.2, "IN": 0.15}, count)
    lost = incident & (country == BROKEN_COUNTRY)
    features = {
        "amount": np.where(lost, np.array(None), np.exp(4 + size).round(2)),
        "account_days": np.exp(5.5 - newness).round(),
        "device": _choice(random, {"android": 0.5, "ios": 0.3, "web": 0.2}, count),
        "country": country,
    }
    score = expit(-4 + 5 * np.where(lost, 0, size) + 3 * newness)
    label = random.random(count) < expit(-4 + 5 * size + 3 * newness)
    return Rows({"score": score.round(6)}, features, {"label": label.astype(int).tolist()})


def delivery(random: Generator, incident: Bools) -> Rows:
    count = len(incident)
    distance = random.gamma(3, 1.2, count)
    minutes = 12 + 4 * distance
    city = _choice(random, {"Lisbon": 0.5, "Porto": 0.3, "Faro": 0.2}, count)
    actual = minutes * random.lognormal(0, 0.15, count)
    features = {"distance_km": distance.round(2), "city": city}
    return Rows({"prediction": minutes.round(1)}, features, {"label": actual.round(1).tolist()})


def tickets(random: Generator, incident: Bools) -> Rows:
    """Longer tickets are easier to route."""
    count = len(incident)
    words = random.lognormal(3.5, 0.6, count).round()
    chances = softmax(random.normal(size=(count, len(TOPICS))) * np.log(words + 2)[:, None] + [1, 0.5, 0, -1], axis=1)
    label = (np.log(chances) + random.gumbel(size=chances.shape)).argmax(axis=1)
    features = {"words": words, "channel": _choice(random, {"email": 0.6, "chat": 0.4}, count)}
    return Rows({"probabilities": chances.round(4)}, features, {"label": np.take(TOPICS, label).tolist()})


def picks(random: Generator, incident: Bools) -> Rows:
    """Each user is in one arm. The challenger sees more clearly what they like."""
    count = len(incident)
    user = random.integers(USERS, size=count)
    liking = random.normal(size=(count, CANDIDATES))
    items = random.integers(100, size=(count, 1)) * CANDIDATES + np.arange(CANDIDATES)
    guess = liking + np.where(user % 2, 0.9, 1.3)[:, None] * random.normal(size=liking.shape)
    shown = np.take_along_axis(items, np.argsort(-guess, axis=1)[:, :ITEMS_SHOWN], axis=1)
    liked = liking > 1
    bought = (liked & (items[:, :, None] == shown[:, None, :]).any(axis=2)).any(axis=1) & (random.random(count) < 0.3)
    served = {"version": np.where(user % 2, "v2", "v1"), "unit": user, "items": shown}
    features = {
        "basket_items": random.poisson(2, count),
        "platform": _choice(random, {"app": 0.7, "web": 0.3}, count),
    }
    outcome = {
        "relevance": [row[mask].tolist() for row, mask in zip(items, liked, strict=True)],
        "revenue": (bought * random.gamma(4, 6, count)).round(2).tolist(),
    }
    return Rows(served, features, outcome)


MODELS: dict[str, Model] = {model.__name__: model for model in (fraud, delivery, tickets, picks)}
