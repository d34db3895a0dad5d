"""Enrolment over HTTP, which needs a code and consent as a call does."""

from collections import Counter
from dataclasses import replace

from agent.policy.decision import Reason
from agent.recognition.enrolment import MIN_UTTERANCES
from agent.service import uploads
from agent.service.call_session import CallSession
from agent.service.claims import CallSource
from agent.service.model_repository import ModelRepository
from agent.service.uploads import CapturedAudio, UploadResult


def enrol_uploads(
    repository: ModelRepository,
    source: CallSource,
    speaker_id: str,
    code: str,
    has_consent: bool,
    audio: CapturedAudio,
) -> UploadResult:
    """Every refusal of `code` is reported as `wrong_code`. The call's record has the cause."""
    writer = uploads.start_call(repository.store, source)
    session = CallSession(repository, writer, source)
    with uploads.finalise_call(session, writer):
        session.begin_enrolment()
        if not session.check_code(speaker_id, code):
            session.abort_call(Reason.WRONG_CODE)
            return replace(uploads.build_result(writer, ()), reason=Reason.WRONG_CODE)
        if has_consent:
            _enrol_utterances(session, audio)
        else:
            session.abort_call(Reason.NO_CONSENT)
    return uploads.build_result(writer, audio.errors)


def _enrol_utterances(session: CallSession, audio: CapturedAudio) -> None:
    uploads.log_capture_errors(session, audio)
    uploads.submit_utterances(session, audio)
    usable_counts = Counter(word for word, _ in audio.utterances)
    if error := next((e for e in audio.errors if usable_counts[e.word] < MIN_UTTERANCES), None):
        session.abort_call(error.fault)
    else:
        session.complete_enrolment()
