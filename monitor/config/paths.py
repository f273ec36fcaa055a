"""Field paths, such as `txn.id`, `outputs[0].data[0]` and `slate[*].sku`."""

import re

_STEP = r"[^.\[\]]+(?:\[(?:\d{1,9}|\*)\])*"
EACH = "[*]"
"""The step to every entry of a list. No key of a path is spelt so."""


def steps(path: str) -> tuple[str | int, ...]:
    """The keys and positions along a path. Text that is no such path is one key: a column may have any name."""
    if not re.fullmatch(rf"{_STEP}(?:\.{_STEP})*", path):
        return (path,)
    return tuple(int(index) if index else key for index, key in re.findall(r"\[(\d+)\]|(\[\*\]|[^.\[\]]+)", path))
