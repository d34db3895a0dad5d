"""The threads with which every server and console drains the queues in the database."""

import threading
import time
from collections.abc import Callable
from functools import partial

from agent.errors import DatabaseError
from agent.logs import log
from agent.redaction import describe_error
from agent.service.audit_logging import log_queued_entries
from agent.store.store import Store

POLL_INTERVAL_S = 0.25


def start_relays(store: Store) -> None:
    """Start logging audit entries and, if `webhook_url` is set, delivering webhook events."""
    tasks: list[Callable[[], None]] = [partial(log_queued_entries, store)]
    if store.settings.webhook_url:
        from agent.service.webhook_delivery import WebhookSender  # It imports the HTTP client.

        tasks.append(WebhookSender(store).deliver_due_events)
    for task in tasks:
        threading.Thread(target=_run_poll_loop, args=[task], daemon=True).start()


def _run_poll_loop(task: Callable[[], None]) -> None:
    while True:
        time.sleep(POLL_INTERVAL_S)
        try:
            task()
        except DatabaseError:
            continue  # Calls, requests and /readyz report it, and the queue keeps its rows.
        except Exception as error:
            log.error("service_error", detail=describe_error(error))
            time.sleep(20 * POLL_INTERVAL_S)
