"""DTMF entry: pauses between digits, `id_lengths`, and routing invited callers to enrolment."""

from collections import deque

import pytest

from agent.dialogue.actions import DtmfDigit, Play, PlaybackEnded, run_dialogue
from agent.dialogue.input_collection import CallAborted, InputCollector
from agent.errors import InputError
from agent.service import provisioning
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.settings import Settings
from agent.store.store import Store
from tests.scripted import run_call
from tests.support import FakeClock, enrol_speaker, load_audio

PHONE = "+923001234567"


@pytest.fixture
def database_url():
    return None


@pytest.fixture
def cnic_repository(tmp_path):
    store = Store(Settings(data_dir=tmp_path, id_lengths="11, 13"))
    yield ModelRepository(store)
    store.close()


class TimedDtmfTransport:
    """Sends each digit after its pause in `pauses_s`. Prompts have zero duration."""

    def __init__(self, digits, pauses_s):
        self.clock, self.prompts, event_time = FakeClock(0.0), [], 0.0
        self._events = deque([(0.0, PlaybackEnded())])
        for digit, pause_s in zip(digits, pauses_s, strict=True):
            self._events.append((event_time := event_time + pause_s, DtmfDigit(digit)))

    def send(self, command):
        if isinstance(command, Play) and command.prompts:
            self.prompts += command.prompts
            self._events.appendleft((self.clock(), PlaybackEnded()))

    def receive(self, timeout_s):
        if self._events and self._events[0][0] <= self.clock() + timeout_s:
            self.clock.now, event = self._events.popleft()
            return event
        return self.clock.sleep(timeout_s)

    def collect_digits(self, lengths=()):
        entries = []

        def generate_actions():
            entries.append((yield from InputCollector(self.clock, print).read_digits(lengths)))

        run_dialogue(generate_actions(), self, self.clock, self.clock.sleep)
        return entries[0]


@pytest.mark.parametrize("pause_s", [0.2, 4, 5.5])
def test_id_with_leading_zero_can_be_entered_slowly(pause_s):
    assert TimedDtmfTransport("0300123#", [pause_s] * 8).collect_digits() == "0300123"


@pytest.mark.parametrize("pause_s", [9, 15])
def test_long_pause_preserves_entered_digits(pause_s):
    transport = TimedDtmfTransport("35201234#", [1, 1, 1, 1, pause_s, 1, 1, 1, 1])
    assert (transport.collect_digits(), transport.prompts) == ("35201234", ["more_digits"])


@pytest.mark.parametrize("digits", ["0#", "0"])
def test_single_zero_requests_human_agent(digits):
    with pytest.raises(CallAborted):
        TimedDtmfTransport(digits, [1] * len(digits)).collect_digits()


def test_max_length_id_needs_no_terminator():
    transport = TimedDtmfTransport("3520112345671", [1] * 13)
    assert (transport.collect_digits([11, 13]), transport.prompts) == ("3520112345671", [])
    assert transport.clock() <= 13 + 3


def test_shorter_valid_length_does_not_truncate_slow_entry():
    assert TimedDtmfTransport("3520112345671", [5] * 13).collect_digits([11, 13]) == "3520112345671"


def test_invalid_id_length_is_reprompted_before_verification(cnic_repository):
    enrol_speaker(cnic_repository, "3520112345671")
    caller = run_call(cnic_repository, ["352011234567#", "3520112345671"], load_audio("man", 6))
    assert caller.prompts[:2] == ["greeting", "bad_id"]
    assert caller.verdict == ("accept", "voice_match")


def test_invitation_rejects_invalid_id_length(cnic_repository):
    with pytest.raises(InputError, match="has 12 digits, and this site's have 11 or 13"):
        provisioning.invite_speaker(
            cnic_repository.store, "test", Invitation("352011234567", any_phone=True)
        )


@pytest.mark.parametrize("digits", ["7777#", "*7777#"])
def test_invited_phone_number_is_routed_to_enrolment(repository, digits):
    code = provisioning.invite_speaker(
        repository.store, "test", Invitation.from_input("7777", [PHONE], False)
    )
    caller = run_call(
        repository, [digits, f"{code}#", "1"], load_audio("woman", 1, 5), number=PHONE
    )
    assert caller.prompts[0] == "greeting_invited"
    assert caller.verdict == ("enrolled", "voice_stored")


@pytest.mark.parametrize("phone_number", [None, "+923007654321"])
def test_invitation_is_not_disclosed_to_other_callers(repository, phone_number):
    provisioning.invite_speaker(
        repository.store, "test", Invitation.from_input("7777", [PHONE], False)
    )
    invited_caller, unknown_caller = (
        run_call(repository, [k], load_audio("woman"), number=phone_number)
        for k in ("7777#", "8888#")
    )
    assert (
        invited_caller.prompts[:7]
        == unknown_caller.prompts[:7]
        == ["greeting", "verify_intro", *["word"] * 5]
    )
