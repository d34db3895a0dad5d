"""A client of the audio routes, for tests and benchmarks."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import httpx
import soundfile as sf
import soxr
from numpy.typing import NDArray

from agent.audio.features import SAMPLE_RATE
from agent.policy.roles import Role
from agent.service import accounts
from testbed.server_process import ServerProcess

type Uploads = list[tuple[str, tuple[str, bytes]]]


def encode_uploads(
    recordings: Mapping[str, Sequence[NDArray[Any]]], sample_rate: int = SAMPLE_RATE
) -> Uploads:
    """Return 8 kHz `recordings` as multipart WAV files at `sample_rate`."""
    uploads = []
    for word, clips in recordings.items():
        for clip in clips:
            samples, file = soxr.resample(clip, SAMPLE_RATE, sample_rate), io.BytesIO()
            sf.write(file, samples.clip(-1, 1), sample_rate, "PCM_16", format="WAV")
            uploads.append((word, (f"{word}.wav", file.getvalue())))
    return uploads


class AudioClient:
    """Wraps an authenticated httpx client. A method returns the body, or raises for an error."""

    def __init__(self, client: Any, prefix: str = "/v1") -> None:
        self.client, self._prefix = client, prefix

    def create_challenge(self, speaker_id: str, phone: str | None = None) -> str:
        return self.post_request("challenges", json={"id": speaker_id, "phone": phone})["challenge"]

    def answer_challenge(self, challenge: str, uploads: Uploads) -> dict[str, Any]:
        return self.post_request(f"challenges/{challenge}", files=uploads)

    def verify_speaker(
        self, speaker_id: str, uploads: Uploads, phone: str | None = None
    ) -> dict[str, Any]:
        return self.answer_challenge(self.create_challenge(speaker_id, phone), uploads)

    def run_call(self, speaker_id: str, rounds: Sequence[Uploads]) -> str:
        """Return the outcome, having sent the second of `rounds` only if it was requested."""
        result = self.verify_speaker(speaker_id, rounds[0])
        if result["challenge"]:
            result = self.answer_challenge(result["challenge"], rounds[1])
        return result["outcome"] or "undecided"

    def enrol_speaker(
        self, speaker_id: str, code: str, uploads: Uploads, **fields: str
    ) -> dict[str, Any]:
        data = {"id": speaker_id, "code": code, "consent": "true"} | fields
        return self.post_request("enrolments", data=data, files=uploads)

    def post_request(self, path: str, **options: Any) -> dict[str, Any]:
        return self.client.post(f"{self._prefix}/{path}", **options).raise_for_status().json()


@contextmanager
def connect_client(console: ServerProcess) -> Iterator[AudioClient]:
    """Yield a client of a running `console`, with a new key."""
    key = accounts.add_api_key(console.store, "test", "app", Role.VERIFY)
    uri, headers = console.find_events("ready")[0]["uri"], {"Authorization": f"Bearer {key}"}
    with httpx.Client(base_url=uri, headers=headers, trust_env=False, timeout=60) as client:
        yield AudioClient(client)
