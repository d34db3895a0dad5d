"""Refusal of passwords that are common or easy to guess."""

from agent.errors import InputError

MIN_SCORE = 3  # zxcvbn estimates at least 10**8 guesses.
_MAX_SCORED_LENGTH = 72  # zxcvbn's limit, since its cost is superlinear in the length.
# zxcvbn's dictionaries are American.
_LOCAL_WORDS = ("pehchan", "pakistan", "karachi", "lahore", "islamabad", "bismillah", "muhammad")


def check_password_strength(password: str, name: str) -> None:
    """Raise InputError if `password` is easy to guess for the account `name`."""
    from zxcvbn import zxcvbn  # It loads its dictionaries on import.

    if zxcvbn(password[:_MAX_SCORED_LENGTH], [name, *_LOCAL_WORDS])["score"] < MIN_SCORE:
        raise InputError(
            "this password is too common or too easy to guess: use several unrelated words",
            "common_password",
        )
