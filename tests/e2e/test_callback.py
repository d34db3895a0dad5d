"""Call-back over real SIP and RTP, directly and behind Kamailio.

One fixture runs every call concurrently against two servers, and the tests assert on the results.
"""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from agent.recognition.utterance_set import RecordedCaller
from agent.service import callbacks
from agent.sip_client.script import CallerScript
from agent.store import schema
from agent.store.speakers import set_phones
from benchmarks.seed_data import enrol_copies
from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from testbed.trunk import TRUNK_HOST, Subscriber, Trunk
from tests.support import (
    find_child,
    find_events,
    get_cues,
    kill_process,
    load_audio,
    read_rows,
    start_call,
)

OTHER_NUMBER = "+923119876543"
DIVERSION = "Diversion: <sip:+923001234567@carrier>;reason=unconditional\r\n"
HISTORY = f"History-Info: <sip:{OTHER_NUMBER}@carrier;cause=302>;index=1.1\r\n"
# The trunk's responses, and the expected reason.
FAILURES = {
    "busy": (["100 Trying", "486 Busy Here"], "busy"),
    "unavailable": (["480 Temporarily Unavailable"], "no_answer"),
    "ring timeout": (["180 Ringing", "183 Session Progress"], "no_answer"),
    "unknown number": (["404 Not Found"], "dial_failed"),
    "302": ([f"302 Moved\r\nContact: <sip:{OTHER_NUMBER}@{{trunk}}>\r\n"], "diverted"),
    "181": (["180 Ringing", "181 Call Is Being Forwarded"], "diverted"),
    "Diversion in 180": ([f"180 Ringing\r\n{DIVERSION}"], "diverted"),
    "History-Info in 200": (["180 Ringing", f"200 OK\r\n{HISTORY}"], "diverted"),
}
CASES = ["speaker", "voicemail", "victim", *FAILURES]
SPEAKER_IDS = {case: str(1000 + n) for n, case in enumerate(CASES)}
NUMBERS = {case: f"+92300123{speaker_id}" for case, speaker_id in SPEAKER_IDS.items()}
MODES = {"direct": 4, "kamailio": 16}  # The setting `lines`.


class DecliningScript(CallerScript):
    def _select_digits(self, prompt):
        return "2"


@dataclass
class Site:
    server: ServerProcess
    trunk: Trunk

    def __post_init__(self):
        self.request_ids, self.statuses = {}, {}

    def request_callback(self, case, subscriber):
        self.trunk.subscribers[NUMBERS[case]] = subscriber
        status = callbacks.request_callback(self.server.store, "test", SPEAKER_IDS[case])
        self.request_ids[case] = status.request.id

    def get_status(self, case):
        return callbacks.get_status(self.server.store, "test", self.request_ids[case])

    def get_phone(self, case):
        return self.trunk.dialled[NUMBERS[case]][-1]

    def has_ended(self, case):
        if NUMBERS[case] not in self.trunk.dialled:
            return False
        phone = self.get_phone(case)
        return phone.has_ended and bool(find_events(self.server, phone, "call_ended"))

    def has_counted_attempt(self, case):
        subjects = {row.subject for row in read_rows(self.server.repository, schema.failures)}
        return self.server.store.get_ref(SPEAKER_IDS[case]) in subjects


def run_sites(sites, stop_condition, callers=(), timeout_s=120):
    phones = []

    def poll_trunks():
        for site in sites:
            site.trunk.poll_socket()
        phones[:] = [*callers, *(phone for site in sites for phone in site.trunk.phones)]
        return stop_condition()

    is_stopped = run_phones(phones, timeout_s, poll_trunks)
    assert is_stopped, "".join(line for site in sites for line in site.server.log_lines[-15:])


def start_site(stack, directory, line_count):
    trunk = stack.enter_context(closing(Trunk()))
    server = ServerProcess(
        directory,
        lines=line_count,
        trunks=TRUNK_HOST,
        callback_trunk=trunk.address,
        callback_ring_seconds=3,
        require_asserted_identity=True,
        on_accept=f"sip:verified@{TRUNK_HOST}",
        on_unsure=f"sip:unverified@{TRUNK_HOST}",
    )
    utterances = RecordedCaller(server.repository.engine, load_audio("man", 1, 5)).capture_all()
    enrol_copies(server.repository, [*SPEAKER_IDS.values()], utterances)
    with server.store.write() as connection:
        for case, speaker_id in SPEAKER_IDS.items():
            set_phones(connection, server.store.get_ref(speaker_id), [NUMBERS[case]], False)
    return Site(stack.enter_context(server), trunk)


def start_attack(server, headers, speaker_id, recording):
    """Call with a recording that the server has not heard, and the victim's number in From."""
    options = {"host": TRUNK_HOST, "user": NUMBERS["victim"], "headers": headers}
    return start_call(server, speaker_id, recording, **options)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory, kamailio):
    with ExitStack() as stack:
        sites = {
            mode: start_site(stack, tmp_path_factory.mktemp(mode), line_count)
            for mode, line_count in MODES.items()
        }
        for site in sites.values():
            script = CallerScript(get_cues(), None, load_audio("man", 6))
            site.request_callback("speaker", Subscriber(["183 Session Progress", "200 OK"], script))
            site.request_callback("voicemail", Subscriber(early_digits="1" * 20))
            site.request_callback(
                "victim", Subscriber(script=DecliningScript(get_cues(), None, {}))
            )
            for case, (responses, _) in FAILURES.items():
                responses = [text.format(trunk=site.trunk.address) for text in responses]
                site.request_callback(case, Subscriber(responses))
        server = sites["kamailio"].server
        from_attack = start_attack(server, "", SPEAKER_IDS["victim"], load_audio("man", 8))
        asserted_attack = start_attack(
            server,
            f"P-Asserted-Identity: <tel:{NUMBERS['victim']}>\r\n",
            None,
            load_audio("man", 6, 7),
        )
        callers = [from_attack, asserted_attack]

        def is_finished():
            for site in sites.values():
                # Voicemail plays its greeting, and hangs up when its recording limit is reached.
                for phone in site.trunk.dialled.get(NUMBERS["voicemail"], ()):
                    if not phone.received_payloads and not phone.rtp.speech_frames:
                        for recordings in load_audio("man", 6).values():
                            phone.send_audio(recordings[0])
                    if len(phone.received_payloads) > 500:
                        phone.hang_up()
            is_every_callback_ended = all(
                site.has_ended(case) for site in sites.values() for case in CASES
            )
            return is_every_callback_ended and all(
                find_events(server, phone, "decision") for phone in callers
            )

        run_sites(sites.values(), is_finished, callers)
        for phone in callers:
            phone.hang_up()
        assert run_phones(callers, 30)
        for site in sites.values():
            site.statuses = {case: site.get_status(case) for case in CASES}
        yield SimpleNamespace(sites=sites, from_attack=from_attack, asserted_attack=asserted_attack)


@pytest.fixture(params=MODES)
def site(request, scenario):
    return scenario.sites[request.param]


def list_methods(phone):
    return [message.method for message in phone.sip.received_messages if not message.status]


def test_speaker_is_verified_on_the_registered_phone_and_transferred(site):
    status, phone = site.statuses["speaker"], site.get_phone("speaker")
    assert (status.outcome, status.verified_id) == ("accept", SPEAKER_IDS["speaker"])
    assert status.call.details.factors == ("voice", "phone", "callback")
    assert phone.invite.text.startswith(f"INVITE sip:{NUMBERS['speaker']}@{site.trunk.address};")
    assert phone.script.prompts[0] == "callback_greeting"
    assert phone.refer_target.startswith(f"<sip:verified@{TRUNK_HOST};pehchan-ref=")
    assert phone.was_ended_by_server


@pytest.mark.parametrize("case", FAILURES)
def test_failed_or_diverted_call_is_unsure_and_costs_no_attempt(site, case):
    status, phone = site.statuses[case], site.get_phone(case)
    assert (status.outcome, status.reason, status.verified_id) == (
        "unsure",
        FAILURES[case][1],
        None,
    )
    assert not site.has_counted_attempt(case)
    assert phone.was_cancelled == (case in ("ring timeout", "181", "Diversion in 180"))
    assert phone.was_ended_by_server == (case == "History-Info in 200")
    assert not find_events(site.server, phone, "asking_consent")


def test_each_number_is_dialled_once_and_no_redirect_is_followed(site):
    call_counts = {number: len(phones) for number, phones in site.trunk.dialled.items()}
    assert call_counts == dict.fromkeys(NUMBERS.values(), 1)
    assert set(list_methods(site.get_phone("302"))) == {"ACK"}


def test_voicemail_is_neither_scored_nor_transferred(site):
    """The digits in its early media, which exceed one read of RTP, are not keypresses."""
    status, phone = site.statuses["voicemail"], site.get_phone("voicemail")
    assert (status.outcome, status.reason, status.call.score) == ("unsure", "no_keypress", None)
    assert not site.has_counted_attempt("voicemail")
    assert not find_events(site.server, phone, "listening")
    assert list_methods(phone) == ["ACK"]


def test_log_has_no_phone_number_or_error(site):
    assert not any(n[3:] in line for line in site.server.log_lines for n in NUMBERS.values())
    assert [event for event in site.server.events if event["level"] == "error"] == []


def test_fresh_recording_with_a_forged_caller_id_stops_at_the_callback(scenario):
    site = scenario.sites["kamailio"]
    # A number in From alone is not trusted, because of require_asserted_identity.
    (decision,) = find_events(site.server, scenario.from_attack, "decision")
    assert (decision["outcome"], decision["reason"]) == ("reject", "unregistered_phone")
    # If the carrier asserts the forged number, the call is accepted, without the factor `callback`.
    (decision,) = find_events(site.server, scenario.asserted_attack, "decision")
    assert (decision["outcome"], decision["factors"]) == ("accept", ["voice", "phone"])
    # The call-back that the bank then requires reaches the customer, who presses 2.
    status = site.statuses["victim"]
    assert (status.outcome, status.reason, status.verified_id) == ("unsure", "declined", None)
    assert list_methods(site.get_phone("victim")) == ["ACK", "BYE"]


def test_callbacks_leave_every_call_slot_free(site):
    callers = [start_call(site.server) for _ in range(site.server.settings["lines"])]
    run_sites([site], lambda: all(phone.status for phone in callers), callers, 30)
    statuses = {phone.status for phone in callers}
    for phone in callers:
        phone.hang_up()
    assert run_phones(callers, 30)
    assert statuses == {200}


def test_worker_crash_ends_the_callback_with_a_bye(site):
    site.request_callback("speaker", Subscriber())
    phones = site.trunk.dialled[NUMBERS["speaker"]]
    run_sites(
        [site], lambda: phones[1:] and find_events(site.server, phones[1], "asking_consent"), (), 30
    )
    for worker in find_child(site.server, "workers"):
        kill_process(worker)
    run_sites([site], lambda: site.has_ended("speaker"), (), 30)
    status = site.get_status("speaker")
    assert (status.outcome, status.reason) == ("unsure", "service_error")
    assert phones[1].was_ended_by_server


def test_dialogue_server_crash_cancels_a_ringing_callback(scenario):
    site = scenario.sites["direct"]
    site.request_callback("busy", Subscriber(["180 Ringing"]))
    phones = site.trunk.dialled[NUMBERS["busy"]]
    run_sites([site], lambda: phones[1:], (), 30)
    kill_process(find_child(site.server, "dialogues"))
    run_sites([site], lambda: site.has_ended("busy"), (), 60)
    status = site.get_status("busy")
    assert (status.outcome, status.reason) == ("unsure", "service_error")
    assert phones[1].was_cancelled
