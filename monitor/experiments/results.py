"""An experiment's part of the report. Times are ISO 8601 in UTC, and None is undefined."""

from typing import Literal, TypedDict

from monitor.experiments.state import Verdict

TestStatus = Literal["collecting", "undecided", "better", "worse"]


class Comparison(TypedDict):
    control: float | None
    value: float | None
    difference: float | None
    low: float | None
    high: float | None
    relative: float | None
    relative_low: float | None
    relative_high: float | None
    p: float
    fixed_p: float | None
    fixed_test: str
    verdict: TestStatus | Literal["invalid"]
    equivalent: bool
    detectable: float | None
    n: int
    control_n: int
    design_effect: float | None
    waiting_for: str | None


class SampleRatio(TypedDict):
    mismatch: bool
    p: float
    planned: dict[str, float]
    units: dict[str, int]


class ArmTraffic(TypedDict):
    predictions: int
    units: int
    mature: int
    compared: int  # of the mature, those from times or ids that it shared with another arm


class Halves(TypedDict):
    quiet: bool | None
    p: dict[str, float | None]


class Rate(TypedDict):
    value: float | None
    low: float | None
    high: float | None
    n: int


class Day(Rate):
    start: str


class Caution(TypedDict):
    kind: str
    text: str


class Result(TypedDict):
    model: str
    control: str
    metrics: list[str]
    paired: bool
    alpha: float
    min_effect: float | None
    verdict: Verdict
    winner: str | None
    decided: str | None
    summary: str
    start: str | None
    end: str | None
    ended: bool
    mature_until: str | None
    seconds_left: float | None
    sample_ratio: SampleRatio | None
    traffic: dict[str, ArmTraffic]
    outside: int
    units_in_two_arms: int
    strata: int
    arms: dict[str, dict[str, Comparison]]
    aa: Halves
    by_day: dict[str, list[Day]]
    agreement: dict[str, Rate] | None
    consensus: dict[str, Rate] | None
    warnings: list[Caution]
