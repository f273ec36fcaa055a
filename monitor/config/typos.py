"""Finds the name that a mistyped word was meant to be. A wrong hint is worse than none, so the rule is strict."""

import re
from collections.abc import Iterable

MIN_LENGTH = 4
"""Shorter names, such as `id` and `ts`, are one edit away from too many other words."""
MIN_LENGTH_FOR_TWO_EDITS = 9
MAX_LENGTH = 200


def intended_name(word: str, names: Iterable[str]) -> str | None:
    """Returns the name of which `word` is a likely typo, or None if there is no such name or several are as likely.

    A typo differs in case or separators, or by one edit. A long name may have two edits. Digits must be the same, since
    `p10` is no typo of `p90`.

    >>> [intended_name(word, ["wait", "check_every"]) for word in ("wiat", "checkEvery", "weight")]
    ['wait', 'check_every', None]
    """
    typed, by_edits = _simplified(word), dict[int, list[str]]()
    for name in dict.fromkeys(names):
        known = _simplified(name)
        length = max(len(typed), len(known))
        allowed = 0 if length < MIN_LENGTH or length > MAX_LENGTH else 1 if length < MIN_LENGTH_FOR_TWO_EDITS else 2
        if re.findall(r"\d", typed) == re.findall(r"\d", known):
            edits = next((edits for edits in range(allowed + 1) if _is_within(typed, known, edits)), None)
            if edits is not None:
                by_edits.setdefault(edits, []).append(name)
    nearest = by_edits[min(by_edits)] if by_edits else []
    return nearest[0] if len(nearest) == 1 else None


def _simplified(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).casefold()


def _is_within(a: str, b: str, edits: int) -> bool:
    """Says whether `edits` insertions, deletions, replacements or swaps of two neighbours can turn `a` into `b`."""
    if a == b or not edits:
        return a == b
    same = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    a, b = a[same:], b[same:]
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[:2][::-1]:
        rests.append((a[2:], b[2:]))
    return any(_is_within(*rest, edits - 1) for rest in rests)
