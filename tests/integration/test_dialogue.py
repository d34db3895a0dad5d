"""The call flow, in virtual time."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.audio.endpointing import Endpointer
from agent.dialogue.actions import (
    CaptureFailed,
    CaptureWord,
    Disconnected,
    DtmfDigit,
    Play,
    PlaybackEnded,
    TransferResult,
    WordCaptured,
    run_dialogue,
)
from agent.dialogue.config import Destinations, DialogueConfig
from agent.dialogue.flow import MAX_CALL_S, Dialogue
from agent.policy.decision import Reason
from agent.service import provisioning, speakers
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store.store import Store
from tests.scripted import run_call
from tests.support import WORDS, FakeClock, enrol_speaker, get_prompts, load_audio

TRANSFER_TARGETS = Destinations("sip:yes@desk", "sip:no@desk", "sip:maybe@desk", "sip:person@desk")
CAPTURE_ERRORS = [*Reason][[*Reason].index("no_audio") : [*Reason].index("no_id")]
TARGET_AUDIO, IMPOSTOR_AUDIO = load_audio("man", 6), load_audio("other-man")


@pytest.fixture
def database_url():
    return None


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "0012345")
    return repository


def invite_speaker(repository, speaker_id="7777"):
    return provisioning.invite_speaker(
        repository.store, "test", Invitation(speaker_id, any_phone=True)
    )


def test_verification_prompt_sequence(repository):
    caller = run_call(repository, ["0012345#"], TARGET_AUDIO)
    assert caller.prompts == ["greeting", "verify_intro", *["word"] * 5, "accept", "goodbye"]
    assert caller.verdict == ("accept", "voice_match")


def test_leading_zeros_are_significant(repository):
    assert run_call(repository, ["12345#"], TARGET_AUDIO).verdict == ("reject", "unknown_id")


def test_enrolment_prompt_sequence(repository):
    caller = run_call(
        repository, ["*", "7777#", f"{invite_speaker(repository)}#", "1"], load_audio("woman", 1, 5)
    )
    setup_prompts = ["greeting", "ask_id", "ask_code", "consent", "enrol_intro"]
    round_prompts = ["word"] * 5
    rounds = [
        *round_prompts,
        *round_prompts,
        "three_more_rounds",
        *round_prompts,
        "two_more_rounds",
        *round_prompts,
        "last_round",
    ]
    assert caller.prompts == [*setup_prompts, *rounds, *round_prompts, "enrolled", "goodbye"]
    assert run_call(repository, ["7777#"], load_audio("woman", 6)).verdict == (
        "accept",
        "voice_match",
    )


def test_type_ahead_dtmf_is_buffered(repository):
    caller = run_call(
        repository, [f"*7777#{invite_speaker(repository)}#1"], load_audio("woman", 1, 5)
    )
    assert caller.verdict == ("enrolled", "voice_stored")


@pytest.mark.parametrize("invalid_entry", ["12#", "1" * 21 + "#", "#", "00123"])
def test_invalid_id_is_reprompted(repository, invalid_entry):
    caller = run_call(repository, [invalid_entry, "0012345#"], TARGET_AUDIO)
    prompts = [prompt for prompt in caller.prompts if prompt != "more_digits"]
    assert prompts[:4] == ["greeting", "bad_id", "menu", "ask_id"]
    assert caller.verdict[0] == "accept"


def test_star_clears_entered_digits(repository):
    assert run_call(repository, ["99*0012345#"], TARGET_AUDIO).verdict[0] == "accept"


def test_missing_id_is_prompted_three_times(repository):
    caller = run_call(repository)
    assert caller.prompts == ["greeting", *["menu", "ask_id"] * 2, "unsure", "seek_help", "goodbye"]
    assert caller.verdict == ("unsure", "no_id")


@pytest.mark.parametrize("fault", CAPTURE_ERRORS)
def test_each_capture_error_has_prompt_and_retry_limit(repository, fault):
    caller = run_call(
        repository,
        ["0012345#"],
        TARGET_AUDIO,
        instead=dict.fromkeys((2, 3, 4), CaptureFailed(fault)),
    )
    assert caller.verdict == ("unsure", fault.value)
    assert caller.word_count == 4
    assert set(caller.prompts) - {"word"} <= set(get_prompts().audio)


def test_word_is_reprompted_after_capture_error(repository):
    caller = run_call(
        repository, ["0012345#"], TARGET_AUDIO, instead={3: CaptureFailed(Reason.TOO_QUIET)}
    )
    assert "too_quiet" in caller.prompts
    assert caller.verdict[0] == "accept"


@pytest.mark.parametrize(
    ("dtmf_entries", "reason"),
    [(["2"], "no_consent"), ([], "no_consent"), (["0"], "asked_for_person")],
)
def test_enrolment_requires_consent(repository, dtmf_entries, reason):
    caller = run_call(
        repository,
        ["*", "7777#", f"{invite_speaker(repository)}#", *dtmf_entries],
        load_audio("woman"),
    )
    assert (caller.verdict, caller.word_count) == (("not_enrolled", reason), 0)


def test_wrong_code_is_limited_to_three_attempts(repository):
    invite_speaker(repository)
    caller = run_call(repository, ["*", "7777#", *["00000000#"] * 5], load_audio("woman"))
    assert caller.prompts.count("ask_code") == 3
    assert (caller.verdict, caller.word_count) == (("not_enrolled", "wrong_code"), 0)


def test_abandoned_enrolment_stores_no_voiceprint(repository):
    dtmf_entries = ["*", "7777#", f"{invite_speaker(repository)}#", "1"]
    for step in range(4):
        run_call(repository, [*dtmf_entries[:step], "."], load_audio("woman"))
    for word_index in range(1, 26):
        assert (
            run_call(
                repository, dtmf_entries, load_audio("woman"), instead={word_index: Disconnected()}
            ).verdict[1]
            == "abandoned"
        )
    assert speakers.get_profile(repository.store, "test", "7777").speaker.revision is None
    assert run_call(repository, dtmf_entries, load_audio("woman")).verdict[0] == "enrolled"


def test_wrong_enrolment_word_is_reprompted(repository):
    recordings = load_audio("woman", 1, 6)
    recordings["o"][0] = load_audio("woman", 7)["e"][0]
    caller = run_call(repository, ["*", "7777#", f"{invite_speaker(repository)}#", "1"], recordings)
    assert (caller.prompts.count("wrong_word"), caller.word_count) == (1, 26)
    assert caller.verdict[0] == "enrolled"


def test_enrolment_with_identical_words_is_rejected(repository):
    same_word_audio = load_audio("woman")["a"]
    recordings = {word: same_word_audio[n:] + same_word_audio[:n] for n, word in enumerate(WORDS)}
    caller = run_call(repository, ["*", "7777#", f"{invite_speaker(repository)}#", "1"], recordings)
    assert caller.verdict == ("not_enrolled", "same_words")


@pytest.mark.parametrize(
    ("recordings", "target_user"), [(TARGET_AUDIO, "yes"), (IMPOSTOR_AUDIO, "no"), (None, "maybe")]
)
def test_each_outcome_transfers_to_its_target(repository, recordings, target_user):
    uri, _, reference = run_call(
        repository, ["0012345#"], recordings, to=TRANSFER_TARGETS
    ).transferred_to.partition(";pehchan-ref=")
    assert (uri, len(bytes.fromhex(reference))) == (f"sip:{target_user}@desk", 16)


@pytest.mark.parametrize(
    "options",
    [{"keys": ["0#"]}, {"keys": ["0"]}, {"keys": ["0012345#"], "instead": {2: DtmfDigit("0")}}],
)
def test_zero_transfers_to_human_agent(repository, options):
    caller = run_call(repository, voice=TARGET_AUDIO, to=TRANSFER_TARGETS, **options)
    assert caller.transferred_to.startswith("sip:person@desk")
    assert caller.verdict == ("unsure", "asked_for_person")


def test_rejected_caller_is_offered_human_agent(repository):
    caller = run_call(
        repository,
        ["0012345#", "0"],
        IMPOSTOR_AUDIO,
        to=Destinations(human_agent="sip:person@desk"),
    )
    assert caller.prompts[-2:] == ["reject", "offer_person"]
    assert caller.transferred_to.startswith("sip:person@desk")


@pytest.mark.parametrize("transfer_result", [False, None])
def test_transfer_failure_or_timeout_plays_error_prompt(repository, transfer_result):
    caller = run_call(
        repository, ["0012345#"], TARGET_AUDIO, to=TRANSFER_TARGETS, transfers=transfer_result
    )
    assert caller.prompts[-3:] == ["transfer_failed", "seek_help", "goodbye"]


class FaultInjectingTransport:
    """Follows the dialogue, but returns `injected_events[n]` from the nth `receive` call."""

    def __init__(self, word_events, injected_events):
        self.clock, self.prompts, self.receive_count = FakeClock(0.0), [], 0
        self._word_events, self._injected_events, self._events = word_events, injected_events, []

    def send(self, command):
        self._events = [PlaybackEnded()]
        if isinstance(command, CaptureWord):
            self._events.append(self._word_events[command.word])
        elif isinstance(command, Play):
            self.prompts += command.prompts
            if {"greeting", "ask_id"} & {*command.prompts}:
                self._events += map(DtmfDigit, "0012345#")

    def receive(self, timeout_s):
        self.receive_count += 1
        event = self._injected_events.get(
            self.receive_count, self._events.pop(0) if self._events else None
        )
        self.clock.sleep(min(timeout_s, 0.5) if event else timeout_s)
        return event


def test_random_events_cause_no_hang_double_decision_or_unscored_accept(tmp_path):
    repository = ModelRepository(Store(Settings(data_dir=tmp_path)))
    word_events = [
        {word: WordCaptured(Endpointer().process_recording(recordings[word][0])) for word in WORDS}
        for recordings in (TARGET_AUDIO, IMPOSTOR_AUDIO)
    ]
    event_strategy = st.sampled_from(
        [
            None,
            PlaybackEnded(),
            Disconnected(),
            Disconnected(True),
            TransferResult(True),
            *map(DtmfDigit, "012*#"),
            *map(CaptureFailed, CAPTURE_ERRORS),
            *word_events[1].values(),
        ]
    )
    outcomes = set()

    @settings(derandomize=True, deadline=None, max_examples=150, database=None)
    @given(st.integers(0, 1), st.dictionaries(st.integers(1, 30), event_strategy, max_size=6))
    def check_invariants(speaker_index, injected_events):
        if not outcomes or "accept" in last_outcome:  # Reset, or the same audio would be a replay.
            provisioning.invite_speaker(
                repository.store, "test", Invitation("0012345", any_phone=True), replace=True
            )
            speakers.delete_speaker(repository.store, "test", "0012345")
            enrol_speaker(repository, "0012345")
        transport, source, decisions = (
            FaultInjectingTransport(word_events[speaker_index], injected_events),
            CallSource("127.0.0.1"),
            [],
        )
        record_writer = CallRecordWriter(
            repository.store, create_record(repository.store, "test", "chaos", source, "")
        )
        announce = record_writer.log_result
        record_writer.log_result = lambda *arguments: (
            decisions.append(arguments) or announce(*arguments)
        )
        session = CallSession(repository, record_writer, source)
        config = DialogueConfig(WORDS, TRANSFER_TARGETS)
        dialogue = Dialogue(config, session, transport.clock, Random(0))
        run_dialogue(dialogue.run(), transport, transport.clock, transport.clock.sleep)
        record = record_writer.record
        assert transport.clock() < MAX_CALL_S
        assert len(decisions) == 1 or not (decisions or "verify_intro" in transport.prompts)
        if "accept" in transport.prompts or record.outcome == "accept":
            assert (speaker_index, record.outcome) == (0, "accept")
            assert record.score >= record.threshold
        outcomes.add(record.outcome)
        last_outcome[:] = [record.outcome]
        speakers.unlock_speaker(repository.store, "test", "0012345")

    last_outcome = []
    check_invariants()
    assert outcomes >= {"accept", "reject", "unsure"}
