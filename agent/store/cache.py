"""The Redis cache of speaker models. A lost entry is rebuilt from the database."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from agent.errors import InputError, IntegrityError
from agent.ipc.sockets import get_socket_address
from agent.logs import log
from agent.redaction import describe_error
from agent.store.circuit_breaker import CircuitBreaker
from agent.store.encryption import Keyring

if TYPE_CHECKING:
    from redis import Redis
    from redis.client import Pipeline

SOCKET_NAME = "redis.sock"  # In the data directory, for the Redis that `serve` starts.
TTL_S = 90 * 86400
TIMEOUT_S = 0.25
COOLDOWN_S = 3  # After a failure, the cache is bypassed for this period.
_PROBE_KEY_COUNT = 32
_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")


def _create_client(url: str) -> Redis:
    import redis
    from redis.backoff import NoBackoff
    from redis.connection import parse_url
    from redis.retry import Retry

    options: dict[str, Any] = {
        "socket_timeout": TIMEOUT_S,
        "socket_connect_timeout": TIMEOUT_S,
        "retry": Retry(NoBackoff(), 1, (redis.ConnectionError,)),
        "protocol": 2,
    }
    parts = urlsplit(url)
    if not parts.scheme.endswith("+sentinel"):
        return redis.Redis.from_url(url, **options)
    # redis+sentinel://user:password@host:port,host:port/master/db?options
    credentials, _, host_list = parts.netloc.rpartition("@")
    hosts = [urlsplit(f"//{host}") for host in host_list.split(",")]
    addresses = [(host.hostname or "", host.port or 26379) for host in hosts]
    master, _, db_index = parts.path.strip("/").partition("/")
    options |= parse_url(f"redis://{credentials}@/{int(db_index or 0)}?{parts.query}")  # type: ignore[no-untyped-call]
    options["ssl"] = parts.scheme.startswith("rediss")
    db, names = options.pop("db"), ("username", "password")
    master_login = {name: options.pop(name) for name in names if name in options}
    login = {n: options.pop(f"sentinel_{n}") for n in names if f"sentinel_{n}" in options}
    sentinel = redis.Sentinel(addresses, sentinel_kwargs=options | (login or master_login))  # type: ignore[no-untyped-call]
    if master_login and not login:
        # A sentinel without a password refuses AUTH. Discovery moves a client that works first.
        sentinel.sentinels += [redis.Redis(*address, **options) for address in addresses]
    client: Redis = sentinel.master_for(master, db=db, **options, **master_login)  # type: ignore[no-untyped-call]
    return client


class Cache:
    """One Redis hash per speaker, with a field for each version (revision and engine).

    A version is secret: it is an input to the encryption key, and the field name is its hash.
    After a voiceprint is erased, a stale copy in an unreachable Redis cannot be decrypted.
    """

    def __init__(self, url: str | None, data_dir: Path, keyring: Keyring) -> None:
        if url and urlsplit(url).scheme not in _SCHEMES:
            raise InputError(f"setting redis_url: it must start with one of {', '.join(_SCHEMES)}")
        self._url, self._socket_path, self._keyring = url, data_dir / SOCKET_NAME, keyring
        self._breaker, self._last_error = CircuitBreaker(COOLDOWN_S), ""

    @cached_property
    def _client(self) -> Redis:
        return _create_client(self._url or f"unix://{get_socket_address(self._socket_path)}")

    def get_values(self, entries: Sequence[tuple[str, str]]) -> list[bytes | None]:
        """Return the cached value, or None, for each (ref, version) in `entries`."""
        replies = self._run_pipeline(
            lambda pipe: [pipe.hget(_build_key(r), _build_field(v)) for r, v in entries]
        )
        values: list[bytes | None] = [None] * len(entries)
        for index, ciphertext in enumerate(replies):
            try:
                if isinstance(ciphertext, bytes):
                    values[index] = self._keyring.decrypt_value(
                        ciphertext, _build_context(*entries[index])
                    )
            except IntegrityError:
                log.warning("cache_value_refused", speaker_ref=entries[index][0])
        return values

    def set_value(self, ref: str, version: str, value: bytes) -> None:
        ciphertext = self._keyring.encrypt_value(value, _build_context(ref, version))
        key = _build_key(ref)
        self._run_pipeline(
            lambda p: (p.hset(key, _build_field(version), ciphertext), p.expire(key, TTL_S))
        )  # type: ignore[arg-type]

    def invalidate_refs(self, *refs: str) -> None:
        self._run_pipeline(lambda pipe: [pipe.delete(_build_key(ref)) for ref in refs])

    def is_available(self) -> bool:
        return self.check_health() is None

    def check_health(self) -> str | None:
        """Return an error message if Redis cannot store models, or else None.

        A read-only replica and a single Cluster node both answer PING, so this writes to keys
        in many Cluster hash slots instead.
        """
        self._breaker.reset_backoff()
        self._last_error = "it is not running"
        keys = [_build_key(f"probe-{n}") for n in range(_PROBE_KEY_COUNT)]
        replies = self._run_pipeline(lambda pipe: [pipe.set(key, b"", px=1) for key in keys])
        return None if replies else self._last_error

    def _run_pipeline(self, add_commands: Callable[[Pipeline], object]) -> list[Any]:
        """Return the replies, or an empty list if any command fails."""
        if self._breaker.is_open or not (self._url or self._socket_path.exists()):
            return []
        from redis import RedisError

        try:
            pipe = self._client.pipeline(transaction=False)
            add_commands(pipe)
            replies = pipe.execute(raise_on_error=False)
            for reply in replies:
                if isinstance(reply, RedisError):
                    raise reply  # redis-py would add the command's values to the message
        # redis-py raises TypeError for an unknown option in `redis_url`.
        except (RedisError, OSError, TypeError, ValueError) as error:
            self._breaker.record_failure()
            self._last_error = describe_error(error)
            log.warning("cache_unavailable", detail=self._last_error)
            return []
        return replies


def _build_key(ref: str) -> str:
    return f"pehchan:voice:{ref}"


def _build_field(version: str) -> str:
    return hashlib.sha256(version.encode()).hexdigest()[:16]


def _build_context(ref: str, version: str) -> str:
    return f"cache:{ref}:{version}"
