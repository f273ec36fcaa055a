"""Keeps the token with which this process logs in to Kafka, and renews it.

The Kafka libraries ask for a token when they connect, and again before a session ends. All of their connections, and
the schema registry, share one `Login`.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from importlib.util import find_spec

from monitor.config.kafka import KafkaSettings
from monitor.config.logins import MskIamSettings, OAuthSettings
from monitor.core.errors import UserError
from monitor.core.times import MIN_TIME, MINUTE, SECOND, monotonic_us
from monitor.ingest.kafka.tokens import LoginError, Token, fetch_oauth_token, sign_msk_token, token_server

log = logging.getLogger(__name__)

MAX_REUSE = 5 * MINUTE
"""A token is reused for half of its lifetime, and at most this long.

This limit ends an outage that a revoked token causes, or one that was signed with AWS credentials since expired.
"""
MAX_WAIT = 10 * SECOND
"""How long a caller waits for a token if there is no valid one."""
MAX_WAIT_FOR_RENEWAL = SECOND
"""How long a caller waits if the old token is still valid. kafka-python sends no heartbeats meanwhile."""
MIN_RETRY_DELAY, MAX_RETRY_DELAY = SECOND, 15 * SECOND
"""The delay after a failed request doubles from the first to the second."""


class Login:
    """Gives any thread a valid token. Each request runs on a thread of its own, so that no caller waits for long."""

    def __init__(self, fetch: Callable[[], Token], source: str, extensions: Mapping[str, str]) -> None:
        """`source` names what `fetch` asks, as the subject of a message."""
        self.extensions = dict(extensions)
        self.problem: str | None = None
        """Why the latest request for a token failed, or None if it did not."""
        self._fetch, self._source = fetch, source
        self._lock = threading.Lock()
        self._token: Token | None = None
        self._answered = threading.Event()
        self._next_request_at = MIN_TIME
        self._retry_delay = MIN_RETRY_DELAY

    def token(self) -> Token:
        """Return a token that has not expired. If a renewal fails, that is the old token. Raises LoginError."""
        with self._lock:
            token = self._valid_token()
            if token and token.age < min(token.lifetime // 2, MAX_REUSE):
                return token
            if monotonic_us() >= self._next_request_at:
                self._next_request_at, self._answered = monotonic_us() + MAX_WAIT, threading.Event()
                threading.Thread(target=self._renew, args=(self._answered,), name="login", daemon=True).start()
            answered = self._answered
        is_answered = answered.wait((MAX_WAIT_FOR_RENEWAL if token else MAX_WAIT) / SECOND)
        if token := self._valid_token():
            return token
        if is_answered and self.problem:
            raise LoginError(self.problem)
        raise LoginError(f"{self._source} gave no answer within {MAX_WAIT / SECOND:g} s")

    def _valid_token(self) -> Token | None:
        token = self._token
        return token if token and token.remaining > 0 else None

    def _renew(self, answered: threading.Event) -> None:
        try:
            token = self._fetch()
            if token.remaining <= 0:
                raise LoginError(f"{self._source} gave a token that has expired")
        except LoginError as error:
            self._note_failure(str(error))
        except Exception as error:  # Its text may hold anything.
            self._note_failure(f"asking {self._source} failed ({type(error).__name__})")
        else:
            with self._lock:
                self._token, self.problem = token, None
                self._next_request_at, self._retry_delay = MIN_TIME, MIN_RETRY_DELAY
        answered.set()

    def _note_failure(self, problem: str) -> None:
        with self._lock:
            # Without a valid token the caller gets the error, and reports it.
            if problem != self.problem and (token := self._valid_token()):
                log.warning("Cannot renew Kafka's token, which has %d s left: %s", token.remaining // SECOND, problem)
            self.problem, self._next_request_at = problem, monotonic_us() + self._retry_delay
            self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_DELAY)


def login_for(settings: KafkaSettings) -> Login | None:
    """Return the login that the settings have, without fetching a token. Raises UserError if a library is missing."""
    if settings.msk_iam and not find_spec("aws_msk_iam_sasl_signer"):
        raise UserError("`kafka.msk_iam` needs the extra `msk`: pip install '.[msk]' in the project.")
    if settings.options.get("security_protocol", "").startswith("SASL"):
        mechanism = settings.options.get("sasl_mechanism", "")
        if (package := {"GSSAPI": "gssapi", "AWS_MSK_IAM": "botocore"}.get(mechanism)) and not find_spec(package):
            raise UserError(f"`sasl_mechanism: {mechanism}` needs another package: pip install {package}")
    section = settings.oauth or settings.msk_iam
    return _shared_login(section) if section else None


@lru_cache(maxsize=4)
def _shared_login(settings: OAuthSettings | MskIamSettings) -> Login:
    """Equal settings share a login, so that the token and the delay between retries outlast a connection."""
    if isinstance(settings, OAuthSettings):
        return Login(partial(fetch_oauth_token, settings), token_server(settings), settings.extensions)
    return Login(partial(sign_msk_token, settings), "the source of AWS credentials", {})
