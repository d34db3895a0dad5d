"""The API routes and the console page for pairs of IDs that may have one voice."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel

from agent.identifiers import parse_id
from agent.service import duplicates
from agent.web import api
from agent.web.auth import StoreDep
from agent.web.models import Timestamp
from agent.web.rendering import FormRoute, Manager, redirect_to, render_page

api_router = APIRouter(prefix="/v1/duplicates", dependencies=[Depends(api.reject_unknown_input)])
router = APIRouter(include_in_schema=False, prefix="/duplicates", route_class=FormRoute)
Offset = Annotated[int, Query(ge=0, le=10**9)]
PAGE_SIZE = 50


class DuplicateOut(BaseModel):
    id: str
    other_id: str
    score: float
    found_at: Timestamp
    reviewed_by: str | None


@api_router.get("", response_model=list[DuplicateOut])
def list_duplicates(
    store: StoreDep, actor: api.Manager, skip: Offset = 0, limit: api.Limit = 100
) -> Any:
    """List pairs of IDs that may have one voice, unreviewed ones first."""
    return duplicates.list_pairs(store, actor, skip, limit)


@api_router.post("/{speaker_id}/{other_id}/review", status_code=204)
def review_duplicate(store: StoreDep, actor: api.Manager, speaker_id: str, other_id: str) -> None:
    refs = (store.get_ref(parse_id(value)) for value in (speaker_id, other_id))
    duplicates.review_pair(store, actor, *refs)


@router.get("")
def show_pairs(request: Request, store: StoreDep, actor: Manager, skip: Offset = 0) -> Response:
    pairs = duplicates.list_pairs(store, actor, skip, PAGE_SIZE + 1)
    next_offset = skip + PAGE_SIZE if len(pairs) > PAGE_SIZE else None
    return render_page(
        request, "duplicates", pairs=pairs[:PAGE_SIZE], older=next_offset, get_ref=store.get_ref
    )


@router.post("/{ref}/{other_ref}/review")
def review_pair(store: StoreDep, actor: Manager, ref: str, other_ref: str) -> Response:
    duplicates.review_pair(store, actor, ref, other_ref)
    return redirect_to("/duplicates?done=1")
