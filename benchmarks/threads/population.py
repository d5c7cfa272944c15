"""The threads to list, and the listings to ask for."""

from runlane.broker.connection.scripts import Script
from runlane.broker.keys import keys_of, thread_key
from runlane.broker.threads.importing import Import
from runlane.producers.transcripts import read_history

HISTORY = [
    {"role": "user", "content": "Where is my order? " * 5},
    {"role": "assistant", "content": "On its way. " * 50},
]
QUESTIONS = {
    "all tenants": {},
    "a tenant of 91,000": {"tenant": "large"},
    "a tenant of 90": {"tenant": "small-7"},
    "a user of 10": {"tenant": "large", "prefix": "user-777/"},
    "a prefix of 1,000": {"tenant": "large", "prefix": "user-33"},
    "a prefix of 10,000": {"tenant": "large", "prefix": "user-3"},
    "the oldest 2,000": {"tenant": "large", "prefix": "gone/"},
    "the next 8,000": {"tenant": "large", "prefix": "left/"},
    "the next 13,400": {"tenant": "large", "prefix": "left"},
    "the next 30,600": {"tenant": "large", "prefix": "past"},
    "the newest 45,000": {"tenant": "large", "prefix": "user"},
    "no such prefix": {"tenant": "large", "prefix": "nobody/"},
}


def whose(number):
    if number < 10_000:
        return "large", f"{'gone' if number < 2000 else 'left'}/{number}"
    if number % 10 == 0:
        return f"small-{number // 10 % 100}", f"user-{number % 7}/{number}"
    if number < 16_000:
        return "large", f"left-over/{number}"
    return "large", f"{'past' if number < 50_000 else 'user'}-{number * 7919 % 4507}/{number}"


def fill(redis, total):
    """Use the script behind `put_thread`, in a pipeline and with the same entry each time, so that it takes seconds."""
    script, keys = Script("threads/import"), keys_of("default", False)
    lines = Import.of("any", None, read_history(HISTORY)).lines
    digest = redis.script_load(script.command(keys)[1])
    for start in range(0, total, 1000):
        with redis.pipeline(transaction=False) as pipeline:
            for tenant, name in map(whose, range(start, start + 1000)):
                thread = {"thread_key": thread_key(tenant, name), "thread": name, "tenant": tenant}
                _, _, *arguments = script.command(keys, **thread, files={}, bytes=1000, keep=86_400_000)
                pipeline.evalsha(digest, *arguments, *lines)
            pipeline.execute()
