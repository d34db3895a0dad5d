"""A call in virtual time with real audio, through the media channel, dialogue and session."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.audio.pcm import FRAME_SAMPLES, FrameBuffer
from agent.audio.prompts import PromptCatalogue
from agent.audio.utterance import Utterance
from agent.dialogue import actions
from agent.dialogue.actions import run_dialogue
from agent.dialogue.config import DialogueConfig
from agent.dialogue.flow import Dialogue
from agent.media.channel import MediaChannel
from agent.records import CallRecord
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from testbed.rtp_endpoint import PCMA, decode_g711, encode_g711

MAX_DURATION_S = 200
_INPUT_PROMPT_PREFIXES = ("greeting", "ask_", "consent")


@dataclass(frozen=True, eq=False)
class CallerResponse:
    """A caller's audio in response to one word prompt."""

    samples: FloatArray
    start_s: float  # Relative to the end of the beep; negative if the caller starts early.
    word_end_s: float  # Relative to the start of `samples`.


@dataclass(frozen=True)
class SimulationResult:
    record: CallRecord
    utterances: list[tuple[str, Utterance]]
    prompts: list[str]
    endpoint_delay_s: float  # From the end of the last word to its detection.
    duration_s: float


class _SimulatedTransport:
    def __init__(
        self,
        catalogue: PromptCatalogue,
        dtmf_entries: Sequence[str],
        respond: Callable[[str], CallerResponse],
        background: FloatArray,
    ) -> None:
        self._dtmf_entries, self._respond = deque(dtmf_entries), respond
        self._rx_buffer, self._tx_queue = FrameBuffer(), deque[bytes]()
        self._events: deque[actions.Event] = deque()
        self._channel = MediaChannel(
            catalogue, "ur", self._rx_buffer, self._tx_queue, self._events.append, self.get_time
        )
        self._channel.has_audio = True
        self._audio, self._sample_index = np.resize(background, MAX_DURATION_S * SAMPLE_RATE), 0
        self._word, self._word_end_s = "", 0.0
        self.utterances: list[tuple[str, Utterance]] = []
        self.prompts: list[str] = []
        self.endpoint_delay_s = 0.0

    def get_time(self) -> float:
        return self._sample_index / SAMPLE_RATE

    def sleep(self, seconds: float) -> None:
        for _ in range(int(np.ceil(seconds * SAMPLE_RATE / FRAME_SAMPLES))):
            self._process_frame()

    def send(self, command: actions.Command) -> None:
        if not isinstance(command, actions.Play | actions.CaptureWord):
            return
        self._channel.handle_command(command)
        dtmf_events = [event for event in self._events if isinstance(event, actions.DtmfDigit)]
        self._events.clear()  # The other events belong to the prompt that was just replaced.
        self._events.extend(dtmf_events)
        if isinstance(command, actions.CaptureWord):
            self._word, response = command.word, self._respond(command.word)
            start = (
                self._sample_index
                + len(self._tx_queue) * FRAME_SAMPLES
                + int(response.start_s * SAMPLE_RATE)
            )
            segment = self._audio[start : start + len(response.samples)]
            segment += response.samples[: len(segment)]
            self._word_end_s = start / SAMPLE_RATE + response.word_end_s
        elif command.prompts:
            self.prompts += command.prompts
            if self._dtmf_entries and command.prompts[-1].startswith(_INPUT_PROMPT_PREFIXES):
                self._events.extend(map(actions.DtmfDigit, self._dtmf_entries.popleft()))

    def receive(self, timeout_s: float) -> actions.Event | None:
        deadline = self.get_time() + timeout_s
        while not self._events and self.get_time() < deadline:
            self._process_frame()
        event = self._events.popleft() if self._events else None
        if isinstance(event, actions.WordCaptured):
            self.utterances.append((self._word, event.utterance))
            self.endpoint_delay_s = self.get_time() - self._word_end_s
        return event

    def _process_frame(self) -> None:
        frame = self._audio.take(
            np.arange(self._sample_index, self._sample_index + FRAME_SAMPLES), mode="wrap"
        )
        self._sample_index += FRAME_SAMPLES
        self._rx_buffer.put(
            (decode_g711(encode_g711(frame, PCMA), PCMA) * 32768).astype("<i2").tobytes()
        )
        if self._tx_queue:
            self._tx_queue.popleft()
        self._channel.poll_audio()


def simulate_call(
    repository: ModelRepository,
    catalogue: PromptCatalogue,
    dtmf_entries: Sequence[str],
    respond: Callable[[str], CallerResponse],
    background: FloatArray,
    seed: int = 0,
) -> SimulationResult:
    """Run a call that sends one of `dtmf_entries` per input prompt, with `background` mixed in."""
    store, source = repository.store, CallSource("127.0.0.1")
    transport = _SimulatedTransport(catalogue, dtmf_entries, respond, background)
    record_writer = CallRecordWriter(store, create_record(store, "virtual", "virtual", source, ""))
    config = DialogueConfig(store.settings.words, id_lengths=store.settings.id_lengths)
    session = CallSession(repository, record_writer, source)
    dialogue = Dialogue(config, session, transport.get_time, Random(seed))
    run_dialogue(dialogue.run(), transport, transport.get_time, transport.sleep)
    record_writer.end_call()
    return SimulationResult(
        record_writer.record,
        transport.utterances,
        transport.prompts,
        transport.endpoint_delay_s,
        transport.get_time(),
    )
