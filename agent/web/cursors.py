"""Cursor pagination in the API: the `cursor` and `order` parameters, and the `Link` header."""

import base64
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Query, Request, Response

from agent.errors import InputError
from agent.records import Cursor, Page, PageRequest


def encode_cursor(cursor: Cursor) -> str:
    return base64.urlsafe_b64encode(f"{cursor.at!r} {cursor.id}".encode()).decode().rstrip("=")


def _decode_cursor(text: str) -> Cursor:
    with suppress(ValueError):
        at, row_id = base64.urlsafe_b64decode(f"{text}==").decode().split(" ")
        if math.isfinite(float(at)):
            return Cursor(float(at), row_id)
    raise InputError("cursor is not valid: take it from the Link header of the previous page")


@dataclass(frozen=True)
class _Paginator:
    request: Request
    response: Response
    limit: Annotated[int, Query(ge=1, le=1000)] = 100
    cursor: str | None = None
    order: Literal["desc", "asc"] = "desc"

    def build_request(self) -> PageRequest:
        cursor = None if self.cursor is None else _decode_cursor(self.cursor)
        return PageRequest(self.limit, cursor, is_newest_first=self.order == "desc")

    def link_next_page[Row](self, page: Page[Row]) -> list[Row]:
        """Set the `Link` header if `page` has a successor, and return the page's rows."""
        if page.next_cursor:
            url = self.request.url.include_query_params(cursor=encode_cursor(page.next_cursor))
            self.response.headers["Link"] = f'<{url.path}?{url.query}>; rel="next"'
        return page.rows


Paginator = Annotated[_Paginator, Depends()]
