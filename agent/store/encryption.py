"""Authenticated encryption, and the serialisation of utterances, which is a stored format.

The key file has one key per line, newest last. It is modified in place, which preserves its owner,
permissions and links. Keys are appended, and retired by overwriting, so a crash cannot corrupt the
active key. Utterances are packed as one JSON line of lengths per word, followed by the data.
"""

import base64
import fcntl
import hashlib
import hmac
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from agent.errors import InputError, IntegrityError
from agent.store.filesystem import create_private_file

_KEY_ID_BYTES, _NONCE_BYTES = 4, 12


class Keyring:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._file_version: tuple[int, ...] | None = None
        self._keys: dict[bytes, bytes] = {}

    def encrypt_value(self, data: bytes, context: str) -> bytes:
        key_id, key = [*self._load_keys().items()][-1]
        nonce = os.urandom(_NONCE_BYTES)
        return key_id + nonce + _derive_cipher(key, context).encrypt(nonce, data, None)

    def decrypt_value(self, ciphertext: bytes, context: str) -> bytes:
        key_id, nonce, body = (
            ciphertext[:_KEY_ID_BYTES],
            ciphertext[_KEY_ID_BYTES:][:_NONCE_BYTES],
            ciphertext[_KEY_ID_BYTES + _NONCE_BYTES :],
        )
        keys = self._load_keys()
        try:
            return _derive_cipher(keys[key_id], context).decrypt(nonce, body, None)
        except KeyError, ValueError, InvalidTag:
            raise IntegrityError(
                f"a value in {context.partition(':')[0]} fails its check"
            ) from None

    @property
    def active_key_id(self) -> bytes:
        """The ID of the key that encrypts new values. Each ciphertext starts with its key ID."""
        return [*self._load_keys()][-1]

    def add_key(self) -> None:
        create_private_file(self.path)
        with self._open_locked("r+b", fcntl.LOCK_EX) as file:
            text = file.read()
            line = base64.b64encode(AESGCM.generate_key(256)) + b"\n"
            line = line if text.endswith(b"\n") or not text else b"\n" + line
            if file.write(line) < len(line):
                file.truncate(len(text))
                raise InputError(f"cannot add a key to {self.path}: the disk is full")
            os.fsync(file.fileno())  # The key must be durable before any data that uses it.

    def retire_keys_before(self, key_id: bytes) -> None:
        with self._open_locked("r+b", fcntl.LOCK_EX) as file:
            text = file.read()
            if key := self._parse_keys(text).get(key_id):
                file.seek(0)
                file.write(b"\n" * text.index(base64.b64encode(key)))
                os.fsync(file.fileno())

    @contextmanager
    def _open_locked(self, mode: Literal["rb", "r+b"], operation: int) -> Iterator[BinaryIO]:
        with self.path.open(mode, buffering=0) as file:
            fcntl.flock(file, operation)
            yield file

    def _load_keys(self) -> dict[bytes, bytes]:
        """Return the keys by ID, reloading a changed file so that a server follows a rotation."""
        status = self.path.stat()
        if (version := (status.st_ino, status.st_mtime_ns, status.st_size)) != self._file_version:
            with self._open_locked("rb", fcntl.LOCK_SH) as file:
                self._keys, self._file_version = self._parse_keys(file.read()), version
        return self._keys

    def _parse_keys(self, text: bytes) -> dict[bytes, bytes]:
        try:
            keys = [base64.b64decode(line, validate=True) for line in text.split()]
        except ValueError:
            keys = []
        if {len(key) for key in keys} != {32}:
            raise InputError(f"{self.path} is not a Pehchan key file")
        return {hashlib.sha256(key).digest()[:_KEY_ID_BYTES]: key for key in keys}


def _derive_cipher(key: bytes, context: str) -> AESGCM:
    """Derive a key from `context`, so that a value cannot be moved or decrypted without it."""
    return AESGCM(hmac.digest(key, context.encode(), "sha256"))


type BytesByWord = Mapping[str, Sequence[bytes]]


def pack_utterances(utterances: BytesByWord) -> bytes:
    lengths = {word: [len(item) for item in items] for word, items in utterances.items()}
    data = [item for items in utterances.values() for item in items]
    return b"".join([json.dumps(lengths).encode(), b"\n", *data])


def unpack_utterances(packed: bytes) -> dict[str, list[bytes]]:
    offset = packed.index(b"\n") + 1
    utterances: dict[str, list[bytes]] = {}
    for word, lengths in json.loads(packed[:offset]).items():
        utterances[word] = []
        for length in lengths:
            utterances[word].append(packed[offset : offset + length])
            offset += length
    return utterances
