"""Keyset pagination by a timestamp that is not unique."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from agent.records import AuditQuery, CallQuery, Cursor, Page, PageRequest


def iterate_pages[Query: AuditQuery | CallQuery, Row](
    criteria: Query,
    fetch_rows: Callable[[Query, int], Sequence[Row]],
    get_time: Callable[[Row], float],
    page_size: int,
) -> Iterator[Sequence[Row]]:
    """Yield all pages of `fetch_rows(criteria, limit)`, which returns the newest rows first."""
    while len(page := fetch_rows(criteria, page_size)) == page_size:
        last_time = get_time(page[-1])  # Timestamps can tie, so all rows with this one are read.
        ties = replace(criteria, since=last_time, before=math.nextafter(last_time, math.inf))
        tie_index = bisect_left(page, -last_time, key=lambda row: -get_time(row))
        yield [*page[:tie_index], *fetch_rows(ties, 10**9)]
        criteria = replace(criteria, before=last_time)
    if page:
        yield page


def _narrow_period[Query: AuditQuery | CallQuery](
    criteria: Query, since: float | None = None, before: float | None = None
) -> Query:
    """Intersect the periods, so that a cursor cannot reach a row that `criteria` excludes."""
    return replace(
        criteria,
        since=max((t for t in (criteria.since, since) if t is not None), default=None),
        before=min((t for t in (criteria.before, before) if t is not None), default=None),
    )


def fetch_page[Query: AuditQuery | CallQuery, Row](
    criteria: Query,
    fetch_rows: Callable[[Query, int], Sequence[Row]],
    get_cursor: Callable[[Row], Cursor],
    request: PageRequest,
) -> Page[Row]:
    """Return one page of `fetch_rows(criteria, limit)`, which must sort as `request` says.

    Rows with one timestamp are divided between pages by ID. An oldest-first page always has a
    next cursor, unless nothing has been read yet, so that a client can poll for later rows.
    """
    limit, cursor = request.limit, request.cursor

    def fetch_ties(at: float) -> list[Row]:
        ties = _narrow_period(criteria, at, math.nextafter(at, math.inf))
        return sorted(fetch_rows(ties, 10**9), key=get_cursor)

    rows, remaining = [], criteria
    if cursor:
        rows = [row for row in fetch_ties(cursor.at) if get_cursor(row) > cursor]
        remaining = (
            _narrow_period(criteria, before=cursor.at)
            if request.is_newest_first
            else _narrow_period(criteria, since=math.nextafter(cursor.at, math.inf))
        )
    tie_count = len(rows)
    rows += fetch_rows(remaining, limit + 1)
    has_more = len(rows) > limit
    if has_more and tie_count < limit:
        last_time = get_cursor(rows[limit - 1]).at
        if get_cursor(rows[limit]).at == last_time:
            earlier_rows = [row for row in rows[:limit] if get_cursor(row).at != last_time]
            rows = earlier_rows + fetch_ties(last_time)
    if cursors := [*map(get_cursor, rows[:limit])]:
        cursor = max(c for c in cursors if c.at == cursors[-1].at)
    return Page(rows[:limit], cursor if has_more or not request.is_newest_first else None)
