"""Delivery of queued webhook events, signed as the Standard Webhooks specification says."""

import asyncio
import random
import ssl
from datetime import UTC, datetime

import httpx2
from standardwebhooks import Webhook

from agent.logs import log
from agent.store import webhook_events
from agent.store.store import Store
from agent.store.webhook_events import LEASE_S, MAX_RETRY_DELAY_S, FailedDelivery, LeasedEvent

BATCH_SIZE = 8  # concurrent requests
TIMEOUT_S = LEASE_S / 2  # for a whole request, so that its lease outlasts it
_MAX_RESPONSE_BYTES = 64_000


def compute_retry_delay(attempt_count: int) -> float:
    """Return an exponential backoff in seconds, with jitter, of at most MAX_RETRY_DELAY_S."""
    return min(2.0 ** min(attempt_count, 16), MAX_RETRY_DELAY_S) * random.uniform(0.5, 1)


class WebhookSender:
    """No transaction is open during a request, so a slow receiver blocks only this sender."""

    def __init__(self, store: Store) -> None:
        url, secret = store.settings.webhook_url, store.settings.webhook_secret
        assert url and secret
        self._store, self._url = store, url.get_secret_value()
        self._signer = Webhook(secret.get_secret_value())
        self._ssl_context = ssl.create_default_context()

    def deliver_due_events(self) -> None:
        """Send batches until no event is due, or a whole batch has failed."""
        if events := webhook_events.lease_due_events(self._store, BATCH_SIZE):
            asyncio.run(self._send_batches(events))

    async def _send_batches(self, events: list[LeasedEvent]) -> None:
        # Without `trust_env=False`, a proxy variable would send events to another host.
        async with httpx2.AsyncClient(
            verify=self._ssl_context, trust_env=False, follow_redirects=False, timeout=None
        ) as client:
            while events and await self._send_batch(client, events):
                events = webhook_events.lease_due_events(self._store, BATCH_SIZE)

    async def _send_batch(self, client: httpx2.AsyncClient, events: list[LeasedEvent]) -> bool:
        """Return whether any of `events` was delivered."""
        errors = await asyncio.gather(*(self._send_event(client, event) for event in events))
        delivered_ids, failures = [], []
        for event, error in zip(events, errors, strict=True):
            if error is None:
                delivered_ids.append(event.id)
                continue
            attempt = event.attempt_count
            failures.append(FailedDelivery(event.id, error, compute_retry_delay(attempt)))
            log.warning(
                "webhook_failed", id=event.id, type=event.type, attempt=attempt, detail=error
            )
        webhook_events.save_results(self._store, delivered_ids, failures)
        return bool(delivered_ids)

    async def _send_event(self, client: httpx2.AsyncClient, event: LeasedEvent) -> str | None:
        """Return None once delivered, or an error that omits the URL, which may hold a token."""
        if event.body is None:
            return "the stored event is damaged"
        now = datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event.id, now, event.body),
        }
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                client.stream("POST", self._url, content=event.body, headers=headers) as response,
            ):
                async for _ in response.aiter_raw():  # Only a drained connection is reused.
                    if response.num_bytes_downloaded > _MAX_RESPONSE_BYTES:
                        break
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            return type(error).__name__
        return None if response.is_success else f"HTTP {response.status_code}"
