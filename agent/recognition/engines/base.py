"""The engine interface, engine versions, and the only import of ONNX Runtime.

A version keys cached models, stored embeddings and a site's calibrated threshold.
"""

import hashlib
import importlib
import os
from collections.abc import Sequence
from typing import Any, Final, Protocol

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FloatArray

# A structured array with one record per utterance. Each engine defines its own fields.
type Embeddings = NDArray[np.void]

MIN_SITE_SPEAKERS = 8  # Fewer enrolments give no site model.


class Engine(Protocol):
    """Words are always in sorted order. `probe` has the shape (rounds, words)."""

    version: str  # changes whenever a cached model or a site's threshold would be wrong
    embedding_dtype: np.dtype[np.void]

    def compute_embedding(self, samples: FloatArray) -> Embeddings:
        """Return the embedding record of one utterance's 8 kHz `samples`."""

    def compute_phonetic_vectors(self, embeddings: Embeddings) -> FloatArray:
        """Return unit vectors whose dot product is the phonetic similarity of two utterances."""

    def build_model(self, embeddings: Sequence[Embeddings]) -> FloatArray:
        """Return a flat, fixed-size speaker model from the embeddings of each word."""

    def score_models(self, models: FloatArray, probe: Embeddings) -> FloatArray:
        """Return a score per model. The impostor tail is no heavier than a standard normal's."""

    def score_words(self, model: FloatArray, probe: Embeddings) -> FloatArray:
        """Return a score per word, on the scale of `score_models`."""

    def fit_site_model(self, models: FloatArray, probes: Sequence[Embeddings]) -> FloatArray | None:
        """Return flat parameters from each speaker's model and two enrolment rounds.

        Return None if the engine does not adapt, or with fewer than MIN_SITE_SPEAKERS.
        """

    def adapt_to_site(self, site_model: FloatArray) -> Engine:
        """Return a copy that scores with `site_model`. Embeddings and models are unchanged."""


def l2_normalise(vectors: FloatArray) -> FloatArray:
    scaled: FloatArray = vectors / (np.sqrt(np.square(vectors).sum(axis=-1, keepdims=True)) + 1e-9)
    return scaled


# Each engine's version, and the SHA-256 of its model files. Change a version only when scores
# change, since that disables every site's calibrated threshold.
RELEASED_VERSIONS: Final = {
    "neural": (
        "neural-41f92882",
        "41f928822b3e11c88a6aa3c327b7715cd90c061b19751888824e4a69c55790c0",
    ),
    "paper": (
        "paper-0600d028",
        "58d9297c5093a05ee01a9cbca3707abed788f9bc354f74bc4523fc9ef7522dcd",
    ),
}


def get_engine_version(engine_name: str, *model_files: bytes) -> str:
    """Return the released version, or one derived from `model_files` if they were retrained."""
    version, released_checksum = RELEASED_VERSIONS[engine_name]
    checksum = hashlib.sha256(b"".join(model_files)).hexdigest()
    return version if checksum == released_checksum else f"{engine_name}-{checksum[:8]}"


def import_onnxruntime(submodule: str = "") -> Any:
    # Unless this is set before the import, ONNX Runtime stores a device ID in the user's home and
    # reports to Microsoft. Its own `disable_telemetry_events` comes too late to stop either.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module(f"onnxruntime.{submodule}" if submodule else "onnxruntime")


def open_session(model: bytes | str) -> Any:
    """Return a single-threaded inference session for a model's bytes or path."""
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False  # It would cache a memory plan per input length.
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
