"""Parses an INVITE's caller identity and IVR headers. An invalid value is logged and ignored."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address
from urllib.parse import unquote

from agent.dialogue.config import CallInfo, IvrParameters
from agent.errors import InputError
from agent.identifiers import (
    CODE_LENGTH,
    check_id_format,
    normalise_digits,
    parse_id,
    parse_phone_number,
)
from agent.logs import log
from agent.redaction import redact_text
from agent.settings import Settings, parse_language_code
from agent.sip.messages import Headers

MAX_PBX_ID_LENGTH = 200
_DIALLED_USER = re.compile(r"(?:sips?|tel):([^@;>\s]*)", re.IGNORECASE)


def parse_ivr_parameters(
    message: str, is_from_trunk: bool, settings: Settings, languages: Collection[str]
) -> tuple[IvrParameters, str | None]:
    """Return the IVR parameters and the PBX's call ID. The dialled number needs no trusted peer."""
    headers = Headers.from_message(message)

    def read_header(name: str, parser: Callable[[str], str | None], expected: str) -> str | None:
        values = {*headers.get_values(name.lower())} - {""}
        if not (values and is_from_trunk and headers.body is not None):
            return None
        try:
            result = parser(values.pop()) if len(values) == 1 else None
        except InputError, ValueError:
            result = None
        if result is None:  # The value may be a code or an ID, so it is not logged.
            call_id = headers.call_id
            log.warning(
                "header_ignored", sip_call_id=call_id, header=name, hint=f"it must be {expected}"
            )
        return result

    def parse_speaker_id(text: str) -> str | None:
        parsed_id = parse_id(text)
        error = check_id_format(parsed_id, settings.id_lengths, settings.id_patterns)
        return None if error else parsed_id

    def parse_code(text: str) -> str | None:
        return (
            normalise_digits(text)
            if speaker_id and re.fullmatch(rf"\d{{{CODE_LENGTH}}}", normalise_digits(text))
            else None
        )

    def parse_language(text: str) -> str | None:
        return code if (code := parse_language_code(text)) in languages else None

    def parse_pbx_id(text: str) -> str | None:
        return text if len(text) <= MAX_PBX_ID_LENGTH and text.isprintable() else None

    speaker_id = read_header("X-Pehchan-Id", parse_speaker_id, "one ID")
    code = read_header(
        "X-Pehchan-Code", parse_code, f"{CODE_LENGTH} digits, and come with X-Pehchan-Id"
    )
    language = read_header("X-Pehchan-Language", parse_language, f"one of {', '.join(languages)}")
    pbx_call_id = read_header(
        "X-Pehchan-Call", parse_pbx_id, f"text of at most {MAX_PBX_ID_LENGTH} characters"
    )
    dialled_users = _DIALLED_USER.findall(message.partition("\n")[0]) + _DIALLED_USER.findall(
        headers.get_first("to", "t")
    )
    dialled_languages = (
        settings.dialled_languages.get(unquote(number)) for number in dialled_users
    )
    return IvrParameters(
        speaker_id, code, language or next(filter(None, dialled_languages), None)
    ), pbx_call_id


_QUOTED_STRING = re.compile(r'"((?:\\.|[^"\\])*)"')
_ADDRESS_PATTERN = re.compile(
    r"(?:<([^>]*)>|(?<![^\s,])((?:sips?|tel):[^;,\s]*)(?![^,]*<))([^,<]*)", re.IGNORECASE
)
_USER_PATTERN = re.compile(r"(?:sips?|tel):([^@;?\s]*)", re.IGNORECASE)
# The phone-context values that imply Pakistan (RFC 3966; 410 is its mobile country code).
_DOMESTIC_CONTEXT = re.compile(r"\+92[\d.-]*|national|(.*\.)?pk|.*\.mcc410\.3gppnetwork\.org")


class _CallerIdError(Exception):
    """The caller's number in an INVITE cannot be trusted."""


def _parse_addresses(headers: Headers, *names: str) -> list[_HeaderAddress]:
    return [
        _HeaderAddress(
            unquote(name_addr or addr_spec),
            unquote(f"{name_addr or addr_spec}{parameters}").lower(),
        )
        for value in headers.get_values(*names)
        for name_addr, addr_spec, parameters in _ADDRESS_PATTERN.findall(
            _QUOTED_STRING.sub(_strip_display_name, value)
        )
    ]


def _strip_display_name(match: re.Match[str]) -> str:
    """Remove a quoted display name, which the caller controls and may format as an address."""
    is_parameter = match.string[: match.start()].rstrip().endswith("=")
    return re.sub(r"[^\w+.-]", "", match[1]) if is_parameter else ""


@dataclass(frozen=True)
class _HeaderAddress:
    uri: str
    text: str  # in lower case, with the parameters of the URI and of its header

    def get_parameter(self, name: str) -> str | None:
        match = re.search(rf";\s*{name}\s*=\s*([^;@\s]*)", self.text)
        return match[1] if match else None

    @property
    def phone_number(self) -> str | None:
        user, context = _USER_PATTERN.match(self.uri.strip()), self.get_parameter("phone-context")
        if not user or not (
            user[1].startswith("+") or _DOMESTIC_CONTEXT.fullmatch(context or "pk")
        ):
            return None
        with suppress(InputError):
            return parse_phone_number(user[1])
        return None


def parse_call_info(
    message: str, host: str, settings: Settings, languages: Collection[str] = ()
) -> CallInfo:
    """Parse the INVITE `message`, which the address `host` sent."""
    headers = Headers.from_message(message)
    call_id, phone_number = headers.call_id, None
    if is_from_trunk := any(IPv4Address(host) in trunk for trunk in settings.trunks):
        try:
            phone_number = _get_asserted_number(headers, settings.require_asserted_identity)
        except _CallerIdError as error:
            log.warning("number_not_believed", sip_call_id=call_id, hint=str(error))
    name = _parse_display_name(headers.get_first("from", "f"))
    return CallInfo(
        call_id,
        host,
        phone_number,
        name,
        *parse_ivr_parameters(message, is_from_trunk, settings, languages),
    )


def _get_asserted_number(headers: Headers, require_asserted_identity: bool) -> str | None:
    """Return the network-asserted number, else that in From. Raise _CallerIdError if untrusted."""
    if headers.body is None:
        raise _CallerIdError("the INVITE is too long: its headers are truncated")
    parties = [
        a
        for a in _parse_addresses(headers, "remote-party-id")
        if a.get_parameter("party") != "called"
    ]
    if any(party.get_parameter("screen") != "yes" for party in parties):
        raise _CallerIdError("Remote-Party-ID says that the number was not screened")
    identities = headers.get_values(
        "from", "f", "p-asserted-identity", "remote-party-id", "verstat"
    )
    if "validation-failed" in unquote(" ".join(identities)).lower():
        raise _CallerIdError("verstat says that the number failed validation")

    if headers.get_values("p-asserted-identity"):
        asserted = _parse_addresses(headers, "p-asserted-identity")
    elif require_asserted_identity:
        raise _CallerIdError("require_asserted_identity is set, and P-Asserted-Identity is absent")
    elif parties:
        asserted = parties
    elif headers.get_values("p-preferred-identity"):
        raise _CallerIdError("P-Preferred-Identity is set by the caller, and is not asserted")
    else:
        asserted = _parse_addresses(headers, "from", "f")
    phone_numbers = {address.phone_number for address in asserted} - {None}
    if len(phone_numbers) > 1:
        raise _CallerIdError("two different numbers are asserted")
    # A forwarded call may carry the forwarding phone's number, whoever placed it.
    if phone_numbers & {
        a.phone_number
        for a in _parse_addresses(headers, "diversion", "history-info", "referred-by", "b")
    }:
        raise _CallerIdError("the call was forwarded or transferred by the number that is asserted")
    return next(iter(phone_numbers), None)


def _parse_display_name(from_header: str) -> str:
    """Return the untrusted display name, with any number in it redacted."""
    match = _QUOTED_STRING.search(from_header)
    name = re.sub(r"\\(.)", r"\1", match[1]) if match else from_header.rpartition("<")[0]
    return redact_text(name)[:100]
