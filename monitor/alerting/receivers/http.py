"""Posts to a receiver, and classifies each failure by whether and when to try again.

Every kind of receiver reports its failures as one of the three exceptions here. A receiver's URL is a secret. The
exceptions' messages therefore quote neither a URL nor the text of a library's error, which may contain a URL.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import requests
from urllib3.exceptions import ProtocolError

TIMEOUT_SECONDS = 10

_UNREACHABLE_STATUSES = (429, 502, 503)
_RETRYABLE_CLIENT_ERRORS = (401, 403, 404, 405, 407, 408, 421, 423, 424, 425)
"""Client errors after which the same notification may still succeed, such as once a token or a route is fixed."""


class Undelivered(Exception):
    """A notification was not delivered. Unless a subclass says otherwise, a later attempt may succeed."""


class Unreachable(Undelivered):
    """The receiver takes no notifications at the moment, so there is no use in trying the next notification."""


class Refused(Undelivered):
    """The receiver will never take this notification, so it is dropped."""


def error_for_status(status: int, cause: str | None = None) -> Undelivered:
    """Return the error for an HTTP status that is not a success.

    For example, 503 gives Unreachable, 400 gives Refused, and both 401 and 500 give a plain Undelivered.
    """
    cause = cause or f"it answered {status}"
    if status in _UNREACHABLE_STATUSES:
        return Unreachable(cause)
    if 400 <= status < 500 and status not in _RETRYABLE_CLIENT_ERRORS:
        return Refused(cause)
    return Undelivered(cause)


@contextmanager
def redact_errors() -> Iterator[None]:
    """Turn any error of a library into an Undelivered whose message names only the kind of error."""
    try:
        yield
    except Undelivered:
        raise
    except requests.Timeout as error:
        kind = Unreachable if isinstance(error, requests.ConnectTimeout) else Undelivered
        raise kind(f"it did not answer within {TIMEOUT_SECONDS}s") from None
    except requests.ConnectionError as error:
        # A receiver that hangs up after reading the request may have crashed on this one notification.
        kind = Undelivered if isinstance(error.__context__, ProtocolError) else Unreachable
        raise kind(f"the connection failed ({type(error).__name__})") from None
    except Exception as error:
        raise Undelivered(type(error).__name__) from None


def post_json(url: str, body: object) -> None:
    """Post a body, and raise Undelivered unless the status is a success. Call this inside `redact_errors`.

    The response's body stays unread, because it may never end. A redirect counts as a failure: following it would turn
    the POST into a GET, whose 200 would be mistaken for a delivery.
    """
    with requests.post(url, json=body, timeout=TIMEOUT_SECONDS, allow_redirects=False, stream=True) as response:
        require_success(response)


def require_success(response: requests.Response) -> None:
    if response.status_code >= 300:
        raise error_for_status(response.status_code)
