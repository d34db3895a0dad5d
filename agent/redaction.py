"""Masking of IDs and phone numbers in text that is logged."""

import re
import traceback
from pathlib import Path

_NUMBER_PATTERN = re.compile(
    r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?::\d{1,5})?(?!\d)|(\d(?:[ -]?\d){3,})"
)


def mask_number(number: str) -> str:
    """Return `number` with only its last third visible, and at most four digits."""
    visible_count = min(4, len(number) // 3)
    return "*" * (len(number) - visible_count) + number[len(number) - visible_count :]


def redact_text(text: str) -> str:
    """Return the first line of `text`, with numbers masked and IP addresses intact."""
    line = text.strip().partition("\n")[0].strip()[:300]
    return _NUMBER_PATTERN.sub(lambda match: mask_number(match[1]) if match[1] else match[0], line)


def describe_error(error: BaseException) -> str:
    """Return the error's type, redacted message and innermost source line in this package."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "/agent/" in f.filename]
    location = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {redact_text(str(error))}{location}"
