"""The far end of a `Version`: a process with a client, and a worker and a gateway that start and stop on request.

Each line of input is one call as JSON, and each line of output is its value or its error.
"""

import asyncio
import inspect
import json
import sys
from contextlib import AsyncExitStack, aclosing

from pydantic_core import to_json

from runlane.producers import Client, Delivery, Run
from runlane.worker.testing import embedded
from tests.upgrade.app import app


class Peer:
    def __init__(self, url):
        self.url, self.client, self._services = url, Client(url), AsyncExitStack()

    async def start_worker(self, **settings):
        await self._services.enter_async_context(embedded(app, redis=self.url, **settings))

    async def start_gateway(self, **settings):
        from runlane.web import GatewaySettings, serving  # slow to import, and seldom needed

        gateway = serving(GatewaySettings(redis=self.url, port=0, **settings))
        return (await self._services.enter_async_context(gateway)).url

    async def stop(self):
        await self._services.aclose()

    async def call(self, path, run, args, options):
        target = self.client.get_run(run["id"], tenant=run["tenant"]) if run else self
        for name in path:
            target = getattr(target, name)
        take, ack = options.pop("take", None), options.pop("ack", True)
        value = target(*args, **options)
        if inspect.isasyncgen(value):
            return await first_items(value, take, ack)
        return await value if inspect.isawaitable(value) else value


async def first_items(stream, count, ack):
    items = []
    async with aclosing(stream):
        async for item in stream:
            if isinstance(item, Delivery):
                if ack:
                    await item.ack()
                item = item.result
            items.append(item)
            if len(items) == count:
                break
    return items


def handle_as_json(run: Run):
    return {"$run": {"id": run.id, "tenant": run.tenant}}


async def main(url):
    peer, replies = Peer(url), sys.stdout
    sys.stdout = sys.stderr
    while line := await asyncio.to_thread(sys.stdin.readline):
        try:
            async with asyncio.timeout(30):
                reply = {"value": await peer.call(**json.loads(line))}
        except Exception as error:
            kinds = ", ".join(kind.__name__ for kind in type(error).__mro__ if issubclass(kind, Exception))
            reply = {"error": f"{kinds}: {error}"}
        print(to_json(reply, fallback=handle_as_json).decode(), file=replies, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
