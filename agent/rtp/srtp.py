"""SRTP (RFC 3711) with keys from the SDP (RFC 4568)."""

import struct
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from pylibsrtp import Error, Policy, Session

from agent.ipc.messages import CryptoAttribute

OLD_KEY_PACKET_COUNT = 100  # A replaced key expires after this many packets under its successor.
_MAX_CACHED_KEYS = 32
_MAX_RESTORED_INDEX = 2**22  # 23 hours of packets. It bounds the work of restoring an index.
_INDEX_STEP = 30_000  # Under 2**15, so that libsrtp infers each rollover.
_RTCP_TYPES = range(192, 224)
_PROFILES_AND_TAG_LENGTHS = {
    "AES_CM_128_HMAC_SHA1_80": (Policy.SRTP_PROFILE_AES128_CM_SHA1_80, 10),
    "AES_CM_128_HMAC_SHA1_32": (Policy.SRTP_PROFILE_AES128_CM_SHA1_32, 4),
}


def create_session(suite: str, key: bytes, is_outbound: bool) -> Session:
    ssrc_type = Policy.SSRC_ANY_OUTBOUND if is_outbound else Policy.SSRC_ANY_INBOUND
    return Session(Policy(key, ssrc_type, srtp_profile=_PROFILES_AND_TAG_LENGTHS[suite][0]))


@dataclass
class _InboundKey:
    """One of the peer's master keys, with its replay window and its highest packet index."""

    suite: str
    mki: bytes
    key: bytes = field(repr=False)

    def __post_init__(self) -> None:
        self._session = create_session(self.suite, self.key, is_outbound=False)
        self.ssrc, self.index = b"", 0

    def estimate_index(self, data: bytes) -> int:
        """Return the packet's index: its sequence number, extended by the rollover counter."""
        sequence = data[2] << 8 | data[3]
        if data[8:12] != self.ssrc:
            return sequence
        return max(sequence, self.index + (sequence - self.index + 2**15) % 2**16 - 2**15)

    def unprotect_packet(self, data: bytes, restored_index: int = 0) -> bytes:
        """Return the RTP packet, or raise Error. `restored_index` overrides the estimated index."""
        if self.mki:  # pylibsrtp has no MKI support, and the tag does not cover the MKI.
            tag_length = _PROFILES_AND_TAG_LENGTHS[self.suite][1]
            if not data.endswith(self.mki, 0, -tag_length):
                raise Error("the packet has another MKI")
            data = data[: -tag_length - len(self.mki)] + data[-tag_length:]
        ssrc = data[8:12]
        session = self._create_session_at(ssrc, restored_index) if restored_index else self._session
        packet = session.unprotect(data)
        index = restored_index or self.estimate_index(data)
        if index > self.index or ssrc != self.ssrc:
            self._session, self.ssrc, self.index = session, ssrc, index
        return packet

    def _create_session_at(self, ssrc: bytes, index: int) -> Session:
        """pylibsrtp cannot set a rollover counter, so advance it with packets of our own."""
        sender = create_session(self.suite, self.key, is_outbound=True)
        receiver = create_session(self.suite, self.key, is_outbound=False)
        for step_index in range(index % _INDEX_STEP, index, _INDEX_STEP):
            header = struct.pack("!BxH4x4s", 0x80, step_index % 2**16, ssrc)
            receiver.unprotect(sender.protect(header))
        return receiver


class SrtpContext:
    """Both directions of one call, across any number of key changes."""

    def __init__(self) -> None:
        self.is_active = False
        self.authentication_failure_count = 0
        self._outbound_key: tuple[str, bytes] | None = None
        self._cached_keys = deque[_InboundKey](maxlen=_MAX_CACHED_KEYS)
        self._current_keys: list[_InboundKey] = []
        self._old_keys: list[_InboundKey] = []
        self._last_used_key: _InboundKey | None = None
        self._packets_until_expiry = 0

    def update_keys(self, local: CryptoAttribute | None, remote: CryptoAttribute | None) -> None:
        """Apply an offer and answer. A key that is already known keeps its state."""
        self.is_active = bool(local and remote)
        if not (local and remote):
            return
        # The worker changes our key only for a new crypto context, whose rollover counter is 0.
        if (outbound_key := (local.suite, local.parse_keys()[b""])) != self._outbound_key:
            self._outbound_key = outbound_key
            self._sender = create_session(*outbound_key, is_outbound=True)
        keys = [self._get_key(remote.suite, mki, key) for mki, key in remote.parse_keys().items()]
        if keys != self._current_keys:
            # The peer may still be using a key from before the previous exchange.
            old_keys = [
                *self._current_keys,
                *(k for k in self._old_keys if k is self._last_used_key),
            ]
            self._old_keys = [key for key in old_keys if key not in keys]
            self._current_keys, self._packets_until_expiry = keys, OLD_KEY_PACKET_COUNT

    def protect_rtp(self, data: bytes) -> bytes:
        return self._sender.protect(data)

    def protect_rtcp(self, data: bytes) -> bytes:
        return self._sender.protect_rtcp(data)

    def unprotect_rtp(self, data: bytes) -> bytes:
        """Return the RTP packet, or b"" if `data` is not SRTP, is forged or is a replay."""
        if len(data) <= 12 or data[0] >> 6 != 2 or data[1] in _RTCP_TYPES:
            return b""
        is_duplicate = False
        for key in self._current_keys + self._old_keys:
            try:
                return self._accept_packet(key, key.unprotect_packet(data))
            except (Error, ValueError) as error:
                is_duplicate |= "bad index" in str(error)
        # A new key may continue the rollover counter (RFC 3711, 3.3.1) or reset it (RFC 4568,
        # 7.1.4), and peers differ. A reset counter has failed above, so try a continued one.
        last_key = self._last_used_key
        index = last_key.estimate_index(data) if last_key else 0
        if last_key and max(last_key.index, 2**16 - 1) < index < _MAX_RESTORED_INDEX:
            for key in self._current_keys:
                with suppress(Error, ValueError):
                    if key is not last_key:
                        return self._accept_packet(key, key.unprotect_packet(data, index))
        self.authentication_failure_count += not is_duplicate
        return b""

    def _accept_packet(self, key: _InboundKey, packet: bytes) -> bytes:
        self._last_used_key = key
        if self._old_keys and key in self._current_keys:
            self._packets_until_expiry -= 1
            if not self._packets_until_expiry:
                self._old_keys = []
        return packet

    def _get_key(self, suite: str, mki: bytes, key: bytes) -> _InboundKey:
        """Return the cached key if there is one, so that its packets cannot be replayed."""
        inbound_key = _InboundKey(suite, mki, key)
        if inbound_key in self._cached_keys:
            return self._cached_keys[self._cached_keys.index(inbound_key)]
        self._cached_keys.append(inbound_key)
        return inbound_key
