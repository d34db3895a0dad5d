"""English and Urdu translations of console text and decision reasons."""

import tomllib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from agent.records import CallRecord

LANGUAGES = ("en", "ur")


@dataclass(frozen=True)
class Explanation:
    name: str
    meaning: str
    next_step: str


@cache
def _load_catalogue(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))


def explain_reason(reason: str, language: str = "en", flagged: bool = False) -> Explanation:
    name, meaning, next_step = _load_catalogue("reasons")[reason][language]
    return Explanation(
        name, meaning, get_phrase("flagged_next", language=language) if flagged else next_step
    )


def explain_call(
    call: CallRecord, language: str = "en", is_mark_withdrawn: bool = False
) -> Explanation:
    """Explain a decided call. A flag or a possible takeover overrides the reason's next step."""
    assert call.reason
    is_flagged = bool(call.details.maybe_synthetic or (call.flagged and not is_mark_withdrawn))
    explanation = explain_reason(call.reason, language, is_flagged)
    if call.details.possible_takeover and not is_flagged:
        return replace(explanation, next_step=get_phrase("takeover_next", language=language))
    return explanation


def list_phrase_keys(group: str) -> list[str]:
    return [*_load_catalogue("phrases")[group]]


def get_phrase(key: str, group: str = "page", language: str = "en") -> str:
    return _load_catalogue("phrases")[group][key][LANGUAGES.index(language)]
