"""Times each API route and console page over HTTP. A test checks that every route is covered."""

import json
import re
from functools import partial

import httpx

from agent.policy.roles import Role
from agent.service import accounts
from benchmarks.speed.audio_routes import time_audio_routes
from benchmarks.speed.fixtures import (
    CALLBACK_SETTINGS,
    RUN_COUNT,
    Deployment,
    Placeholders,
    Timings,
    measure_median_ms,
)
from benchmarks.speed.logins import time_logins
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, find_free_port

INITIAL_PASSWORD = "one that must be changed"
PASSWORD = "a long enough password"
# Method, path and optional fields. `Deployment.create_placeholders` fills the braces.
API_REQUESTS = """GET /v1/calls
GET /v1/calls?order=asc&cursor={cursor}
GET /v1/calls?speaker=1000
GET /v1/calls?outcome=reject&reason=replay
GET /v1/calls?outcome=accept&reason=voice_match&flagged=true
GET /v1/calls?outcome=unsure&until=300d
GET /v1/calls/export.csv?since=1d
GET /v1/calls/export.json?since=1d
GET /v1/calls/{call}
POST /v1/verdicts/{reference}
POST /v1/verdicts?pbx_call={missed}&since=2020-01-01T00:00:00Z
PUT /v1/calls/{pilot}/caller/1000
POST /v1/callbacks "id": "{callback_speaker}"
GET /v1/callbacks/{callback}
GET /v1/tallies?days=90
GET /v1/speakers
GET /v1/speakers?prefix=35202000
POST /v1/speakers "id": "{spare}", "any_phone": true
GET /v1/speakers/1000
PUT /v1/speakers/1000/phones "any_phone": true
POST /v1/speakers/1000/unlock
POST /v1/speakers/{missed_id}/suspend "reason": "fraud"
POST /v1/speakers/{missed_id}/resume
POST /v1/speakers/{missed_id}/confirm/{missed}
POST /v1/speakers/900001/revert
GET /v1/approvals
GET /v1/approvals/{approved}
POST /v1/approvals/{approved}/approve
POST /v1/approvals/{denied}/deny
POST /v1/speakers/1000/roll-back
POST /v1/speakers/{spare}/opt-out
DELETE /v1/speakers/{spare}
GET /v1/calls/{call}/audio.wav
GET /v1/speakers/1000/audio.wav
PUT /v1/watchlist/{call}
GET /v1/watchlist
GET /v1/duplicates
POST /v1/duplicates/1000/{missed_id}/review
DELETE /v1/watchlist/{call}
GET /v1/audit
GET /v1/audit?order=asc&cursor={cursor}
GET /v1/audit/export.csv?speaker=1000
POST /v1/accounts "name": "{name}", "role": "watch"
PATCH /v1/accounts/{name} "role": "manage"
GET /v1/accounts
DELETE /v1/accounts/{name}
GET /openapi.json"""
PAGE_REQUESTS = """GET /login
GET /language/en
GET /
GET /calls
GET /calls?speaker=1000&outcome=reject
GET /calls?reason=locked&until=200d
GET /calls/export.csv?since=1d
GET /calls?flagged=true
GET /calls?phone=03001000001
GET /calls?outcome=accept&reason=voice_match
GET /?speaker=1000
GET /calls/{call}
POST /calls/{call}/unblock
POST /calls/{pilot}/caller "speaker_id": "1000"
GET /speakers
GET /speakers?prefix=35202000
GET /speakers?phone=03001000001
POST /speakers "speaker_id": "9{spare}", "any_phone": true
POST /speakers/{spare_ref}/code
POST /speakers/opt-out "speaker_id": "9{spare}"
GET /speakers/{ref}
POST /speakers/{ref}/phones "any_phone": true
POST /speakers/{ref}/unlock
POST /speakers/{missed_ref}/suspend "reason": "fraud"
POST /speakers/{missed_ref}/resume
POST /speakers/{missed_ref}/confirm/{missed}
POST /speakers/{changed_ref}/revert
GET /approvals
POST /approvals/{approved}/approve
POST /approvals/{denied}/deny
POST /speakers/{ref}/roll-back
POST /speakers/{spare_ref}/opt-out
POST /speakers/{spare_ref}/delete
GET /calls/{call}/audio.wav
GET /speakers/{ref}/audio.wav
POST /watchlist/{call}/add
GET /watchlist
GET /duplicates
POST /duplicates/{ref}/{missed_ref}/review
POST /watchlist/{call}/remove
POST /callbacks "ref": "{callback_ref}"
GET /callbacks/{callback}
GET /try
GET /try/prompts/en/a.wav
GET /charts?days=7
GET /charts?days=90
POST /staff "name": "{name}", "role": "watch", "kind": "key"
GET /staff
POST /staff/role "name": "{name}", "role": "manage"
POST /staff/listening "name": "{name}", "listening": "deny"
POST /staff/password "name": "other", "password": "a long enough password"
POST /staff/totp/reset "name": "other"
POST /staff/unlock "name": "other"
POST /staff/remove "name": "{name}"
GET /audit
GET /audit?speaker=1000&action=invite
GET /audit?actor=benchmark&action=delete
GET /audit?action=view&until=100d
GET /audit/export.csv?speaker=1000
GET /password
GET /totp
POST /logout"""


class _ConsoleClient:
    """An HTTP client with a login session and an API key."""

    def __init__(self, uri: str, api_key: str) -> None:
        headers = {"Authorization": f"Bearer {api_key}", "Idempotency-Key": "benchmark"}
        self._client = httpx.Client(base_url=uri, headers=headers, trust_env=False, timeout=60)
        self._token = ""

    def log_in(self, password: str) -> None:
        self._client.post("/login", data={"name": "person", "password": password})

    def read_token(self, path: str = "/") -> None:
        (self._token,) = {*re.findall(r'name="token" value="(\w+)"', self._client.get(path).text)}

    def time_audio_routes(self) -> Timings:
        self._client.headers["X-CSRF-Token"] = self._token
        return time_audio_routes(self._client)

    def send(self, line: str) -> None:
        method, path, *text = line.split(maxsplit=2)
        fields = json.loads(f"{{{''.join(text)}}}")
        if path.startswith("/v1"):
            response = self._client.request(method, path, json=fields or None)
        else:
            form = None if method == "GET" else fields | {"token": self._token}
            response = self._client.request(method, path, data=form)
        is_logged_out = (
            response.headers.get("location", "").startswith(("/login", "/password"))
            and path != "/logout"
        )
        if response.is_error or is_logged_out:
            raise SystemExit(f"{line}: status {response.status_code}")


def _send_request(
    clients: list[_ConsoleClient], line: str, placeholders: Placeholders, run_index: int
) -> None:
    clients[run_index].send(line.format(**placeholders[run_index]))


def time_routes(deployment: Deployment) -> Timings:
    store = deployment.server.store
    for name in ("person", "other"):
        accounts.add_account(store, "benchmark", name, Role.ADMIN, INITIAL_PASSWORD)
    api_key = accounts.add_api_key(
        store, "benchmark", "key", Role.ADMIN, days=1, networks=["127.0.0.0/8"]
    )
    address = f"127.0.0.1:{find_free_port()}"
    with ServerProcess(
        deployment.directory,
        (*PEHCHAN_COMMAND, "console"),
        console_listen=address,
        **CALLBACK_SETTINGS,
    ):
        clients = [_ConsoleClient(f"http://{address}", api_key) for _ in range(RUN_COUNT)]
        clients[0].log_in(INITIAL_PASSWORD)
        clients[0].read_token("/password")
        body = json.dumps(
            {"old_password": INITIAL_PASSWORD, "password": PASSWORD, "again": PASSWORD}
        )
        times = {
            "POST /password": measure_median_ms(
                lambda _: clients[0].send(f"POST /password {body[1:-1]}"), 1
            )
        }
        times["POST /login"] = measure_median_ms(
            lambda run_index: clients[run_index].log_in(PASSWORD)
        )
        for client in clients:
            client.read_token()
        times |= clients[0].time_audio_routes()
        for lines in (API_REQUESTS, PAGE_REQUESTS):
            placeholders = deployment.create_placeholders()
            for line in lines.splitlines():
                times[" ".join(line.split()[:2])] = measure_median_ms(
                    partial(_send_request, clients, line, placeholders)
                )
    return times | time_logins(deployment)
