"""Removes secrets from text before it is logged or shown.

The settings' own messages never quote a setting that is known to be secret. This module hides two other kinds of
secret: any value from an environment variable, and a secret that a library quotes in an error.
"""

import re
from collections.abc import Mapping

MIN_SECRET_LENGTH = 8
"""A shorter text is not hidden by default, because it is too likely to be part of a message by chance."""
STARS = "***"
_URL_LOGIN = re.compile(r"(?<=://)[^\s/]*@")


class Secrets:
    """A set of secret texts, each with the replacement that is shown in its place."""

    def __init__(self) -> None:
        self._replacements: dict[str, str] = {}

    def add(self, replacements: Mapping[str, str], min_length: int = MIN_SECRET_LENGTH) -> None:
        forms = {form: shown for text, shown in replacements.items() for form in _quoted_forms(text)}
        # The dict is replaced and never changed, because other threads may be reading it.
        self._replacements = self._replacements | {form: forms[form] for form in forms if len(form) >= min_length}

    def hide(self, message: str) -> str:
        """Return the message with each secret replaced, and with the user and password of any URL starred out."""
        replacements = self._replacements
        if present := sorted((text for text in replacements if text in message), key=len, reverse=True):
            message = re.sub("|".join(map(_pattern, present)), lambda match: replacements[match[0]], message)
        return _URL_LOGIN.sub(f"{STARS}@", message)


def _quoted_forms(text: str) -> set[str]:
    """Return the forms in which a message may quote a secret.

    Base64 loses its padding where a setting is split at `=`. A text is escaped once by `repr`, and twice if it is in a
    list that is itself quoted.
    """
    forms = {text.strip(), text.strip().rstrip("=")}
    for _ in range(2):
        # Appending a double quote makes `repr` escape single quotes too. The slices drop what was added.
        forms |= {escaped for form in forms for escaped in (repr(form)[1:-1], repr(f'{form}"')[1:-2])}
    return forms


def _pattern(text: str) -> str:
    """Return a regular expression for a secret. A short secret matches only as a whole word or number."""
    return re.escape(text) if len(text) >= MIN_SECRET_LENGTH else rf"(?<![\w.]){re.escape(text)}(?!\.?\w)"


KNOWN_SECRETS = Secrets()
"""The secrets of every configuration that this process has read, including replaced and refused ones.

This is process-wide because logging is: any thread may log an error that quotes a secret, even after a reload.
"""
