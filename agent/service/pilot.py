"""Labelling and erasing a pilot's calls, and converting them to evaluation trials."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import soundfile as sf

from agent.audio.features import SAMPLE_RATE, FloatArray
from agent.audio.pcm import from_pcm
from agent.errors import InputError, NotFound
from agent.evaluation.trials import Trials
from agent.identifiers import normalise_digits, parse_id
from agent.policy.claims import Speaker
from agent.policy.pilot import MIN_GAP_DAYS
from agent.records import CallQuery, CallRecord
from agent.service.bulk_import import find_ambiguous_ids
from agent.spreadsheets import read_spreadsheet
from agent.store import audit, call_audio, calls, speakers
from agent.store import enrolments as enrolment_store
from agent.store.store import DAY_S, Store

IMPOSTOR_LABEL = "other"
_COLUMNS = {
    "call": r"(sip|pbx)?call(id)?|uniqueid",
    "caller": r"(real|true)?caller(id)?|speaker(id)?",
}


def label_call(store: Store, actor: str, call_name: str, caller: str) -> None:
    """`caller` is a speaker's ID, or "other" for somebody who is not enrolled."""
    with store.write() as connection:
        call, ref = calls.find_call(connection, call_name), None
        if caller.strip().lower() != IMPOSTOR_LABEL:
            ref = speakers.lock_speaker(store, connection, parse_id(caller)).ref
        if not call_audio.list_labels(connection, call.id):
            raise NotFound(f"call {call.id} has no utterances stored for the pilot")
        call_audio.set_label(connection, call.id, ref)
        audit.record_action(store, connection, actor, "pilot_label", [ref or call.ref], call.id)


def import_labels(
    store: Store, actor: str, path: Path, exact_ids: bool = False
) -> Iterator[tuple[int, str | None]]:
    """Yield each line number and its error message or None. Rows with no caller are skipped.

    Unless `exact_ids` is set, a row whose ID may have lost its leading zeros is refused.
    """
    with store.read() as connection:
        padded_lengths = () if exact_ids else speakers.get_zero_padded_id_lengths(connection)
    for line_number, row in [*read_spreadsheet(path, _COLUMNS)]:
        if row["caller"]:
            try:
                digits = normalise_digits(row["caller"][0])
                if errors := find_ambiguous_ids(store, [digits], padded_lengths):
                    raise InputError(errors[digits])
                label_call(store, actor, "".join(row["call"][:1]), row["caller"][0])
            except InputError as error:
                yield line_number, str(error)
            else:
                yield line_number, None


def list_unlabelled(store: Store) -> list[str]:
    with store.read() as connection:
        return [entry.call_id for entry in call_audio.list_labels(connection) if not entry.is_set]


def erase_pilot_audio(store: Store, actor: str) -> int:
    with store.write() as connection:
        count = call_audio.erase_pilot_audio(connection)
        audit.record_action(store, connection, actor, "pilot_erase", detail=f"{count} calls")
    store.database.truncate_wal()
    return count


_ENROL_DIRECTORY = "enrol"
_AGE_BUCKETS = {
    "same day": 1,
    f"1 to {MIN_GAP_DAYS - 1} days": MIN_GAP_DAYS,
    f"{MIN_GAP_DAYS} to 29 days": 30,
    "30 days or more": 10**6,
}


class PilotTrials:
    """A caller who is not enrolled is named after the call and used only as an impostor."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.groups: dict[str, set[str]] = defaultdict(set)  # Target calls by age and phone.
        self.targets: set[str] = set()
        self.later_targets: set[str] = set()
        with store.read() as connection:
            labels = call_audio.list_labels(connection)
            self.unlabelled_count = sum(not label.is_set for label in labels)
            callers = {label.call_id: label.speaker_id for label in labels if label.is_set}
            records = [calls.find_call(connection, call_id) for call_id in callers]
            refs = {store.get_ref(i) for i in callers.values() if i} | {
                c.ref for c in records if c.ref
            }
            enrolled = {
                s.id: s for s in speakers.fetch_speakers(connection, [*refs]).values() if s.revision
            }
        paths = []
        for call in records:
            speaker = enrolled.get(callers[call.id] or "")
            if speaker and call.started_at < (speaker.enrolled_at or 0):
                continue  # The call predates the current enrolment.
            paths.append(Path(speaker.id if speaker else f"other-{call.id}", call.id))
            if speaker:
                self._group_call(call, speaker)
        if len(enrolled) < 2 or not self.targets:
            raise InputError("a report needs labelled calls from two or more enrolled speakers")
        self.trials = Trials(
            [Path(i, _ENROL_DIRECTORY) for i in sorted(enrolled)], sorted(paths), self._read_audio
        )

    def export_trials(self, actor: str, directory: Path) -> None:
        """Write a directory for `evaluate`. It is unencrypted and unaffected by later deletions."""
        directory.mkdir(mode=0o700)
        audit.record_access(
            self._store, actor, "pilot_export", detail=f"{len(self.trials.calls)} calls"
        )
        for path in (*self.trials.enrolments, *self.trials.calls):
            (directory / path).mkdir(parents=True)
            for word, audio in self._read_audio(path).items():
                for index, samples in enumerate(audio, 1):
                    sf.write(
                        directory / path / f"{word}_{index}.wav", samples, SAMPLE_RATE, "FLOAT"
                    )

    def _group_call(self, call: CallRecord, speaker: Speaker) -> None:
        days = (call.started_at - (speaker.enrolled_at or 0)) / DAY_S
        self.groups[next(name for name, max_days in _AGE_BUCKETS.items() if days < max_days)].add(
            call.id
        )
        self.targets.add(speaker.id)
        if days >= MIN_GAP_DAYS:
            self.later_targets.add(speaker.id)
        enrolments = calls.search_calls(
            self._store, CallQuery(speaker.ref, "enrolled"), 1, with_details=False
        )
        phone_refs = {self._store.hash_source(phone_number) for phone_number in speaker.phones}
        if enrolments and enrolments[0].phone_ref:
            phone_refs = {enrolments[0].phone_ref}
        group = "same phone" if call.phone_ref in phone_refs else "other phone"
        self.groups[group if phone_refs and call.phone_ref else "unknown phone"].add(call.id)

    def _read_audio(self, path: Path) -> dict[str, list[FloatArray]]:
        store = self._store
        with store.read() as connection:
            if path.name == _ENROL_DIRECTORY:
                audio = enrolment_store.read_recordings(
                    store, connection, store.get_ref(path.parent.name)
                )[0]
            else:
                audio = call_audio.read_audio(store, connection, path.name) or {}
        return {word: [*map(from_pcm, audio[word])] for word in sorted(audio)}
