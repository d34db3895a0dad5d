"""Times the routes that take audio, with an API key and with a console session."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import httpx

from agent.audio.files import read_utterances
from agent.audio.prompts import BUILTIN_DIRECTORY
from benchmarks.speed.fixtures import RUN_COUNT, Timings
from testbed.http_client import AudioClient, encode_uploads

_PREFIXES = ("/v1", "/try")
_PATHS = ("enrolments", "challenges", "challenges/{challenge}")
REQUEST_NAMES = [
    "POST /try/invitations",
    *(f"POST {p}/{path}" for p in _PREFIXES for path in _PATHS),
]


def time_audio_routes(client: httpx.Client) -> Timings:
    """`client` has both credentials. Each run enrols a new speaker, who is then accepted."""
    voice = read_utterances(BUILTIN_DIRECTORY / "voices/woman")
    enrolment, answer = (
        encode_uploads({word: clips[selection] for word, clips in voice.items()}, 48_000)
        for selection in (slice(5), slice(5, 6))
    )
    durations_ms = defaultdict(list)

    @contextmanager
    def measure_request(path: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        durations_ms[f"POST {path}"].append(1000 * (time.perf_counter() - start_time))

    console = AudioClient(client, "/try")
    for index, prefix in enumerate(_PREFIXES * RUN_COUNT):
        audio_client, speaker_id = AudioClient(client, prefix), str(700_000 + index)
        with measure_request("/try/invitations"):
            code = console.post_request("invitations", json={"id": speaker_id})["code"]
        with measure_request(f"{prefix}/enrolments"):
            audio_client.enrol_speaker(speaker_id, code, enrolment)
        with measure_request(f"{prefix}/challenges"):
            challenge = audio_client.create_challenge(speaker_id)
        with measure_request(f"{prefix}/challenges/{{challenge}}"):
            result = audio_client.answer_challenge(challenge, answer)
        if result["outcome"] != "accept":
            raise SystemExit(f"{prefix}/challenges: the result is {result}")
    return {name: median(durations_ms[name]) for name in REQUEST_NAMES}
