"""Read a page's request and answer it, in an app that has none of the gateway's middleware or error handlers."""

import logging
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from pydantic import ValidationError
from pydantic_core import from_json, to_json
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from runlane.producers import RedisError
from runlane.schemas.base import explain
from runlane.schemas.errors import (
    ArchiveError,
    ConflictError,
    InvalidJobError,
    InvalidQueryError,
    NotFoundError,
    OverBudgetError,
    OverloadedError,
    RunlaneError,
)
from runlane.schemas.messages import File
from runlane.web.chat.protocol import Chunk, Writer
from runlane.web.errors import refusal
from runlane.web.waiting import keep_alive, send_part, while_connected

MAX_BODY_BYTES = 32 * 1024 * 1024
MAX_BODY_VALUES = 1_000_000
_HALF_CHARACTER = re.compile(rb"\\ud(?:[89ab]\w\w(?!\\ud[c-f])|(?<!\\ud[89ab]\w\w\\ud)[c-f]\w\w)", re.IGNORECASE)
_KEEP_ALIVE = 15
_PRIVATE = {"cache-control": "private, no-store, no-transform", "x-content-type-options": "nosniff"}
_TRY_LATER = "The chat is not available now. Try again later."

_REFUSALS: dict[type[Exception], tuple[int, str]] = {
    NotFoundError: (404, "The chat has no such message or file."),
    ConflictError: (409, "That does not fit the chat as it stands now. Reload it."),
    **dict.fromkeys((OverBudgetError, OverloadedError), (429, _TRY_LATER)),
    **dict.fromkeys((RedisError, ArchiveError), (503, _TRY_LATER)),
}
"""In fixed words, since these errors' own may name staff, budgets, queues or servers."""

EXPECTED: tuple[type[Exception], ...] = (*_REFUSALS, InvalidJobError, InvalidQueryError, ValidationError)

log = logging.getLogger("runlane.chat")


def refuse(error: Exception) -> Response:
    """Answer for one of the `EXPECTED` errors."""
    for kind, (status, words) in _REFUSALS.items():
        if isinstance(error, kind):
            log.log(logging.WARNING if words is _TRY_LATER else logging.INFO, "Refused a request: %r", error)
            return refusal(status, words)
    return refusal(422, explain(error) if isinstance(error, ValidationError) else str(error))


async def read_json(request: Request) -> Any:
    """Insist on the JSON media type, which a page of another site cannot send with the user's cookies."""
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Send the body as application/json.")
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.")
    if sum(map(body.count, b",[{")) > MAX_BODY_VALUES:  # before parsing, which takes far more memory than the text
        raise HTTPException(413, f"The body is over the limit of {MAX_BODY_VALUES:,} commas and brackets.")
    try:
        return from_json(_well_formed(body), allow_inf_nan=False)
    except ValueError as error:
        raise HTTPException(400, f"The body is not JSON in UTF-8: {error}.") from None


def _well_formed(body: bytearray) -> bytes | bytearray:
    """Put U+FFFD for each lone surrogate, such as JavaScript leaves when it cuts a text in the middle of an emoji.

    A page resends its history, so refusing one would refuse each later message too.
    """
    if rb"\ud" not in body:  # as `JSON.stringify` spells it
        return body
    return _HALF_CHARACTER.sub(rb"\\ufffd", body.replace(rb"\\", rb"\u005c"))


def json_response(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json", headers=_PRIVATE)


def download(file: File) -> Response:
    """A file comes from a user or a tool, so it must never run as a page of the app's site."""
    headers = {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "content-security-policy": "sandbox",
    }
    return Response(file.data, media_type=file.media_type, headers=_PRIVATE | headers)


class ChunkStream(Response):
    """Sends chunks as Server-Sent Events, until they end or the page leaves. The run goes on either way."""

    def __init__(self, batches: AsyncGenerator[Iterable[Chunk], None], writer: Writer) -> None:
        self._batches, self._writer = batches, writer
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers({**_PRIVATE, "x-accel-buffering": "no", **writer.headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await while_connected(None, receive, self._relay(send), keep_alive(send, _KEEP_ALIVE))
        await send({"type": "http.response.body", "body": self._writer.last_line})
        if self.background:
            await self.background()

    async def _relay(self, send: Send) -> None:
        try:
            async with aclosing(self._batches) as batches:
                async for chunks in batches:
                    await send_part(send, _frames(chunks))
        except (RunlaneError, RedisError) as error:
            log.warning("A stream was cut short: %r", error)
            await send_part(send, _frames(self._writer.fail(_TRY_LATER)))


def _frames(chunks: Iterable[Chunk]) -> bytes:
    return b"".join([b"data: %b\n\n" % to_json(chunk, inf_nan_mode="null") for chunk in chunks])
