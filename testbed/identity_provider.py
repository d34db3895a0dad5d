"""An OpenID Connect provider on loopback, for tests and benchmarks of single sign-on."""

import base64
import hashlib
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import flask
import httpx
import oidc_provider_mock
from authlib.integrations.flask_oauth2.requests import FlaskOAuth2Request

# oidc-provider-mock 0.4.8 reads these attributes, which Authlib 1.10 has only on `payload`.
for _name in ("redirect_uri", "scope", "data"):
    if not hasattr(FlaskOAuth2Request, _name):
        setattr(FlaskOAuth2Request, _name, property(attrgetter(f"payload.{_name}")))


class IdentityProvider:
    def __init__(self, app: flask.Flask, issuer: str) -> None:
        self.app, self.issuer = app, issuer
        self.settings: dict[str, Any] = {
            "oidc_issuer": issuer,
            "oidc_client_id": "pehchan",
            "oidc_client_secret": "client-secret-value",
            "oidc_roles": "agents=desk,fraud=manage,it=admin",
        }
        self.client = httpx.Client(base_url=issuer, trust_env=False)
        self._challenges_by_code: dict[str, str] = {}
        app.before_request(self._verify_pkce)

    def authorize_user(self, url: str, subject: str, claims: Mapping[str, Any]) -> str:
        """Log in at the authorization URL `url`, and return the client's callback URL."""
        self.client.put(f"/users/{subject}", json=claims).raise_for_status()
        callback_url = self.client.post(url, data={"sub": subject}).headers["location"]
        parameters = httpx.URL(url).params
        if parameters.get("code_challenge_method") == "S256":
            code = httpx.URL(callback_url).params["code"]
            self._challenges_by_code[code] = parameters["code_challenge"]
        return callback_url

    def _verify_pkce(self) -> tuple[dict[str, str], int] | None:
        """Require PKCE at the token endpoint, since oidc-provider-mock ignores it."""
        if flask.request.path != "/oauth2/token":
            return None
        form = flask.request.form
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        if challenge == self._challenges_by_code.get(form["code"]):
            return None
        return {"error": "invalid_grant"}, 400


@contextmanager
def run_identity_provider() -> Iterator[IdentityProvider]:
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    with oidc_provider_mock.run_server_in_thread(require_nonce=True) as server:
        assert isinstance(server.app, flask.Flask)
        provider = IdentityProvider(server.app, f"http://localhost:{server.server_port}")
        with provider.client:
            yield provider
