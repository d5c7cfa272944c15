"""Health probes and Prometheus metrics."""

import asyncio
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.responses import PlainTextResponse
from redis import RedisError

from runlane.producers.fleet import METRICS_CONTENT_TYPE, render_metrics
from runlane.web.access import FleetReader
from runlane.web.errors import RESPONSES

router = APIRouter(tags=["probes"], default_response_class=PlainTextResponse)

_NO_KEY: dict[str, Any] = {"security": []}
_PATIENCE = 2.0


@router.get("/healthz", openapi_extra=_NO_KEY)
async def liveness() -> str:
    """The event loop turns."""
    return "ok"


@router.get("/readyz", openapi_extra=_NO_KEY, responses={503: RESPONSES[503]})
async def readiness(request: Request) -> str:
    """Redis answers."""
    try:
        async with asyncio.timeout(_PATIENCE):
            await request.app.state.gateway.client.fleet.ping()
    except (RedisError, TimeoutError):
        raise HTTPException(503, "Redis does not answer.") from None
    return "ok"


@router.get("/metrics", responses={status: RESPONSES[status] for status in (401, 403)})
async def metrics(caller: FleetReader) -> PlainTextResponse:
    """This gateway's metrics and, while Redis answers, the fleet's gauges. Needs `read`, and no tenant."""
    text = caller.gateway.metrics.render()
    with suppress(RedisError, TimeoutError):
        async with asyncio.timeout(_PATIENCE):
            text += render_metrics(await caller.client.fleet.overview())
    return PlainTextResponse(text, media_type=METRICS_CONTENT_TYPE)
