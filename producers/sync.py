"""The blocking client: the asynchronous one, on an event loop in a background thread."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from typing_extensions import TypeForm

from runlane.broker.connection.credentials import CredentialProvider
from runlane.producers.client import Client
from runlane.producers.fleet import Fleet
from runlane.producers.run import Run
from runlane.producers.streams import Delivery
from runlane.schemas.errors import RunlaneError
from runlane.schemas.job import Job
from runlane.schemas.requests import InputRequest
from runlane.schemas.result import Result, TypedResult

try:
    from uvloop import new_event_loop
except ImportError:  # it is not installed on Windows
    from asyncio import new_event_loop  # type: ignore[assignment]

P = ParamSpec("P")
T = TypeVar("T")


class _Portal:
    """An event loop and its client. Neither survives a fork, so each process makes its own."""

    def __init__(self, client: Client) -> None:
        self.pid = os.getpid()
        self.client = client
        self._loop = new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="runlane-client", daemon=True)
        self._thread.start()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # on Ctrl-C

    def iterate(self, items: AsyncGenerator[T, None]) -> Iterator[T]:
        # The loop closes `items` when it is dropped, which is the only safe way at interpreter exit.
        while (item := self.call(_next(items))) is not None:
            yield item

    def close(self) -> None:
        self.call(self._wind_down())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _wind_down(self) -> None:
        await self.client.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._loop.shutdown_asyncgens()


async def _next(items: AsyncGenerator[T, None]) -> T | None:
    return await anext(items, None)


class _Facade:
    """Stands for an asynchronous object of a `SyncClient`."""

    _client: "SyncClient"

    def _target(self) -> Any:
        raise NotImplementedError

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, Run):
            run = SyncRun(self._client, value.id, value.tenant, value.ticket)
            run.is_repeat = value.is_repeat
            return run
        if isinstance(value, Delivery):
            return SyncDelivery(self._client, value)
        return [self._wrap(item) for item in value] if isinstance(value, list) else value


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @wraps(method)
    def call(self: _Facade, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return self._wrap(self._client._portal().call(method(self._target(), *args, **kwargs)))
        except RunlaneError as error:
            error.accepted = self._wrap(error.accepted)
            raise

    return call


def _iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Any, P], Iterator[T]]:
    @wraps(method)
    def call(self: _Facade, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Any]:
        return map(self._wrap, self._client._portal().iterate(method(self._target(), *args, **kwargs)))

    return call


def _giving(_: type[T], method: Callable[Concatenate[Any, P], Any]) -> Callable[Concatenate[Any, P], T]:
    """State the type that `_wrap` turns a method's result into."""
    return method


def _giving_run(method: Callable[Concatenate[Any, P], Any]) -> "Callable[Concatenate[Any, P], SyncRun]":
    """As `_giving`, for `SyncRun`'s own methods, which cannot name their class yet."""
    return method


class SyncDelivery(_Facade, Generic[T]):
    """`Delivery`, with a blocking `ack`."""

    def __init__(self, client: "SyncClient", delivery: Delivery[T]) -> None:
        self._client = client
        self._delivery = delivery
        self.id = delivery.id
        self.result = delivery.result

    def _target(self) -> Delivery[T]:
        return self._delivery

    @property
    def stream(self) -> str:
        """The key of the stream that has the entry."""
        return self._delivery.stream

    ack = _blocking(Delivery.ack)


class SyncRun(_Facade):
    """`Run`, with blocking methods."""

    def __init__(self, client: "SyncClient", run_id: str, tenant: str | None, ticket: str | None = None) -> None:
        self._client = client
        self.id = run_id
        self.tenant = tenant
        self.ticket = ticket
        self.is_repeat = False

    def __repr__(self) -> str:
        return f"SyncRun({self.id!r})"

    def _target(self) -> Run:
        return self._client._target().get_run(self.id, tenant=self.tenant, ticket=self.ticket)

    info = _blocking(Run.info)
    wait = _blocking(Run.wait)
    events = _iterating(Run.events)
    history = _blocking(Run.history)
    request = _blocking(Run.request)
    file = _blocking(Run.file)
    pending = _blocking(Run.pending)
    approve = _blocking(Run.approve)
    confirm = _blocking(Run.confirm)
    reject = _blocking(Run.reject)
    answer = _blocking(Run.answer)
    cancel = _blocking(Run.cancel)
    delete = _blocking(Run.delete)
    answering = _giving_run(_blocking(Run.answering))
    retry = _giving_run(_blocking(Run.retry))
    fork = _giving_run(_blocking(Run.fork))

    @overload
    def result(self, /, *, timeout: float | None = None) -> Result: ...
    @overload
    def result(self, timeout: float | None, /) -> Result: ...
    @overload
    def result(self, output: TypeForm[T], /, timeout: float | None = None) -> TypedResult[T]: ...
    def result(self, output: Any = None, /, timeout: float | None = None) -> Result:
        """Wait until the run ends. Given a type, the result's `output` is an instance of it if the run completed."""
        return self._client._portal().call(self._target().result(output, timeout))


class SyncFleet(_Facade):
    """`Fleet`, with blocking methods."""

    def __init__(self, client: "SyncClient") -> None:
        self._client = client

    def _target(self) -> Fleet:
        return self._client._target().fleet

    ping = _blocking(Fleet.ping)
    check = _blocking(Fleet.check)
    replicas = _blocking(Fleet.replicas)
    overview = _blocking(Fleet.overview)
    queues = _blocking(Fleet.queues)
    queue = _blocking(Fleet.queue)
    workers = _blocking(Fleet.workers)
    agents = _blocking(Fleet.agents)
    stats = _blocking(Fleet.stats)
    pause = _blocking(Fleet.pause)
    resume = _blocking(Fleet.resume)
    set_max_backlog = _blocking(Fleet.set_max_backlog)
    tenants = _blocking(Fleet.tenants)
    tenant = _blocking(Fleet.tenant)
    default_caps = _blocking(Fleet.default_caps)
    set_caps = _blocking(Fleet.set_caps)
    clear_caps = _blocking(Fleet.clear_caps)
    doctor = _blocking(Fleet.doctor)
    journals = _iterating(Fleet.journals)


class SyncClient(_Facade):
    """`Client`, with blocking methods. Threads may share one, and it may be made before a fork."""

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        archive: str | None = None,
        credential_provider: CredentialProvider | None = None,
    ) -> None:
        self._client = self
        self._new_client = partial(
            Client, url, namespace=namespace, archive=archive, credential_provider=credential_provider
        )
        self._lock = threading.Lock()
        self._open: _Portal | None = None
        self.fleet = SyncFleet(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        portal, self._open = self._open, None
        if portal and portal.pid == os.getpid():
            portal.close()

    def _portal(self) -> _Portal:
        with self._lock:
            if not self._open or self._open.pid != os.getpid():
                self._open = _Portal(self._new_client())
            return self._open

    def _target(self) -> Client:
        return self._portal().client

    def get_run(self, run_id: str, *, tenant: str | None = None, ticket: str | None = None) -> SyncRun:
        return SyncRun(self, run_id, tenant, ticket)

    @wraps(Client.submit_many, assigned=("__doc__",))
    def submit_many(self, jobs: Iterable[Job | Mapping[str, Any]]) -> list[SyncRun]:
        # Read here, since a generator may use a database cursor that belongs to this thread.
        return _giving(list[SyncRun], _blocking(Client.submit_many))(self, list(jobs))

    submit = _giving(SyncRun, _blocking(Client.submit))
    find_run = _giving(SyncRun, _blocking(Client.find_run))
    runs = _blocking(Client.runs)
    usage = _blocking(Client.usage)
    retry_many = _giving(list[SyncRun], _blocking(Client.retry_many))
    pending = _blocking(Client.pending)
    search_requests = _blocking(Client.search_requests)
    find_request = _blocking(Client.find_request)
    resolve = _blocking(Client.resolve)
    results = _giving(Iterator[SyncDelivery[Result]], _iterating(Client.results))  # type: ignore[type-abstract]
    requests = _giving(Iterator[SyncDelivery[InputRequest]], _iterating(Client.requests))  # type: ignore[type-abstract]
    traces = _iterating(Client.traces)
    threads = _blocking(Client.threads)
    get_thread = _blocking(Client.get_thread)
    put_thread = _blocking(Client.put_thread)
    thread_file = _blocking(Client.thread_file)
    delete_thread = _blocking(Client.delete_thread)
    erase = _blocking(Client.erase)
    unknown_keys = _blocking(Client.unknown_keys)
    release_key = _blocking(Client.release_key)
