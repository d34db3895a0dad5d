"""Console views for live calls, call history, the watchlist and the charts."""

import math
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response

from agent.errors import InputError
from agent.records import CallQuery
from agent.service import call_history, pilot, speakers, watchlist
from agent.service.approvals import open_gate
from agent.service.call_history import parse_time
from agent.store.store import DAY_S, Store
from agent.web import api
from agent.web.auth import StoreDep, get_max_call_age, get_repository
from agent.web.rendering import (
    DeskAgent,
    FormRoute,
    FormText,
    Listener,
    Manager,
    Watcher,
    build_current_url,
    redirect_to,
    render_page,
    to_problem,
)

MAX_CHART_DAYS = 366
BUCKET_HOURS = {2: 1, 10: 6, 45: 24, 120: 72, MAX_CHART_DAYS: 168}  # by maximum range in days


@dataclass(frozen=True)
class ChartData:
    """Chart series. Each list has one count per period."""

    periods: list[float]
    end: float
    threshold: float
    outcomes: dict[str, list[int]]
    reasons: dict[str, list[int]]  # in descending order of frequency
    scores: dict[int, list[int]]  # by integer score


def build_chart_data(store: Store, days: int, since: str, until: str) -> ChartData:
    """Return the chart series. The default range is the last `days` local days, including today."""
    today = datetime.fromtimestamp(store.clock(), store.settings.timezone).date()
    end = parse_time(store, until or today.isoformat(), is_end=True) or 0
    start = parse_time(store, since) or end - days * DAY_S
    if not 0 < end - start <= MAX_CHART_DAYS * DAY_S:
        raise InputError(
            f"choose dates in order, at most {MAX_CHART_DAYS} days apart", "bad_period"
        )
    hours = next(
        hours for max_days, hours in BUCKET_HOURS.items() if end - start <= max_days * DAY_S
    )
    periods = [3600.0 * hour for hour in range(int(start // 3600), math.ceil(end / 3600), hours)]
    period_indexes = {period: n for n, period in enumerate(periods)}
    outcomes: dict[str, list[int]] = defaultdict(lambda: [0] * len(periods))
    reasons: dict[str, list[int]] = defaultdict(lambda: [0] * len(periods))
    for aggregate in call_history.count_by_period(store, periods[0], hours, end):
        for series in (outcomes[aggregate.outcome], reasons[aggregate.reason]):
            series[period_indexes.get(aggregate.period, -1)] += aggregate.calls
    return ChartData(
        periods,
        end,
        call_history.get_typical_threshold(store),
        dict(sorted(outcomes.items())),
        dict(sorted(reasons.items(), key=lambda item: -sum(item[1]))),
        call_history.count_by_score(store, periods, end, hours),
    )


router = APIRouter(include_in_schema=False, route_class=FormRoute)
PAGE_SIZE = 50


@router.get("/")
def show_live_calls(
    request: Request, store: StoreDep, actor: DeskAgent, given: api.Filters, rows_only: bool = False
) -> Response:
    try:
        query = call_history.build_call_query(store, actor, given, get_max_call_age(request))
    except InputError as error:
        return render_page(request, "live", 400, problem=to_problem(error))
    active_calls = call_history.list_active_calls(store, query)
    decided_calls = [
        call
        for call in call_history.search_calls(
            store, query, 25 + len(active_calls or ()), should_load_details=True
        )
        if call.outcome
    ]
    context = {
        "on_line": active_calls,
        "decided": decided_calls,
        "withdrawn": call_history.find_withdrawn_matches(store, decided_calls),
    }
    return render_page(request, "live_rows" if rows_only else "live", 200, **context)


@router.get("/calls")
def search_calls(
    request: Request,
    store: StoreDep,
    actor: DeskAgent,
    given: api.Filters,
    older_than: float | None = None,
    newer_than: float | None = None,
) -> Response:
    try:
        query = call_history.build_call_query(store, actor, given, get_max_call_age(request))
    except InputError as error:
        return render_page(request, "calls", 400, problem=to_problem(error))
    results = call_history.get_page(store, query, PAGE_SIZE, older_than, newer_than)
    start_times = [call.started_at for call in results.calls] or [0]
    return render_page(
        request,
        "calls",
        found=results,
        is_more=results.count >= call_history.MAX_MATCH_COUNT,
        withdrawn=call_history.find_withdrawn_matches(store, results.calls),
        newer=results.has_newer
        and build_current_url(request, older_than=None, newer_than=start_times[0]),
        older=results.has_older
        and build_current_url(request, older_than=start_times[-1], newer_than=None),
    )


@router.get("/calls/export.{form}")
def export_calls(
    request: Request,
    store: StoreDep,
    actor: Watcher,
    given: api.Filters,
    form: Literal["csv", "json"],
) -> Response:
    try:
        return api.export_calls(store, actor, given, form)
    except InputError:
        return redirect_to(
            f"/calls?{request.url.query}"
        )  # that page shows the error beside its field


@router.get("/calls/{call_id}")
def show_call(request: Request, store: StoreDep, actor: DeskAgent, call_id: str) -> Response:
    view = call_history.view_call(store, actor, call_id, get_max_call_age(request))
    return render_page(request, "call", **vars(view))


@router.get("/calls/{call_id}/audio.wav")
def get_call_audio(store: StoreDep, actor: Listener, call_id: str) -> Response:
    return api.listen_to_call(store, actor, call_id)


@router.post("/calls/{call_id}/caller")
def label_call(
    store: StoreDep, actor: Manager, call_id: str, speaker_id: FormText = "", other: FormText = ""
) -> Response:
    pilot.label_call(store, actor, call_id, other or speaker_id)
    return redirect_to(f"/calls/{quote(call_id, safe='')}?done=1")


@router.post("/calls/{call_id}/unblock")
def unblock_source(store: StoreDep, actor: Manager, call_id: str) -> Response:
    speakers.unblock_source(store, actor, call_id)
    return redirect_to(f"/calls/{quote(call_id, safe='')}?done=1")


@router.get("/watchlist")
def show_watchlist(
    request: Request, store: StoreDep, _: Watcher, skip: Annotated[int, Query(ge=0, le=10**9)] = 0
) -> Response:
    entries, flagged_calls = (
        watchlist.list_entries(store, skip, PAGE_SIZE + 1),
        call_history.search_calls(store, CallQuery(flagged=True), PAGE_SIZE),
    )
    next_offset = skip + PAGE_SIZE if len(entries) > PAGE_SIZE else None
    return render_page(
        request,
        "watchlist",
        marks=entries[:PAGE_SIZE],
        older=next_offset,
        calls=flagged_calls,
        withdrawn=call_history.find_withdrawn_matches(store, flagged_calls),
    )


@router.post("/watchlist/{call_id}/add")
def mark_fraud(
    request: Request, actor: Manager, call_id: str, same_as: FormText = "", voice: FormText = ""
) -> Response:
    is_recording, repository = (
        {"recording": True, "stranger": False}.get(voice),
        get_repository(request),
    )
    with open_gate(repository.store, actor) as gate:
        result = watchlist.mark_call(
            repository, actor, call_id, same_as.strip() or None, is_recording, gate
        )
    if result.suspended_id:  # The speaker's page shows the suspension and the next step.
        return redirect_to(f"/speakers/{repository.store.get_ref(result.suspended_id)}?done=1")
    return redirect_to("/watchlist?done=1")


@router.post("/watchlist/{call_id}/remove")
def unmark_fraud(store: StoreDep, actor: Manager, call_id: str) -> Response:
    api.unmark_fraud(store, actor, call_id)
    return redirect_to("/watchlist?done=1")


@router.get("/charts")
def show_charts(
    request: Request,
    store: StoreDep,
    _: Watcher,
    days: Annotated[int, Query(ge=1, le=MAX_CHART_DAYS)] = 7,
    since: str = "",
    until: str = "",
) -> Response:
    try:
        chart_data = build_chart_data(store, days, since, until)
    except InputError as error:
        return render_page(request, "charts", 400, problem=to_problem(error))
    return render_page(request, "charts", days=None if since or until else days, charts=chart_data)
