"""Times the engine steps that contribute to a caller's latency."""

from statistics import median

import numpy as np

from agent.recognition.identification import Gallery
from agent.store import speakers
from benchmarks.speed.fixtures import Deployment, Timings, measure_median_ms


def time_steps(deployment: Deployment) -> Timings:
    repository, call = deployment.server.repository, deployment.load_utterances("man", slice(8, 9))
    (speaker,) = speakers.list_speakers(
        repository.store, prefix=deployment.enrolled_ids[0], limit=1
    )
    dimension = len(repository.load_voiceprints([speaker])[0].model)
    models = np.random.default_rng(0).standard_normal((100_000, dimension), np.float32)
    gallery = Gallery([str(n) for n in range(len(models))], models)

    def rebuild_model(_: int) -> None:
        repository.store.cache.invalidate_refs(speaker.ref)
        repository.load_candidates([speaker])

    latencies_ms = [
        deployment.verify_speaker(speaker_id, call).decision_ms
        for speaker_id in deployment.enrolled_ids[2:19]
    ]
    return {
        "engine: last word to stored decision": median(latencies_ms),
        "engine: rebuild a model": measure_median_ms(rebuild_model),
        "engine: identify among 100,000": measure_median_ms(
            lambda _: gallery.find_top_matches(repository.engine, call.probe, 3)
        ),
    }
