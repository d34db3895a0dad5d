"""One caller's utterances, each embedded as soon as it is captured."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from agent.audio.endpointing import Endpointer
from agent.audio.features import FloatArray
from agent.audio.fingerprint import Fingerprint
from agent.audio.utterance import Utterance
from agent.policy.decision import Reason
from agent.recognition.engines.base import Embeddings, Engine


@dataclass(frozen=True, eq=False)
class EmbeddedUtterance:
    word: str
    utterance: Utterance
    embedding: Embeddings


class UtteranceSet:
    def __init__(self, engine: Engine, words: Iterable[str]) -> None:
        self.engine = engine
        self.by_word: dict[str, list[EmbeddedUtterance]] = {word: [] for word in sorted(words)}

    def __iter__(self) -> Iterator[EmbeddedUtterance]:
        return (item for group in self.by_word.values() for item in group)

    def select_rounds(self, rounds: Sequence[Sequence[EmbeddedUtterance]]) -> UtteranceSet:
        """Return a copy that has only these of `self.rounds`."""
        selection = UtteranceSet(self.engine, self.by_word)
        for item in chain(*rounds):
            selection.by_word[item.word].append(item)
        return selection

    def add_utterance(self, word: str, utterance: Utterance) -> EmbeddedUtterance:
        item = EmbeddedUtterance(word, utterance, self.engine.compute_embedding(utterance.samples))
        self.by_word[word].append(item)
        return item

    @property
    def rounds(self) -> list[tuple[EmbeddedUtterance, ...]]:
        """The rounds that have every word."""
        return list(zip(*self.by_word.values(), strict=False))

    @property
    def probe(self) -> Embeddings:
        """The complete rounds, in the shape (rounds, words)."""
        return np.array([[item.embedding for item in words] for words in self.rounds])

    @property
    def embeddings(self) -> dict[str, Embeddings]:
        return {
            word: np.array([s.embedding for s in group]) for word, group in self.by_word.items()
        }

    @property
    def samples(self) -> dict[str, list[FloatArray]]:
        return {word: [s.utterance.samples for s in group] for word, group in self.by_word.items()}

    @property
    def fingerprints(self) -> dict[str, list[Fingerprint]]:
        return {
            word: [s.utterance.fingerprint for s in group] for word, group in self.by_word.items()
        }


class RecordedCaller:
    """Feeds recordings through the endpointer. Each request for a word uses its next recording."""

    def __init__(self, engine: Engine, recordings: Mapping[str, Sequence[FloatArray]]) -> None:
        self.utterances = UtteranceSet(engine, recordings)
        self.capture_errors: list[tuple[str, Reason]] = []
        self._endpointer = Endpointer()
        self._remaining = {word: iter(recordings[word]) for word in self.utterances.by_word}

    @property
    def last_error(self) -> Reason:
        """The capture error that left the round incomplete."""
        missing_word = min(
            self.utterances.by_word, key=lambda word: len(self.utterances.by_word[word])
        )
        return dict(self.capture_errors).get(missing_word, Reason.NO_SPEECH)

    def capture_round(self) -> bool:
        """Capture one utterance per word, and return whether all were usable."""
        results = [self._capture_word(word) for word in self._remaining]
        return all(results)

    def capture_first_rounds(self, count: int) -> UtteranceSet | None:
        """Return exactly `count` rounds, capturing as needed, or None if the recordings run out."""
        while len(self.utterances.rounds) < count:
            if not self.capture_round():
                return None
        return self.utterances.select_rounds(self.utterances.rounds[:count])

    def capture_all(self) -> UtteranceSet:
        results = [True]
        while any(results):
            results = [self._capture_word(word) for word in self._remaining]
        return self.utterances

    def _capture_word(self, word: str) -> bool:
        for samples in self._remaining[word]:
            result = self._endpointer.process_recording(samples)
            if isinstance(result, Utterance):
                self.utterances.add_utterance(word, result)
                return True
            self.capture_errors.append((word, result))
        return False
