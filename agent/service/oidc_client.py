"""The OpenID Connect authorization code flow with PKCE. Authlib is slow to import."""

import hmac
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.base_client import (
    BaseApp,
    FrameworkIntegration,
    OAuth2Mixin,
    OpenIDMixin,
)
from authlib.integrations.base_client.errors import InvalidIDTokenError
from authlib.integrations.httpx_client import OAuth2Client

from agent.settings import Settings

TIMEOUT_S = 5
# An unresponsive provider must not occupy the threads that also serve the API.
_REQUEST_SLOTS = threading.BoundedSemaphore(10)


class OidcError(Exception):
    """The login failed. The message contains no token, code or secret."""


class _Client(OAuth2Mixin[Any], OpenIDMixin, BaseApp[Any]):
    client_cls = OAuth2Client


@contextmanager
def _open_client(settings: Settings) -> Iterator[_Client]:
    """Yield a client with no cached metadata or keys, and convert its errors to OidcError."""
    assert settings.oidc_issuer
    if not _REQUEST_SLOTS.acquire(blocking=False):
        raise OidcError("too many requests to the provider are in progress")
    secret = settings.oidc_client_secret
    try:
        yield _Client(
            FrameworkIntegration("oidc"),
            client_id=settings.oidc_client_id,
            client_secret=secret and secret.get_secret_value(),
            server_metadata_url=(
                f"{settings.oidc_issuer.rstrip('/')}/.well-known/openid-configuration"
            ),
            client_kwargs={
                "scope": " ".join(dict.fromkeys(["openid", *settings.oidc_scopes])),
                "code_challenge_method": "S256",
                "timeout": TIMEOUT_S,
                "trust_env": False,
                "verify": ssl.create_default_context(),
            },
        )
    except AuthlibBaseError as error:
        # Only Authlib's own description of an ID token is known to contain no secret.
        description = f": {error.description}" if isinstance(error, InvalidIDTokenError) else ""
        raise OidcError(f"{error.error}{description}"[:200]) from None
    except (httpx2.HTTPError, ValueError, RuntimeError, TypeError, AttributeError) as error:
        raise OidcError(f"no valid response from the provider: {type(error).__name__}") from None
    finally:
        _REQUEST_SLOTS.release()


def create_authorization(settings: Settings, redirect_uri: str) -> tuple[str, dict[str, str]]:
    """Return the provider's login URL, and the secret values that `fetch_claims` needs."""
    with _open_client(settings) as client:
        values = client.create_authorization_url(redirect_uri)
    return values.pop("url"), values | {"redirect_uri": redirect_uri}


def fetch_claims(
    settings: Settings, authorization: Mapping[str, str], response: Mapping[str, str]
) -> dict[str, Any]:
    """Redeem the code in the provider's `response`, and return the validated ID token's claims."""
    if not hmac.compare_digest(response.get("state", "").encode(), authorization["state"].encode()):
        raise OidcError("the state does not match this browser's login")
    if "code" not in response:
        raise OidcError(f"the provider answered {response.get('error', '')[:40]!r}")
    with _open_client(settings) as client:
        token = client.fetch_access_token(
            authorization["redirect_uri"],
            grant_type="authorization_code",
            code=response["code"],
            code_verifier=authorization["code_verifier"],
        )
        claims = client.parse_id_token(
            token, authorization["nonce"], {"iss": {"values": [str(settings.oidc_issuer)]}}
        )
    if not claims or not claims.get("sub"):
        raise OidcError("the provider returned no ID token with a subject")
    return dict(claims)
