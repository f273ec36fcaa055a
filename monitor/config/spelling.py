"""Gives each value one canonical spelling, so that it means the same in settings, files and live events.

A value that JSON writes as 2 and pandas as 2.0 must be one segment. Values that differ by case stay apart, because `a`
and `A` may be two grades, and the report only notes that they look alike. This module also spells the values of crossed
segments, such as `BR/iOS`. It is in `config` because validation needs it as well as the decoder.
"""

import math
import re
import struct
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

MAX_GROUPS_LISTED = 5
MAX_SPELLINGS_LISTED = 4

MISSING = "__missing__"
"""The segment value or category of an event that has none."""
OTHER = "__other__"
"""Pools the values that get no segment or category of their own."""
MISSING_WORDS = frozenset({"", "NaN", "nan", "null", "NULL", "<NA>", "NaT", "\\N", "#N/A"})
"""How exports write an empty cell. `NA` and `None` are not among them: they may be a country or a plan."""
CROSS = "/"
"""Separates the fields in the name of a crossed segment, and the parts of its values."""

_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0+)?")
_FRACTION = re.compile(r"-?(?:0|[1-9][0-9]*)\.[0-9]*[1-9]|-?[1-9](?:\.[0-9]+)?[eE][-+][0-9]{1,2}")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6}0*)?(?:Z|[-+]\d\d:\d\d)?")
_PADDING = "".join(char for char in map(chr, range(0x3001)) if char.isspace() or char == "\0")
_DOUBLE_DIGITS = 17
"""A number with more significant digits cannot have come from a float, so it is left as it is."""
_CROSSED_PART = re.compile(r"/((?:\\.|[^/])*)", re.DOTALL)


def canonical_text(text: str) -> str:
    """Return the spelling that `text` shares with all other spellings of its value. Applying it twice changes nothing.

    >>> [canonical_text(text) for text in ("2.0", "True", " BR ", "NULL", "2026-03-04 00:00:00")]
    ['2', 'true', 'BR', '__missing__', '2026-03-04']

    Texts that may be different values stay apart: `007` and `7`, `1.10` and `1.1`, `GERMANY` and `Germany`.

    The decoder gives segment values and categories in this spelling. Versions and arms keep the spelling that they
    came in, so that the version `1.0` is not shown as `1`: compare their canonical texts, and do not rewrite them.
    """
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(_PADDING)
    if text in MISSING_WORDS:
        return MISSING
    if text.lower() in ("true", "false"):
        return text.lower()
    if text[0] not in "-0123456789":
        return text
    if whole := _WHOLE.fullmatch(text):
        return "0" if whole[1] == "-0" else whole[1]
    if _FRACTION.fullmatch(text) and len(re.sub(r"[eE].*|\D", "", text).lstrip("0")) <= _DOUBLE_DIGITS:
        return _canonical_float(float(text))
    if _TIME.fullmatch(text):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            in_utc = moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
            return in_utc.isoformat().removesuffix("T00:00:00")
    return text


def _canonical_float(number: float) -> str:
    """Spell a float, undoing any widening from 32 bits.

    A 32-bit 0.1 that was widened to 0.10000000149011612 becomes 0.1 again, even after Excel has rounded it to 15
    digits.
    """
    if number.is_integer():
        return str(int(number))
    short = float(f"{number:.6g}")
    (widened,) = struct.unpack("f", struct.pack("f", short))
    return _canonical_float(short) if short != number and math.isclose(widened, number, rel_tol=1e-14) else repr(number)


def crossed_value(parts: Sequence[str]) -> str:
    r"""Join canonical texts into a value of a crossed segment. A `/` or `\` within a part is escaped with `\`.

    >>> crossed_value(["BR", "iOS"]), crossed_value(["BR", MISSING]), crossed_value([MISSING, MISSING])
    ('BR/iOS', 'BR/__missing__', '__missing__')
    """
    if OTHER in parts:
        return OTHER
    if all(part == MISSING for part in parts):
        return MISSING
    return CROSS.join(part.replace("\\", "\\\\").replace(CROSS, f"\\{CROSS}") for part in parts)


def crossed_parts(value: str) -> list[str]:
    """Split a value of a crossed segment into its parts. This is the inverse of `crossed_value`."""
    return [re.sub(r"\\([\\/])", r"\1", part) for part in _CROSSED_PART.findall(CROSS + value)]


def canonical_segment_value(field: str, text: str) -> str:
    """Return the canonical spelling of a segment value that a user names, part by part if the segment is crossed."""
    parts = crossed_parts(text)
    if CROSS not in field or len(parts) != field.count(CROSS) + 1:
        return canonical_text(text)
    return crossed_value([canonical_text(part) for part in parts])


def lookalike_notes(field: str, values: Iterable[str]) -> list[str]:
    """Return a note for the report that lists a field's values that differ only by case or width, if it has any."""
    by_folded: dict[str, list[str]] = defaultdict(list)
    for value in sorted(set(values)):
        by_folded[unicodedata.normalize("NFKC", value).casefold()].append(value)
    lookalikes = [spellings for spellings in by_folded.values() if len(spellings) > 1]
    if not lookalikes:
        return []
    listed = [" and ".join(map(repr, spellings[:MAX_SPELLINGS_LISTED])) for spellings in lookalikes[:MAX_GROUPS_LISTED]]
    if len(lookalikes) > MAX_GROUPS_LISTED:
        listed.append(f"{len(lookalikes) - MAX_GROUPS_LISTED:,} more like them")
    return [
        f"The field {field} has values that differ only by case or character width, and are counted apart: "
        f"{'; '.join(listed)}. If they mean the same, send one spelling."
    ]
