"""Defines the errors that users are meant to read."""


class UserError(Exception):
    """A wrong call, configuration or file. The message says what happened, where, and what to do.

    A command prints the message and exits with 2. A route answers with status 400.
    """


class Unreachable(UserError):
    """A server is down or busy, so the same call may succeed later."""
