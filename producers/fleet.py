"""The fleet as a whole, for operators."""

from runlane.broker import keys
from runlane.broker.link import Link


class Fleet:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def pause(self, queue: str) -> None:
        await self._link.call("SADD", keys.PAUSED, queue)

    async def resume(self, queue: str) -> None:
        await self._link.call("SREM", keys.PAUSED, queue)
