"""Parsing and normalisation of speaker IDs and phone numbers."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cache

from agent.errors import InputError

MIN_ID_LENGTH, MAX_ID_LENGTH = 4, 20
CODE_LENGTH = 8
_SCIENTIFIC_NOTATION = re.compile(r"\d+([.,]\d+)?e[+-]?\d+", re.IGNORECASE)
_QUOTED_CELL = re.compile(r"""^(?:="(.*)"|'(.*))$""")  # spreadsheet syntax that keeps zeros


def normalise_digits(text: str) -> str:
    """Return `text` without whitespace, dashes and Unicode direction marks."""
    if text.isascii() and text.isdecimal():
        return text
    return "".join(
        str(unicodedata.decimal(c, c))
        for c in _QUOTED_CELL.sub(r"\1\2", text.strip())
        if not (c.isspace() or c == "\N{MINUS SIGN}" or unicodedata.category(c) in ("Cf", "Pd"))
    )


def _reject_if_rounded(text: str, label: str) -> None:
    if _SCIENTIFIC_NOTATION.fullmatch(text.strip()):
        raise InputError(
            f"{label} {text[:40]!r} has been rounded by a spreadsheet: format the column as text "
            "and enter it again",
            "rounded",
        )


def normalise_id(text: str) -> str:
    """Return `text` in the canonical form of an ID, which is upper case, without validating it."""
    speaker_id = normalise_digits(text)
    return speaker_id.upper() if speaker_id.isascii() else speaker_id  # "ß".upper() is "SS".


def _build_id_error(text: str) -> InputError:
    return InputError(
        f"ID {text[:40]!r} is not {MIN_ID_LENGTH} to {MAX_ID_LENGTH} digits, or digits and letters",
        "bad_id",
    )


def parse_id_prefix(text: str) -> str:
    """Return the start of an ID in canonical form. A CNIC may contain dashes or Urdu numerals."""
    if (prefix := normalise_id(text)) and not prefix.isdecimal():
        _reject_if_rounded(text, "ID")
        if not (prefix.isascii() and prefix.isalnum()):
            raise _build_id_error(text)
    return prefix


def parse_id(text: str) -> str:
    """Return the ID in canonical form, or raise InputError. It must contain a digit."""
    speaker_id = parse_id_prefix(text)
    if speaker_id.isalpha() or not MIN_ID_LENGTH <= len(speaker_id) <= MAX_ID_LENGTH:
        raise _build_id_error(text)
    return speaker_id


def check_id_format(
    speaker_id: str, lengths: Sequence[int], patterns: Sequence[str]
) -> InputError | None:
    """Return an error unless the settings `id_lengths` and `id_patterns` allow `speaker_id`.

    A length alone would accept a letter in place of a digit, so letters need a pattern.
    """
    if speaker_id.isdecimal():
        if not lengths or len(speaker_id) in lengths:
            return None
        allowed = " or ".join(map(str, lengths))
        return InputError(
            f"ID {speaker_id} has {len(speaker_id)} digits, and this site's have {allowed}",
            "wrong_length",
        )
    expressions = (pattern.replace("#", "[0-9]").replace("@", "[A-Z]") for pattern in patterns)
    if not (lengths or patterns) or any(re.fullmatch(e, speaker_id) for e in expressions):
        return None
    return InputError(
        f"ID {speaker_id} contains a letter and matches none of the setting id_patterns: "
        "correct the ID, or add a pattern such as CIF#####",
        "wrong_pattern",
    )


def pad_id(speaker_id: str, lengths: Iterable[int]) -> list[str]:
    """Return the IDs of these `lengths` that become `speaker_id` when they lose leading zeros."""
    return [speaker_id.zfill(length) for length in lengths if length > len(speaker_id)]


def describe_ambiguous_id(
    speaker_id: str,
    padded_id: str,
    location: str = "stored",
    confirmation: str = "import the row with --exact-ids",
) -> str:
    """Return the error message for a row whose `speaker_id` may stand for `padded_id`."""
    return (
        f"ID {speaker_id} may be {padded_id}, which is {location}, without its leading zeros: "
        f"restore the zeros or, if {speaker_id} is correct, {confirmation}"
    )


@cache
def _get_mobile_pattern() -> re.Pattern[str]:
    """Return the Pakistani mobile pattern: a fast path, 30 times faster than a full parse."""
    import phonenumbers

    metadata = phonenumbers.PhoneMetadata.metadata_for_region("PK")
    assert metadata and metadata.mobile
    return re.compile(rf"(?:\+92|0092|0)({metadata.mobile.national_number_pattern})")


def parse_phone_number(text: str) -> str:
    """Return the number in E.164 format. The default country is Pakistan."""
    import phonenumbers  # slow to import, and most commands parse no phone number

    if match := _get_mobile_pattern().fullmatch(digits := normalise_digits(text)):
        return f"+92{match[1]}"
    _reject_if_rounded(text, "phone number")
    try:
        # phonenumbers would convert letters to digits, and extract a number from any text.
        if re.fullmatch(r"[\d+().]+", digits):
            phone_number = phonenumbers.parse(digits, "PK")
            if phonenumbers.is_valid_number(phone_number):
                return phonenumbers.format_number(phone_number, phonenumbers.PhoneNumberFormat.E164)
    except phonenumbers.NumberParseException:
        pass
    raise InputError(f"{text[:40]!r} is not a phone number: give one like 03001234567", "bad_phone")
