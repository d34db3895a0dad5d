"""Errors that are shown to users as a single line. A command then exits with status 2."""

from typing import Literal


class InputError(Exception):
    """Invalid user input or configuration.

    `kind` is an error code, from which the console selects the translation and the form field.
    """

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


class NotFound(InputError):
    """The requested speaker, call or account does not exist."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "not_found")


class RateLimited(InputError):
    """The request is valid, but too many like it are recent or in progress."""


class Forbidden(InputError):
    """The actor has the required role, but may not perform this particular operation."""


class Conflict(InputError):
    """The operation is no longer valid, because stored state has changed."""


class OptionRequired(InputError):
    """The operation needs the explicit option `choice`. Each interface adds its option name."""

    def __init__(self, message: str, choice: Literal["phones", "opt_in", "replace"]) -> None:
        super().__init__(message, f"needs_{choice}")
        self.choice = choice


class DatabaseError(Exception):
    """The database is unreachable, busy or full. The message comes from the driver."""


class IntegrityError(Exception):
    """A stored value failed authentication: its associated data or encryption key is wrong."""
