"""Which caller numbers from a trunk are trusted."""

import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from testbed.server_process import ServerProcess
from testbed.softphone import run_phones
from tests.support import start_call

REGISTERED_NUMBER = "+923001234567"
ASSERTED = f"P-Asserted-Identity: <sip:{REGISTERED_NUMBER}@pbx>\r\n"
PADDING = "".join(f"X-Padding-{n}: {'x' * 200}\r\n" for n in range(20))
# The user in From, and more headers.
TRUSTED_CASES = {
    "forwarded from the bank's number": ("alice", f"{ASSERTED}Diversion: <tel:+922111123456>\r\n"),
    "passed": (
        "alice",
        f"P-Asserted-Identity: <tel:{REGISTERED_NUMBER};verstat=TN-Validation-Passed>\r\n",
    ),
    "screened": (
        "alice",
        f"Remote-Party-ID: <sip:{REGISTERED_NUMBER}@pbx>;party=calling;screen=yes\r\n",
    ),
    "our context": ("tel:3001234567;phone-context=+92", ""),
}
UNTRUSTED_CASES = {
    "forwarded": (
        REGISTERED_NUMBER,
        f"{ASSERTED}Diversion: <sip:03001234567@pbx>;reason=unconditional\r\n",
    ),
    "history": (
        REGISTERED_NUMBER,
        f"History-Info: <sip:{REGISTERED_NUMBER}@pbx>;index=1, <sip:1@x;cause=302>;index=1.1\r\n",
    ),
    "transferred": (REGISTERED_NUMBER, f"Referred-By: <sip:{REGISTERED_NUMBER}@pbx>\r\n"),
    "failed": (
        REGISTERED_NUMBER,
        f"P-Asserted-Identity: <sip:{REGISTERED_NUMBER};verstat=TN-Validation-Failed@pbx>\r\n",
    ),
    "failed in From": (f"tel:{REGISTERED_NUMBER};verstat=tn-validation-failed-b", ASSERTED),
    "not screened": (
        REGISTERED_NUMBER,
        f"Remote-Party-ID: <sip:{REGISTERED_NUMBER}@pbx>;party=calling;screen=no\r\n",
    ),
    "no word of screening": (
        REGISTERED_NUMBER,
        f"Remote-Party-ID: <sip:{REGISTERED_NUMBER}@pbx>\r\n",
    ),
    "another country": ("tel:3001234567;phone-context=+1", ""),
    "a private plan": ("sip:3001234567;phone-context=example.com@pbx", ""),
    "only preferred": (
        REGISTERED_NUMBER,
        f"P-Preferred-Identity: <sip:{REGISTERED_NUMBER}@pbx>\r\n",
    ),
    "two numbers": (REGISTERED_NUMBER, f"{ASSERTED}P-Asserted-Identity: <tel:+923119876543>\r\n"),
    "cut short": (REGISTERED_NUMBER, f"{PADDING}P-Asserted-Identity: <tel:+923119876543>\r\n"),
}


@pytest.fixture(scope="module", params=[4, 8], ids=["direct", "kamailio"])
def server(request, tmp_path_factory, kamailio):
    with ServerProcess(
        tmp_path_factory.mktemp("id"), lines=request.param, trunks="127.0.0.2"
    ) as server:
        yield server


@pytest.mark.parametrize("case", TRUSTED_CASES | UNTRUSTED_CASES)
def test_caller_number_over_real_sip(server, case, request):
    user, headers = (TRUSTED_CASES | UNTRUSTED_CASES)[case]
    phone = start_call(server, host="127.0.0.2", user=user, headers=headers)
    assert run_phones([phone], 10, lambda: phone.status)
    if phone.status == 200:
        source = server.wait_for_event("call_started", sip_call_id=phone.sip.call_id)["source"]
        if (
            case == "cut short" and "kamailio" in request.node.name
        ):  # Kamailio takes the whole INVITE
            assert source == "*********6543"
        else:
            assert source == ("*********4567" if case in TRUSTED_CASES else "127.0.0.2")
    else:
        assert (case, phone.status) == ("cut short", 513)
    phone.hang_up()
    run_phones([phone], 5)


@pytest.mark.parametrize(
    ("host", "sender", "asserted", "expected_number"),
    [
        *(
            ("10.0.0.5", f"<sip:{n}@pbx>;tag=1", "", REGISTERED_NUMBER)
            for n in (
                REGISTERED_NUMBER,
                "00923001234567",
                "923001234567",
                "03001234567",
                "%2B923001234567",
            )
        ),
        ("10.0.0.5", "<tel:+92-300-1234567;phone-context=pk>", "", REGISTERED_NUMBER),
        (
            "10.0.0.5",
            "<tel:03001234567;phone-context=ims.mnc001.mcc410.3gppnetwork.org>",
            "",
            REGISTERED_NUMBER,
        ),
        ("10.0.0.5", "sip:03001234567@pbx;tag=1", "", REGISTERED_NUMBER),
        ("10.0.0.5", 'tel:3001234567;phone-context="+1";tag=1', "", None),
        (
            "10.0.0.5",
            "<sip:anonymous@x>",
            '"A" <sip:alice@pbx>, <tel:03001234567>',
            REGISTERED_NUMBER,
        ),
        ("10.0.0.5", f"<sip:{REGISTERED_NUMBER}@pbx>", "<sip:alice@pbx>", None),
        ("10.0.0.5", f'"<sip:{REGISTERED_NUMBER}@pbx>" <sip:alice@pbx>', "", None),
        ("10.0.0.5", f"tel:{REGISTERED_NUMBER} <sip:alice@pbx>", "", None),
        ("10.0.0.5", "<sip:anonymous@anonymous.invalid>", "", None),
        ("10.0.0.6", f"<sip:{REGISTERED_NUMBER}@pbx>", f"<tel:{REGISTERED_NUMBER}>", None),
    ],
)
def test_trunk_numbers_are_normalised_and_others_ignored(host, sender, asserted, expected_number):
    from agent.settings import Settings
    from agent.sip.invite import parse_call_info

    extra_headers = f"P-Asserted-Identity: {asserted}\r\n" if asserted else ""
    message = f"INVITE sip:x SIP/2.0\r\nFrom: {sender}\r\n{extra_headers}\r\n"
    assert (
        parse_call_info(message, host, Settings(trunks="10.0.0.5")).phone_number == expected_number
    )


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            {"sip_P-Asserted-Identity": f'"A" <sip:{REGISTERED_NUMBER}@carrier;user=phone>'},
            REGISTERED_NUMBER,
        ),
        (
            {"sip_P-Asserted-Identity": f'"<sip:{REGISTERED_NUMBER}@carrier>" <sip:alice@carrier>'},
            "anonymous",
        ),
        (
            {"sip_P-Asserted-Identity": f"<tel:{REGISTERED_NUMBER};verstat=TN-Validation-Failed>"},
            "anonymous",
        ),
        ({"sip_P-Preferred-Identity": f"<sip:{REGISTERED_NUMBER}@carrier>"}, "anonymous"),
        *(
            ({"sip_P-Asserted-Identity": f"<tel:{REGISTERED_NUMBER}>", name: value}, "anonymous")
            for name, value in (
                ("sip_h_Diversion", f"<tel:{REGISTERED_NUMBER}>;reason=unconditional"),
                (
                    "sip_history_info",
                    f"<sip:{REGISTERED_NUMBER}@x?Reason=SIP%3Bcause%3D302>;index=1",
                ),
                (
                    "sip_history_info",
                    f"<sip:{REGISTERED_NUMBER}@x>;index=1, <sip:111@x>;index=1.1;mp=1",
                ),
                ("sip_referred_by_user_stripped", REGISTERED_NUMBER.lstrip("+")),
                ("sip_full_from", f"<tel:{REGISTERED_NUMBER};verstat=TN-Validation-Failed>;tag=1"),
            )
        ),
    ],
)
def test_freeswitch_sample_forwards_only_asserted_numbers(variables, expected):
    """FreeSWITCH is not run. Its conditions are evaluated in order until one fails."""
    plan = ElementTree.parse(Path(__file__).parents[2] / "deploy/freeswitch/dialplan.xml")
    bridge = plan.find(".//action[@application='bridge']").get("data")
    (name,) = re.findall(r"origination_caller_id_number=\$\{(\w+)", bridge)
    variables = variables | {"destination_number": "111"}
    for condition in plan.find("extension"):
        field = variables.get(condition.get("field").strip("${}"), "")
        if not (match := re.search(condition.get("expression"), field)):
            break
        for action in condition:
            key, _, value = action.get("data").partition("=")
            variables[key] = match.expand(value.replace("$", "\\"))
    assert variables[name] == expected
