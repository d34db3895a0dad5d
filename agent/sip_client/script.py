"""The scripted caller: detects the end of each prompt in the audio, and responds to it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agent.audio.features import FeatureStream, FloatArray, compute_levels_db, compute_log_mel
from agent.audio.prompts import PromptSet
from agent.policy.decision import Outcome
from agent.recognition.engines.base import l2_normalise

MIN_MATCH_SCORE = 0.6
_PROBE_FRAMES = 40  # The frames of each prompt that are compared.
_PEAK_HOLD_FRAMES = 3  # The delay before reporting, in case the score is still rising.


def _extract_harmonics(mel: FloatArray) -> FloatArray:
    """Return the harmonics without the envelope: specific to a recording, channel-invariant."""
    floored = np.maximum(mel, mel.max(axis=1, keepdims=True) - 9)[:, 6:46]
    return l2_normalise(2 * floored[:, 2:-2] - floored[:, :-4] - floored[:, 4:])


class PromptTemplates:
    """Reference features of the prompts. One instance can be shared by any number of calls."""

    def __init__(self, prompts: Mapping[str, FloatArray]) -> None:
        self.names = list(prompts)
        vectors, end_offsets = [], []
        for audio in prompts.values():
            mel = compute_log_mel(audio)
            levels = compute_levels_db(mel)
            loud_indices = np.flatnonzero(levels > levels.max() - 18)
            probe_indices = loud_indices[
                np.linspace(0, len(loud_indices) - 1, _PROBE_FRAMES).astype(int)
            ]
            vectors.append(_extract_harmonics(mel[probe_indices]) / _PROBE_FRAMES)
            end_offsets.append(len(mel) - 1 - probe_indices)
        self.vectors = np.concatenate(vectors).T
        # Each matching probe frame votes for the frame at which its prompt would end.
        self.vote_bins = np.concatenate(end_offsets) * len(prompts) + np.arange(
            len(prompts)
        ).repeat(_PROBE_FRAMES)
        self.span_frames = int(np.max(end_offsets)) + 1


class PromptDetector:
    def __init__(self, templates: PromptTemplates) -> None:
        self._templates, self._stream = templates, FeatureStream()
        self._votes: NDArray[Any] = np.zeros((templates.span_frames, len(templates.names)))
        self._best_score, self._best_name, self._age_frames = 0.0, "", 0

    def detect_prompts(self, samples: FloatArray) -> list[str]:
        """Return the names of the prompts that end within `samples`."""
        templates, mel = self._templates, self._stream.push_samples(samples)
        frame_count, prompt_count = len(mel), len(templates.names)
        vote_bins = templates.vote_bins + prompt_count * np.arange(frame_count)[:, None]
        similarity = (_extract_harmonics(mel) @ templates.vectors).ravel()
        votes = np.bincount(
            vote_bins.ravel(), similarity, (templates.span_frames + frame_count) * prompt_count
        ).reshape(-1, prompt_count)
        votes[: templates.span_frames] += self._votes
        self._votes = votes[frame_count:]
        ended_prompts = []
        for score, index in zip(
            votes[:frame_count].max(axis=1).tolist(),
            votes[:frame_count].argmax(axis=1),
            strict=True,
        ):
            self._age_frames += 1
            if score > max(self._best_score, MIN_MATCH_SCORE) and (
                self._best_name or self._age_frames > 30
            ):
                self._best_score, self._best_name, self._age_frames = (
                    score,
                    templates.names[index],
                    0,
                )
            elif self._best_name and self._age_frames >= _PEAK_HOLD_FRAMES:
                ended_prompts.append(self._best_name)
                self._best_score, self._best_name = 0.0, ""
        return ended_prompts


_INPUT_PROMPTS = (
    "greeting",
    "greeting_known",
    "greeting_invited",
    "ask_id",
    "ask_code",
    "wrong_code",
    "consent",
    "pilot_consent",
    "callback_greeting",
)


def build_templates(prompt_set: PromptSet) -> PromptTemplates:
    names = [
        *_INPUT_PROMPTS,
        *Outcome,
        "thanks",
        *(f"word_{word}" for word in prompt_set.echo_references),
    ]
    return PromptTemplates({str(name): prompt_set.audio[name] for name in names})


class CallerScript:
    """Enrols if `code` is given. Without `speaker_id`, the phone number is the identity claim."""

    def __init__(
        self,
        templates: PromptTemplates,
        speaker_id: str | None,
        utterances: Mapping[str, Sequence[FloatArray]],
        code: str | None = None,
    ) -> None:
        self._detector = PromptDetector(templates)
        self._speaker_id, self._code = speaker_id, code
        self._utterances = {
            f"word_{word}": cycle(recordings) for word, recordings in utterances.items()
        }
        self.prompts: list[str] = []  # Those detected so far.
        self.outcome: Outcome | None = None

    def process_audio(
        self,
        samples: FloatArray,
        send_digits: Callable[[str], None],
        send_audio: Callable[[FloatArray], None],
    ) -> None:
        for prompt in self._detector.detect_prompts(samples):
            self.prompts.append(prompt)
            if prompt in self._utterances:
                send_audio(next(self._utterances[prompt]))
            elif prompt == "wrong_code":
                self.outcome = Outcome.NOT_ENROLLED  # A retry would consume the remaining attempts.
            elif prompt == "thanks":
                self.outcome = Outcome.UNSURE  # Pilot mode does not announce the outcome.
            elif prompt not in _INPUT_PROMPTS:
                self.outcome = Outcome(prompt)
            elif digits := self._select_digits(prompt):
                send_digits(digits)

    def _select_digits(self, prompt: str) -> str:
        if prompt.endswith("consent") or prompt == "callback_greeting":
            return "1"
        if prompt == "ask_code":
            return f"{self._code}#"
        if prompt in ("greeting_known", "greeting_invited") and not self._code:
            return "#" if self._speaker_id else ""
        if prompt != "ask_id" and self._code:
            return "*"
        return f"{self._speaker_id}#" if self._speaker_id else ""
