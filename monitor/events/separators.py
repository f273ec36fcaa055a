"""Numbers that are written with a decimal comma or with thousands separators."""

import re

_SPACES = " \xa0\u202f\u2009'\u2019"
_GROUPS = r"[1-9]\d{0,2}(?:%s\d{3})+"
_INDIAN_GROUPS = r"[1-9]\d?(?:,\d\d)+,\d{3}"
_WITH_POINT = re.compile(rf"[-+]?(?:\d+|{_GROUPS % ','}|{_INDIAN_GROUPS}|{_GROUPS % f'[{_SPACES}]'})(?:\.\d+)?")
_WITH_COMMA = re.compile(rf"[-+]?(?:\d+|{_GROUPS % '[.]'}|{_GROUPS % f'[{_SPACES}]'})(?:,\d+(?:[eE][-+]?\d+)?)?")
_PLAIN_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--.")
_LONGEST = 80


def readings(text: str) -> dict[str, str]:
    """Returns `text` as a plain number, for each decimal mark that it could have been written with.

    >>> readings("1,234.5"), readings("0,5"), readings("1,234"), readings("1,2,3")
    ({'.': '1234.5'}, {',': '0.5'}, {'.': '1234', ',': '1.234'}, {})
    """
    if len(text) > _LONGEST:
        return {}
    text, found = text.strip().translate(_PLAIN_SIGNS), {}
    if _WITH_POINT.fullmatch(text):
        found["."] = re.sub(f"[,{_SPACES}]", "", text)
    if _WITH_COMMA.fullmatch(text):
        found[","] = re.sub(f"[.{_SPACES}]", "", text).replace(",", ".")
    return found
