"""A caller in virtual time, against the real dialogue, engine and store. There is no SIP."""

from collections import deque
from itertools import cycle
from random import Random

from agent.audio.endpointing import Endpointer
from agent.audio.utterance import Utterance
from agent.dialogue.actions import (
    CaptureFailed,
    CaptureWord,
    Disconnected,
    DtmfDigit,
    Play,
    PlaybackEnded,
    Transfer,
    TransferResult,
    WordCaptured,
    run_dialogue,
)
from agent.dialogue.config import Destinations, DialogueConfig, IvrParameters
from agent.dialogue.flow import Dialogue
from agent.policy.decision import Reason
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from tests.support import WORDS, FakeClock


class ScriptedCaller:
    """Sends the next DTMF entry of `keys` at each input prompt, and speaks `voice`.

    `instead` maps a word request's 1-based index to an event, or to a function to call first.
    """

    def __init__(self, keys=(), voice=None, instead=None, transfers=True):
        self.clock, self.prompts, self.prompt_times, self.transferred_to = (
            FakeClock(0.0),
            [],
            [],
            None,
        )
        self._entries, self._overrides, self._transfer_result = (
            deque(keys),
            instead or {},
            transfers,
        )
        self._recordings = {word: cycle(clips) for word, clips in (voice or {}).items()}
        self._endpointer, self._events = Endpointer(), deque()
        self.word_count = 0

    def send(self, command):
        if isinstance(command, Play | CaptureWord):
            self._events = deque(e for e in self._events if isinstance(e, DtmfDigit | Disconnected))
        if isinstance(command, Play) and command.prompts:
            self._record_prompts(*command.prompts)
            self._events.append(PlaybackEnded())
            if self._entries and command.prompts[-1].startswith(
                ("greet", "ask", "consent", "pilot", "callback", "offer", "en/")
            ):
                self._events += [
                    Disconnected() if k == "." else DtmfDigit(k) for k in self._entries.popleft()
                ]
        elif isinstance(command, CaptureWord):
            self._record_prompts("word")
            self.word_count += 1
            self._events += [PlaybackEnded(), self._get_response(command.word)]
        elif isinstance(command, Transfer):
            self.transferred_to = command.uri
            if self._transfer_result is not None:
                self._events.append(TransferResult(self._transfer_result))

    def receive(self, timeout_s):
        self.clock.sleep(min(timeout_s, 0.001) if self._events else timeout_s)
        return self._events.popleft() if self._events else None

    def _record_prompts(self, *prompts):
        self.prompts += prompts
        self.prompt_times.append(round(self.clock(), 3))

    def _get_response(self, word):
        event = self._overrides.get(self.word_count)
        if callable(event):
            event = event()
        if event:
            return event
        if word not in self._recordings:
            return CaptureFailed(Reason.NO_SPEECH)
        result = self._endpointer.process_recording(next(self._recordings[word]))
        return WordCaptured(result) if isinstance(result, Utterance) else CaptureFailed(result)


def run_call(
    repository,
    keys=(),
    voice=None,
    number=None,
    to=None,
    host="127.0.0.1",
    name="",
    given=None,
    callback=None,
    **options,
):
    """Return the caller, with `record` (the stored call) and `verdict` added.

    `callback` is a ClaimedCallback, which the caller answers.
    """
    caller, source = (
        ScriptedCaller(keys, voice, **options),
        CallSource(host, number),
    )
    writer = CallRecordWriter(
        repository.store, create_record(repository.store, "test", "scripted", source, name)
    )
    if callback:
        writer, source = callback.writer, callback.source
        given = IvrParameters(callback.speaker_id, language=callback.language)
    writer.start()
    settings = repository.store.settings
    config = DialogueConfig(
        WORDS, to or Destinations(), settings.id_lengths, settings.languages, settings.pilot
    )
    session = CallSession(repository, writer, source, {"ur": "ur:1", "en": "en:2"})
    dialogue = Dialogue(config, session, caller.clock, Random(0), given)
    run_dialogue(dialogue.run(bool(callback)), caller, caller.clock, caller.clock.sleep)
    writer.end_call()
    caller.record = writer.record
    caller.verdict = writer.record.outcome, writer.record.reason
    return caller
