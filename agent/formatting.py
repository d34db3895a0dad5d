"""Time formatting, and escaping of untrusted text for terminals and spreadsheets."""

from datetime import UTC, datetime, timedelta, tzinfo

_EPOCH = datetime.fromtimestamp(0, UTC)
_JOINERS = "\N{ZERO WIDTH NON-JOINER}\N{ZERO WIDTH JOINER}"  # part of Urdu spelling


def escape_text(text: str) -> str:
    """Return `text` with control characters, such as terminal escape sequences, escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in _JOINERS else repr(c)[1:-1] for c in text)


def escape_cell(value: object) -> object:
    """Return `value` escaped for CSV, to prevent formula injection in spreadsheets."""
    if not isinstance(value, str):
        return value
    text = escape_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def format_local_time(timestamp: float | None, timezone: tzinfo) -> str:
    return (
        ""
        if timestamp is None
        else f"{datetime.fromtimestamp(timestamp, timezone):%Y-%m-%d %H:%M:%S %Z}"
    )


def format_iso(timestamp: float | None) -> str | None:
    """Return ISO 8601, rounded down so that a pagination cursor never repeats its own row."""
    if timestamp is None:
        return None
    return (_EPOCH + timedelta(microseconds=int(timestamp * 1e6))).isoformat(
        timespec="microseconds"
    )
