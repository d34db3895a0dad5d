"""The named trial sets that accuracy is measured on.

The IVR set is real calls of digit strings, with no simulated channel. The digits are unlabelled,
so segments are assigned round-robin to five word slots, and a slot seldom holds the same digit in
the call and the enrolment. The first recording is the call, and the others are the enrolment.
Callers with too few segments are skipped.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import soundfile as sf

from agent.audio.features import (
    HOP_LENGTH,
    SAMPLE_RATE,
    FloatArray,
    compute_levels_db,
    compute_log_mel,
)
from agent.audio.files import list_audio_files, read_audio
from agent.audio.vad import SILENCE_FLOOR_DB, Segment, find_loudest_segment
from agent.evaluation.trials import Scores, find_trials, load_caller
from agent.recognition.engines import load_engine
from agent.recognition.engines.base import Engine
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.site_adaptation import fit_site_model
from benchmarks.make_trials import TrialRenderer
from benchmarks.simulation.channel import CHANNELS, MARGIN_SAMPLES
from benchmarks.simulation.voice_transforms import VoiceTransform

WORD_SLOTS = ("one", "two", "three", "four", "five")
IVR_ROUNDS = 3
MAX_DROP_DB, MIN_SNR_DB = 15, 12
MIN_FRAMES, MAX_FRAMES, EDGE_FRAMES = 12, 200, 5


def _extract_segments(samples: FloatArray) -> list[FloatArray]:
    """Return the speech segments in order, padded with the recording's lowest-energy window."""
    levels, segments = compute_levels_db(compute_log_mel(samples)), list[Segment]()
    noise_db = float(np.quantile(levels, 0.15))
    min_db = max(float(levels.max()) - MAX_DROP_DB, noise_db + MIN_SNR_DB)
    while (segment := find_loudest_segment(levels, min_db)) and segment.level_db > min_db:
        levels[segment.start : segment.end] = SILENCE_FLOOR_DB
        if MIN_FRAMES <= segment.frame_count <= MAX_FRAMES:
            segments.append(segment)
    start = np.convolve(samples**2, np.ones(MARGIN_SAMPLES), "valid").argmin()
    padding = samples[start : start + MARGIN_SAMPLES]
    spans = sorted(
        (max(0, s.start - EDGE_FRAMES) * HOP_LENGTH, (s.end + EDGE_FRAMES) * HOP_LENGTH)
        for s in segments
    )
    return [np.concatenate([padding, samples[first:last], padding]) for first, last in spans]


def render_ivr(renderer: TrialRenderer) -> None:
    for speaker in sorted(renderer.corpus.iterdir()):
        call, *rest = (_extract_segments(read_audio(path)) for path in list_audio_files(speaker))
        enrolment = [segment for segments in rest for segment in segments]
        if len(call) < len(WORD_SLOTS) or len(enrolment) < IVR_ROUNDS * len(WORD_SLOTS):
            continue
        for name, segments, round_count in (("enrol", enrolment, IVR_ROUNDS), ("call01", call, 1)):
            (directory := renderer.output_directory / speaker.name / name).mkdir(parents=True)
            for n, segment in enumerate(segments[: round_count * len(WORD_SLOTS)]):
                round_index, slot = divmod(n, len(WORD_SLOTS))
                sf.write(
                    directory / f"{WORD_SLOTS[slot]}_{round_index + 1}.wav", segment, SAMPLE_RATE
                )


def score_without_word_check(engine: Engine, directory: Path) -> Scores:
    """Return speaker scores only. The server would refuse these enrolments for mixed words."""
    trials = find_trials(directory)
    enrolled = (load_caller(engine, path).capture_all() for path in trials.enrolments)
    models = np.stack(
        [build_voiceprint(engine, utterances.embeddings).model for utterances in enrolled]
    )
    scores = np.full((len(trials.calls), len(models)), -np.inf)
    for row, call in enumerate(trials.calls):
        if utterances := load_caller(engine, call).capture_first_rounds(1):
            scores[row] = engine.score_models(models, utterances.probe)
    speakers = [path.parent.name for path in trials.enrolments]
    calls = [(call.parent.name, call.name) for call in trials.calls]
    is_unusable = np.isinf(scores[:, 0])
    return Scores(speakers, calls, scores, np.full(scores.shape, ""), [], is_unusable, None)


@dataclass(frozen=True)
class TrialSet:
    subset: str  # a subdirectory of the corpus
    channel: str
    render: Callable[[TrialRenderer], None]
    is_natural: bool = True  # False disables synthetic speech detection, for Praat transforms
    has_words: bool = True  # False compares speaker scores only


TRANSFORMS = {
    "down2": VoiceTransform(semitones=-2),
    "up2": VoiceTransform(semitones=2),
    "down4": VoiceTransform(semitones=-4),
    "up4": VoiceTransform(semitones=4),
    "slow": VoiceTransform(duration_ratio=1.5),
    "fast": VoiceTransform(duration_ratio=0.65),
    "soft": VoiceTransform(semitones=-1, brightness_db=-6),
    "loud": VoiceTransform(semitones=2, brightness_db=6),
}
CHANNEL_NAMES = {"same": "same-phone", "other": "other-phone"}

BASE_SETS = {
    "vowels-same": TrialSet(
        "vowels", "same-phone", partial(TrialRenderer.render_targets, call_count=30)
    ),
    "vowels-other": TrialSet(
        "vowels", "other-phone", partial(TrialRenderer.render_targets, call_count=30)
    ),
    "digits-other": TrialSet(
        "digits", "other-phone", partial(TrialRenderer.render_targets, call_count=10)
    ),
}
TRANSFORMED_SETS = {
    f"vowels-{phone}-{name}": TrialSet(
        "vowels",
        channel,
        partial(TrialRenderer.render_targets, call_count=10, transform=transform),
        is_natural=False,
    )
    for phone, channel in CHANNEL_NAMES.items()
    for name, transform in TRANSFORMS.items()
}
MIMIC_SETS = {
    f"vowels-{phone}-mimics": TrialSet(
        "vowels", channel, partial(TrialRenderer.render_mimics, call_count=3), is_natural=False
    )
    for phone, channel in CHANNEL_NAMES.items()
}
MOOD_SETS = {"moods": TrialSet("moods", "same-phone", TrialRenderer.render_moods)}
HARD_SETS = {
    f"{speech}-hard": TrialSet(speech, "hard", partial(TrialRenderer.render_targets, call_count=10))
    for speech in ("vowels", "digits")
}
IVR_SETS = {"ivr": TrialSet("ivr", "same-phone", render_ivr, has_words=False)}  # channel unused
BANK_SETS = {
    "bank-forward": TrialSet("bank-calls", "same-phone", TrialRenderer.render_sessions),
    "bank-reverse": TrialSet(
        "bank-calls", "same-phone", partial(TrialRenderer.render_sessions, is_reversed=True)
    ),
}
EXTRA_SETS = {
    name: TrialSet(subset, channel, partial(TrialRenderer.render_targets, call_count=5))
    for name, subset, channel in (
        ("one-microphone", "one-microphone", "same-phone"),
        ("one-microphone-other", "one-microphone", "other-phone"),
        ("digits-same", "digits", "same-phone"),
        ("one-microphone-babble", "one-microphone", "babble"),
        ("digits-processed", "digits", "processed"),
    )
}
TRIAL_SETS = (
    BASE_SETS
    | TRANSFORMED_SETS
    | MIMIC_SETS
    | MOOD_SETS
    | IVR_SETS
    | HARD_SETS
    | BANK_SETS
    | EXTRA_SETS
)


def ensure_rendered(corpus: Path, cache_directory: Path, name: str, seed: int) -> Path:
    """Return the set's directory, rendering it first if it does not exist."""
    directory, trial_set = cache_directory / f"{name}-{seed}", TRIAL_SETS[name]
    if not directory.exists():
        temporary = cache_directory / f".{directory.name}"  # no partial set if interrupted
        shutil.rmtree(temporary, ignore_errors=True)
        trial_set.render(
            TrialRenderer(corpus / trial_set.subset, temporary, CHANNELS[trial_set.channel], seed)
        )
        temporary.rename(directory)
    return directory


def load_adapted_engine(directory: Path) -> Engine:
    """Return the neural engine as a site with the enrolments in `directory` would adapt it."""
    engine = load_engine("neural")
    callers = (load_caller(engine, path) for path in find_trials(directory).enrolments)
    enrolments = [caller.utterances.embeddings for caller in callers if caller.capture_all().rounds]
    site_model = fit_site_model(engine, enrolments)
    return engine if site_model is None else engine.adapt_to_site(site_model)
