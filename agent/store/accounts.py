"""Staff accounts, API keys and console sessions. Only digests of their secrets are stored."""

import sqlalchemy as sa
from sqlalchemy import Connection

from agent.policy.roles import Account, Role
from agent.store.journal import ChangeKind, record_change
from agent.store.schema import accounts, sessions, totp_secrets

DISABLED_DIGEST = "!"  # No password matches it.
HAS_TOTP = "totp"  # The journal has this value, and the ID of the secret, if TOTP is enabled.


def _select_accounts(connection: Connection, *conditions: sa.ColumnElement[bool]) -> list[Account]:
    rows = connection.execute(accounts.select().where(*conditions).order_by(accounts.c.name))
    return [
        Account(
            row.name,
            Role(row.role),
            row.kind,
            bool(row.must_change),
            row.can_listen,
            row.totp_id,
            row.expires_at,
            tuple(row.networks or ()),
        )
        for row in rows
    ]


def _build_user_filter(name: str) -> sa.ColumnElement[bool]:
    return (accounts.c.name == name) & (accounts.c.kind == "password")


def list_accounts(connection: Connection) -> list[Account]:
    return _select_accounts(connection)


def has_account(connection: Connection, name: str) -> bool:
    return bool(_select_accounts(connection, accounts.c.name == name))


def find_by_api_key(connection: Connection, digest: str) -> Account | None:
    return next(
        iter(_select_accounts(connection, accounts.c.kind == "key", accounts.c.digest == digest)),
        None,
    )


def find_by_identity(connection: Connection, digest: str) -> Account | None:
    """Return the single sign-on account whose issuer and subject have the keyed hash `digest`."""
    conditions = accounts.c.kind == "sso", accounts.c.digest == digest
    return next(iter(_select_accounts(connection, *conditions)), None)


def find_by_session(connection: Connection, digest: str, now: float) -> Account | None:
    is_active = (sessions.c.digest == digest) & (sessions.c.expires_at > now)
    return next(
        iter(_select_accounts(connection, is_active, sessions.c.name == accounts.c.name)), None
    )


def encode_listening(can_listen: bool | None) -> tuple[str, ...]:
    """Return the journal's values for `can_listen`. None has none, as in formats before 5."""
    return () if can_listen is None else ("listen" if can_listen else "no_listen",)


def find_account(connection: Connection, name: str) -> Account | None:
    return next(iter(_select_accounts(connection, accounts.c.name == name)), None)


def add_account(connection: Connection, account: Account, digest: str) -> None:
    connection.execute(accounts.insert(), vars(account) | {"digest": digest})
    record_change(
        connection,
        ChangeKind.ACCOUNT,
        account.name,
        account.kind,
        account.role,
        digest,
        *encode_listening(account.can_listen),
    )


def delete_totp_secret(connection: Connection, name: str) -> None:
    connection.execute(totp_secrets.delete().where(totp_secrets.c.ref == name))


def delete_account(connection: Connection, name: str) -> bool:
    delete_totp_secret(connection, name)
    record_change(connection, ChangeKind.ACCOUNT, name)
    return bool(connection.execute(accounts.delete().where(accounts.c.name == name)).rowcount)


def get_password_digest(connection: Connection, name: str) -> str | None:
    return connection.scalar(sa.select(accounts.c.digest).where(_build_user_filter(name)))


def update_account(connection: Connection, name: str, **values: object) -> bool:
    update = accounts.update().where(accounts.c.name == name).values(values)
    row = connection.execute(update.returning(accounts)).first()
    if row:
        record_change(
            connection,
            ChangeKind.ACCOUNT,
            name,
            row.kind,
            row.role,
            row.digest,
            *encode_listening(row.can_listen),
            *((HAS_TOTP, row.totp_id) if row.totp_id else ()),
        )
    return row is not None


def rehash_password(connection: Connection, name: str, digest: str) -> None:
    """Store a new digest of the same password, which revokes nothing and is not journalled."""
    connection.execute(accounts.update().where(_build_user_filter(name)).values(digest=digest))


def create_session(connection: Connection, name: str, digest: str, expires_at: float) -> None:
    connection.execute(
        sessions.insert(), {"digest": digest, "name": name, "expires_at": expires_at}
    )


def delete_session(connection: Connection, digest: str) -> None:
    connection.execute(sessions.delete().where(sessions.c.digest == digest))


def delete_sessions(connection: Connection, name: str, except_digest: str = "") -> None:
    connection.execute(
        sessions.delete().where(sessions.c.name == name, sessions.c.digest != except_digest)
    )
