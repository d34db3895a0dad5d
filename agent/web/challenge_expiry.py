"""The console's background thread that expires challenges, even where no SIP server runs."""

import threading
import time
from functools import partial

from fastapi import FastAPI

from agent.logs import log
from agent.redaction import describe_error
from agent.service import challenges
from agent.web.auth import load_repository

EXPIRY_INTERVAL_S = 10


def start_expiry_thread(app: FastAPI) -> None:
    threading.Thread(target=_run_expiry_loop, args=[app], daemon=True).start()


def _run_expiry_loop(app: FastAPI) -> None:
    while True:
        time.sleep(EXPIRY_INTERVAL_S)
        try:
            challenges.expire_challenges(app.state.store, partial(load_repository, app))
        except Exception as error:
            log.error("housekeeping_failed", detail=describe_error(error))
