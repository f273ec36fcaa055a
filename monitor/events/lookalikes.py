"""Values of one field that differ only by case or width. They stay apart, since `a` and `A` may be two grades."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable

GROUPS_NAMED = 5
SPELLINGS_NAMED = 4


def lookalike_notes(field: str, values: Iterable[str]) -> list[str]:
    """Returns the sentences of a note that names such values, or nothing if the field has none."""
    by_folded: dict[str, list[str]] = defaultdict(list)
    for value in sorted(set(values)):
        by_folded[unicodedata.normalize("NFKC", value).casefold()].append(value)
    groups = [group for group in by_folded.values() if len(group) > 1]
    if not groups:
        return []
    named = [" and ".join(map(repr, group[:SPELLINGS_NAMED])) for group in groups[:GROUPS_NAMED]]
    if len(groups) > GROUPS_NAMED:
        named.append(f"{len(groups) - GROUPS_NAMED:,} more like them")
    return [
        f"The field {field} has values that differ only by case or character width, and are counted apart: "
        f"{'; '.join(named)}. If they mean the same, send one spelling."
    ]
