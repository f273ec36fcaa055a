"""Taking secrets out of messages.

The settings keep their own secrets out of every message. This is for what they cannot know to be one, a value from the
environment, and for what a library's error may quote.
"""

import re
from collections.abc import Mapping

SHORTEST_SECRET = 8
"""A shorter text is too likely to be part of a message by chance."""
STARS = "***"
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]*@")


class Secrets:
    """Texts, each with what is shown in its place."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}

    def add(self, stand_ins: Mapping[str, str], shortest: int = SHORTEST_SECRET) -> None:
        forms = {form: shown for text, shown in stand_ins.items() for form in _forms(text) if len(form) >= shortest}
        # Replaced whole, since other threads may be reading it.
        self._stand_ins = self._stand_ins | forms

    def hide(self, message: str) -> str:
        stand_ins = self._stand_ins
        if found := sorted((text for text in stand_ins if text in message), key=len, reverse=True):
            message = re.sub("|".join(map(_pattern, found)), lambda match: stand_ins[match[0]], message)
        return _URL_LOGIN.sub(f"{STARS}@", message)


def _forms(text: str) -> set[str]:
    """Base64 loses its last signs where a setting is split at `=`. In a list that is quoted, it is escaped twice."""
    forms = {text.strip(), text.strip().rstrip("=")}
    for _ in range(2):
        forms |= {escaped for form in forms for escaped in (repr(form)[1:-1], repr(f'{form}"')[1:-2])}
    return forms


def _pattern(text: str) -> str:
    return re.escape(text) if len(text) >= SHORTEST_SECRET else rf"(?<![\w.]){re.escape(text)}(?!\.?\w)"


SEEN = Secrets()
"""Of every configuration that this process has read, so also of a former one and of one that was refused."""
