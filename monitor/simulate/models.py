"""Simulates the demo's five models: one per task, and one whose labels are slow. `models.yml` is their configuration.

Each model's function draws predictions with their features and outcomes. `traffic.py` gives them ids and times. The
*incident* is the simulated fault, which affects only the fraud model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.special import expit, ndtri, softmax

from monitor.core.arrays import Array, Bools
from monitor.core.times import SECOND

BROKEN_COUNTRY = "BR"
DELIVERY_QUANTILES, DELIVERY_SPREAD = (0.1, 0.5, 0.9), 0.15
TOPICS = ("billing", "delivery", "login", "other")
USERS, ITEMS_SHOWN, CANDIDATES = 50_000, 5, 8


@dataclass(frozen=True)
class SimulatedRows:
    """The columns of some predictions and of their outcomes, by field name."""

    outputs: dict[str, Array]
    features: dict[str, Array]
    outcome: dict[str, Any]


class SimulatedModel(NamedTuple):
    draw: Callable[[Generator, Bools], SimulatedRows]
    """Draws one row per entry of the mask, which says whether the incident is going on at that row's time."""
    share: float = 1
    """The model's traffic, as a share of the simulator's rate."""
    max_label_delay: int = 10 * SECOND


def _choice(random: Generator, shares: dict[str, float], count: int) -> Array:
    return random.choice(list(shares), count, p=list(shares.values()))


def fraud(random: Generator, incident: Bools) -> SimulatedRows:
    """A binary classifier. During the incident, the payments of one country lack their amount."""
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
    return SimulatedRows({"score": score.round(6)}, features, {"label": label.astype(int).tolist()})


def delivery(random: Generator, incident: Bools) -> SimulatedRows:
    """A forecast of the delivery time in minutes, with three quantiles."""
    count = len(incident)
    distance = random.gamma(3, 1.2, count)
    minutes = 12 + 4 * distance
    city = _choice(random, {"Lisbon": 0.5, "Porto": 0.3, "Faro": 0.2}, count)
    actual = minutes * random.lognormal(0, DELIVERY_SPREAD, count)
    quantiles = minutes[:, None] * np.exp(DELIVERY_SPREAD * ndtri(DELIVERY_QUANTILES))
    features = {"distance_km": distance.round(2), "city": city}
    outputs = {"prediction": minutes.round(1), "quantiles": quantiles.round(1)}
    return SimulatedRows(outputs, features, {"label": actual.round(1).tolist()})


def tickets(random: Generator, incident: Bools) -> SimulatedRows:
    """A multiclass classifier that routes support tickets. Longer tickets are easier to route."""
    count = len(incident)
    words = random.lognormal(3.5, 0.6, count).round()
    probabilities = softmax(
        random.normal(size=(count, len(TOPICS))) * np.log(words + 2)[:, None] + [1, 0.5, 0, -1], axis=1
    )
    # Adding Gumbel noise and taking the maximum draws each label from its row's probabilities.
    label = (np.log(probabilities) + random.gumbel(size=probabilities.shape)).argmax(axis=1)
    features = {"words": words, "channel": _choice(random, {"email": 0.6, "chat": 0.4}, count)}
    return SimulatedRows(
        {"probabilities": probabilities.round(4)}, features, {"label": np.take(TOPICS, label).tolist()}
    )


def picks(random: Generator, incident: Bools) -> SimulatedRows:
    """A recommender in an A/B test. Each user is in one arm, and v2 sees the user's taste with less noise.

    What a user spent before the test predicts part of the revenue, and so serves as a covariate.
    """
    count = len(incident)
    user = random.integers(USERS, size=count)
    past_spend = 6 + 12 * (user // 2 % 4)
    liking = random.normal(size=(count, CANDIDATES))
    items = random.integers(100, size=(count, 1)) * CANDIDATES + np.arange(CANDIDATES)
    guess = liking + np.where(user % 2, 0.9, 1.3)[:, None] * random.normal(size=liking.shape)
    shown = np.take_along_axis(items, np.argsort(-guess, axis=1)[:, :ITEMS_SHOWN], axis=1)
    liked = liking > 1
    bought = (liked & (items[:, :, None] == shown[:, None, :]).any(axis=2)).any(axis=1) & (random.random(count) < 0.6)
    outputs = {"version": np.where(user % 2, "v2", "v1"), "unit": user, "items": shown, "past_spend": past_spend}
    features = {
        "basket_items": random.poisson(2, count),
        "platform": _choice(random, {"app": 0.7, "web": 0.3}, count),
    }
    outcome = {
        "relevance": [row[mask].tolist() for row, mask in zip(items, liked, strict=True)],
        "revenue": (bought * past_spend * random.gamma(16, 1 / 16, count)).round(2).tolist(),
    }
    return SimulatedRows(outputs, features, outcome)


def loans(random: Generator, incident: Bools) -> SimulatedRows:
    """A binary classifier of defaults. Its labels are slow, so its recent predictions get a nowcast."""
    debt = random.normal(size=len(incident))
    score = expit(-1 + 2 * debt)
    label = random.random(len(incident)) < score
    features = {"debt_ratio": expit(debt - 1).round(3)}
    return SimulatedRows({"score": score.round(6)}, features, {"label": label.astype(int).tolist()})


MODELS = {
    "fraud": SimulatedModel(fraud),
    "delivery": SimulatedModel(delivery, share=0.5),
    "tickets": SimulatedModel(tickets, share=0.5),
    "picks": SimulatedModel(picks),
    "loans": SimulatedModel(loans, share=0.4, max_label_delay=70 * SECOND),
}
