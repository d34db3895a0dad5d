"""Prompt playback, and collection of DTMF digits and spoken words."""

from collections.abc import Callable, Sequence

from agent.audio.utterance import Utterance
from agent.dialogue.actions import (
    CaptureFailed,
    CaptureWord,
    Disconnected,
    DtmfDigit,
    Event,
    Play,
    PlaybackEnded,
    Steps,
    WaitForEvent,
    WordCaptured,
)
from agent.identifiers import MAX_ID_LENGTH
from agent.policy.decision import Reason

MAX_ATTEMPTS = 3
FIRST_DIGIT_S, INTER_DIGIT_S, LAST_DIGIT_S = 6.0, 8.0, 3.0  # DTMF timeouts.
PLAYBACK_TIMEOUT_S = 60.0  # Playback is paused while the call is on hold.

_ERROR_PROMPTS = {Reason.NO_AUDIO: "no_speech", Reason.INTERRUPTED: "try_again"}


class CallAborted(Exception):
    """The call flow ends early, for `reason`."""

    def __init__(self, reason: Reason, is_hung_up: bool = False) -> None:
        self.reason, self.is_hung_up = reason, is_hung_up


class InputCollector:
    def __init__(self, clock: Callable[[], float], log_event: Callable[..., None]) -> None:
        self.clock, self.log_event = clock, log_event
        self.deadline = float("inf")  # For the whole call.
        self.captured_at = 0.0

    def wait_for_event(self, deadline: float) -> Steps[Event | None]:
        if self.clock() >= self.deadline:
            raise CallAborted(Reason.INTERRUPTED)
        event = (yield from WaitForEvent(deadline)) if self.clock() < deadline else None
        if isinstance(event, Disconnected):
            raise CallAborted(
                Reason.SERVICE_ERROR if event.is_internal_error else Reason.ABANDONED,
                is_hung_up=True,
            )
        return event

    def read_digit(self, timeout_s: float, is_playing: bool = True) -> Steps[str | None]:
        """Return the first digit within `timeout_s` of the end of playback, with barge-in."""
        deadline = self.clock() + (PLAYBACK_TIMEOUT_S if is_playing else timeout_s)
        while event := (yield from self.wait_for_event(deadline)):
            if isinstance(event, DtmfDigit):
                if is_playing:
                    yield from Play()
                return event.digit
            if is_playing and isinstance(event, PlaybackEnded):
                deadline, is_playing = self.clock() + timeout_s, False
        return None

    def wait_for_playback(self) -> Steps[None]:
        if (yield from self.read_digit(0)) == "0":
            raise CallAborted(Reason.ASKED_FOR_PERSON)

    def play_prompts(self, *prompts: str) -> Steps[None]:
        yield from Play(prompts)
        yield from self.wait_for_playback()

    def read_digits(
        self, lengths: Sequence[int] = (), timeout_s: float = FIRST_DIGIT_S
    ) -> Steps[str | None]:
        """Return the digits before `#`, `*` if it comes first, or None if there is no input.

        An unterminated entry gives "", unless its length is in `lengths`.
        """
        digit = yield from self.read_digit(timeout_s)
        if digit in (None, "*"):
            return digit
        digits = ""
        for _ in range(4 * MAX_ID_LENGTH):
            if digit is None or digit == "#":
                break
            digits = "" if digit == "*" else digits + digit
            digit = yield from self._read_next_digit(digits, lengths)
        if digits == "0":
            raise CallAborted(Reason.ASKED_FOR_PERSON)
        return digits if digit == "#" or len(digits) in lengths else ""

    def _read_next_digit(self, digits: str, lengths: Sequence[int]) -> Steps[str | None]:
        """On a timeout with an incomplete entry, prompt once for more digits."""
        is_max_length = len(digits) == max(lengths, default=-1)
        digit = yield from self.read_digit(
            LAST_DIGIT_S if is_max_length else INTER_DIGIT_S, is_playing=False
        )
        if digit is not None or len(digits) in lengths:
            return digit
        yield from Play(("more_digits",))
        return (yield from self.read_digit(LAST_DIGIT_S if digits == "0" else INTER_DIGIT_S))

    def read_word(self, word: str) -> Steps[Utterance]:
        """Capture `word`. Only capture errors are retried, so a retry leaks no score."""
        remaining_count = MAX_ATTEMPTS
        while True:
            result = yield from self._capture_word(word)
            if isinstance(result, Utterance):
                self.captured_at = self.clock()
                return result
            self.log_event("word_missed", word=word, fault=result.value)
            if not (remaining_count := remaining_count - 1):
                raise CallAborted(result)
            yield from self.play_prompts(_ERROR_PROMPTS.get(result, result.value))

    def _capture_word(self, word: str) -> Steps[Utterance | Reason]:
        yield from CaptureWord(word)
        deadline = self.clock() + PLAYBACK_TIMEOUT_S
        while event := (yield from self.wait_for_event(deadline)):
            match event:
                case PlaybackEnded():
                    self.log_event("listening", word=word)
                case WordCaptured(utterance):
                    return utterance
                case CaptureFailed(error):
                    return error
                case DtmfDigit("0"):
                    raise CallAborted(Reason.ASKED_FOR_PERSON)
        raise CallAborted(Reason.INTERRUPTED)
