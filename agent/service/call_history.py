"""Queries of calls, counts and the audit trail, and parsing of their filters."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from agent.errors import InputError, NotFound
from agent.identifiers import parse_id, parse_phone_number
from agent.policy.decision import Outcome, Reason
from agent.policy.scoring import OperatingPoint
from agent.records import (
    AuditEntry,
    AuditQuery,
    CallCount,
    CallQuery,
    CallRecord,
    Cursor,
    Page,
    PageRequest,
)
from agent.store import audit, call_audio, calls, site_state, speakers
from agent.store.pagination import fetch_page, iterate_pages
from agent.store.store import Store

MAX_MATCH_COUNT = 10_000


@dataclass(frozen=True)
class StoredAudio:
    """A call's audio, stored under the best-matching speaker."""

    ref: str
    speaker_id: str | None
    kind: str


@dataclass(frozen=True)
class CallView:
    call: CallRecord
    speaker_id: str | None
    audio: StoredAudio | None
    pilot_label: call_audio.Label | None
    mark_withdrawn: bool  # The matched watchlist entry has since been removed.


@dataclass(frozen=True)
class CallPage:
    calls: list[CallRecord]
    count: int  # All matches, capped at MAX_MATCH_COUNT.
    has_newer: bool
    has_older: bool


def search_calls(
    store: Store, query: CallQuery, limit: int, should_load_details: bool = False
) -> list[CallRecord]:
    return calls.search_calls(store, query, limit, should_load_details)


def fetch_call_page(store: Store, query: CallQuery, request: PageRequest) -> Page[CallRecord]:
    fetch_rows = partial(calls.search_calls, store, newest_first=request.is_newest_first)
    return fetch_page(query, fetch_rows, lambda call: Cursor(call.started_at, call.id), request)


def get_page(
    store: Store, query: CallQuery, size: int, older_than: float | None, newer_than: float | None
) -> CallPage:
    """The cursors are separate from `query`, so pagination changes no filter."""
    count = calls.count_calls(store, query, MAX_MATCH_COUNT)
    if newer_than is not None:
        newer_query = replace(
            query, since=max(query.since or 0, math.nextafter(newer_than, math.inf))
        )
        if (
            len(results := calls.search_calls(store, newer_query, size + 1, newest_first=False))
            > size
        ):
            return CallPage(results[:size][::-1], count, has_newer=True, has_older=True)
    elif older_than is not None:
        query = replace(query, before=min(query.before or math.inf, older_than))
    results = calls.search_calls(store, query, size + 1)
    return CallPage(results[:size], count, older_than is not None, len(results) > size)


def export_calls(store: Store, actor: str, query: CallQuery) -> Iterator[CallRecord]:
    """Return all matching calls, with no limit."""
    audit.record_access(store, actor, "export", query.ref)
    return calls.iterate_calls(store, query)


def export_rows(
    store: Store, actor: str, query: CallQuery, limit: int | None = None
) -> Iterator[Sequence[Sequence[Any]]]:
    audit.record_access(store, actor, "export", query.ref)

    def iter_pages(remaining: int | None) -> Iterator[Sequence[Sequence[Any]]]:
        for rows in calls.iterate_export_pages(store, query):
            yield rows[:remaining]
            if remaining is not None and (remaining := remaining - len(rows)) <= 0:
                return

    return iter_pages(limit)


def list_changed_calls(store: Store, since: float, query: CallQuery) -> list[CallRecord]:
    return calls.list_changed_since(store, since, query)


def list_active_calls(store: Store, query: CallQuery) -> list[CallRecord] | None:
    """Return the undecided calls, newest first, or None if no call server is running."""
    with store.read() as connection:
        if not (live_servers := site_state.list_live_servers(connection, store.clock())):
            return None
        results = calls.list_active_calls(connection, query)
    undecided = [call for call in results if not call.outcome and call.server in live_servers]
    return sorted(undecided, key=lambda call: -call.started_at)


def find_withdrawn_matches(store: Store, records: Sequence[CallRecord]) -> set[str]:
    """Return the IDs of the calls flagged only by a since-removed watchlist entry."""
    with store.read() as connection:
        flagged = (calls.find_call(connection, call.id).details for call in records if call.flagged)
        ids = (call.id for call in records if call.flagged)
        return {
            call_id
            for call_id, details in zip(ids, flagged, strict=True)
            if details.watchlist
            and not details.maybe_synthetic
            and not call_audio.find_watchlist_entry(connection, details.watchlist)
        }


def view_call(store: Store, actor: str, name: str, max_age_s: float | None = None) -> CallView:
    """A call that started over `max_age_s` ago is reported as if it did not exist."""
    with store.write() as connection:
        call = calls.find_call(connection, name)
        if max_age_s and call.started_at < store.clock() - max_age_s:
            raise NotFound(f"there is no call {name!r}")
        audit.record_action(store, connection, actor, "view_call", [call.ref], call.id)
        audio, matched = call_audio.find_audio(connection, call.id), call.details.watchlist
        return CallView(
            call,
            speakers.get_speaker_id(connection, call.ref),
            StoredAudio(audio.ref, speakers.get_speaker_id(connection, audio.ref), audio.kind)
            if audio
            else None,
            next(iter(call_audio.list_labels(connection, call.id)), None),
            mark_withdrawn=bool(
                matched and not call_audio.find_watchlist_entry(connection, matched)
            ),
        )


def count_by_period(
    store: Store, since: float, hours: int, before: float = math.inf
) -> list[CallCount]:
    return calls.count_by_period(store, since, before, hours)


def count_by_score(
    store: Store, periods: Sequence[float], before: float, hours: int
) -> dict[int, list[int]]:
    """Return the call count per period for each integer score."""
    counts = calls.count_by_score(store, periods[0], before, hours)
    return {score: [counts.get((p, score), 0) for p in periods] for score in calls.SCORE_BINS}


def get_typical_threshold(store: Store) -> float:
    """Use recent calls to avoid loading the engine. Shared phones have higher thresholds."""
    recent = [call.threshold for call in search_calls(store, CallQuery(), 50) if call.threshold]
    return min(
        recent,
        default=round(OperatingPoint(store.settings.false_accept_rate).compute_threshold(), 2),
    )


def search_audit(store: Store, query: AuditQuery, limit: int = 100) -> list[AuditEntry]:
    return audit.search_entries(store, query, limit)


def fetch_audit_page(store: Store, query: AuditQuery, request: PageRequest) -> Page[AuditEntry]:
    fetch_rows = partial(audit.search_entries, store, newest_first=request.is_newest_first)
    return fetch_page(query, fetch_rows, lambda entry: Cursor(entry.at, entry.id), request)


def export_audit(store: Store, actor: str, query: AuditQuery) -> Iterator[AuditEntry]:
    audit.record_access(store, actor, "export_audit", query.ref)
    pages = iterate_pages(query, partial(audit.search_entries, store), lambda e: e.at, 5000)
    return (entry for page in pages for entry in page)


_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class Filters:
    speaker: str | None = None
    outcome: str | None = None
    reason: str | None = None
    since: str | None = None
    until: str | None = None
    flagged: bool = False
    phone: str | None = None


@dataclass(frozen=True)
class AuditFilters:
    speaker: str | None = None
    actor: str | None = None
    action: str | None = None
    since: str | None = None
    until: str | None = None


def parse_time(store: Store, text: str | None, is_end: bool = False) -> float | None:
    """Return a timestamp. A time with no UTC offset is in the site's time zone."""
    if not (text := (text or "").strip()):
        return None
    if relative := re.fullmatch(r"(\d{1,6})([mhd])", text.lower()):
        return store.clock() - int(relative[1]) * _UNIT_SECONDS[relative[2]]
    try:
        is_date_only = is_end and len(text) <= len("2027-01-31")
        parsed = datetime.fromisoformat(text) + timedelta(days=1 if is_date_only else 0)
        return parsed.replace(tzinfo=parsed.tzinfo or store.settings.timezone).timestamp()
    except ValueError, OverflowError:
        raise InputError(
            f"{text[:40]!r} is not a time like 2027-01-31, 2027-01-31T14:00 or 2h", "bad_time"
        ) from None


def _parse_enum(text: str | None, enum_type: type[Outcome | Reason]) -> str | None:
    if text and text.lower() not in {*enum_type}:
        raise InputError(f"{text[:40]!r} is not one of: {', '.join(enum_type)}")
    return text.lower() if text else None


def _parse_ref(store: Store, speaker: str | None) -> str | None:
    """Return the ref for a speaker ID or a logged `speaker_ref`."""
    if not (text := (speaker or "").strip()):
        return None
    return text if re.fullmatch("[0-9a-f]{32}", text) else store.get_ref(parse_id(text))


def build_call_query(
    store: Store, actor: str, filters: Filters, max_age_s: float | None = None
) -> CallQuery:
    """Filtering by speaker or phone is audited as a read access."""
    ref, phone = _parse_ref(store, filters.speaker), (filters.phone or "").strip()
    phone_number = parse_phone_number(phone) if phone else None
    outcome, reason = _parse_enum(filters.outcome, Outcome), _parse_enum(filters.reason, Reason)
    since, before = parse_time(store, filters.since), parse_time(store, filters.until, is_end=True)
    if max_age_s:
        since = max(since or 0, store.clock() - max_age_s)
    with store.read() as connection:
        speaker = speakers.fetch_speakers(connection, [ref]).get(ref) if ref else None
        holders = (
            speakers.get_refs_by_phone(connection, [phone_number])[phone_number]
            if phone_number
            else set()
        )
    if ref or phone_number:
        audit.record_access_once(store, actor, "search", [ref] if ref else [*holders] or [None])
    speaker_phones = (*map(store.hash_source, speaker.phones),) if speaker else ()
    return CallQuery(
        ref,
        outcome,
        reason,
        filters.flagged,
        since,
        before,
        phone_number and store.hash_source(phone_number),
        speaker_phones,
    )


def build_audit_query(store: Store, filters: AuditFilters) -> AuditQuery:
    """Deleted speakers also match, since a ref is derived from the ID."""
    actor, action = (
        (text or "").strip().lower() or None for text in (filters.actor, filters.action)
    )
    since, before = parse_time(store, filters.since), parse_time(store, filters.until, is_end=True)
    return AuditQuery(_parse_ref(store, filters.speaker), actor, action, since, before)
