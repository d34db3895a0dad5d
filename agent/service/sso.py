"""Accounts and sessions for the identities of an OpenID Connect provider."""

import json
import re
from collections.abc import Mapping
from typing import Any

from agent.policy.roles import Account, Role
from agent.service.accounts import count_attempt, open_session
from agent.settings import Settings
from agent.store import accounts, audit
from agent.store.database import Connection, acquire_locks
from agent.store.store import Store

ACTOR = "sso:"  # It is also the prefix of each name. A local name cannot contain a colon.


def select_role(settings: Settings, claims: Mapping[str, Any]) -> Role | None:
    """Return the broadest role that `oidc_roles` gives to a group in `claims`."""
    value = claims.get(settings.oidc_groups_claim)
    groups = value if isinstance(value, list) else [value]
    roles = [Role(role) for group, role in settings.oidc_roles.items() if group in groups]
    return max(roles, key=lambda role: sum(map(role.covers, Role)), default=None)


def count_callback(store: Store, state: str, address: str) -> None:
    """Raise TooManyAttempts if `state` or `address` is over the limits of a local login."""
    with store.write() as connection:
        count_attempt(store, connection, f"{ACTOR}{state}", address)


def record_failure(store: Store, address: str, reason: str) -> None:
    audit.record_access(store, "visitor:", "log_in_failed", detail=f"{address} sso: {reason}")


def log_in(store: Store, claims: Mapping[str, Any], address: str) -> str | None:
    """Return a session token for validated `claims`, or None if no group has a role."""
    identity = store.compute_digest("oidc", json.dumps([claims["iss"], claims["sub"]]))
    role = select_role(store.settings, claims)
    with store.write() as connection:
        acquire_locks(connection, ACTOR)
        account = accounts.find_by_identity(connection, identity)
        name = account.name if account else _select_name(connection, identity, claims)
        if role is None:
            accounts.delete_sessions(connection, name)
            detail = f"{address} sso: no group is in oidc_roles"
            audit.record_action(store, connection, name, "log_in_failed", detail=detail)
            return None
        if account is None:
            accounts.add_account(connection, Account(name, role, "sso"), identity)
            detail = f"{name} {role} {identity}"  # `_select_name` reads this format.
            audit.record_action(store, connection, ACTOR, "add_account", detail=detail)
        elif account.role is not role:
            accounts.update_account(connection, name, role=role)
            audit.record_action(store, connection, ACTOR, "set_role", detail=f"{name} {role}")
        return open_session(store, connection, name, address)


def _select_name(connection: Connection, identity: str, claims: Mapping[str, Any]) -> str:
    """Return the name that `identity` had before, or one that no other identity has ever had.

    The audit trail and the second-approver rule identify a person by name.
    """
    entries = (detail.split() for detail in audit.list_details(connection, ACTOR, "add_account"))
    identities_by_name = {name: entry_identity for name, _, entry_identity in entries}
    for name, entry_identity in identities_by_name.items():
        if entry_identity == identity:
            return name
    username = str(claims.get("preferred_username") or claims.get("email") or claims["sub"])
    name = ACTOR + re.sub(r"[^a-z0-9.@_-]", "_", username.lower())[:64]
    is_taken = name in identities_by_name or accounts.has_account(connection, name)
    return f"{name}~{identity[:8]}" if is_taken else name
