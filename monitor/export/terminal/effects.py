"""Causal estimates, for people."""

from rich.console import Group, RenderableType

from monitor.causal.did import Difference
from monitor.causal.effect import Effect
from monitor.causal.matching import Matching
from monitor.export.format import UNDEFINED, literal, number, table

_ERRORS = {
    "units": "Errors are clustered by unit.",
    "periods": "Errors come from the gap between the groups in each period.",
    "rows": "Errors take each row alone.",
}


def _sentence(title: str, found: Effect) -> str:
    if found.p is None:
        return (
            f"{title}: {number(found.effect)}, from {found.n:,} rows, which are too few or too alike for an interval."
        )
    return (
        f"{title}: {number(found.effect)} (95% interval {number(found.low)} to {number(found.high)}; "
        f"standard error {number(found.se)}; p = {found.p:.2g}), from {found.n:,} rows."
    )


def _gap(gap: float | None) -> str:
    return UNDEFINED if gap is None else f"{gap:z.2f}"


def difference(outcome: str, found: Difference) -> RenderableType:
    rows = []
    for group in ("treated", "control"):
        before, after = found.means[f"{group}_before"], found.means[f"{group}_after"]
        rows.append([group, *map(number, (before, after, after - before))])
    return Group(
        literal(_sentence(f"Effect on {outcome}", found.estimate), "bold"),
        _ERRORS[found.errors],
        *([literal(_sentence("Placebo, before the change", found.placebo))] if found.placebo else []),
        "",
        table("mean", ["before", "after", "change"], rows),
    )


def matching(outcome: str, found: Matching) -> RenderableType:
    rows = ([name, _gap(each.before), _gap(each.after)] for name, each in found.balance.items())
    return Group(
        literal(_sentence(f"Effect on {outcome}, among the treated", found.estimate), "bold"),
        f"Without matching, the difference is {number(found.naive)}.",
        f"{found.treated:,} treated were matched with {found.controls_used:,} of {found.controls:,} controls; "
        f"{found.off_support:,} had none like them.",
        "",
        table("difference in standard deviations", ["before", "after"], rows),
    )
