"""Measure whether app audio matches a telephone enrolment, and the reverse.

    python -m benchmarks.cross_channel CORPUS/vowels [--calls 2]

App audio is the corpus's unfiltered recordings, resampled to 48 kHz and sent through the HTTP API.
Telephone audio passes through the simulated channel `other-phone`, and is uploaded at 8 kHz.
A call has one round, and a second if requested. Each speaker also claims another speaker's ID.
"""

import argparse
import io
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path

import numpy as np
import soundfile as sf

from agent import logs
from agent.service import provisioning
from agent.store.store import Store
from benchmarks.make_trials import ENROLMENT_ROUNDS, Round, list_rounds
from benchmarks.simulation.channel import (
    CHANNELS,
    Audio,
    Channel,
    NoiseSources,
    load_noise_sources,
    mix_noise,
    transmit_words,
)
from testbed.http_client import AudioClient, Uploads, connect_client, encode_uploads
from testbed.server_process import PEHCHAN_COMMAND, ServerProcess, find_free_port


def simulate_microphone(
    audio: Audio, speech_mask: Audio, sources: NoiseSources, rng: np.random.Generator
) -> Audio:
    """Add a noise floor, with no filter and no codec."""
    return mix_noise(audio, speech_mask, rng.standard_normal(len(audio)), 45, -24)


DEVICES: dict[str, tuple[Channel, int]] = {
    "app": (simulate_microphone, 48_000),
    "telephone": (CHANNELS["other-phone"], 8000),
}


def render_rounds(rounds: list[Round], device: str, seed: int) -> list[Uploads]:
    """Return the uploads of each round, all over one realisation of the device's channel."""
    paths, (channel, sample_rate) = [p for words in rounds for p in words], DEVICES[device]
    sources, rng = load_noise_sources(paths[0].parent), np.random.default_rng(seed)
    clips = iter(transmit_words([sf.read(path)[0] for path in paths], channel, sources, rng))
    return [
        encode_uploads({path.stem.split("_")[0]: [next(clips)] for path in words}, sample_rate)
        for words in rounds
    ]


def measure_devices(
    store: Store,
    client: AudioClient,
    speakers: list[list[Round]],
    devices: tuple[str, str],
    call_count: int,
) -> None:
    enrolled = {}
    for index, rounds in enumerate(speakers):
        invitation = provisioning.Invitation(str(1000 + index), any_phone=True)
        code = provisioning.invite_speaker(store, "benchmark", invitation)
        rendered = render_rounds(rounds[:ENROLMENT_ROUNDS], devices[0], index)
        uploads = [upload for words in rendered for upload in words]
        if client.enrol_speaker(invitation.speaker_id, code, uploads)["outcome"] == "enrolled":
            enrolled[invitation.speaker_id] = rounds[ENROLMENT_ROUNDS:]
    targets, impostors, ids = Counter[str](), Counter[str](), [*enrolled]
    for (index, speaker_id), call in product(enumerate(ids), range(call_count)):
        rounds = enrolled[speaker_id][2 * call : 2 * call + 2]
        rendered = render_rounds(rounds, devices[1], 1000 * (call + 1) + index)
        targets[client.run_call(speaker_id, rendered)] += 1
        impostors[client.run_call(ids[index - 1], rendered)] += 1
    print(
        f"{devices[0]} enrolment ({len(ids)} of {len(speakers)}), {devices[1]} call: "
        f"targets {dict(targets)}, impostors {dict(impostors)}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--calls", type=int, choices=[1, 2], default=2)
    arguments = parser.parse_args()
    logs.configure_logging(io.StringIO())
    speakers = [list_rounds(path) for path in sorted(arguments.corpus.iterdir()) if path.is_dir()]
    for devices in (("telephone", "app"), ("app", "telephone"), ("telephone", "telephone")):
        with (
            tempfile.TemporaryDirectory() as directory,
            ServerProcess(
                Path(directory),
                (*PEHCHAN_COMMAND, "console"),
                console_listen=f"127.0.0.1:{find_free_port()}",
                synthetic_check=True,
            ) as console,
            connect_client(console) as client,
        ):
            measure_devices(console.store, client, speakers, devices, arguments.calls)


if __name__ == "__main__":
    main()
