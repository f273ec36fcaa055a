"""Fetches one token for Kafka: from an OAuth identity provider, or by signing with AWS credentials.

No error quotes a server's own words, since they may repeat the secret or hold a token.
"""

import re
from base64 import urlsafe_b64decode
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any
from urllib.parse import quote_plus, urlsplit

import requests
from urllib3.exceptions import HTTPError

from monitor.config.logins import MskIamSettings, OAuthSettings
from monitor.core.times import DAY, MINUTE, SECOND, monotonic_us, now
from monitor.ingest.json import read_json
from monitor.ingest.kafka.client import ClientError

TIMEOUT_SECONDS = 10
MAX_REPLY_BYTES = 256 << 10
ASSUMED_LIFETIME = 5 * MINUTE
"""The lifetime of a token that comes with no `expires_in` and has no `exp`."""
_ADVICE = {
    "invalid_client": "check `client_id` and `client_secret`",
    "unauthorized_client": "check the secret, and that the client may use the client credentials grant",
    "unsupported_grant_type": "check that the client may use the client credentials grant",
    "invalid_grant": "check that the client may use the client credentials grant",
    "invalid_scope": "check `scope`",
    "invalid_resource": "check `scope` and `audience`",
    "invalid_target": "check `scope` and `audience`",
    "invalid_request": "check `scope` and `audience`",
    "access_denied": "check `client_id`, `client_secret` and `audience`",
}
"""The error codes that a message may quote, each with the keys that are its usual cause."""


class LoginError(ClientError):
    """There is no token to log in with. The text says why, and holds no secret."""


@dataclass(frozen=True)
class Token:
    text: str = field(repr=False)
    issued_at: int
    """When the token was asked for, on the monotonic clock."""
    lifetime: int

    @property
    def age(self) -> int:
        return monotonic_us() - self.issued_at

    @property
    def remaining(self) -> int:
        return self.lifetime - self.age


def token_server(settings: OAuthSettings) -> str:
    """Name the identity provider, as the subject of a message."""
    return f"the token server {urlsplit(settings.token_url).netloc}"


def fetch_oauth_token(settings: OAuthSettings) -> Token:
    """Ask for a token with the client credentials grant (RFC 6749, section 4.4). Raises LoginError.

    The secret goes in the Authorization header. Some providers take it only in the form, so a refusal is followed by
    one request of that kind.
    """
    asked_at, secret, server = monotonic_us(), settings.client_secret.get_secret_value(), token_server(settings)
    form = {
        "grant_type": "client_credentials",
        "scope": " ".join(settings.scope) or None,
        "audience": settings.audience,
    }
    status, reply = _post(settings, form, (quote_plus(settings.client_id), quote_plus(secret)))
    if status in (400, 401) and reply.get("error") != "invalid_scope":
        status, reply = _post(settings, form | {"client_id": settings.client_id, "client_secret": secret}, None)
    if 300 <= status < 400:
        raise LoginError(f"{server} answered {status}, and no redirect is followed: check `kafka.oauth.token_url`")
    if status != requests.codes.ok:
        code = str(reply.get("error"))
        advice = f" ({code}): {_ADVICE[code]} under `kafka.oauth`" if code in _ADVICE else ""
        raise LoginError(f"{server} answered {status}{advice}")
    text = reply.get("access_token")
    if not isinstance(text, str) or not re.fullmatch("[!-~]+", text):
        raise LoginError(f"{server} answered with no usable access_token: check `kafka.oauth.token_url`")
    return Token(text, asked_at, _lifetime(text, reply.get("expires_in")))


def sign_msk_token(settings: MskIamSettings) -> Token:
    """Sign a token with the credentials that AWS's own libraries find. Raises LoginError."""
    from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
    from botocore.exceptions import BotoCoreError
    from botocore.exceptions import ClientError as AwsRefusal

    try:
        text, expires_at_ms = generate_auth_token(settings.region)
    except (AttributeError, ValueError):  # The signer reads the keys of credentials that are None, or finds them empty.
        raise LoginError(
            "`kafka.msk_iam` found no AWS credentials: give the machine or pod a role, or set AWS_PROFILE, or "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        ) from None
    except (AwsRefusal, BotoCoreError, OSError) as error:
        cause = error.response.get("Error", {}).get("Code") if isinstance(error, AwsRefusal) else type(error).__name__
        raise LoginError(f"`kafka.msk_iam` cannot get AWS credentials ({cause})") from None
    return Token(text, monotonic_us(), expires_at_ms * 1000 - now())


class _NoRedirects(requests.Session):
    """With `allow_redirects=False` alone, `requests` still reads a redirect's whole body, however long it is."""

    def get_redirect_target(self, resp: requests.Response) -> None:
        return None


def _post(settings: OAuthSettings, form: dict[str, Any], login: tuple[str, str] | None) -> tuple[int, dict[str, Any]]:
    """Send one request within limits on time and size. Return the status, and the JSON object if there is one."""
    server, deadline, content = token_server(settings), monotonic() + TIMEOUT_SECONDS, bytearray()
    try:
        with _NoRedirects() as session:
            # A proxy from the environment would carry a request for loopback over the network, in the clear.
            session.trust_env = urlsplit(settings.token_url).scheme == "https"
            with session.post(
                settings.token_url,
                data=form,
                auth=login or (lambda request: request),  # With None, `requests` would take a login from .netrc.
                headers={"Accept": "application/json"},
                timeout=TIMEOUT_SECONDS,
                verify=str(settings.ca_file) if settings.ca_file else True,
                stream=True,
            ) as response:
                while block := response.raw.read1(1 << 16, decode_content=True):
                    content += block
                    if len(content) > MAX_REPLY_BYTES:
                        raise LoginError(f"{server} answered over {MAX_REPLY_BYTES >> 10} KiB")
                    if monotonic() > deadline:
                        raise TimeoutError
    except requests.exceptions.SSLError:
        raise LoginError(f"TLS with {server} failed: a private CA goes in `kafka.oauth.ca_file`") from None
    except (OSError, ValueError, HTTPError) as error:
        raise LoginError(f"{server} gave no answer ({type(error).__name__})") from None
    return response.status_code, _json_object(bytes(content))


def _json_object(content: bytes) -> dict[str, Any]:
    value = read_json(content)
    return value if isinstance(value, dict) else {}


def _lifetime(token: str, expires_in: Any) -> int:
    """Return a token's lifetime by `expires_in`, which may be text, or else by its JWT claim `exp`. At most a day."""
    with suppress(TypeError, ValueError, OverflowError):
        return min(int(float(expires_in) * SECOND), DAY)
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        claims = _json_object(urlsafe_b64decode(token.split(".")[1] + "=="))
        return min(int(float(claims["exp"]) * SECOND) - now(), DAY)
    return ASSUMED_LIFETIME
