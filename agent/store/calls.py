"""Call records and decisions: storage, aggregate counts and indexed search."""

import heapq
import math
import secrets
from collections.abc import Collection, Iterator, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any

import sqlalchemy as sa
from sqlalchemy import Connection, Row

from agent.errors import NotFound
from agent.policy.claims import State
from agent.policy.decision import Outcome, Reason
from agent.records import CSV_FIELDS, CallCount, CallDetails, CallQuery, CallRecord, TimelineEvent
from agent.store import callbacks
from agent.store.inserts import upsert_rows
from agent.store.pagination import iterate_pages
from agent.store.schema import calls, erasures, speakers, tallies, verdict_receipts
from agent.store.store import DAY_S, Store

NO_SCORE = -99  # The bin for decisions without a score.
SCORE_BINS = range(-3, 9)


_JSON_FIELDS = ("details", "timeline")  # Stored together in the column `details`.
_SCALAR_FIELDS = [field.name for field in fields(CallRecord) if field.name not in _JSON_FIELDS]
SELECT_SUMMARY = sa.select(*(calls.c[name] for name in _SCALAR_FIELDS))
SELECT_FULL = SELECT_SUMMARY.add_columns(calls.c.details)
_IS_NAME_ERASED = sa.select(
    sa.exists().where(calls.c.id == sa.bindparam("call_id"), calls.c.caller_name == "")
    | (
        sa.exists().where(erasures.c.ref == sa.bindparam("who"))
        & ~sa.exists().where(
            speakers.c.ref == sa.bindparam("who"), speakers.c.state != State.OPTED_OUT.value
        )
    )
)


def to_row(call: CallRecord) -> dict[str, Any]:
    # NULL instead of false separates the many unflagged calls in the index on `flagged`.
    scalars = {name: getattr(call, name) for name in _SCALAR_FIELDS}
    return scalars | {"flagged": call.flagged or None, "details": call.dump_details()}


def to_record(row: Sequence[Any]) -> CallRecord:
    """`row` has the columns of SELECT_SUMMARY or SELECT_FULL, in the order of `to_row`."""
    values = dict(zip(_SCALAR_FIELDS, row, strict=False))
    values["flagged"] = bool(values["flagged"])
    if values["outcome"]:
        values["outcome"], values["reason"] = Outcome(values["outcome"]), Reason(values["reason"])
    if len(row) > len(_SCALAR_FIELDS) and (details := row[-1]):
        values["timeline"] = tuple(TimelineEvent(**step) for step in details.pop("timeline", ()))
        values["details"] = CallDetails.from_json(details)
    return CallRecord(**values)


def save_call(connection: Connection, call: CallRecord, **overrides: object) -> None:
    """Upsert the call, so that its decision is stored even if the initial insert failed."""
    # The call may have been in progress at an erasure, or may claim an erased ID.
    if call.caller_name and connection.scalar(
        _IS_NAME_ERASED, {"call_id": call.id, "who": call.ref}
    ):
        overrides["caller_name"] = ""
    upsert_rows(connection, calls, [to_row(call) | overrides])


def erase_caller_names(
    store: Store, connection: Connection, ref: str, phone_numbers: Collection[str]
) -> None:
    """Erase the SIP display name of each call that claimed `ref` or came from `phone_numbers`."""
    for condition in (
        calls.c.ref == ref,
        calls.c.phone_ref.in_([*map(store.hash_source, phone_numbers)]),
    ):
        connection.execute(calls.update().where(condition).values(caller_name=""))


def get_score_bin(score: float | None) -> int:
    return NO_SCORE if score is None else min(max(math.floor(score), SCORE_BINS[0]), SCORE_BINS[-1])


def save_decision(store: Store, connection: Connection, call: CallRecord) -> str:
    """Save the decision and return the single-use token for looking it up."""
    token = secrets.token_hex(16)
    save_call(connection, call, verdict_digest=store.compute_digest("reference", token))
    dimensions = {
        "outcome": call.outcome,
        "reason": call.reason,
        "score": get_score_bin(call.score),
    }
    row = {"hour": int(call.started_at // 3600), "calls": 1, **dimensions}
    upsert_rows(connection, tallies, [row], increment_column="calls")
    return token


def get_verdict_cutoff(store: Store) -> float:
    """Return the time after which a call must be decided for its verdict to be valid now."""
    return store.clock() - 60 * store.settings.verdict_minutes


def find_by_verdict_token(store: Store, connection: Connection, token: str) -> CallRecord | None:
    query = SELECT_SUMMARY.where(calls.c.verdict_digest == store.compute_digest("reference", token))
    return next(map(to_record, connection.execute(query).all()), None)


def list_by_pbx_call(
    connection: Connection, pbx_call: str, since: float, limit: int
) -> list[CallRecord]:
    """Return calls with this PBX call ID that started or were decided after `since`."""
    last_time = sa.func.coalesce(calls.c.decided_at, calls.c.started_at)
    query = SELECT_SUMMARY.where(calls.c.pbx_call == pbx_call, last_time >= since).limit(limit)
    return [*map(to_record, connection.execute(query))]


def consume_verdict_token(store: Store, connection: Connection, call_id: str) -> CallRecord | None:
    """Clear the call's token and return the call, or return None if it has no valid token."""
    update = calls.update().where(
        calls.c.id == call_id,
        calls.c.verdict_digest.is_not(None),
        calls.c.decided_at > get_verdict_cutoff(store),
    )
    result = connection.execute(
        update.values(verdict_digest=None).returning(*SELECT_FULL.selected_columns)
    )
    return next(map(to_record, result.all()), None)


def revoke_verdict_tokens(store: Store, connection: Connection) -> None:
    """Clear the tokens in a copy of the database, where each could be redeemed a second time."""
    is_recent = calls.c.changed_at > store.clock() - DAY_S  # The maximum token lifetime.
    connection.execute(calls.update().where(is_recent).values(verdict_digest=None))


def revoke_accept_tokens(store: Store, connection: Connection, ref: str) -> None:
    """Clear the unredeemed tokens of the speaker's accepted calls, which may still be queued."""
    is_recent = calls.c.started_at > store.clock() - 2 * DAY_S
    is_accepted = _suppress_index(calls.c.outcome) == Outcome.ACCEPT.value
    update = calls.update().where(calls.c.ref == ref, is_recent, is_accepted)
    connection.execute(update.values(verdict_digest=None))
    receipts = verdict_receipts.delete().where(verdict_receipts.c.ref == ref)
    connection.execute(receipts.where(verdict_receipts.c.kind == Outcome.ACCEPT.value))
    callbacks.revoke_accepts(connection, ref)


def list_accepted_ids(
    connection: Connection, ref: str, after: float, before: float = math.inf
) -> list[str]:
    """Return the IDs of the speaker's calls that were accepted in this period, oldest first."""
    query = sa.select(calls.c.id).where(
        calls.c.ref == ref,
        _suppress_index(calls.c.outcome) == Outcome.ACCEPT.value,
        calls.c.decided_at > after,
        calls.c.decided_at < before,
    )
    return list(connection.scalars(query.order_by(calls.c.started_at)))


def find_call(connection: Connection, identifier: str) -> CallRecord:
    """Return the latest call with this ID, PBX call ID or SIP Call-ID, or raise NotFound."""
    # The caller controls the Call-ID, so it is tried last and cannot shadow another call's ID.
    for column in (calls.c.id, calls.c.pbx_call, calls.c.sip_call_id):
        query = SELECT_FULL.where(column == identifier).limit(100)
        if records := [to_record(row) for row in connection.execute(query)]:
            return max(records, key=lambda call: call.started_at)
    raise NotFound(f"there is no call {identifier!r}")


def _aggregate_counts(
    store: Store, since: float, before: float, period_hours: int, *columns: sa.Column[Any]
) -> list[Any]:
    """Return rows of (period start, a value for each of `columns`, call count)."""
    first_hour = int(since // 3600)
    groups = (((tallies.c.hour - first_hour) // period_hours).label("period"), *columns)
    query = sa.select(*groups, sa.func.sum(tallies.c.calls)).where(
        tallies.c.hour >= first_hour, tallies.c.hour < math.ceil(min(before, 1e12) / 3600)
    )
    with store.read() as connection:
        rows = connection.execute(query.group_by(*groups))
        return [(3600 * (first_hour + period * period_hours), *values) for period, *values in rows]


def count_by_period(
    store: Store, since: float, before: float, period_hours: int
) -> list[CallCount]:
    return [
        CallCount(*row)
        for row in _aggregate_counts(
            store, since, before, period_hours, tallies.c.outcome, tallies.c.reason
        )
    ]


def count_by_score(
    store: Store, since: float, before: float, period_hours: int
) -> dict[tuple[float, int], int]:
    """Return the call count for each (period start, score bin)."""
    return {
        (start, score): call_count
        for start, score, call_count in _aggregate_counts(
            store, since, before, period_hours, tallies.c.score
        )
    }


_PAGE_SIZE = 2000


def _suppress_index(column: sa.Column[Any]) -> sa.ColumnElement[Any]:
    """Return an equivalent expression that prevents SQLite from using the column's index."""
    return sa.func.coalesce(column, column)


def _build_filters(
    criteria: CallQuery, use_index: bool = True
) -> list[list[sa.ColumnElement[bool]]]:
    """Return mutually exclusive lists of conditions, each with its most selective one first."""
    secondary = {
        "flagged": criteria.flagged,
        "reason": criteria.reason,
        "outcome": criteria.outcome,
    }
    period = [calls.c.started_at >= criteria.since] if criteria.since is not None else []
    period += [calls.c.started_at < criteria.before] if criteria.before is not None else []

    def build_conditions(**primary: object) -> list[sa.ColumnElement[bool]]:
        pairs = [(calls.c[name], value) for name, value in (primary | secondary).items() if value]
        return [
            (c if use_index and not n else _suppress_index(c)) == v
            for n, (c, v) in enumerate(pairs)
        ] + period

    # A shared-phone call that matched no speaker belongs to every speaker on that phone.
    has_no_speaker = _suppress_index(calls.c.ref).is_(None)
    shared_phone_filters = [
        [*build_conditions(phone_ref=p), has_no_speaker]
        for p in criteria.speaker_phones
        if criteria.phone_ref in (None, p)
    ]
    return [build_conditions(ref=criteria.ref, phone_ref=criteria.phone_ref), *shared_phone_filters]


def _select_rows(
    store: Store, criteria: CallQuery, query: sa.Select[Any], limit: int, newest_first: bool = True
) -> Sequence[Row[Any]]:
    query = query.order_by(calls.c.started_at.desc() if newest_first else calls.c.started_at).limit(
        limit
    )
    with store.read() as connection:
        if criteria.reason and criteria.outcome and not _has_decision(connection, criteria):
            return []
        results = [
            connection.execute(query.where(*clauses)).all() for clauses in _build_filters(criteria)
        ]
    if len(results) == 1:
        return results[0]
    return [
        *islice(heapq.merge(*results, key=lambda row: row.started_at, reverse=newest_first), limit)
    ]


def _has_decision(connection: Connection, criteria: CallQuery) -> bool:
    """Return whether the outcome and reason occur together, to avoid a scan with no matches."""
    condition = (tallies.c.outcome == criteria.outcome) & (tallies.c.reason == criteria.reason)
    return connection.scalar(sa.select(tallies.c.hour).where(condition).limit(1)) is not None


def search_calls(
    store: Store,
    criteria: CallQuery,
    limit: int,
    with_details: bool = True,
    newest_first: bool = True,
) -> list[CallRecord]:
    """Return up to `limit` matching calls. Decoding the details dominates the cost."""
    return [
        *map(
            to_record,
            _select_rows(
                store,
                criteria,
                SELECT_FULL if with_details else SELECT_SUMMARY,
                limit,
                newest_first,
            ),
        )
    ]


def count_calls(store: Store, criteria: CallQuery, limit: int) -> int:
    with store.read() as connection:
        if criteria.reason and criteria.outcome and not _has_decision(connection, criteria):
            return 0
        subqueries = (
            sa.select(sa.literal(1)).select_from(calls).where(*clauses).limit(limit)
            for clauses in _build_filters(criteria)
        )
        count_queries = (
            sa.select(sa.func.count()).select_from(subquery.subquery()) for subquery in subqueries
        )
        return min(limit, sum(connection.execute(query).scalar_one() for query in count_queries))


def _iterate_pages(
    store: Store, criteria: CallQuery, query: sa.Select[Any]
) -> Iterator[Sequence[Row[Any]]]:
    def fetch_rows(page_criteria: CallQuery, limit: int) -> Sequence[Row[Any]]:
        return _select_rows(store, page_criteria, query, limit)

    return iterate_pages(criteria, fetch_rows, lambda row: row.started_at, _PAGE_SIZE)


def iterate_calls(store: Store, criteria: CallQuery) -> Iterator[CallRecord]:
    """Yield every matching call, querying one page at a time."""
    return (to_record(row) for page in _iterate_pages(store, criteria, SELECT_FULL) for row in page)


def iterate_export_pages(store: Store, criteria: CallQuery) -> Iterator[Sequence[Sequence[Any]]]:
    """Yield pages of rows with the exported columns."""
    return _iterate_pages(store, criteria, sa.select(*(calls.c[name] for name in CSV_FIELDS)))


def list_changed_since(store: Store, since: float, criteria: CallQuery) -> list[CallRecord]:
    query = SELECT_FULL.where(calls.c.changed_at > since, _build_predicate(criteria)).order_by(
        calls.c.changed_at
    )
    with store.read() as connection:
        return [*map(to_record, connection.execute(query))]


def list_active_calls(
    connection: Connection, criteria: CallQuery | None = None
) -> list[CallRecord]:
    query = SELECT_FULL.where(calls.c.ended_at.is_(None), _build_predicate(criteria or CallQuery()))
    return [*map(to_record, connection.execute(query))]


def _build_predicate(criteria: CallQuery) -> sa.ColumnElement[bool]:
    """Return `criteria` as one condition, for a query that must use a different index."""
    return sa.or_(
        *(sa.and_(sa.true(), *clauses) for clauses in _build_filters(criteria, use_index=False))
    )
