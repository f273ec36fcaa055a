"""Defines a binary model's `operating_points`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from monitor.config.base import Section, as_list

MAX_POINTS = 5
DECIMALS = 6


def _validate_share(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("should be above 0 and below 1; for 2%, write 0.02")
    if round(share, DECIMALS) != share:
        raise ValueError(f"should have at most {DECIMALS} decimal places, since it becomes part of a metric's name")
    return share


Shares = Annotated[
    tuple[Annotated[float, AfterValidator(_validate_share)], ...],
    BeforeValidator(as_list),
    Field(max_length=MAX_POINTS),
    AfterValidator(lambda shares: tuple(sorted(set(shares)))),
]


class OperatingPoints(Section):
    fpr: Shares = ()
    """False-positive rates at which to measure recall. `[0.01, 0.001]` adds the metrics `recall_at_fpr_1pct` and
    `recall_at_fpr_0_1pct`."""
    top: Shares = ()
    """Shares of the cases with the highest scores, such as those that a team can review. `[0.02]` adds the metrics
    `precision_at_top_2pct` and `recall_at_top_2pct`."""


NO_POINTS = OperatingPoints()
