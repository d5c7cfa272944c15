"""One HTTP exchange, bounded in time and size. Imported at start, since aiohttp is slow to import."""

import asyncio
from contextlib import suppress

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from runlane.schemas.errors import DefinitionError
from runlane.worker.models.base import Reply
from runlane.worker.models.endpoint import Endpoint
from runlane.worker.models.failures import error_in_bytes, failure
from runlane.worker.models.reader import Reader
from runlane.worker.models.sse import EventParser

MAX_BODY_BYTES = 16 * 1024 * 1024
MAX_STREAM_BYTES = 64 * 1024 * 1024  # each token comes in about 250 bytes of framing
_MAX_ERROR_BYTES = 256 * 1024
_LINGER_SECONDS = 0.25


class Transport:
    """The connections to one endpoint from one event loop."""

    def __init__(
        self, endpoint: Endpoint, timeout: float, stall_timeout: float, connect_timeout: float
    ) -> None:
        self.users = 0
        self.endpoint = endpoint
        try:
            self._url = URL(endpoint.url)
            proxy = URL(endpoint.proxy) if endpoint.proxy else None
        except ValueError:
            raise DefinitionError(f"{endpoint.label}, or its proxy, is not a valid address") from None
        self._timeout = timeout
        self._plain = aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout)
        self._streamed = aiohttp.ClientTimeout(
            total=None, sock_connect=connect_timeout, sock_read=stall_timeout
        )
        # These go with each request: aiohttp would also show a session's own headers to the proxy.
        self._headers = CIMultiDict(endpoint.headers)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), cookie_jar=aiohttp.DummyCookieJar(), proxy=proxy
        )

    async def close(self) -> None:
        await self._session.close()

    async def exchange(self, body: bytes, reader: Reader, headers: dict[str, str] | None = None) -> Reply:
        streamed = reader.request.on_text is not None
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._session.post(
                    self._url,
                    data=body,
                    headers=self.endpoint.headers | headers if headers else self._headers,
                    timeout=self._streamed if streamed else self._plain,
                    allow_redirects=False,
                )
                try:
                    if response.status >= 300:
                        raise error_in_bytes(await _read_error(response), response.status, response.headers)
                    kind = response.headers.get("Content-Type", "")
                    if "json" not in kind and (streamed or "event-stream" in kind):
                        return await _read_stream(response.content, reader)
                    return reader.read_body(await _read_body(response.content))
                finally:
                    response.release()  # closes the connection unless the reply was read to its end
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise self._network_failure(error) from None

    def _network_failure(self, error: Exception) -> Exception:
        if isinstance(error, aiohttp.SocketTimeoutError):
            cause = f"the stream was silent for {self._streamed.sock_read:g} s"
        elif isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ClientError):
            cause = f"no whole reply within {self._timeout:g} s"
        else:
            cause = f"{type(error).__name__}: {error}"
        lasting = isinstance(error, aiohttp.ClientConnectorCertificateError | aiohttp.InvalidURL) or (
            isinstance(error, aiohttp.ClientHttpProxyError) and error.status in (401, 403, 407)
        )
        return failure(f"{self.endpoint.label}: {cause}", "fatal" if lasting else "transient")


async def _read_body(content: aiohttp.StreamReader) -> bytes:
    chunks, size = [], 0
    while not content.at_eof():
        chunks.append(await content.readany())
        size += len(chunks[-1])
        if size > MAX_BODY_BYTES:
            raise failure(f"the reply passed the limit of {MAX_BODY_BYTES >> 20} MiB", "invalid_reply")
    return b"".join(chunks)


async def _read_error(response: aiohttp.ClientResponse) -> bytes:
    """As much of the body as is worth having. The status stands even if the body breaks off."""
    body = bytearray()
    with suppress(aiohttp.ClientError):
        while len(body) < _MAX_ERROR_BYTES and (chunk := await response.content.readany()):
            body += chunk
    return bytes(body)


async def _read_stream(content: aiohttp.StreamReader, reader: Reader) -> Reply:
    parser, size = EventParser(), 0
    while not reader.ended and (chunk := await content.readany()):
        size += len(chunk)
        if size > MAX_STREAM_BYTES:
            raise failure(f"the stream passed the limit of {MAX_STREAM_BYTES >> 20} MiB", "invalid_reply")
        reader.read_events(parser.feed(chunk))
    if not content.is_eof():
        # The end of the HTTP message is usually a moment behind, and saves the connection for reuse.
        with suppress(TimeoutError, aiohttp.ClientError):
            async with asyncio.timeout(_LINGER_SECONDS):
                await content.readany()
    return reader.end_stream(parser.close())
