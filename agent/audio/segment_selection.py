"""Selection of the word among the segments that follow a prompt.

The evidence is each segment's level, duration and speaker-independent classification,
relative to this call's earlier words and fillers. No speaker model is used, so neither the
selection, its timing nor a retry leaks a score.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from statistics import median

from agent.audio.vad import Segment

MIN_SPEECH_LOG_ODDS = -5.0  # below this a segment of a call is not a candidate
LIKELY_SPEECH_LOG_ODDS = -0.5  # below this a candidate is accepted only after a wait
CONFIDENT_SPEECH_LOG_ODDS = 3.0  # required of a candidate near music

CANDIDATE_RANGE_DB = 9.0  # candidates must be within this of the loudest speech segment
COUGH_MARGIN_DB = 15.0  # maximum level of a cough above the word
MAX_FILLER_FRAMES = 44  # maximum duration of "ji" and "aa"
FILLER_WAIT_FRAMES, COUGH_WAIT_FRAMES = 85, 150  # maximum gap before the word
UNBOUNDED_FRAMES = 10**6
MIN_FLUENT_WORDS = 4  # after this many with no leading filler, a short segment is accepted at once
MIN_FIRST_WORD_DB = -36.0  # a first segment below this may be an interfering speaker
WAIT_DROP_DB, MAX_DROP_DB = 12.0, 16.0  # below the caller's earlier words
ACCEPT_MARGIN_DB = 17.0  # above the noise's upper quartile, for a segment unlike earlier words

# The log odds of a filler, per unit of log duration, of level and of the vowel's log odds.
DURATION_WEIGHT, LEVEL_WEIGHT, VOWEL_WEIGHT = -8.0, -0.6, 0.4
MAX_VOWEL_LOG_ODDS = 4.0
MAX_ORDER_LOG_ODDS = 4.0  # limits the prior that earlier answers give to the filler's position
AMBIGUOUS_LOG_ODDS = 2.5


@dataclass(frozen=True)
class Candidate:
    segment: Segment
    speech_log_odds: float
    filler_vowel_log_odds: float

    @property
    def filler_score(self) -> float:
        """The log odds of a filler, up to a constant that depends on the caller."""
        vowel = min(max(self.filler_vowel_log_odds, -MAX_VOWEL_LOG_ODDS), MAX_VOWEL_LOG_ODDS)
        return (
            DURATION_WEIGHT * log(self.segment.frame_count)
            + LEVEL_WEIGHT * self.segment.level_db
            + VOWEL_WEIGHT * vowel
        )


@dataclass(frozen=True)
class Selection:
    word: Candidate
    filler: Candidate | None = None
    log_odds: float = 0  # that `word` and `filler` are not the other way round

    @property
    def is_ambiguous(self) -> bool:
        return self.filler is not None and self.log_odds < AMBIGUOUS_LOG_ODDS


class SegmentSelector:
    def __init__(self) -> None:
        self._words: list[Candidate] = []
        self._order_log_odds = 0.0  # positive if this caller's fillers precede the word
        self._min_speech_log_odds = LIKELY_SPEECH_LOG_ODDS  # lowered for an unusual voice
        self._median_level_db = 0.0  # of the last five words

    @property
    def word_count(self) -> int:
        return len(self._words)

    def is_speech(self, candidate: Candidate) -> bool:
        return candidate.speech_log_odds >= self._min_speech_log_odds

    def select_word(self, candidates: Sequence[Candidate]) -> Selection:
        min_db = max(item.segment.level_db for item in candidates) - COUGH_MARGIN_DB
        in_range = [item for item in candidates if item.segment.level_db >= min_db]
        # A long doubtful segment is more likely a very steady vowel than a cough.
        voiced = [
            item
            for item in in_range
            if self.is_speech(item) or item.segment.frame_count > MAX_FILLER_FRAMES
        ] or in_range
        max_db = max(item.segment.level_db for item in voiced)
        eligible = [item for item in voiced if item.segment.level_db >= max_db - CANDIDATE_RANGE_DB]
        first, *later = sorted(eligible, key=lambda item: item.segment.start)
        selection = Selection(first)
        for item in later:
            if (word := selection.word).segment.frame_count > MAX_FILLER_FRAMES:
                break
            log_odds = word.filler_score - item.filler_score + self._order_log_odds
            if item.segment.frame_count > MAX_FILLER_FRAMES:
                log_odds = max(log_odds, AMBIGUOUS_LOG_ODDS)
            pair = (item, word) if log_odds > 0 else (word, item)
            selection = Selection(*pair, abs(log_odds))
        return selection

    def get_wait_frames(self, selection: Selection, margin_db: float) -> int:
        """Return the number of frames to wait after the word ends before accepting it."""
        word = selection.word
        segment, drop_db = word.segment, self._compute_drop_db(word.segment)
        if drop_db > WAIT_DROP_DB or (not self._words and segment.level_db < MIN_FIRST_WORD_DB):
            return UNBOUNDED_FRAMES
        if margin_db < ACCEPT_MARGIN_DB and (not self._words or drop_db > WAIT_DROP_DB / 2):
            return UNBOUNDED_FRAMES
        if not self.is_speech(word):
            return COUGH_WAIT_FRAMES
        if segment.frame_count > MAX_FILLER_FRAMES or selection.filler:
            return 0
        if self._order_log_odds > 0 or len(self._words) < MIN_FLUENT_WORDS:
            return FILLER_WAIT_FRAMES
        is_typical = segment.frame_count >= 0.6 * min(
            word.segment.frame_count for word in self._words
        )
        return 0 if is_typical else FILLER_WAIT_FRAMES

    def is_too_quiet(self, segment: Segment) -> bool:
        return self._compute_drop_db(segment) > MAX_DROP_DB

    def add_word(self, selection: Selection) -> None:
        word = selection.word
        self._words.append(word)
        self._min_speech_log_odds = min(self._min_speech_log_odds, word.speech_log_odds - 1)
        self._median_level_db = median(item.segment.level_db for item in self._words[-5:])
        self.update_filler_order(selection)

    def update_filler_order(self, selection: Selection) -> None:
        if selection.filler:
            log_odds = min(selection.log_odds, MAX_ORDER_LOG_ODDS)
            is_leading = selection.filler.segment.start < selection.word.segment.start
            self._order_log_odds = log_odds if is_leading else -log_odds

    def _compute_drop_db(self, segment: Segment) -> float:
        return self._median_level_db - segment.level_db if self._words else 0
