"""Enabling and resetting the second factor of a local account."""

from agent.errors import InputError, NotFound, RateLimited
from agent.service.accounts import (
    TooManyAttempts,
    count_attempt,
    hash_token,
    normalise_name,
    verify_password,
)
from agent.store import accounts, attempts, audit, totp
from agent.store.database import acquire_locks
from agent.store.store import Store


def generate_secret() -> str:
    import pyotp

    return pyotp.random_base32()


def build_setup_uri(name: str, secret: str) -> str:
    """Return the otpauth URI that adds `secret` to an authenticator app."""
    import pyotp

    return pyotp.TOTP(secret).provisioning_uri(name, issuer_name="Pehchan")


def enable_totp(
    store: Store, name: str, password: str, secret: str, code: str, session: str, address: str
) -> None:
    """Require codes from `secret` at each login, and end all sessions except `session`."""
    if (step := totp.find_step(secret, code, store.clock())) is None:
        raise InputError("the code does not match the setup key", "wrong_totp_code")
    try:
        with store.write() as connection:
            count_attempt(store, connection, name, address)
            digest = accounts.get_password_digest(connection, name)
    except TooManyAttempts:
        raise RateLimited("too many wrong passwords: wait 15 minutes", "too_many_tries") from None
    if not verify_password(password, digest):
        audit.record_access(store, name, "log_in_failed", detail="enabling TOTP")
        raise InputError("the current password is wrong", "wrong_password")
    with store.write() as connection:
        acquire_locks(connection, name)
        account = accounts.find_by_session(connection, hash_token(session), store.clock())
        if not account or account.has_totp:
            raise InputError("TOTP is already enabled, or the session has ended", "totp_expired")
        totp.save_secret(store, connection, name, secret, step)
        accounts.delete_sessions(connection, name, except_digest=hash_token(session))
        attempts.reset_failures(connection, store.compute_digest("log_in", name))
        audit.record_action(store, connection, name, "enable_totp", detail=name)


def reset_totp(store: Store, actor: str, name: str) -> None:
    """Remove the account's second factor, and end its sessions."""
    if (name := normalise_name(name)) == actor:
        raise InputError("you cannot reset your own TOTP", "own_account")
    with store.write() as connection:
        acquire_locks(connection, name)
        if not accounts.get_password_digest(connection, name):
            raise NotFound(f"there is no local account {name!r}")
        accounts.delete_totp_secret(connection, name)
        accounts.update_account(connection, name, totp_id=None)
        accounts.delete_sessions(connection, name)
        audit.record_action(store, connection, actor, "reset_totp", detail=name)
