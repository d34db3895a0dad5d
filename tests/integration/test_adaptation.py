"""Model adaptation after a manager confirms that a rejected call was the target speaker."""

import numpy as np
import pytest

from agent.errors import InputError
from agent.policy.roles import Role
from agent.service import speakers, watchlist
from agent.service.adaptation import confirm_call
from agent.service.calibration import set_threshold
from agent.service.verification import verify_recordings
from tests.integration.test_api import create_client, create_session
from tests.scripted import run_call
from tests.support import (
    enrol_speaker,
    find_call,
    load_audio,
    read_audit,
    run_cli,
    simulate_channel,
    update_settings,
)

HOME_PHONE = "+923001234567"


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234")
    return repository


def compute_score(repository, utterance_index):
    return verify_recordings(
        repository, "test", "1234", load_audio("man", utterance_index, utterance_index)
    ).score


def make_rejected_call(repository, recordings=None, dtmf_entries=("1234#",), **options):
    """Return the ID of a target speaker's call that scores too low for a second round."""
    set_threshold(repository, "test", compute_score(repository, 6) + 1.25)
    record = run_call(
        repository, dtmf_entries, recordings or load_audio("man", 6, 7), **options
    ).record
    assert record.outcome == "reject"
    return record.id


def get_profile(repository):
    return speakers.get_profile(repository.store, "test", "1234")


def test_confirmation_unlocks_adapts_and_can_be_rolled_back(repository):
    for _ in range(4):
        run_call(repository, ["1234#"], load_audio("other-man"))
    initial_score, rejected_call_id = compute_score(repository, 6), make_rejected_call(repository)
    assert get_profile(repository).lockout.locked
    confirm_call(repository, "manager", "1234", rejected_call_id)
    assert (
        get_profile(repository).lockout.locked,
        get_profile(repository).lockout.attempts_left,
    ) == (
        False,
        1,
    )
    assert compute_score(repository, 6) > initial_score
    assert ("manager", "confirm", rejected_call_id) in [
        (e.actor, e.action, e.detail) for e in read_audit(repository.store, "1234")
    ]
    with pytest.raises(InputError, match="confirmed already"):
        confirm_call(repository, "manager", "1234", rejected_call_id)
    set_threshold(repository, "test", None)
    assert (
        run_call(repository, ["1234#"], simulate_channel(load_audio("man", 6, 6))).verdict[1]
        == "replay"
    )
    speakers.unlock_speaker(repository.store, "test", "1234")
    speakers.roll_back_model(repository.store, "test", "1234")
    assert compute_score(repository, 6) == initial_score


def test_shared_phone_confirmation_applies_to_best_match(repository):
    enrol_speaker(repository, "5001", "man", [HOME_PHONE])
    enrol_speaker(repository, "5002", "woman", [HOME_PHONE])
    rejected_call_id = make_rejected_call(repository, dtmf_entries=(), number=HOME_PHONE)
    with pytest.raises(InputError, match="did not claim to be 5002"):
        confirm_call(repository, "manager", "5002", rejected_call_id)
    confirm_call(repository, "manager", "5001", rejected_call_id)
    assert speakers.get_profile(repository.store, "test", "5001").speaker.refreshed_at


def test_ineligible_calls_cannot_be_confirmed(repository, clock):
    enrol_speaker(repository, "5678")
    model = repository.load_voiceprints([get_profile(repository).speaker])[0].model
    recordings = load_audio("man", 8, 8)
    refusals = [
        (
            "only a call whose voice did not match",
            run_call(repository, ["1234#"], load_audio("man", 9)).record.id,
        ),
        ("nowhere near", run_call(repository, ["1234#"], load_audio("woman")).record.id),
        ("a recording", run_call(repository, ["1234#"], load_audio("man", 1, 1)).record.id),
        ("did not claim to be 1234", make_rejected_call(repository, dtmf_entries=["5678#"])),
        ("on the watchlist", marked_call_id := make_rejected_call(repository)),
    ]
    set_threshold(repository, "test", compute_score(repository, 6) + 1.25)
    refusals += [
        (
            "a recording",
            run_call(repository, ["1234#"], simulate_channel(load_audio("man", 2, 2))).record.id,
        )
    ]
    wrong_word_call_id = make_rejected_call(
        repository, recordings | {"a": load_audio("man", 7)["o"]}
    )
    watchlist.mark_call(repository, "test", marked_call_id)
    for message, call_id in refusals:
        with pytest.raises(InputError, match=message):
            confirm_call(repository, "manager", "1234", call_id)
    set_threshold(repository, "test", find_call(repository.store, wrong_word_call_id).score + 1.25)
    with pytest.raises(InputError, match="words are not"):
        confirm_call(repository, "manager", "1234", wrong_word_call_id)
    assert np.array_equal(
        repository.load_voiceprints([get_profile(repository).speaker])[0].model, model
    )


def test_call_before_enrolment_cannot_be_confirmed(repository, clock):
    rejected_call_id = make_rejected_call(repository)
    clock.sleep(60)
    enrol_speaker(repository, "1234", replace=True)
    with pytest.raises(InputError, match="enrolled again since"):
        confirm_call(repository, "manager", "1234", rejected_call_id)


@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize("interface", ["command", "api", "console"])
def test_each_interface_confirms_call(repository, interface):
    rejected_call_id = make_rejected_call(repository)
    update_settings(repository.store, require_approval=False)
    if interface == "command":
        assert (
            run_cli(
                repository.store.settings.data_dir, "speakers", "confirm", "1234", rejected_call_id
            ).returncode
            == 0
        )
    elif interface == "api":
        assert (
            create_client(repository.store, Role.MANAGE)
            .post(f"/v1/speakers/1234/confirm/{rejected_call_id}")
            .is_success
        )
    else:
        console, action_url = (
            create_session(repository.store, Role.MANAGE),
            f"/speakers/{repository.store.get_ref('1234')}/confirm/{rejected_call_id}",
        )
        assert action_url in console.get(f"/calls/{rejected_call_id}").text
        html = console.post(action_url, data={"token": console.token}, follow_redirects=True).text
        assert (action_url in html, "Confirmed as the customer" in html) == (False, True)
    assert get_profile(repository).lockout.attempts_left == 5


def test_confirmation_clears_lockout_renewed_by_call(repository, clock):
    for _ in range(5):
        run_call(repository, ["1234#"], load_audio("other-man"))
    clock.sleep(16 * 60)
    rejected_call_id = make_rejected_call(repository)
    assert get_profile(repository).lockout.locked
    confirm_call(repository, "manager", "1234", rejected_call_id)
    assert get_profile(repository).lockout.attempts_left == 1
