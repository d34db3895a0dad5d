"""Staff accounts, API keys, sessions, login rate limits and Argon2id password hashing."""

import hashlib
import hmac
import re
import secrets
import threading
from collections.abc import Sequence

from argon2 import PasswordHasher
from argon2.exceptions import InvalidHashError, VerificationError

from agent.errors import InputError, NotFound
from agent.formatting import format_iso
from agent.policy.roles import Account, Role
from agent.service import key_limits
from agent.service.password_strength import check_password_strength
from agent.store import accounts, attempts, audit, totp
from agent.store.database import Connection, acquire_locks
from agent.store.store import Store

MIN_LENGTH, MAX_LENGTH = 12, 200
_HASHER = PasswordHasher()
_HASH_SEMAPHORE = threading.Semaphore(2)  # Each hash uses 64 MB.


def hash_password(password: str, name: str = "") -> str:
    """Validate and hash a new password for the account `name`."""
    if not MIN_LENGTH <= len(password) <= MAX_LENGTH:
        raise InputError(f"a password is {MIN_LENGTH} to {MAX_LENGTH} characters", "bad_password")
    check_password_strength(password, name)
    return _compute_hash(password)


def verify_password(password: str, digest: str | None) -> bool:
    """If `digest` is None, hash anyway, so that timing does not allow user enumeration."""
    if digest is None:
        _compute_hash(password)
        return False
    with _HASH_SEMAPHORE:
        if digest.startswith("scrypt$"):
            return _verify_scrypt_hash(password, digest)
        try:
            return _HASHER.verify(digest, password.encode(errors="replace"))
        except VerificationError, InvalidHashError:
            return False


def needs_rehash(digest: str) -> bool:
    return digest.startswith("scrypt$") or _HASHER.check_needs_rehash(digest)


def _compute_hash(password: str) -> str:
    with _HASH_SEMAPHORE:
        return _HASHER.hash(password.encode(errors="replace"))


def _verify_scrypt_hash(password: str, digest: str) -> bool:
    """Format 1 stored `scrypt$salt$key`, with fixed cost parameters."""
    _, salt, key = digest.split("$")
    derived_key = hashlib.scrypt(
        password.encode(errors="replace"), salt=salt.encode(), n=2**15, r=8, p=1, maxmem=2**26
    )
    return hmac.compare_digest(derived_key.hex(), key)


def add_account(
    store: Store, actor: str, name: str, role: Role, password: str, can_listen: bool | None = None
) -> None:
    """Create a user who must change `password` at the first login."""
    _create_account(
        store,
        actor,
        Account(normalise_name(name), role, "password", True, can_listen),
        hash_password(password, name),
    )


def add_api_key(
    store: Store,
    actor: str,
    name: str,
    role: Role,
    can_listen: bool | None = None,
    days: int | None = None,
    networks: Sequence[str] = (),
) -> str:
    """Return the new key, valid for `days` and from `networks`. Only its hash is stored."""
    key = f"pehchan_{secrets.token_urlsafe(32)}"
    account = Account(
        normalise_name(name),
        role,
        "key",
        can_listen=can_listen,
        expires_at=key_limits.compute_expiry(store, days),
        networks=key_limits.parse_networks(networks),
    )
    _create_account(store, actor, account, hash_token(key))
    return key


def reset_password(store: Store, actor: str, name: str, password: str) -> None:
    """Set a password that must be changed at the next login, and end all sessions."""
    _set_password(store, actor, normalise_name(name), hash_password(password, name), None)


def change_password(
    store: Store, name: str, old_password: str, new_password: str, session: str
) -> None:
    """Change the user's own password, and end all sessions except `session`."""
    with store.read() as connection:
        digest = accounts.get_password_digest(connection, name)
    if not verify_password(old_password, digest):
        audit.record_access(store, name, "log_in_failed", detail="changing the password")
        raise InputError("the current password is wrong", "wrong_password")
    if new_password == old_password:
        raise InputError("the new password is the same as the old", "same_password")
    _set_password(store, name, name, hash_password(new_password, name), session)


def _set_password(
    store: Store, actor: str, name: str, digest: str, current_session: str | None
) -> None:
    with store.write() as connection:
        acquire_locks(connection, name)
        if not accounts.get_password_digest(connection, name):
            raise NotFound(f"there is no account {name!r}")
        accounts.update_account(
            connection, name, digest=digest, must_change=current_session is None
        )
        accounts.delete_sessions(connection, name, except_digest=hash_token(current_session or ""))
        attempts.reset_failures(connection, store.compute_digest("log_in", name))
        audit.record_action(store, connection, actor, "set_password", detail=name)


def set_role(store: Store, actor: str, name: str, role: Role) -> None:
    if (name := normalise_name(name)) == actor:
        raise InputError("you cannot change your own role", "own_account")
    with store.write() as connection:
        if not (account := accounts.find_account(connection, name)):
            raise NotFound(f"there is no account or key {name!r}")
        if account.kind == "sso":
            raise InputError(f"the role of {name} comes from its groups and oidc_roles", "sso_role")
        _check_role(role, is_user=account.kind == "password")
        accounts.update_account(connection, name, role=role)
        audit.record_action(store, connection, actor, "set_role", detail=f"{name} {role}")


def set_listening(store: Store, actor: str, name: str, can_listen: bool | None) -> None:
    """Allow or deny listening to audio. With None, the role decides."""
    if (name := normalise_name(name)) == actor:
        raise InputError("you cannot change your own permission to listen", "own_account")
    with store.write() as connection:
        if not (account := accounts.find_account(connection, name)):
            raise NotFound(f"there is no account or key {name!r}")
        _check_listening(account.role, can_listen)
        accounts.update_account(connection, name, can_listen=can_listen)
        detail = " ".join([name, *(accounts.encode_listening(can_listen) or ["by_role"])])
        audit.record_action(store, connection, actor, "set_listening", detail=detail)


def unlock_account(store: Store, actor: str, name: str) -> None:
    """Reset the account's failed login count."""
    with store.write() as connection:
        if not accounts.has_account(connection, name := normalise_name(name)):
            raise NotFound(f"there is no account {name!r}")
        attempts.reset_failures(connection, store.compute_digest("log_in", name))
        audit.record_action(store, connection, actor, "unlock_account", detail=name)


def remove_account(store: Store, actor: str, name: str) -> None:
    if (name := normalise_name(name)) == actor:
        raise InputError("you cannot remove your own account", "own_account")
    with store.write() as connection:
        if not accounts.delete_account(connection, name):
            raise NotFound(f"there is no account or key {name!r}")
        audit.record_action(store, connection, actor, "remove_account", detail=name)


def list_accounts(store: Store) -> list[Account]:
    with store.read() as connection:
        return accounts.list_accounts(connection)


def has_user_accounts(store: Store) -> bool:
    """Return whether anybody can log in, with a password or by single sign-on."""
    is_sso_enabled = bool(store.settings.oidc_issuer)
    return is_sso_enabled or any(account.kind == "password" for account in list_accounts(store))


def find_by_key(store: Store, key: str) -> Account | None:
    with store.read() as connection:
        return accounts.find_by_api_key(connection, hash_token(key))


def _check_role(role: Role, is_user: bool) -> None:
    if is_user and role.is_key_only:
        raise InputError(f"the role {role} is only for an API key")


def _check_listening(role: Role, can_listen: bool | None) -> None:
    if can_listen and not role.covers(Role.WATCH):
        raise InputError("listening needs the role watch or a higher one", "cannot_listen")


def _create_account(store: Store, actor: str, account: Account, digest: str) -> None:
    # The audit trail's other actors are "caller", "system", "visitor:", "sso:" and "shell:<user>".
    _check_role(account.role, account.kind == "password")
    _check_listening(account.role, account.can_listen)
    if not re.fullmatch(r"\w[\w.@-]{0,63}", account.name) or account.name in ("caller", "system"):
        raise InputError(
            f"{account.name[:70]!r} cannot be a name: use letters, digits and . @ - _", "bad_name"
        )
    with store.write() as connection:
        acquire_locks(connection, account.name)
        if accounts.has_account(connection, account.name):
            raise InputError(
                f"there is already an account or key named {account.name}", "name_taken"
            )
        accounts.add_account(connection, account, digest)
        # `store.approvals.list_grants` reads the name from the start of this detail.
        detail = " ".join(
            [account.name, account.role, *accounts.encode_listening(account.can_listen)]
            + ([f"until {format_iso(account.expires_at)}"] if account.expires_at else [])
            + [*account.networks]
        )
        audit.record_action(store, connection, actor, "add_account", detail=detail)


def normalise_name(name: str) -> str:
    return name.strip().lower()


def hash_token(token: str) -> str:
    """Tokens have high entropy, so a fast hash is sufficient."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


SESSION_TTL_S = 10 * 3600
FAILURE_WINDOW_S = 15 * 60
MAX_NAME_FAILURES = 5
# An office shares one address, so its failures must not lock out all users. The soft limit
# lowers the per-name limit, and only the hard limit blocks the address.
SOFT_ADDRESS_LIMIT, STRICT_NAME_LIMIT, HARD_ADDRESS_LIMIT = 30, 2, 1000


class TooManyAttempts(Exception):
    pass


def find_by_session(store: Store, token: str) -> Account | None:
    with store.read() as connection:
        return accounts.find_by_session(connection, hash_token(token), store.clock())


def log_in(store: Store, name: str, password: str, address: str, code: str = "") -> str | None:
    """Return a new session token, or None if `name`, `password` or the TOTP `code` is wrong."""
    name = normalise_name(name).replace("\0", "")
    try:
        with store.write() as connection:
            count_attempt(store, connection, name, address)
            digest = accounts.get_password_digest(connection, name)
    except TooManyAttempts:
        _audit_throttling(store, name, address)
        raise
    if not verify_password(password, digest) or digest is None:
        # An unknown name may be a password typed in the wrong field, so it is not logged.
        audit.record_access(store, name if digest else "visitor:", "log_in_failed", detail=address)
        return None
    updated_digest = _compute_hash(password) if needs_rehash(digest) else digest
    with store.write() as connection:
        acquire_locks(connection, name)
        current_digest = accounts.get_password_digest(connection, name)
        # A concurrent login may have upgraded the hash, or the password may have been changed.
        if current_digest != digest and not verify_password(password, current_digest):
            return None
        account = accounts.find_account(connection, name)
        totp_id = account and account.totp_id
        if totp_id and not totp.consume_code(store, connection, totp_id, code):
            audit.record_action(store, connection, name, "log_in_failed", detail=f"{address} TOTP")
            return None
        if current_digest == digest:
            accounts.rehash_password(connection, name, updated_digest)
        attempts.reset_failures(connection, store.compute_digest("log_in", name))
        return open_session(store, connection, name, address)


def open_session(store: Store, connection: Connection, name: str, address: str) -> str:
    """Return the token of a new session for `name`, who has been authenticated."""
    token = secrets.token_urlsafe(32)
    accounts.create_session(connection, name, hash_token(token), store.clock() + SESSION_TTL_S)
    audit.record_action(store, connection, name, "log_in", detail=address)
    return token


def _audit_throttling(store: Store, name: str, address: str) -> None:
    """Record one entry a minute per actor, so that unauthenticated clients cannot fill the disk."""
    with store.read() as connection:
        actor = name if accounts.get_password_digest(connection, name) else "visitor:"
    audit.record_access_once(store, actor, "log_in_throttled", [None], address)


def count_attempt(store: Store, connection: Connection, name: str, address: str) -> None:
    """Count before the password check, so that concurrent attempts are all counted."""
    subjects, now = (
        (store.compute_digest("log_in", name), store.compute_digest("client", address)),
        store.clock(),
    )
    acquire_locks(connection, *subjects)
    by_name, by_address = (
        attempts.count_failures_since(connection, s, now - FAILURE_WINDOW_S) for s in subjects
    )
    limit = MAX_NAME_FAILURES if by_address < SOFT_ADDRESS_LIMIT else STRICT_NAME_LIMIT
    if by_name >= limit or by_address >= HARD_ADDRESS_LIMIT:
        raise TooManyAttempts
    attempt_id = secrets.token_hex(8)
    for subject in subjects:
        attempts.record_source_failure(connection, subject, attempt_id, now)


def find_throttled(store: Store, names: list[str]) -> set[str]:
    """Return the accounts in `names` that may currently be rate-limited."""
    with store.read() as connection:
        since = store.clock() - FAILURE_WINDOW_S
        failures = {
            n: attempts.count_failures_since(connection, store.compute_digest("log_in", n), since)
            for n in names
        }
    return {name for name, count in failures.items() if count >= STRICT_NAME_LIMIT}


def log_out(store: Store, actor: str, token: str) -> None:
    with store.write() as connection:
        accounts.delete_session(connection, hash_token(token))
        audit.record_action(store, connection, actor, "log_out")
