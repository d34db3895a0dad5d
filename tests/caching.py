"""Caches of pure audio functions, since most tests enrol and verify the same few recordings.

They apply only in pytest's own processes. Servers and commands compute every result.
"""

from functools import cache, lru_cache

import numpy as np

from agent.audio.fingerprint import compute_fingerprint
from agent.recognition.engines.base import open_session
from agent.recognition.engines.neural import NeuralEngine

MAX_CACHED_RESULTS = 1024


def cache_by_content(function):
    """Cache `function(samples)` by the array's content. Each call returns its own copy."""

    @lru_cache(MAX_CACHED_RESULTS)
    def compute_result(data, dtype, shape):
        return function(np.frombuffer(data, dtype).reshape(shape).copy())

    return lambda samples: compute_result(samples.tobytes(), samples.dtype, samples.shape).copy()


def install_caches(patch):
    compute_embedding, functions_by_session = NeuralEngine.compute_embedding, {}

    def get_cached_embedding(engine, samples):
        if engine._session not in functions_by_session:  # There is one session for each model.
            functions_by_session[engine._session] = cache_by_content(
                lambda samples: compute_embedding(engine, samples)
            )
        return functions_by_session[engine._session](samples)

    patch.setattr("agent.recognition.engines.neural.open_session", cache(open_session))
    patch.setattr(NeuralEngine, "compute_embedding", get_cached_embedding)
    get_cached_fingerprint = cache_by_content(compute_fingerprint)
    for module in ("audio.utterance", "audio.endpointing", "service.utterance_storage"):
        patch.setattr(f"agent.{module}.compute_fingerprint", get_cached_fingerprint)
