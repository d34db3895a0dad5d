"""Endpointing of one word in a stream, adapting to the call's noise and speech levels.

Segments are found by level. The speech detector discards music, tones and noises, and
`SegmentSelector` chooses among the rest. Only one segment is ever scored.
"""

from copy import deepcopy
from dataclasses import replace
from math import log10

import numpy as np

from agent.audio.echo import EchoEstimate, EchoReference
from agent.audio.features import (
    BAND_COUNT,
    HOP_LENGTH,
    WINDOW_LENGTH,
    FloatArray,
    compute_levels_db,
    extract_rows,
)
from agent.audio.fingerprint import Fingerprint, compute_fingerprint
from agent.audio.segment_features import extract_segment_features
from agent.audio.segment_selection import (
    CANDIDATE_RANGE_DB,
    CONFIDENT_SPEECH_LOG_ODDS,
    MIN_SPEECH_LOG_ODDS,
    Candidate,
    SegmentSelector,
)
from agent.audio.speech_detector import compute_filler_vowel_log_odds, compute_speech_log_odds
from agent.audio.utterance import (
    CALL_LIMITS,
    MAX_UTTERANCE_MS,
    RECORDING_LIMITS,
    SignalQuality,
    Utterance,
    check_quality,
    compute_clipped_ratio,
    measure_tone_db,
)
from agent.audio.vad import (
    HANGOVER_FRAMES,
    SILENCE_FLOOR_DB,
    BackgroundFrames,
    NoiseTracker,
    Segment,
    compute_quantile,
    find_loudest_segment,
    measure_peak_periodicity,
    trim_segment,
)
from agent.policy.decision import Reason

# A frame is 10 ms.
ONSET_TIMEOUT_FRAMES = 400  # from the beep to the start of the word
MIN_WORD_FRAMES, MAX_WORD_FRAMES = 6, MAX_UTTERANCE_MS // 10
MARGIN_FRAMES = 19  # padding on each side of a word, to include low-energy phones
BARGE_IN_FRAMES = 25  # a word may start this long before the end of the beep
TONE_LEAD_FRAMES = 45  # context before the word, where a continuous tone is measurable
MAX_CANDIDATES = 4
MIN_MUSIC_FRAMES = 45  # the total duration of non-speech segments after one prompt
MUSIC_RANGE_DB = 20.0  # a segment further below a non-speech segment is ignored
BACKGROUND_DROP_DB = 15.0  # non-speech further below a candidate is background, not the same music
MUSIC_GAP_FRAMES = 40  # music that stops this long before the word does not mask it

MIN_LEVEL_DB, MAX_NOISE_DB = -52.0, -40.0
MIN_SNR_DB = 8.0  # above the median noise level
MIN_MARGIN_DB = 10.0  # above the noise's upper quartile
MIN_PERIODICITY = 0.4
TRIM_SIR_DB = 24.0  # with an interfering speaker closer than this, the word is trimmed
ROUND_WORD_COUNT = 5
MIN_FIRST_ROUND_SIR_DB = 16.5
FULL_WORD_FRAMES = 42  # a shorter word has less energy, so it needs a higher SIR


class Endpointer:
    """One per call. After `begin_word`, call `push_samples` until it returns a result.

    Audio is analysed only at the earliest possible endpoints. That takes a few passes per word,
    adds no latency, and makes the result independent of chunking.
    """

    def __init__(self) -> None:
        self._selector, self._noise = SegmentSelector(), NoiseTracker()
        self._is_retry = False  # whether the previous capture failed
        self.begin_word()

    def begin_word(self, reference: EchoReference | None = None) -> None:
        """Reset the per-word state. With `reference`, sample 0 is the prompt's first sample."""
        self._reference = reference
        self._beep_end = reference.frame_count if reference else 0
        self._samples: FloatArray = np.zeros(0, np.float32)
        self._levels: FloatArray = np.zeros(0, np.float32)
        self._mel: FloatArray = np.zeros((0, BAND_COUNT), np.float32)
        self._non_speech: list[Segment] = []
        self._classifications: dict[tuple[int, int], Candidate] = {}
        self._echo: EchoEstimate | None = None
        self._bursts_db: float | None = None  # valid until `_echo` changes
        self._next_check = WINDOW_LENGTH + HOP_LENGTH * (
            self._beep_end + MIN_WORD_FRAMES + HANGOVER_FRAMES
        )
        self._is_eligible: dict[tuple[int, int], bool] = {}
        self._fingerprints: dict[tuple[int, int], Fingerprint] = {}
        self._deadline = self._beep_end + ONSET_TIMEOUT_FRAMES
        self._error = Reason.NO_SPEECH
        self._is_recording = False

    @property
    def required_sample_count(self) -> int:
        """The number of further samples required before `push_samples` can return a result."""
        return self._next_check - len(self._samples)

    def push_samples(self, samples: FloatArray) -> Utterance | Reason | None:
        self._samples = np.concatenate([self._samples, samples])
        while self._next_check <= len(self._samples):
            self._measure_levels(self._next_check)
            if result := self._detect_endpoint():
                self._is_retry = isinstance(result, Reason)
                return result
        return None

    def process_recording(self, samples: FloatArray) -> Utterance | Reason:
        """Return the utterance in `samples`, padded with silence, or the capture error."""
        self.begin_word()
        self._is_recording = True
        self._deadline = min(self._deadline, len(samples) // HOP_LENGTH + 1)
        # All samples are available, so one pass suffices.
        self._next_check = max(self._next_check, self._deadline * HOP_LENGTH + WINDOW_LENGTH)
        result = self.push_samples(samples)
        while result is None:
            result = self.push_samples(np.zeros(self.required_sample_count, np.float32))
        return result

    def _measure_levels(self, end_index: int) -> None:
        new_samples = self._samples[len(self._levels) * HOP_LENGTH : end_index]
        mel = extract_rows(new_samples)
        self._mel = np.concatenate([self._mel, mel])
        self._levels = np.concatenate([self._levels, compute_levels_db(mel)])

    def _detect_endpoint(self) -> Utterance | Reason | None:
        """Return the result, or schedule `_next_check` and return None."""
        now, levels = len(self._levels), self._levels.copy()
        noise_db = self._levels
        if self._reference:
            if not (self._echo and self._echo.is_final):
                self._echo, self._bursts_db = self._reference.estimate_echo(levels), None
            levels[self._echo.frame_indices] = SILENCE_FLOOR_DB
            noise_db = levels if self._echo.is_correlated else noise_db
        candidates, unfinished = self._find_candidates(levels)
        is_expired = now >= self._deadline
        if unfinished:
            is_candidate = (
                unfinished.start < self._deadline and unfinished.frame_count <= MAX_WORD_FRAMES
            )
            if is_candidate or not is_expired:
                self._next_check += HOP_LENGTH * max(2, unfinished.end + HANGOVER_FRAMES - now)
                return None
            if not candidates:
                return self._classify_overrun(unfinished, levels)
        if not candidates:
            self._next_check += HOP_LENGTH * (MIN_WORD_FRAMES + HANGOVER_FRAMES)
            return self._error if is_expired else None

        selection = self._selector.select_word(candidates)
        word = selection.word
        others = [item.segment for item in candidates if item is not word]
        # Exclude the caller's filler or cough. Three or more segments imply an interfering speaker.
        excluded = [word.segment, *others] if len(others) < 3 else [word.segment]
        background = _select_background(noise_db, excluded, self._beep_end - BARGE_IN_FRAMES)
        background = self._exclude_finished_music(background, word.segment)
        margin_db = word.segment.level_db - self._noise.get_upper_quartile_db(background)
        wait_frames = self._selector.get_wait_frames(selection, margin_db)
        if not is_expired and now < word.segment.end + wait_frames:
            self._next_check += HOP_LENGTH * min(
                HANGOVER_FRAMES, word.segment.end + wait_frames - now, self._deadline - now
            )
            return None
        result = self._build_utterance(word.segment, background, margin_db)
        if not isinstance(result, Utterance):
            return result
        if self._reference and selection.is_ambiguous and not self._is_retry:
            self._selector.update_filler_order(selection)
            return Reason.TOO_LONG  # its prompt asks for just one word
        self._selector.add_word(selection)
        return result

    def _has_music(self, word: Segment) -> bool:
        """Return whether the non-speech segments other than `word` last longer than a cough."""
        return sum(s.frame_count for s in self._non_speech if s != word) >= MIN_MUSIC_FRAMES

    def _is_part_of_music(self, candidate: Candidate) -> bool:
        """Return whether other non-speech segments outweigh the evidence for `candidate`.

        The detector doubts some steady vowels, so quieter background noise must not count.
        """
        min_db = candidate.segment.level_db - BACKGROUND_DROP_DB
        lengths = [
            s.frame_count
            for s in self._non_speech
            if s != candidate.segment and s.level_db > min_db
        ]
        if sum(lengths) >= MIN_MUSIC_FRAMES:
            return candidate.speech_log_odds < CONFIDENT_SPEECH_LOG_ODDS
        is_doubtful = not self._selector.is_speech(candidate)
        return is_doubtful and max(lengths, default=0) >= MIN_MUSIC_FRAMES // 2

    def _exclude_finished_music(
        self, background: BackgroundFrames, word: Segment
    ) -> BackgroundFrames:
        if not self._has_music(word):
            return background
        music_end = max(segment.end for segment in self._non_speech if segment != word)
        if music_end + MUSIC_GAP_FRAMES > word.start:
            return background
        is_later = background.indices >= music_end
        return BackgroundFrames(background.indices[is_later], background.levels_db[is_later])

    def _find_candidates(self, levels: FloatArray) -> tuple[list[Candidate], Segment | None]:
        """Return the completed candidates, and any segment that has not yet ended."""
        history = np.concatenate([self._noise.history_db, self._levels])
        non_silent = history[history > SILENCE_FLOOR_DB]
        floor_db = compute_quantile(non_silent, 0.15) if len(non_silent) else SILENCE_FLOOR_DB
        min_db = floor_db + MIN_SNR_DB - 2
        if self._is_recording:  # a trimmed recording has no frames at the noise floor
            min_db = min(min_db, float(levels.max()) - MIN_SNR_DB)
        residual, candidates = levels.copy(), list[Candidate]()
        self._non_speech = []
        while len(candidates) < MAX_CANDIDATES and residual.item(residual.argmax()) > min_db:
            noise_db = max(floor_db + 7, self._get_bursts_db(levels) + 2)
            if (
                not (segment := find_loudest_segment(residual, noise_db))
                or segment.level_db < min_db
            ):
                break
            if len(levels) - segment.end < HANGOVER_FRAMES:
                return candidates, segment
            residual[segment.start : segment.end] = SILENCE_FLOOR_DB
            if segment.frame_count < MIN_WORD_FRAMES:
                continue
            # A recording cannot be retried, and the detector refuses a few very steady vowels.
            is_exempt = self._is_recording and segment.frame_count <= MAX_WORD_FRAMES
            is_first = not (candidates or self._non_speech)
            if is_exempt and is_first and residual.max() < segment.level_db - BACKGROUND_DROP_DB:
                candidate = Candidate(segment, CONFIDENT_SPEECH_LOG_ODDS, 0)
            else:
                candidate = self._classify_segment(segment)
            if not self._selector.is_speech(candidate):
                self._non_speech.append(segment)
            if candidate.speech_log_odds < MIN_SPEECH_LOG_ODDS and not is_exempt:
                min_db = max(min_db, segment.level_db - MUSIC_RANGE_DB)
                continue
            if (span := (segment.start, segment.end)) not in self._is_eligible:
                self._is_eligible[span] = self._check_eligibility(candidate)
            if self._is_eligible[span]:
                candidates.append(candidate)
                if self._selector.is_speech(candidate):
                    min_db = max(min_db, segment.level_db - CANDIDATE_RANGE_DB)
        candidates = [item for item in candidates if not self._is_part_of_music(item)]
        loud_frame_count = sum(s.frame_count for s in self._non_speech if s.level_db > MAX_NOISE_DB)
        if not candidates and (floor_db > MAX_NOISE_DB or loud_frame_count >= MIN_MUSIC_FRAMES):
            self._error = Reason.TOO_NOISY
        return candidates, None

    def _get_bursts_db(self, levels: FloatArray) -> float:
        """Return the 90th percentile of the level before the caller could have answered."""
        if self._bursts_db is None:
            leading_db = np.concatenate([self._noise.history_db, levels[: self._beep_end // 2]])
            self._bursts_db = (
                compute_quantile(leading_db, 0.9) if len(leading_db) else SILENCE_FLOOR_DB
            )
        return self._bursts_db

    def _classify_segment(self, segment: Segment) -> Candidate:
        if (span := (segment.start, segment.end)) not in self._classifications:
            features = extract_segment_features(segment, self._samples, self._mel, self._levels)
            self._classifications[span] = Candidate(
                segment,
                compute_speech_log_odds(features),
                compute_filler_vowel_log_odds(features),
            )
        return self._classifications[span]

    def _check_eligibility(self, candidate: Candidate) -> bool:
        """Return whether `candidate` can be the word."""
        segment = candidate.segment
        if segment.end <= self._beep_end and segment.start < self._beep_end - BARGE_IN_FRAMES:
            return False
        if measure_peak_periodicity(segment, self._samples, self._levels) < MIN_PERIODICITY:
            return False
        if self._reference:
            records = self._fingerprints[segment.start, segment.end] = compute_fingerprint(
                self._slice_samples(segment)
            )
            if self._reference.matches_prompt(records):
                return False
        if segment.level_db < MIN_LEVEL_DB:
            self._error = Reason.TOO_QUIET
            return False
        return True

    def _classify_overrun(self, segment: Segment, levels: FloatArray) -> Reason:
        if segment.level_db - compute_quantile(levels, 0.15) >= 18:
            is_speech = self._selector.is_speech(self._classify_segment(segment))
            return Reason.TOO_LONG if is_speech else Reason.TOO_NOISY
        return Reason.TOO_NOISY if segment.level_db > MAX_NOISE_DB else self._error

    def _build_utterance(
        self, segment: Segment, background: BackgroundFrames, margin_db: float
    ) -> Utterance | Reason:
        quality = self._measure_quality(segment, background)
        is_masked = self._reference and margin_db < MIN_MARGIN_DB
        if quality.snr_db < MIN_SNR_DB or is_masked:
            return Reason.TOO_NOISY if segment.level_db > MAX_NOISE_DB else Reason.NO_SPEECH
        if error := check_quality(quality, CALL_LIMITS if self._reference else RECORDING_LIMITS):
            return error
        if self._reference and self._selector.is_too_quiet(segment):
            return Reason.TOO_QUIET
        sir_db = quality.talker_below_db
        if self._reference and sir_db is not None and sir_db < TRIM_SIR_DB:
            segment = trim_segment(segment, self._levels)
            shortness_db = 10 * log10(FULL_WORD_FRAMES / segment.frame_count)
            min_sir_db = max(MIN_FIRST_ROUND_SIR_DB, CALL_LIMITS.min_sir_db + shortness_db)
            # Abandoning a second round is a rejection, so the stricter limit ends with the first.
            if sir_db < min_sir_db and self._selector.word_count < ROUND_WORD_COUNT:
                return Reason.TOO_NOISY
            quality = replace(quality, duration_ms=10 * segment.frame_count)
        records = self._fingerprints.get((segment.start, segment.end))
        return Utterance(self._slice_samples(segment).copy(), quality, records)

    def _measure_quality(self, segment: Segment, background: BackgroundFrames) -> SignalQuality:
        context = [
            self._noise.history_db[-50:],
            self._levels[: segment.start],
            self._levels[segment.end :],
        ]
        noise_db = max(SILENCE_FLOOR_DB, compute_quantile(np.concatenate(context), 0.5))
        # Music counts as noise for this word only, so it updates a temporary copy of the history.
        noise = deepcopy(self._noise) if self._has_music(segment) else self._noise
        talker_below_db = noise.update_history(background, self._samples, segment.level_db)
        end = segment.end * HOP_LENGTH + WINDOW_LENGTH
        tone = measure_tone_db(
            self._samples[max(0, segment.start - TONE_LEAD_FRAMES) * HOP_LENGTH : end]
        )
        return SignalQuality(
            level_db=round(segment.level_db, 1),
            snr_db=round(segment.level_db - noise_db, 1),
            duration_ms=10 * segment.frame_count,
            clipped_share=round(
                compute_clipped_ratio(self._samples[segment.start * HOP_LENGTH : end]), 3
            ),
            talker_below_db=None if talker_below_db is None else round(talker_below_db, 1),
            tone_below_db=None if tone is None else round(segment.level_db - tone, 1),
        )

    def _slice_samples(self, segment: Segment) -> FloatArray:
        first, last = max(0, segment.start - MARGIN_FRAMES), segment.end + MARGIN_FRAMES
        return self._samples[first * HOP_LENGTH : (last - 1) * HOP_LENGTH + WINDOW_LENGTH]


def _select_background(
    levels: FloatArray, excluded: list[Segment], min_start: int
) -> BackgroundFrames:
    """Return the frames outside `excluded`. Frames before `min_start` are always background."""
    mask = np.ones(len(levels), bool)
    for segment in excluded:
        mask[
            max(0, min_start, segment.start - MARGIN_FRAMES // 2) : segment.end + MARGIN_FRAMES
        ] = False
    return BackgroundFrames(mask.nonzero()[0], levels[mask])
