"""Decoding of DTMF telephone events (RFC 4733), tolerant of non-conforming senders.

The packets of one event should share a timestamp. Some senders increment it per packet, some never
change it, some send only end packets, and any packet may be lost or reordered. Packets are
therefore sorted by sequence number, and each is compared with its predecessor.
"""

import struct
from collections import deque
from typing import NamedTuple

from agent.ipc.messages import DTMF_DIGITS
from agent.rtp.packet import Packet, compute_serial_distance

REORDER_DELAY_S = 0.08  # The time allowed for a reordered packet to arrive.
MAX_REORDER_S = 1.0  # An older sequence number after this long is a restart, not a late packet.
MAX_EVENTS_PER_PACKET = 32
_EVENT_FORMAT = struct.Struct("!BBH")
_MAX_DTMF_CODE = 15
_TYPICAL_STEP, _MAX_STEP = 160, 400  # In timestamp units, between the packets of one event.


class _Event(NamedTuple):
    packet: Packet
    code: int
    is_end: bool
    duration: int
    received_at: float
    is_packed: bool = False  # It is new, and follows another event in its packet.


def _parse_events(packet: Packet, now: float) -> list[_Event]:
    """Return the contiguous events in `packet` (RFC 4733, section 2.5.1.5).

    A block with no duration and no end bit is padding or a keep-alive, and never the digit 0.
    """
    block_count, remainder = divmod(len(packet.payload), _EVENT_FORMAT.size)
    if remainder or block_count > MAX_EVENTS_PER_PACKET:
        return []
    events: list[_Event] = []
    for code, flags, duration in _EVENT_FORMAT.iter_unpack(packet.payload):
        if code > _MAX_DTMF_CODE:  # The payload is another format, such as compressed audio.
            return []
        if duration or flags > 0x7F:
            events.append(_Event(packet, code, flags > 0x7F, duration, now))
            packet = packet._replace(timestamp=(packet.timestamp + duration) % 2**32)
    return events


class TelephoneEventDecoder:
    def __init__(self) -> None:
        self.pending_events: list[_Event] = []
        self._last_event: _Event | None = None
        self._first_duration = 0
        self._packed_events: deque[tuple[int, int]] = deque(maxlen=2 * MAX_EVENTS_PER_PACKET)

    def add_packet(self, packet: Packet, now: float) -> None:
        """Queue the events in `packet`, if its payload is a list of DTMF events."""
        events = _parse_events(packet, now)
        for index, event in enumerate(events):
            # Each update and retransmission of a packed packet repeats its earlier events.
            event_id = event.packet.timestamp, event.code
            is_repeat = event_id in self._packed_events
            if len(events) > 1 and not is_repeat:
                self._packed_events.append(event_id)
                self.pending_events.append(event._replace(is_packed=index > 0))
            elif index == len(events) - 1:
                self.pending_events.append(event)

    def pop_digits(self, now: float) -> str:
        """Return the new digits among the events queued for at least REORDER_DELAY_S."""
        digits = ""
        while self.pending_events and now - self.pending_events[0].received_at >= REORDER_DELAY_S:
            base_sequence = self.pending_events[0].packet.sequence
            event = min(
                self.pending_events,
                key=lambda e: compute_serial_distance(e.packet.sequence, base_sequence, 16),
            )
            self.pending_events.remove(event)
            previous = (
                self._last_event
                if self._last_event and self._last_event.packet.ssrc == event.packet.ssrc
                else None
            )
            is_older = (
                previous
                and -100
                < compute_serial_distance(event.packet.sequence, previous.packet.sequence, 16)
                < 0
            )
            if previous and is_older and event.received_at - previous.received_at < MAX_REORDER_S:
                continue  # A late packet of an event that is already decoded.
            if not (previous and self._is_continuation(previous, event)):
                digits += DTMF_DIGITS[event.code : event.code + 1]
                self._first_duration = event.duration
            elif previous.is_end:
                event = event._replace(is_end=True)  # An update sent after the end packet.
            self._last_event = event
        return digits

    def _is_continuation(self, previous: _Event, event: _Event) -> bool:
        if event.code != previous.code or event.is_packed:
            return False
        step = compute_serial_distance(event.packet.timestamp, previous.packet.timestamp, 32)
        is_restart = previous.is_end and not event.is_end
        packet_count = compute_serial_distance(event.packet.sequence, previous.packet.sequence, 16)
        if step == 0:
            is_start = (
                event.packet.marker or event.duration <= self._first_duration or packet_count > 1
            )
            return not (is_restart and is_start)
        if is_restart or event.duration < previous.duration:
            return False
        if previous.is_end:
            return 0 < step <= _TYPICAL_STEP * max(1, packet_count)
        # Some senders set the end packet's timestamp to the key release time.
        return (
            0
            < step
            <= max(
                _MAX_STEP,
                _TYPICAL_STEP * packet_count,
                event.is_end * (event.duration + _TYPICAL_STEP),
            )
        )
