"""The state that a challenge carries from one request to the next, and its serialisation."""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np

from agent.audio.utterance import SignalQuality, Utterance
from agent.policy.claims import ClaimState
from agent.service.verification import VerificationSnapshot
from agent.store.encryption import pack_utterances, unpack_utterances


@dataclass(frozen=True)
class ChallengeState:
    actor: str
    speaker_id: str
    phone_number: str | None
    call_id: str | None = None  # Set, with `snapshot`, once a round has been scored.
    snapshot: VerificationSnapshot | None = None
    unusable_count: int = 0  # Answers with unusable audio since the first round.

    def to_bytes(self) -> bytes:
        utterances = self.snapshot.utterances if self.snapshot else ()
        header = vars(self) | {
            "snapshot": self.snapshot and self.snapshot.state.name,
            "qualities": [(word, vars(utterance.quality)) for word, utterance in utterances],
        }
        samples = [utterance.samples.astype("<f4").tobytes() for _, utterance in utterances]
        return pack_utterances({"header": [json.dumps(header).encode()], "samples": samples})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        parts = unpack_utterances(data)
        header = json.loads(parts["header"][0])
        utterances = [
            (word, Utterance(np.frombuffer(clip, "<f4"), SignalQuality(**quality)))
            for (word, quality), clip in zip(header.pop("qualities"), parts["samples"], strict=True)
        ]
        if state_name := header["snapshot"]:
            header["snapshot"] = VerificationSnapshot(ClaimState[state_name], utterances)
        return cls(**header)
