"""The asynchronous client."""

import os
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Literal, Protocol, Self, Unpack, get_args

from pydantic import BaseModel

from runlane.archive import open_history
from runlane.broker.connection.client import DEFAULT_URL, connect
from runlane.broker.connection.credentials import CredentialProvider
from runlane.broker.connection.pubsub import Hub
from runlane.broker.connection.server import Server
from runlane.broker.erasing.erase import erase
from runlane.broker.erasing.finding import EraseFilters, Subject
from runlane.broker.fleet import requests
from runlane.broker.keys import thread_key
from runlane.broker.queue.enqueue import Admission
from runlane.broker.runs import business_keys, callbacks, commands
from runlane.broker.runs.replication import MAY_BE_IMPORTED, MAY_STAND, Replicas
from runlane.broker.streams.consumer_groups import open_consumer
from runlane.broker.threads.importing import Import, import_thread
from runlane.broker.threads.listing import list_threads
from runlane.broker.threads.places import Scope
from runlane.broker.threads.reading import read_thread
from runlane.producers.filters import Moment, checked_status, epoch, page_size
from runlane.producers.fleet import Fleet
from runlane.producers.run import Run
from runlane.producers.streams import Delivery, deliveries, trace_feed
from runlane.producers.submitting import is_replacement, prepare, prepare_replacement, send, send_many
from runlane.producers.transcripts import read_history
from runlane.schemas.base import DEFAULT_NAMESPACE
from runlane.schemas.callbacks import Callback, run_of_callback
from runlane.schemas.errors import (
    ConflictError,
    InvalidQueryError,
    NotFoundError,
    RunlaneError,
)
from runlane.schemas.events import Event, parse_result
from runlane.schemas.job import Job, SubmitOptions
from runlane.schemas.messages import File, Image, Text
from runlane.schemas.requests import InputRequest, RequestInfo, RequestKind, RequestPage
from runlane.schemas.result import BusinessKey, Erased, Result, RunPage, Status
from runlane.schemas.search import Metadata, Search
from runlane.schemas.thread import Thread, ThreadPage
from runlane.schemas.usage import Dimension, UsageRow

_RETRIES = 4


class Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class Client:
    """Submits, follows and steers runs. One client serves any number of tasks on one event loop.

    It sees one namespace: `namespace`, or else RUNLANE_NAMESPACE, or else `default`.
    `archive`, or else RUNLANE_ARCHIVE, is the URL of the archive that holds its older runs, if it has one.
    `credential_provider` is one of redis-py's, for passwords that expire.
    It can do whatever its Redis password allows. To hold a caller to one tenant, use the gateway.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        archive: str | None = None,
        credential_provider: CredentialProvider | None = None,
    ) -> None:
        if namespace is None:
            namespace = os.environ.get("RUNLANE_NAMESPACE") or DEFAULT_NAMESPACE
        self._broker = connect(
            url or os.environ.get("RUNLANE_REDIS") or DEFAULT_URL,
            namespace=namespace,
            retries=_RETRIES,
            provider=credential_provider,
        )
        self._hub = Hub(self._broker)
        self._replicas = Replicas(Server(self._broker))
        self._history = open_history(self._broker, os.environ.get("RUNLANE_ARCHIVE") if archive is None else archive)
        self.fleet = Fleet(self._history, self._replicas.server)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the client's connections. Calls that are still waiting raise `RunlaneError`."""
        await self._hub.close()
        await self._history.close()
        await self._broker.disconnect()

    async def submit(
        self,
        agent: str,
        input: str | Sequence[Text | Image | File | dict[str, str]] | BaseModel | Dataclass,
        **options: Unpack[SubmitOptions],
    ) -> Run:
        """Queue a run. If the message answers a question that its thread is waiting on, return the run that asked.

        With `on_busy="steer"`, return the thread's active run, if it has one, which is to take the message in.

        A Pydantic model or a dataclass is sent as its JSON, for an agent or workflow that takes that type.
        """
        job = {"agent": agent, "input": input, **options}
        if is_replacement(job):
            admission = await prepare_replacement(self._history, job)
        else:
            admission = prepare(self._broker.namespace, job)
        [outcome] = await send(self._replicas, [admission])
        if isinstance(outcome, RunlaneError):
            raise outcome
        return self._admitted(admission, outcome)

    async def submit_many(self, jobs: Iterable[Job | Mapping[str, Any]]) -> list[Run]:
        """Queue many runs, in order. If one job is invalid, none is queued.

        If some are refused, the first refusal is raised, and its `accepted` says which were queued.
        """
        admissions = [
            await prepare_replacement(self._history, job, f"Job {index}")
            if is_replacement(job)
            else prepare(self._broker.namespace, job, f"Job {index}")
            for index, job in enumerate(jobs)
        ]
        return await send_many(self._replicas, admissions, self._admitted)

    def get_run(self, run_id: str, *, tenant: str | None = None, ticket: str | None = None) -> Run:
        """Return a handle on a run, without asking Redis. Give the run's `tenant` if it has one.

        With a `ticket`, the handle follows that steering message.
        """
        return Run(self._history, self._hub, self._replicas, run_id, tenant, ticket)

    def _admitted(self, admission: Admission, run_id: str) -> Run:
        header = admission.header
        steers = header.get("on_busy") == "steer" and run_id != header["id"]
        run = self.get_run(run_id, tenant=header.get("tenant"), ticket=header["id"] if steers else None)
        run.is_repeat = admission.is_repeat
        return run

    async def find_run(self, run_id: str) -> Run:
        """Look a run up in any tenant, and return a handle on it. `run_id` may be a steering message's ticket."""
        info, _ = await self._history.describe(run_id, None, any_tenant=True)
        return self.get_run(info.id, tenant=info.tenant, ticket=run_id if info.steers else None)

    async def runs(
        self,
        *,
        status: Status | None = None,
        agent: str | None = None,
        tenant: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        metadata: Metadata | None = None,
        thread: str | None = None,
        id_prefix: str | None = None,
        tool_failed: bool = False,
        text: str | None = None,
        cursor: str | None = None,
        limit: int = 50,
    ) -> RunPage:
        """List runs, newest first. `since` and `until` go by the time of submission. No tenant means all.

        `text` finds finished runs that have all its words in their input or answer, and needs an archive.
        """
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 20):
            raise ValueError("cursor must be the `cursor` of an earlier page.")
        return await self._history.list_runs(
            status=checked_status(status),
            agent=agent,
            tenant=tenant,
            since=epoch(since),
            until=epoch(until),
            search=Search.of(metadata, thread, id_prefix, tool_failed, text),
            cursor=cursor,
            limit=page_size(limit),
        )

    async def usage(
        self,
        *,
        by: Dimension | Sequence[Dimension] = "tenant",
        tenant: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> list[UsageRow]:
        """Add up finished runs, their tokens and their cost, in whole UTC days. Needs an archive."""
        dimensions = list(dict.fromkeys([by] if isinstance(by, str) else by))
        if not set(dimensions) <= set(get_args(Dimension)):
            raise InvalidQueryError(f"by must name some of {', '.join(get_args(Dimension))}.")
        return await self._history.usage(dimensions, tenant, epoch(since), epoch(until))

    async def retry_many(
        self,
        *,
        status: Literal["failed", "escalated"] = "failed",
        agent: str | None = None,
        tenant: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> list[Run]:
        """Retry every run that matches, oldest first. Those already retried, or that cannot be, are passed over."""
        found = self._history.every_run(
            status=checked_status(status), agent=agent, tenant=tenant, since=epoch(since), until=epoch(until)
        )
        matching = [run async for run in found if not run.retried_as]
        retries = []
        for info in reversed(matching):
            with suppress(ConflictError, NotFoundError):
                retries.append(await self.get_run(info.id, tenant=info.tenant).retry())
        return retries

    async def pending(self, *, tenant: str | None = None, offset: int = 0, limit: int = 100) -> list[InputRequest]:
        """List the requests that await a person, the soonest to expire first, in one tenant or in all."""
        return (await self.search_requests(tenant=tenant, offset=offset, limit=limit)).requests

    async def search_requests(
        self,
        text: str | None = None,
        *,
        kind: RequestKind | None = None,
        agent: str | None = None,
        tool: str | None = None,
        tenant: str | None = None,
        offset: int = 0,
        limit: int = 100,
    ) -> RequestPage:
        """As `pending`, for those that match, and with their total.

        Each word of `text` must be part of a value that the request shows, the start of its id, or a `name=value` of
        its arguments or metadata.
        """
        if kind not in (None, *get_args(RequestKind)):
            raise InvalidQueryError(f"kind must be one of {', '.join(get_args(RequestKind))}.")
        scope, fields = "all" if tenant is None else f"tenant:{tenant}", {"kind": kind, "agent": agent, "tool": tool}
        return await requests.search(self._broker, scope, fields, text, max(offset, 0), page_size(limit))

    async def find_request(self, request_id: str) -> RequestInfo:
        """Look a request up in any tenant. The result says whether it is open, or how and by whom it was settled.

        To decide it, use the run that its `run_id` names.
        """
        if request := await requests.describe(self._history, request_id):
            return request
        raise NotFoundError(f"There is no request {request_id!r}.")

    async def resolve(
        self, callback_id: str, value: Any = None, *, error: str | None = None, tenant: str | None = None
    ) -> None:
        """End a deferred call with its value, or with an `error`, which says that nothing took effect.

        Name its run's tenant if it has one. The same outcome again changes nothing. Another, or one that comes
        after the call has ended, raises `ConflictError`.
        """
        resolve = partial(callbacks.resolve, self._history, callback_id, tenant, Callback.of(callback_id, value, error))
        await self._replicas.acknowledge(resolve, MAY_STAND, lambda _: [run_of_callback(callback_id)])

    def results(
        self,
        group: str,
        *,
        consumer: str | None = None,
        from_start: bool = True,
        reclaim_after: float = 60.0,
        batch: int = 1,
    ) -> AsyncGenerator[Delivery[Result], None]:
        """Every result, at least once, shared among the consumers of `group`.

        A new group begins with the oldest result still kept, unless `from_start` is off. What a consumer leaves
        unacknowledged goes to another after `reclaim_after` seconds, or back to it at once if it returns under
        the same name. `batch` results are fetched at a time.
        """
        reader = partial(open_consumer, self._broker, "results", group, consumer)
        return deliveries(
            reader, self._hub, parse_result, from_start=from_start, reclaim_after=reclaim_after, batch=batch
        )

    def requests(
        self, group: str, *, consumer: str | None = None, from_start: bool = True, reclaim_after: float = 60.0
    ) -> AsyncGenerator[Delivery[InputRequest], None]:
        """Yield each request for a person as it is made, in the same way as `results`. It may be decided already."""
        reader = partial(open_consumer, self._broker, "requests", group, consumer)
        parse = InputRequest.model_validate_json
        return deliveries(reader, self._hub, parse, from_start=from_start, reclaim_after=reclaim_after, batch=1)

    def traces(self, after: str | None = None, *, tenant: str | None = None) -> AsyncGenerator[Event, None]:
        """The events of all runs, for ever: from the oldest kept, after an event's `cursor`, or from now with `"$"`.

        Large payloads are clipped and deltas left out. An event of type `gap` stands for any that were trimmed.
        """
        return trace_feed(self._broker, self._hub, after, tenant)

    async def threads(
        self, *, tenant: str | None = None, prefix: str | None = None, cursor: str | None = None, limit: int = 50
    ) -> ThreadPage:
        """List conversations, the one last sent a message first.

        `prefix` is of names within `tenant`, or among the threads that have none. With neither, all are listed.
        """
        return await list_threads(self._history, Scope.of(tenant, prefix), cursor, page_size(limit))

    async def get_thread(
        self, thread: str, *, tenant: str | None = None, cursor: str | None = None, limit: int | None = None
    ) -> Thread:
        """Read a conversation as it stands: its messages, its state and its runs.

        With `limit`, read only that many of the latest finished turns. The result's `cursor` gives those before.
        """
        return await read_thread(self._history, thread, tenant, None if limit is None else page_size(limit), cursor)

    async def put_thread(self, thread: str, messages: Sequence[Any], *, tenant: str | None = None) -> int:
        """Import a history, in runlane's form or OpenAI's, as a new thread. Return how many messages it has.

        A malformed one raises `InvalidJobError`. The same one again changes nothing, and another for a thread that
        exists raises `ConflictError`.
        """
        history = read_history(messages)
        store = partial(import_thread, self._history, Import.of(thread, tenant, history))
        await self._replicas.acknowledge(store, MAY_BE_IMPORTED, lambda _: [thread])
        return len(history)

    async def thread_file(self, thread: str, file_id: str, *, tenant: str | None = None) -> File:
        """Get a file that a conversation's messages name, with its bytes."""
        if file := await self._history.thread_file(thread_key(tenant, thread), file_id):
            return file
        await self._history.require_whole()
        raise NotFoundError(f"The thread {thread!r} has no file {file_id[:64]!r} for this tenant.")

    async def delete_thread(self, thread: str, *, tenant: str | None = None) -> None:
        """Forget a conversation. Its runs' own journals expire, or are deleted, by themselves."""
        await self._replicas.acknowledge_removal(partial(commands.delete_thread, self._history, thread, tenant))

    async def erase(
        self, *, tenant: str | None = None, timeout: float = 90.0, **filters: Unpack[EraseFilters]
    ) -> Erased:
        """Remove every copy of the runs that match, with their sub-agents and whole threads. Safe to repeat.

        No tenant means the runs that have none, and a tenant alone all that it has. Unfinished runs are cancelled
        first, and have `timeout` seconds to end.
        """
        subject = Subject.of(tenant, filters)
        return await self._replicas.acknowledge_removal(partial(erase, self._history, subject, timeout))

    async def unknown_keys(self, *, offset: int = 0, limit: int = 100) -> list[BusinessKey]:
        """List the business keys whose outcome is unknown, oldest first."""
        return await business_keys.unknown_keys(self._broker, max(offset, 0), page_size(limit))

    async def release_key(
        self, tool: str, key: str, *, tenant: str | None = None, done: bool = False, run_id: str | None = None
    ) -> None:
        """Say that the action did not happen, so that it may run again; or, with `done`, that it did.

        Given `run_id`, this raises `ConflictError` if the action has since been tried by another run.
        """
        await business_keys.release_key(self._replicas, tenant, tool, key, done, run_id)
