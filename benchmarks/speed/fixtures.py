"""A deployment to time: its store, its files, and placeholder values for commands and requests."""

import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from typing import Any

from agent.audio.files import read_utterances
from agent.audio.prompts import BUILTIN_DIRECTORY
from agent.recognition.enrolment import build_voiceprint
from agent.recognition.utterance_set import RecordedCaller, UtteranceSet
from agent.records import Cursor
from agent.service import approvals, provisioning
from agent.service.calibration import set_threshold
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from agent.store import callbacks, duplicates, speakers
from agent.store.enrolments import suspend_voiceprint
from agent.store.store import Store
from agent.web.cursors import encode_cursor
from benchmarks.seed_data import add_decisions, enrol_copies
from testbed.server_process import ServerProcess

Timings = dict[str, float]
Placeholders = list[dict[str, str]]  # for each run
RUN_COUNT = 3
# Only for requesting a call-back. The server lacks this setting, so it dials nothing.
CALLBACK_SETTINGS: dict[str, Any] = {"callback_trunk": "127.0.0.2:5060"}


def measure_median_ms(operation: Callable[[int], object], run_count: int = RUN_COUNT) -> float:
    """Return the median time of `operation`, which is called with the run index."""
    durations_s = []
    for run_index in range(run_count):
        start_time = time.perf_counter()
        operation(run_index)
        durations_s.append(time.perf_counter() - start_time)
    return 1000 * median(durations_s)


class Deployment:
    def __init__(self, directory: Path, speaker_count: int) -> None:
        self.directory, self.server = directory, ServerProcess(directory)
        self.enrolled_ids = [str(1000 + n) for n in range(max(20, speaker_count // 100))]
        self._invited_ids = [f"35202{n:08}" for n in range(speaker_count)]
        self._unused_enrolled_ids = iter(self.enrolled_ids[2:])
        self._unused_invited_ids = iter(self._invited_ids)
        self._serial_numbers = count()
        rows = (
            f"{speaker_id},0300{1000000 + n}\n" for n, speaker_id in enumerate(self._invited_ids)
        )
        (directory / "import.csv").write_text("id,phone\n" + "".join(rows))
        (directory / "phones.csv").write_text("id,phone\n1001,03001112222\n")
        for voice in (BUILTIN_DIRECTORY / "voices").iterdir():
            for name, pattern in (("enrol", "[1-5]"), ("call", "[67]")):
                (destination := directory / "trials" / voice.name / name).mkdir(parents=True)
                for path in voice.glob(f"*_{pattern}.wav"):
                    shutil.copy(path, destination)

    def populate_store(self) -> None:
        store, enrolment = self.server.store, self.load_utterances("man", slice(5))
        enrol_copies(
            self.server.repository,
            self.enrolled_ids,
            enrolment,
            self.load_utterances("woman", slice(5)),
        )
        self.enrol_others()
        template = self.make_rejected_call().record
        add_decisions(
            store, template, self._invited_ids + self.enrolled_ids, 10 * len(self._invited_ids)
        )
        self._pilot_repository = ModelRepository(
            Store(store.settings.model_copy(update={"pilot": True}))
        )
        labels = [f"{self.make_pilot_call(i)},{i}\n" for i in self.enrolled_ids[-3:-1]]
        (self.directory / "pilot.csv").write_text("call,caller\n" + "".join(labels))
        store.database.truncate_wal()

    def enrol_others(self) -> None:
        """Enrol two more voices, because `calibrate` needs several speakers."""
        for speaker_id, voice in (("900001", "woman"), ("900002", "other-man")):
            enrol_copies(
                self.server.repository, [speaker_id], self.load_utterances(voice, slice(5))
            )

    def make_pilot_call(self, speaker_id: str) -> str:
        return self.verify_speaker(
            speaker_id, self.load_utterances("man", slice(5, 7)), self._pilot_repository
        ).record.id

    def load_utterances(self, voice: str, selection: slice) -> UtteranceSet:
        recordings = read_utterances(BUILTIN_DIRECTORY / "voices" / voice)
        selected = {word: clips[selection] for word, clips in recordings.items()}
        return RecordedCaller(self.server.repository.engine, selected).capture_all()

    def verify_speaker(
        self, speaker_id: str, utterances: UtteranceSet, repository: ModelRepository | None = None
    ) -> CallRecordWriter:
        """Verify as the server does: `decision_ms` is from the last word to the stored decision."""
        store, source = self.server.store, CallSource("127.0.0.1")
        record = create_record(store, "benchmark", "benchmark", source, "")
        writer = CallRecordWriter(store, replace(record, pbx_call=record.id))
        session = CallSession(repository or self.server.repository, writer, source)
        session.begin_verification(speaker_id)
        for utterance in utterances:
            session.submit_utterance(utterance.word, utterance.utterance)
        session.score_rounds()
        writer.end_call()
        return writer

    def make_rejected_call(self) -> CallRecordWriter:
        return self.verify_speaker(
            self.enrolled_ids[-1], self.load_utterances("other-man", slice(1))
        )

    def make_false_rejection(self) -> dict[str, str]:
        """Make a target speaker's call fail, by raising the threshold temporarily."""
        repository, speaker_id = self.server.repository, next(self._unused_enrolled_ids)
        utterances = self.load_utterances("man", slice(7, 8))
        engine = repository.get_adapted_engine(utterances.by_word)
        model = build_voiceprint(engine, self.load_utterances("man", slice(5)).embeddings).model
        set_threshold(
            repository,
            "benchmark",
            engine.score_models(model[None], utterances.probe).item() + 1.25,
        )
        call_id = self.verify_speaker(speaker_id, utterances).record.id
        set_threshold(repository, "benchmark", None)
        with (store := self.server.store).write() as connection:  # for `resume` to undo
            suspend_voiceprint(store, connection, store.get_ref(speaker_id), "benchmark")
            refs = [store.get_ref(speaker_id), store.get_ref(self.enrolled_ids[0])]
            times = duplicates.read_enrolment_times(connection, refs)  # for `duplicates review`
            duplicates.save_screening(store, connection, "", {}, [(refs[0], refs[1], 9)], times)
        return {
            "missed": call_id,
            "missed_id": speaker_id,
            "missed_ref": self.server.store.get_ref(speaker_id),
        }

    def make_callback(self, speaker_id: str) -> dict[str, str]:
        """Enrol `speaker_id` with a phone, and store an expired call-back to it."""
        store, ref = self.server.store, self.server.store.get_ref(speaker_id)
        enrol_copies(self.server.repository, [speaker_id], self.load_utterances("man", slice(5)))
        request = callbacks.CallbackRequest(ref, ref, "", None, "benchmark", store.clock() - 100)
        with store.write() as connection:
            speakers.set_phones(connection, ref, [f"+92301{speaker_id[-7:]}"], any_phone=False)
            callbacks.insert_request(connection, request)
        return {"callback": request.id, "callback_speaker": speaker_id, "callback_ref": ref}

    def make_changes(self) -> dict[str, str]:
        """Make a change for `revert` to undo, and a request each to approve and to deny."""
        store = self.server.store
        phones = (f"+92311{next(self._serial_numbers):07}",)
        provisioning.set_phones(store, "benchmark", provisioning.Invitation("900001", phones))
        placeholders = {"changed_ref": store.get_ref("900001")}
        for name in ("approved", "denied"):
            actor, invitation = (
                f"benchmark{next(self._serial_numbers)}",
                provisioning.Invitation("900002"),
            )
            try:
                with approvals.open_gate(store, actor) as gate:
                    provisioning.invite_speaker(store, actor, invitation, replace=True, gate=gate)
            except approvals.ApprovalPending as pending:
                placeholders[name] = str(pending.request.number)
        return placeholders

    def create_placeholders(self) -> Placeholders:
        """Return single-use values for each run: a rejected call, a speaker and an account name."""
        ref, placeholders = self.server.store.get_ref, []
        for _ in range(RUN_COUNT):
            rejected, spare_id = self.make_rejected_call(), next(self._unused_invited_ids)
            assert rejected.call_result and rejected.call_result.verdict_token
            placeholders.append(
                {"call": rejected.record.id, "reference": rejected.call_result.verdict_token}
                | {"spare": spare_id, "spare_ref": ref(spare_id), "name": f"clerk{spare_id}"}
                | {
                    "ref": ref(self.enrolled_ids[0]),
                    "pilot": self.make_pilot_call(self.enrolled_ids[-2]),
                }
                | {"cursor": encode_cursor(Cursor(rejected.record.started_at - 86400, ""))}
                | self.make_false_rejection()
                | self.make_callback(f"8{spare_id}")
                | self.make_changes()
            )
        return placeholders
