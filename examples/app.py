"""All the examples, as one app: `runlane worker runlane.examples.app`."""

from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import dataclass

from runlane.examples.office import Office
from runlane.examples.scheduling import calendar
from runlane.examples.store import Store
from runlane.examples.support import support
from runlane.examples.triage import classifier, triage
from runlane.worker import App


@dataclass
class Deps:
    """What tools reach as `ctx.deps`."""

    store: Store
    office: Office


async def lifespan() -> AsyncIterator[Deps]:
    with closing(Store()) as store:
        yield Deps(store, Office())


app = App([support, calendar, triage, classifier], lifespan=lifespan)
