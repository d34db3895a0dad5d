"""The expiry time and the permitted networks of an API key."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address, ip_network

from agent.errors import InputError
from agent.policy.roles import Account
from agent.store import audit
from agent.store.store import DAY_S, Store

MAX_DAYS, MAX_NETWORKS = 3650, 50


def compute_expiry(store: Store, days: int | None) -> float | None:
    if days is None:
        return None
    if not 1 <= days <= MAX_DAYS:
        raise InputError(f"days must be 1 to {MAX_DAYS}, not {days}", "bad_key_days")
    return store.clock() + days * DAY_S


def parse_networks(values: Iterable[str]) -> tuple[str, ...]:
    """Return the networks in CIDR notation. A value may list several, separated by commas."""
    try:
        networks = {
            str(ip_network(text))
            for value in values
            for text in value.replace(",", " ").split() or [value]
        }
    except ValueError as error:
        raise InputError(
            f"give networks like 10.0.0.0/24: {str(error)[:120]}", "bad_network"
        ) from None
    if len(networks) > MAX_NETWORKS:
        raise InputError(f"a key can have at most {MAX_NETWORKS} networks", "bad_network")
    return tuple(sorted(networks))


def _is_address_allowed(key: Account, address: str) -> bool:
    with suppress(ValueError):  # A proxy may send a value that is not an IP address.
        host = ip_address(address)
        host = getattr(host, "ipv4_mapped", None) or host
        return any(host in ip_network(network) for network in key.networks)
    return False


def check_key_use(store: Store, key: Account, address: str) -> str | None:
    """Return and audit the reason why `key` may not be used from `address`, or return None."""
    if key.expires_at is not None and key.expires_at <= store.clock():
        action, reason = "key_expired", "this API key has expired"
    elif key.networks and not _is_address_allowed(key, address):
        action, reason = "key_wrong_network", "this API key may not be used from your address"
    else:
        return None
    audit.record_access_once(store, key.name, action, [None], address[:64])
    return reason
