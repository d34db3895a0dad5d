"""The engines, by name."""

from typing import Literal

from agent.recognition.engines.base import Engine


def load_engine(name: Literal["neural", "paper"]) -> Engine:
    # Imported lazily: each engine's libraries load slowly, and a process needs only one engine.
    if name == "paper":
        from agent.recognition.engines.mfcc_knn import MfccKnnEngine

        return MfccKnnEngine()
    from agent.recognition.engines.neural import NeuralEngine

    return NeuralEngine()
