"""One call's audio, independent of SIP: prompt playback, endpointing and DTMF detection."""

from collections import deque
from collections.abc import Callable

from agent.audio.dtmf import InbandDtmfDetector
from agent.audio.endpointing import Endpointer
from agent.audio.pcm import FRAME_SAMPLES, FrameBuffer
from agent.audio.prompts import PromptCatalogue
from agent.audio.utterance import Utterance
from agent.dialogue.actions import (
    CaptureFailed,
    CaptureWord,
    DtmfDigit,
    Event,
    Play,
    PlaybackEnded,
    WordCaptured,
)
from agent.policy.decision import Reason

MAX_DIGITS, RATE_WINDOW_S = 80, 2.0  # Or a DTMF flood could fail its own call at no cost.
DUPLICATE_WINDOW_S = 3.0  # Measured from the last digit received by any method.


class DtmfDeduplicator:
    def __init__(self) -> None:
        self._recent_digits: list[
            tuple[str, set[str]]
        ] = []  # Each digit with the methods that sent it.
        self._last_digit_at = float("-inf")
        self._accepted_at = deque([self._last_digit_at] * MAX_DIGITS, MAX_DIGITS)

    def is_new(self, digit: str, method: str, now: float) -> bool:
        if now - self._last_digit_at > DUPLICATE_WINDOW_S:
            self._recent_digits.clear()
        self._last_digit_at = now
        for recent_digit, methods in self._recent_digits:
            if recent_digit == digit and method not in methods:
                methods.add(method)
                return False
        if now - self._accepted_at[0] < RATE_WINDOW_S:
            return False
        self._accepted_at.append(now)
        self._recent_digits = [*self._recent_digits[-40:], (digit, {method})]
        return True


BATCH_FRAMES = 10  # In-band DTMF detection interval, until an out-of-band digit arrives.
MAX_BATCH_FRAMES = 100


class MediaChannel:
    """The RTP session fills `rx_buffer` and drains `tx_queue`. `poll_audio` emits the events."""

    def __init__(
        self,
        catalogue: PromptCatalogue,
        language: str,
        rx_buffer: FrameBuffer,
        tx_queue: deque[bytes],
        on_event: Callable[[Event], None],
        clock: Callable[[], float],
    ) -> None:
        self._catalogue, self.language = catalogue, language
        self._rx_buffer, self._tx_queue = rx_buffer, tx_queue
        self._on_event, self._clock = on_event, clock
        self._endpointer = Endpointer()
        self._inband_detector: InbandDtmfDetector | None = InbandDtmfDetector()
        self._deduplicator = DtmfDeduplicator()
        self._is_playing = self._is_listening = False
        self.has_audio = False  # Whether any RTP has been received.

    def handle_command(self, command: Play | CaptureWord) -> None:
        self._is_listening = False
        self._analyse_audio()
        if isinstance(command, CaptureWord):
            self._endpointer.begin_word(
                self._catalogue.prompt_sets[self.language].echo_references[command.word]
            )
            self._is_listening = True
        prompt_names = command.prompts if isinstance(command, Play) else [f"word_{command.word}"]
        self._tx_queue.clear()
        self._tx_queue.extend(self._catalogue.get_frames(self.language, prompt_names))
        self._is_playing = bool(prompt_names)

    def poll_audio(self) -> None:
        if self._is_playing and not self._tx_queue:
            self._is_playing = False
            self._on_event(PlaybackEnded())
        if len(self._rx_buffer) and self.count_frames_until_due() <= 0:
            self._analyse_audio()

    def count_frames_until_due(self) -> int:
        """Return how many more frames must arrive before `poll_audio` analyses the audio."""
        frame_count = BATCH_FRAMES
        if self._is_listening:
            word_frames = -(-self._endpointer.required_sample_count // FRAME_SAMPLES)
            frame_count = min(
                word_frames, BATCH_FRAMES if self._inband_detector else MAX_BATCH_FRAMES
            )
        return frame_count - len(self._rx_buffer)

    def handle_digit(self, digit: str, method: str) -> None:
        """An RFC 4733 or INFO digit disables in-band detection, since a gateway may send both."""
        if method != "tone":
            self._inband_detector = None
        if self._deduplicator.is_new(digit, method, self._clock()):
            self._on_event(DtmfDigit(digit))

    def interrupt_listening(self) -> None:
        """Report an interruption after a hold or local stall, which truncates word or prompt."""
        if self._is_listening:
            self._tx_queue.clear()
            self._is_playing = self._is_listening = False
            self._on_event(CaptureFailed(Reason.INTERRUPTED))

    def _analyse_audio(self) -> None:
        if not (self._inband_detector or self._is_listening):
            self._rx_buffer.clear()
            return
        samples = self._rx_buffer.drain_samples()
        for digit in self._inband_detector.push_samples(samples) if self._inband_detector else "":
            self.handle_digit(digit, "tone")
        result = self._endpointer.push_samples(samples) if self._is_listening else None
        if result is not None:
            self._is_listening = False
            if isinstance(result, Utterance):
                self._on_event(WordCaptured(result))
            else:
                self._on_event(CaptureFailed(result if self.has_audio else Reason.NO_AUDIO))
