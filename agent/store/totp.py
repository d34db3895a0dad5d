"""Encrypted TOTP secrets (RFC 6238), and the last time step that each has accepted."""

import hmac
import secrets

from sqlalchemy import Connection

from agent.identifiers import normalise_digits
from agent.store import accounts
from agent.store.schema import totp_secrets
from agent.store.store import Store

STEP_S = 30


def find_step(secret: str, code: str, now: float) -> int | None:
    """Return the latest time step, within one step of `now`, whose code is `code`."""
    import pyotp

    generator, current_step = pyotp.HOTP(secret), int(now // STEP_S)
    digits = normalise_digits(code).encode(errors="replace")
    steps = (current_step + 1, current_step, current_step - 1)
    return next((s for s in steps if hmac.compare_digest(generator.at(s).encode(), digits)), None)


def save_secret(store: Store, connection: Connection, name: str, secret: str, step: int) -> None:
    """Enable TOTP for the account `name`. The code of `step` counts as used."""
    totp_id = secrets.token_hex(8)
    store.insert_value(
        connection, totp_secrets, name, "totp", secret.encode(), totp_id, {"last_step": step}
    )
    accounts.update_account(connection, name, totp_id=totp_id)


def consume_code(store: Store, connection: Connection, totp_id: str, code: str) -> bool:
    """Return whether `code` is correct and newer than every code that was accepted before."""
    is_selected = totp_secrets.c.id == totp_id
    row = connection.execute(totp_secrets.select().where(is_selected)).first()
    secret = store.try_decrypt_row(totp_secrets, row) if row else None
    if not secret or (step := find_step(secret.decode(), code, store.clock())) is None:
        return False
    update = totp_secrets.update().where(is_selected, totp_secrets.c.last_step < step)
    return bool(connection.execute(update.values(last_step=step)).rowcount)
