"""Why a notification was not delivered, which decides whether and when it is tried again."""

_RECEIVER_IS_DOWN = (429, 502, 503)
_CAN_BE_REPAIRED = (401, 403, 404, 405, 407, 408, 421, 423, 424, 425)
"""Client errors that end without a change of the notification, such as when a token or a route is put right."""


class Undelivered(Exception):
    """A later attempt may succeed. The message gives the cause and never the URL, which may hold a secret."""


class Unreachable(Undelivered):
    """The receiver takes no notifications at the moment, so there is no use in trying another."""


class Refused(Undelivered):
    """The receiver will never take this notification."""


def failure_of(status: int, cause: str | None = None) -> Undelivered:
    """The error for an HTTP status that is not a success."""
    cause = cause or f"it answered {status}"
    if status in _RECEIVER_IS_DOWN:
        return Unreachable(cause)
    return Refused(cause) if 400 <= status < 500 and status not in _CAN_BE_REPAIRED else Undelivered(cause)
