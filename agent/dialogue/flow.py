"""The call flow, from the greeting to the result and the transfer or hang-up."""

from collections.abc import Callable, Collection
from contextlib import suppress
from random import Random
from statistics import median

from agent.audio.segment_selection import MAX_DROP_DB
from agent.dialogue.actions import (
    HangUp,
    Play,
    Ringing,
    SetLanguage,
    Sleep,
    Steps,
    Transfer,
    TransferResult,
)
from agent.dialogue.config import Destinations, DialogueConfig, IvrParameters
from agent.dialogue.input_collection import FIRST_DIGIT_S, MAX_ATTEMPTS, CallAborted, InputCollector
from agent.dialogue.service import NumberStatus, ServiceError, VerificationService
from agent.identifiers import CODE_LENGTH, MAX_ID_LENGTH, MIN_ID_LENGTH
from agent.policy.decision import CallResult, NextAction, Outcome, Reason

PLAYOUT_DELAY_S = 0.5  # Lets the end of a prompt drain from the phone's jitter buffer.
TRANSFER_TIMEOUT_S, RINGING_TIMEOUT_S = 23.0, 180.0  # The second applies once the target rings.
HOLD_DELAY_S, HOLD_INTERVAL_S = 2.0, 7.0  # Timing of the "please wait" prompt.
VERDICT_PARAMETER = "pehchan-ref"


def finish_call(
    inputs: InputCollector,
    destinations: Destinations,
    result: CallResult,
    is_agent_requested: bool,
    prompt: str,
) -> Steps[None]:
    human_agent = destinations.human_agent
    destination = destinations.get_target(result)
    is_unresolved = prompt not in (Outcome.ACCEPT, Outcome.ENROLLED, "thanks")
    try:
        if not is_agent_requested:
            if is_unresolved and human_agent and not destination:
                yield from Play((prompt, "offer_person"))
                is_agent_requested = (yield from inputs.read_digit(FIRST_DIGIT_S)) == "0"
            else:
                yield from Play((prompt,))
                is_agent_requested = (yield from inputs.read_digit(0)) == "0"
        # DTMF 0 overrides neither an accept's destination nor a flagged call's.
        is_fixed_route = result.outcome is Outcome.ACCEPT or (
            result.flagged and destinations.flagged
        )
        if is_agent_requested and not (destination and is_fixed_route):
            destination = human_agent
        closing_prompts = ["seek_help"] if is_unresolved or is_agent_requested else []
        if destination:
            yield from Sleep(inputs.clock() + PLAYOUT_DELAY_S)
            if (yield from _transfer_call(inputs, destination, result.verdict_token)):
                return
            closing_prompts = ["transfer_failed", "seek_help"]
        yield from inputs.play_prompts(*closing_prompts, "goodbye")
        yield from Sleep(inputs.clock() + PLAYOUT_DELAY_S)
    except CallAborted:
        return


def _transfer_call(
    inputs: InputCollector, destination: str, verdict_token: str | None
) -> Steps[bool]:
    yield from Play()
    yield from Transfer(
        f"{destination};{VERDICT_PARAMETER}={verdict_token}" if verdict_token else destination
    )
    inputs.log_event("transferring")
    # Some phones send a malformed final NOTIFY that is never delivered, hence the timeouts.
    started_at = inputs.clock()
    deadline, prompt_at = started_at + TRANSFER_TIMEOUT_S, started_at + HOLD_DELAY_S
    while inputs.clock() < deadline:
        match (yield from inputs.wait_for_event(min(prompt_at, deadline))):
            case TransferResult(is_successful):
                inputs.log_event("transferred" if is_successful else "transfer_failed")
                return is_successful
            case Ringing():
                deadline = started_at + RINGING_TIMEOUT_S
            case None:
                yield from Play(("transferring",))
                prompt_at = inputs.clock() + HOLD_INTERVAL_S
    inputs.log_event("transfer_failed")
    return False


# The prompt before each enrolment round after the first.
ROUND_PROMPTS = (None, "three_more_rounds", "two_more_rounds", "last_round")
MAX_OUTLIER_RETRIES = 6
MAX_CALL_S, MAX_FINISH_S = 600.0, 240.0
KNOWN_TIMEOUT_S, INVITED_TIMEOUT_S = 1.0, 4.0  # For a digit that changes the claim.
LANGUAGE_TIMEOUT_S = 3.0  # After the language menu. The first language is the default.
# Fixed response times for a word, a code and a claim. They prevent a timing side channel,
# since a claim that cannot pass needs less computation.
REPLY_DELAY_S = 0.04
REFUSAL_DELAY_S = 0.3
CLAIM_DELAY_S = 0.5
# A call-back that ends for these reasons is not transferred: an agent would reach voicemail, or a
# customer who asked for no call.
CALLBACK_CLOSING_PROMPTS = {
    Reason.NO_KEYPRESS: ("goodbye",),
    Reason.DECLINED: ("seek_help", "goodbye"),
}


class Dialogue:
    def __init__(
        self,
        config: DialogueConfig,
        service: VerificationService,
        clock: Callable[[], float],
        random: Random,
        ivr: IvrParameters | None = None,
    ) -> None:
        self._config, self._service, self._ivr = config, service, ivr or IvrParameters()
        self._clock, self._random = clock, random
        self._inputs = InputCollector(clock, service.log_event)
        self._language, self._is_pilot_call = config.languages[0], False

    def run(self, is_callback: bool = False) -> Steps[None]:
        """For a call-back, `ivr` names the speaker whose phone was dialled."""
        self._inputs.deadline = self._clock() + MAX_CALL_S
        result: CallResult | None
        abort = None
        try:
            result = yield from (self._serve_callback() if is_callback else self._serve_call())
        except (CallAborted, ServiceError) as error:
            abort = error if isinstance(error, CallAborted) else CallAborted(Reason.SERVICE_ERROR)
            result = self._service.abort_call(abort.reason)
        if abort and abort.reason in CALLBACK_CLOSING_PROMPTS:
            yield from self._close_callback(abort)
        elif result and not (abort and abort.is_hung_up):
            self._inputs.deadline = self._clock() + MAX_FINISH_S
            is_agent_requested = bool(abort and abort.reason is Reason.ASKED_FOR_PERSON)
            prompt = "thanks" if self._is_pilot_call else result.outcome.value
            yield from finish_call(
                self._inputs, self._config.destinations, result, is_agent_requested, prompt
            )
        yield from HangUp()

    def _serve_call(self) -> Steps[CallResult]:
        yield from self._select_language()
        if self._ivr.code:
            return (yield from self._enrol_caller(self._ivr.speaker_id, self._ivr.code))
        status = self._service.look_up_number()
        entry = self._ivr.speaker_id or (yield from self._greet_caller(status))
        if entry == "*":
            return (yield from self._enrol_caller(None, invited_ids=status.invited_ids))
        if entry in status.invited_ids:
            return (yield from self._enrol_caller(entry))
        return (yield from self._verify_caller(entry))

    def _serve_callback(self) -> Steps[CallResult]:
        """Require a keypress first, so that a voicemail greeting is never scored."""
        assert self._ivr.speaker_id
        try:
            yield from self._select_language()
            yield from self._ask_consent("callback_greeting", Reason.DECLINED, Reason.NO_KEYPRESS)
        except CallAborted as abort:
            if abort.reason is Reason.ABANDONED:
                raise CallAborted(Reason.NO_KEYPRESS, is_hung_up=True) from None
            raise
        return (yield from self._verify_caller(self._ivr.speaker_id))

    def _close_callback(self, abort: CallAborted) -> Steps[None]:
        if not abort.is_hung_up:
            with suppress(CallAborted):
                yield from self._inputs.play_prompts(*CALLBACK_CLOSING_PROMPTS[abort.reason])
                yield from Sleep(self._clock() + PLAYOUT_DELAY_S)

    def _select_language(self) -> Steps[None]:
        languages, selected = self._config.languages, self._ivr.language
        if not selected and len(languages) > 1:
            by_digit = {str(digit): language for digit, language in enumerate(languages, 1)}
            yield from Play(
                tuple(f"{language}/language_{digit}" for digit, language in by_digit.items())
            )
            self._service.log_event("asking_language")
            selected = by_digit.get((yield from self._inputs.read_digit(LANGUAGE_TIMEOUT_S)) or "")
        if selected:
            self._language = selected
            yield from SetLanguage(selected)
            self._service.log_event("language", language=selected)

    def _greet_caller(self, status: NumberStatus) -> Steps[str | None]:
        """Return an ID, `*` to enrol, or None if the phone number is the claim."""
        if not (status.has_enrolled or status.invited_ids):
            return (yield from self._ask_id("greeting", has_menu=True))
        yield from Play(("greeting_invited" if status.invited_ids else "greeting_known",))
        timeout_s = INVITED_TIMEOUT_S if status.invited_ids else KNOWN_TIMEOUT_S
        entry = yield from self._inputs.read_digits(self._config.id_lengths, timeout_s)
        if entry is None:
            return None if status.has_enrolled else "*"
        if entry == "*" or self._is_id(entry):
            return entry
        return (yield from self._ask_id("ask_id", has_menu=True))

    def _ask_id(
        self, prompt: str = "ask_id", has_menu: bool = False, known_ids: Collection[str] = ()
    ) -> Steps[str]:
        """An ID in `known_ids` may be entered without its letters, if that is unambiguous."""
        prompts: tuple[str, ...] = (prompt,)
        for _ in range(MAX_ATTEMPTS):
            yield from Play(prompts)
            self._service.log_event("asking_id")
            entry = yield from self._inputs.read_digits(self._config.id_lengths)
            matches = [i for i in known_ids if "".join(filter(str.isdecimal, i)) == entry]
            if len(matches) == 1:
                return matches[0]
            if entry and (self._is_id(entry) or (has_menu and entry == "*")):
                return entry
            prompts = ("menu", "ask_id") if has_menu else ("ask_id",)
            if entry is not None:
                prompts = ("bad_id", *prompts)
        raise CallAborted(Reason.NO_ID)

    def _verify_caller(self, speaker_id: str | None) -> Steps[CallResult]:
        if self._config.is_pilot:
            self._is_pilot_call = True
            yield from self._ask_consent("pilot_consent")
        yield from Play(("verify_intro",))
        claimed_at = self._clock()
        self._service.begin_verification(speaker_id)  # Playback masks the latency of a cache miss.
        yield from Sleep(claimed_at + CLAIM_DELAY_S)  # Barge-in would otherwise reveal it.
        yield from self._inputs.wait_for_playback()
        yield from self._run_round()
        verdict = yield from self._score_rounds()
        while verdict is NextAction.ANOTHER_ROUND:
            yield from self._inputs.play_prompts("once_more")
            yield from self._run_round()
            verdict = yield from self._score_rounds()
        if isinstance(verdict, CallResult):
            return verdict
        return self._service.select_speaker((yield from self._ask_id()))

    def _run_round(self) -> Steps[None]:
        levels_db = {}
        for word in self._random.sample(self._config.words, len(self._config.words)):
            levels_db[word] = yield from self._ask_word(word)
        # The first word has no reference level, so it may be from an interfering speaker.
        first_word = next(iter(levels_db))
        if levels_db[first_word] < median(levels_db.values()) - MAX_DROP_DB:
            self._service.discard_utterance(first_word)
            self._service.log_event("word_missed", word=first_word, fault=Reason.TOO_NOISY.value)
            yield from self._inputs.play_prompts("try_again")
            yield from self._ask_word(first_word)

    def _ask_word(self, word: str) -> Steps[float]:
        """Return the utterance's level in dB."""
        yield from self._pad_latency()
        utterance = yield from self._inputs.read_word(word)
        self._service.submit_utterance(word, utterance)
        return utterance.quality.level_db

    def _score_rounds(self) -> Steps[CallResult | NextAction]:
        verdict = self._service.score_rounds()
        yield from self._pad_latency()
        return verdict

    def _pad_latency(self) -> Steps[None]:
        yield from Sleep(self._inputs.captured_at + REPLY_DELAY_S)

    def _enrol_caller(
        self, speaker_id: str | None, code: str | None = None, invited_ids: Collection[str] = ()
    ) -> Steps[CallResult]:
        self._service.begin_enrolment()
        if len(invited_ids) == 1:  # An ID with letters cannot be keyed.
            speaker_id = next((i for i in invited_ids if not i.isdecimal()), None)
        speaker_id = speaker_id or (yield from self._ask_id(known_ids=invited_ids))
        if not (code and self._service.check_code(speaker_id, code)):
            yield from self._ask_code(speaker_id)
        yield from self._ask_consent("consent")
        self._service.record_consent(self._language)
        yield from self._inputs.play_prompts("enrol_intro")
        yield from self._run_first_round()
        for prompt in ROUND_PROMPTS:
            if prompt:
                yield from self._inputs.play_prompts(prompt)
            yield from self._run_round()
        for _ in range(MAX_OUTLIER_RETRIES):
            word = self._service.drop_outlier()
            if word is None:
                break
            yield from self._inputs.play_prompts("wrong_word")
            yield from self._ask_word(word)
        return self._service.complete_enrolment()

    def _run_first_round(self) -> Steps[None]:
        """Check quality after the first round, and allow one retry."""
        yield from self._run_round()
        if first_reason := self._service.check_quality():
            yield from self._inputs.play_prompts(first_reason.value)
            yield from self._run_round()
            if reason := self._service.check_quality():
                raise CallAborted(reason)

    def _ask_code(self, speaker_id: str) -> Steps[None]:
        prompts: tuple[str, ...] = ("ask_code",)
        for _ in range(MAX_ATTEMPTS):
            yield from Play(prompts)
            self._service.log_event("asking_code")
            code = yield from self._inputs.read_digits([CODE_LENGTH])
            entered_at = self._clock()
            if code and len(code) == CODE_LENGTH and self._service.check_code(speaker_id, code):
                return
            yield from Sleep(entered_at + REFUSAL_DELAY_S)
            prompts = ("ask_code",) if code is None else ("wrong_code", "ask_code")
        raise CallAborted(Reason.WRONG_CODE)

    def _ask_consent(
        self,
        prompt: str,
        refusal_reason: Reason = Reason.NO_CONSENT,
        timeout_reason: Reason = Reason.NO_CONSENT,
    ) -> Steps[None]:
        for _ in range(MAX_ATTEMPTS):
            yield from Play((prompt,))
            self._service.log_event("asking_consent")
            digit = yield from self._inputs.read_digit(FIRST_DIGIT_S)
            if digit == "1":
                return
            if digit in ("0", "2"):
                raise CallAborted(Reason.ASKED_FOR_PERSON if digit == "0" else refusal_reason)
        raise CallAborted(timeout_reason)

    def _is_id(self, entry: str) -> bool:
        lengths = self._config.id_lengths or range(MIN_ID_LENGTH, MAX_ID_LENGTH + 1)
        return entry.isdecimal() and len(entry) in lengths
