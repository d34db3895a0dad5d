"""What verification and enrolment over HTTP share: utterance capture, the call and its result."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from agent.audio.endpointing import Endpointer
from agent.audio.files import MemoryFile, NoUtteranceError, read_utterance
from agent.audio.utterance import Utterance
from agent.dialogue.service import ServiceError
from agent.policy.decision import Outcome, Reason
from agent.redaction import describe_error
from agent.service.call_records import CallRecordWriter, create_record
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from agent.store.store import Store

MAX_UPLOAD_DURATION_S = 15  # per file
SERVER_NAME = "http"
# Other reasons depend on the claimed speaker, the watchlist or the synthetic speech detector.
_DISCLOSED_REASONS = {
    *(Reason.VOICE_MATCH, Reason.VOICE_STORED, Reason.SERVICE_ERROR, Reason.PILOT),
    *(Reason.NO_SPEECH, Reason.NO_AUDIO, Reason.TOO_QUIET, Reason.TOO_LOUD, Reason.TOO_NOISY),
    *(Reason.TOO_LONG, Reason.NO_CONSENT, Reason.SAME_WORDS, Reason.UNEVEN_TAKES),
}


@dataclass(frozen=True)
class CaptureError:
    word: str
    fault: Reason


@dataclass(frozen=True)
class CapturedAudio:
    utterances: Sequence[tuple[str, Utterance]]
    errors: Sequence[CaptureError]


@dataclass(frozen=True)
class UploadResult:
    """The part of a call's record that is safe to forward to the caller."""

    call: str
    outcome: Outcome | None
    reason: Reason | None
    reference: str | None  # The verdict token.
    faults: Sequence[CaptureError]


def capture_utterances(files: Iterable[tuple[str, MemoryFile]]) -> CapturedAudio:
    """Endpoint each (word, file). Raise InputError if a file cannot be decoded."""
    endpointer, utterances, errors = Endpointer(), [], []
    for word, file in files:
        try:
            result = endpointer.process_recording(read_utterance(file, MAX_UPLOAD_DURATION_S))
        except NoUtteranceError as error:
            result = error.reason
        if isinstance(result, Utterance):
            utterances.append((word, result))
        else:
            errors.append(CaptureError(word, result))
    return CapturedAudio(utterances, errors)


def build_source(actor: str, phone_number: str | None) -> CallSource:
    """Without `phone_number`, failures count against `actor` as they do against a SIP host."""
    return CallSource(f"{SERVER_NAME}:{actor}", phone_number, actor=actor)


def start_call(store: Store, source: CallSource) -> CallRecordWriter:
    sip_call_id = f"{SERVER_NAME}-{secrets.token_hex(8)}"
    caller_name = source.host if source.phone_number else ""
    record = create_record(store, SERVER_NAME, sip_call_id, source, caller_name)
    writer = CallRecordWriter(store, record)
    writer.start()
    return writer


@contextmanager
def finalise_call(session: CallSession, writer: CallRecordWriter) -> Iterator[None]:
    """Decide `service_error` if the block raises, and end the call if it has a decision."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, ServiceError):  # The session has logged a ServiceError.
            writer.log.error("service_error", detail=describe_error(error))
        session.abort_call(Reason.SERVICE_ERROR)
    if writer.call_result:
        writer.end_call()


def log_capture_errors(session: CallSession, audio: CapturedAudio) -> None:
    for error in audio.errors:
        session.log_event("word_missed", word=error.word, fault=error.fault.value)


def submit_utterances(session: CallSession, audio: CapturedAudio) -> None:
    for word, utterance in audio.utterances:
        session.submit_utterance(word, utterance)


def build_result(writer: CallRecordWriter, faults: Sequence[CaptureError]) -> UploadResult:
    record, result = writer.record, writer.call_result
    reason = record.reason if record.reason in _DISCLOSED_REASONS else None
    verdict_token = result.verdict_token if result else None
    return UploadResult(record.id, record.outcome, reason, verdict_token, faults)
