"""Middleware made from plain functions, one that redacts a marker, and a run that it was added to."""

from runlane.schemas import Text
from runlane.worker import Agent, App, Blocked, Middleware, ask_user
from runlane.worker.models import ModelError
from runlane.worker.testing import ScriptedModel, call, embedded

MARKER = "m4rk3r" + "-to-redact"


def hooks(timeout=30, **functions):
    """`hooks(on_input=function)`, where the function is async and takes no `self`."""
    methods = {name: staticmethod(function) for name, function in functions.items()}
    return type("Guard", (Middleware,), {"timeout": timeout, **methods})()


def clean(text):
    if "forbidden" in text:
        raise Blocked("Not here.")
    return text.replace(MARKER, "[gone]")


class Redact(Middleware):
    def __init__(self):
        self.seen = []

    async def on_input(self, ctx, input):
        self.seen.append(input)
        if isinstance(input, str):
            return clean(input)
        return [Text(text=clean(part.text)) if isinstance(part, Text) else part for part in input]


async def retried_under_redaction(url):
    """The id of a retry with `Redact`, of a run that was given the marker without it. No other worker has its queue."""
    model = ScriptedModel([call(ask_user, question="Card?"), ModelError("No."), "Noted"])
    agents = [Agent("redacted", model=model, tools=[ask_user])]
    async with embedded(App(agents), redis=url, queue="own") as client:
        run = await client.submit("redacted", "Hello", queue="own")
        await run.wait(30)
        [question] = await run.pending()
        await run.answer(question.id, MARKER)
        await run.result(30)
    async with embedded(App(agents, middleware=[Redact()]), redis=url, queue="own") as client:
        retry = await client.get_run(run.id).retry()
        await retry.result(30)
        return retry.id


def everything_in(redis):
    """Each key's name and contents, as text."""
    readers = {
        b"string": redis.get,
        b"hash": redis.hgetall,
        b"set": redis.smembers,
        b"list": lambda key: redis.lrange(key, 0, -1),
        b"zset": lambda key: redis.zrange(key, 0, -1),
        b"stream": redis.xrange,
        b"none": lambda key: None,
    }
    return {key: repr((key, readers[redis.type(key)](key))) for key in redis.scan_iter()}


def keys_with(redis, text):
    return [key for key, contents in everything_in(redis).items() if text in contents]
