"""The watchlist and the audio retained for disputes, on both databases."""

import io
import threading

import numpy as np
import pytest
import soundfile as sf

from agent.dialogue.config import Destinations
from agent.errors import InputError, NotFound
from agent.recognition import identification
from agent.recognition.utterance_set import RecordedCaller
from agent.service import model_repository, provisioning, speakers, utterance_storage, watchlist
from agent.service.enrolment import enrol_recordings
from agent.service.model_repository import ModelRepository
from agent.service.provisioning import Invitation
from agent.service.verification import verify_recordings
from agent.service.watchlist import MarkResult
from agent.store import schema
from agent.store.store import DAY_S, Store
from tests.scripted import run_call
from tests.support import (
    enrol_speaker,
    load_audio,
    read_audit,
    read_rows,
    run_cli,
    run_maintenance,
    simulate_channel,
    write_audio,
)


@pytest.fixture
def repository(repository):
    enrol_speaker(repository, "1234")
    return repository


def make_marked_call(repository, speaker="other-man", utterance_index=9, linked_call_id=None):
    call_id = run_call(repository, ["1234#"], load_audio(speaker, utterance_index)).record.id
    watchlist.mark_call(repository, "clerk", call_id, linked_call_id)
    return call_id


def is_suspended(repository, speaker_id):
    return (
        speakers.get_profile(repository.store, "test", speaker_id).speaker.suspended_at is not None
    )


def load_model(repository):
    return repository.load_voiceprints(
        [speakers.get_profile(repository.store, "test", "1234").speaker]
    )[0].model


def test_watchlisted_speaker_is_flagged_on_later_calls_and_enrolments(repository, clock):
    fraud_call_id = run_call(repository, ["1234#"], load_audio("other-man", 9)).record.id
    run_call(repository, ["1234#"], load_audio("woman"))
    watchlist.mark_call(repository, "test", fraud_call_id)
    clock.sleep(31 * DAY_S)
    run_maintenance(repository.store)
    assert [(row.id, row.kind) for row in read_rows(repository, schema.suspects)] == [
        (fraud_call_id, "fraud")
    ]

    assert (
        run_call(repository, ["9999#"], load_audio("other-man", 6)).record.details.watchlist
        == fraud_call_id
    )
    assert not run_call(repository, ["1234#"], load_audio("man", 6)).record.flagged
    code = provisioning.invite_speaker(repository.store, "test", Invitation("7777", any_phone=True))
    assert run_call(
        repository, ["*", "7777#", f"{code}#", "1"], load_audio("other-man", 1, 5)
    ).record.flagged
    invitation = Invitation("8888", any_phone=True)
    assert (
        enrol_recordings(
            repository, "test", invitation, load_audio("other-man", 1, 5)
        ).watchlist_call_id
        == fraud_call_id
    )
    watchlist.unmark_call(repository.store, "test", fraud_call_id)
    assert not run_call(repository, ["9999#"], load_audio("other-man", 7)).record.flagged
    assert read_rows(repository, schema.fraud_models) == []


def test_linked_calls_share_one_model_and_raise_match_score(repository):
    first_call_id = make_marked_call(repository)
    single_details = run_call(repository, ["9999#"], load_audio("other-man", 1)).record.details
    make_marked_call(
        repository,
        utterance_index=8,
        linked_call_id=make_marked_call(
            repository, utterance_index=7, linked_call_id=first_call_id
        ),
    )
    merged_details = run_call(repository, ["9999#"], load_audio("other-man", 1)).record.details
    assert merged_details.watchlist_score > single_details.watchlist_score > 3
    assert len(read_rows(repository, schema.fraud_models)) == 1
    entries = watchlist.list_entries(repository.store)
    assert {(m.voice, m.marked_by, m.claimed_id) for m in entries} == {
        (first_call_id, "clerk", "***4")
    }
    with pytest.raises(InputError, match="not on the watchlist"):
        make_marked_call(repository, utterance_index=6, linked_call_id="nothing")


def test_marked_replay_flags_no_calls_and_is_deleted_with_speaker(repository):
    caller = run_call(repository, ["1234#"], simulate_channel(load_audio("man", 1)))
    assert caller.verdict == ("reject", "replay")
    watchlist.mark_call(repository, "test", caller.record.id)
    assert not run_call(repository, ["9999#"], load_audio("man", 7)).record.flagged
    speakers.delete_speaker(repository.store, "test", "1234")
    assert read_rows(repository, schema.suspects) == read_rows(repository, schema.marks) == []


def test_marking_an_accepted_call_rejects_that_voice_on_every_account(repository):
    enrol_speaker(repository, "5678")
    accepted_caller = run_call(repository, ["1234#"], load_audio("man", 6))
    assert accepted_caller.verdict[0] == "accept"
    assert watchlist.mark_call(repository, "test", accepted_caller.record.id) == MarkResult(
        True, "1234"
    )
    assert is_suspended(repository, "1234") and not is_suspended(repository, "5678")

    transfer_targets = Destinations(accept="sip:serve@x", reject="sip:reject@x")
    for speaker_id, utterance_index in (("1234", 7), ("5678", 8)):
        caller = run_call(
            repository, [f"{speaker_id}#"], load_audio("man", utterance_index), to=transfer_targets
        )
        assert (caller.verdict, caller.record.flagged) == (("reject", "watchlist"), True)
        assert caller.transferred_to.startswith("sip:reject")
        assert is_suspended(repository, speaker_id)
    assert run_call(repository, ["1234#"], load_audio("woman", 6)).verdict == (
        "reject",
        "suspended",
    )

    enrol_speaker(repository, "1234", "woman", replace=True)
    assert run_call(repository, ["1234#"], load_audio("woman", 7)).verdict[0] == "accept"


def test_verify_command_rejects_a_listed_voice_on_another_account(repository):
    enrol_speaker(repository, "5678")
    watchlist.mark_call(
        repository, "test", run_call(repository, ["1234#"], load_audio("man", 6)).record.id
    )
    decision = verify_recordings(repository, "test", "5678", load_audio("man", 7))
    assert (decision.outcome, decision.reason) == ("reject", "watchlist")


def test_marking_suspends_an_enrolment_that_matches_a_rejected_call(repository):
    enrol_speaker(repository, "5678", "woman", phones=["03001234567"])
    rejected_caller = run_call(repository, ["5678#"], load_audio("woman", 6))
    assert rejected_caller.verdict == ("reject", "unregistered_phone")
    assert watchlist.mark_call(repository, "test", rejected_caller.record.id).suspended_id == "5678"


def test_marking_an_impostors_call_leaves_the_customer_active(repository):
    call_id = run_call(repository, ["1234#"], load_audio("other-man", 9)).record.id
    assert watchlist.mark_call(repository, "test", call_id) == MarkResult(True, None)
    assert run_call(repository, ["1234#"], load_audio("man", 6)).verdict[0] == "accept"


def test_marking_suspends_voiceprint_without_stored_audio(repository):
    repository.store.settings = repository.store.settings.model_copy(update={"keep_takes_days": 0})
    call_id = run_call(repository, ["1234#"], load_audio("man", 6)).record.id
    assert watchlist.mark_call(repository, "test", call_id) == MarkResult(False, "1234")


def test_suspension_during_call_prevents_accept(repository):
    call_id = run_call(repository, ["1234#"], load_audio("man", 6)).record.id

    def suspend_voiceprint():
        watchlist.mark_call(repository, "test", call_id)
        watchlist.unmark_call(repository.store, "test", call_id)

    caller = run_call(repository, ["1234#"], load_audio("man", 7), instead={3: suspend_voiceprint})
    assert caller.verdict == ("reject", "suspended")


def test_marking_a_recording_of_the_customer_lists_and_suspends_nobody(repository):
    call_id = run_call(repository, ["1234#"], load_audio("man", 9)).record.id
    assert watchlist.mark_call(repository, "test", call_id, is_recording=True) == MarkResult(
        False, None
    )
    assert not run_call(repository, ["9999#"], load_audio("man", 6)).record.flagged
    assert run_call(repository, ["1234#"], load_audio("man", 7)).verdict[0] == "accept"

    assert watchlist.mark_call(repository, "test", call_id, is_recording=False) == MarkResult(
        True, "1234"
    )
    assert run_call(repository, ["9999#"], load_audio("man", 8)).verdict == ("reject", "watchlist")


def test_listed_voice_that_enrols_is_inactive_until_staff_resume_it(repository, clock):
    make_marked_call(repository)
    code = provisioning.invite_speaker(repository.store, "test", Invitation("7777", any_phone=True))
    caller = run_call(repository, ["*", "7777#", f"{code}#", "1"], load_audio("other-man", 1, 5))
    assert caller.verdict == ("not_enrolled", "watchlist")
    assert run_call(repository, ["7777#"], load_audio("other-man", 6)).verdict == (
        "reject",
        "watchlist",
    )

    clock.sleep(1)
    speakers.resume_speaker(repository.store, "manager", "7777")
    assert run_call(repository, ["7777#"], load_audio("other-man", 7)).verdict[0] == "accept"
    assert {"suspend", "resume"} <= {entry.action for entry in read_audit(repository.store, "7777")}
    with pytest.raises(InputError, match="not suspended"):
        speakers.resume_speaker(repository.store, "manager", "7777")


@pytest.mark.parametrize("database_url", [None])
def test_commands_report_a_suspension_and_a_listed_enrolment(repository, tmp_path):
    data_directory = repository.store.settings.data_dir
    call_id = run_call(repository, ["1234#"], load_audio("man", 6)).record.id
    assert "1234, so that voiceprint is suspended" in (
        run_cli(data_directory, "watchlist", "add", call_id, "--stranger").stdout
    )
    directory = write_audio(tmp_path / "enrol", load_audio("man", 1, 5))
    result = run_cli(data_directory, "enrol", "8888", directory, "--any-phone")
    assert (result.returncode, "not_enrolled (watchlist)" in result.stdout) == (1, True)
    assert is_suspended(repository, "8888")


@pytest.mark.parametrize("days", [0, 30])
def test_marking_accepted_call_reverts_its_adaptation(repository, clock, days):
    repository = ModelRepository(
        Store(repository.store.settings.model_copy(update={"keep_takes_days": days}), clock)
    )
    clock.sleep(8 * DAY_S)
    run_call(repository, ["1234#"], load_audio("man", 6))
    previous_model = load_model(repository)
    clock.sleep(8 * DAY_S)
    disputed_record = run_call(repository, ["1234#"], load_audio("man", 7)).record
    assert disputed_record.details.refreshed
    assert len(read_rows(repository, schema.suspects)) == (2 if days else 0)
    for _ in range(2):
        watchlist.mark_call(repository, "test", disputed_record.id)
    np.testing.assert_array_equal(load_model(repository), previous_model)
    assert [entry.call_id for entry in watchlist.list_entries(repository.store)] == [
        disputed_record.id
    ]
    repository.store.close()


def test_audio_playback_is_audited_and_ends_after_retention_period(repository, clock):
    call_id = run_call(repository, ["1234#"], load_audio("man", 6)).record.id
    call_wav = utterance_storage.get_call_wav(repository.store, "clerk", call_id)
    for wav in (call_wav, utterance_storage.get_enrolment_wav(repository.store, "clerk", "1234")):
        samples, sample_rate = sf.read(io.BytesIO(wav))
        assert sample_rate == 8000 and 2 < len(samples) / sample_rate < 8 and samples.std() > 0.01
    actions = {e.action for e in read_audit(repository.store, "1234") if e.actor == "clerk"}
    assert actions == {"listen_to_call", "listen_to_enrolment"}
    assert call_wav[2000:2040] not in read_rows(repository, schema.suspects)[0].sealed
    clock.sleep(31 * DAY_S)
    run_maintenance(repository.store)
    with pytest.raises(NotFound):
        utterance_storage.get_call_wav(repository.store, "clerk", call_id)


def test_flagged_transfer_target_takes_precedence(repository):
    make_marked_call(repository)
    transfer_targets = Destinations(
        accept="sip:ok@x", human_agent="sip:help@x", flagged="sip:fraud@x"
    )
    assert run_call(
        repository, ["1234#"], load_audio("other-man", 6), to=transfer_targets
    ).transferred_to.startswith("sip:fraud")
    assert run_call(
        repository, ["1234#"], load_audio("man", 6), to=transfer_targets
    ).transferred_to.startswith("sip:ok")


def test_restart_loads_stored_models_before_accepting_calls(repository, monkeypatch):
    make_marked_call(repository)
    assert run_call(repository, ["9999#"], load_audio("other-man", 6)).record.flagged
    monkeypatch.setattr(model_repository, "decode_audio", None)
    assert run_call(
        ModelRepository(repository.store), ["9999#"], load_audio("other-man", 7)
    ).record.flagged

    monkeypatch.setattr(
        model_repository.WatchlistCache, "_refresh_models", lambda _: threading.Event().wait()
    )
    (restarted_repository := ModelRepository(repository.store)).watchlist.start_polling()
    assert run_call(restarted_repository, ["1234#"], load_audio("man", 6)).verdict == (
        "unsure",
        "service_error",
    )


@pytest.mark.parametrize("database_url", [None])
def test_nearest_voice_is_found_when_watchlist_exceeds_shortlist(repository, monkeypatch):
    monkeypatch.setattr(identification, "SHORTLIST_SIZE", 2)
    names = [f"vowels/v{n:02}" for n in (3, 5, 10, 13, 20)]

    def embed_round(name, utterance_index):
        return RecordedCaller(
            repository.engine, load_audio(name, utterance_index)
        ).capture_first_rounds(1)

    voice_index = identification.WatchlistIndex(
        names,
        [identification.WatchlistVoiceprint.from_utterances(embed_round(n, 1)) for n in names],
    )
    assert [voice_index.find_nearest(embed_round(name, 6)).speaker for name in names] == names
