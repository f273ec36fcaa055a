"""The one error that users are meant to read."""


class UserError(Exception):
    """A wrong call, configuration or file. The message says what happened, where, and what to do."""
