"""How deep some JSON is and how long its outermost list, found without making an object of any of it."""

from typing import NamedTuple

import numpy as np

DEEPEST = 500
"""An event this deep is always read. The parsers give up somewhere past it, and looking first would slow each event."""
_MARKS_AT_ONCE = 1 << 20
_NO_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Outline(NamedTuple):
    depth: int
    entries: int  # one more than the commas at the first level


def outline(text: bytes) -> Outline:
    """Means nothing past the first place where the text is not JSON."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    # Two quotation marks in a row change nothing about what is within a string, and most strings leave just those.
    marks = np.frombuffer(text.translate(None, _NO_MARKS).replace(b'""', b""), np.uint8)
    deepest, entries, depth, is_quoted = 0, 1, 0, False
    for at in range(0, len(marks), _MARKS_AT_ONCE):
        some = marks[at : at + _MARKS_AT_ONCE]
        quoted = np.logical_xor.accumulate(some == ord('"')) ^ is_quoted
        depths = np.cumsum(_STEPS[some] * ~quoted, dtype=np.int32) + depth
        entries += int(np.count_nonzero((some == ord(",")) & ~quoted & (depths == 1)))
        deepest, depth, is_quoted = max(deepest, int(depths.max())), int(depths[-1]), bool(quoted[-1])
    return Outline(deepest, entries)
