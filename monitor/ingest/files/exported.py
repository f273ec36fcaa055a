"""Defines the format of exported rows, as far as both the export and a replay of it need to know it."""

import re
from collections.abc import Collection

ROW_WEIGHT = "row_weight"
"""The weight of the row's label, or of its prediction if it has no label. It includes the sampling rate's inverse."""
PREDICTION_WEIGHT = "prediction_weight"
"""The weight of the prediction, where that differs from ROW_WEIGHT."""
UNLABELLABLE = "unlabellable"
_SIGNATURE = frozenset({"id", "ts", "model", "version", "outcome_ts", ROW_WEIGHT})

FORMULA_STARTS = "=+-@\uff1d\uff0b\uff0d\uff20"
"""A spreadsheet reads a cell that starts with one of these as a formula. The last four are their full-width forms."""
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(?:\.[0-9]+)?")


def value_weight_column(name: str) -> str:
    """Names the weight of a business value, which is given where it differs from ROW_WEIGHT."""
    return f"weights.{name}"


def is_export(columns: Collection[str]) -> bool:
    return _SIGNATURE.issubset(columns)


def escape(text: str) -> str:
    """Marks a CSV cell as text with an apostrophe, if a spreadsheet could run it or a reader would trim it.

    >>> [escape(text) for text in ("=1+1", "BR", "-5", "'x", "a ")]
    ["'=1+1", 'BR', '-5', "''x", "'a '"]
    """
    is_padded = text != text.strip()
    if not (is_padded or text.startswith((*FORMULA_STARTS, "'", "\0"))) or _NEGATIVE_NUMBER.fullmatch(text):
        return text
    return f"'{text}'" if text[-1].isspace() or text[-1] == "'" else f"'{text}"


def unescape(text: str) -> str:
    """Undoes `escape`."""
    return text[1:].removesuffix("'") if text.startswith("'") else text
