"""Has two store clients run a relay's calls: one sends, while the other receives."""

import asyncio
from contextlib import suppress

from actors.transfer.remote.receiver import Receiver
from actors.transfer.remote.relay import StoreRelay
from actors.transfer.remote.sender import SWEEP_RETRY_S, Sender
from actors.transfer.remote.store_calls import Connect
from actors.transfer.remote.store_client import StoreClient
from conf.schema import TransferConf
from supervisor.process.auxiliary import Auxiliaries
from supervisor.runtime.actor import CannotStart
from supervisor.runtime.context import Context

_CONNECT_TRIES = 3


class StoreClients:
    def __init__(
        self, context: Context, conf: TransferConf, relay: StoreRelay, arena_fd: int
    ) -> None:
        self._context = context
        self._conf = conf
        self._relay = relay
        auxiliaries = Auxiliaries(context.who.name, context.clock, context.tell_supervisor)
        self._sides: list[tuple[Sender | Receiver, StoreClient, asyncio.Event]] = [
            (side, StoreClient(conf, arena_fd, auxiliaries, name), asyncio.Event())
            for side, name in ((relay.sender, "store-sender"), (relay.receiver, "store-receiver"))
        ]

    async def start(self) -> None:
        # Only the first start requires the store. Later, an outage fails just the requests that
        # need it.
        if self._context.who.incarnation == 0:
            for _, store_client, _ in self._sides:
                await self._connect(store_client)
        for side in self._sides:
            self._context.spawn(self._run(*side))

    def wake(self) -> None:
        for _, _, changed in self._sides:
            changed.set()

    async def _connect(self, store_client: StoreClient) -> None:
        for _ in range(_CONNECT_TRIES):
            if (failure := await store_client.run(Connect())) is None:
                return
        store = f"the {self._conf.backend} store at {self._conf.address} (transfer.address)"
        raise CannotStart(f"{store} cannot be used: {failure}")

    async def _run(
        self, side: Sender | Receiver, store_client: StoreClient, changed: asyncio.Event
    ) -> None:
        while True:
            if (store_call := side.next(self._context.clock.now())) is not None:
                self._relay.done(side, await store_client.run(store_call))
                continue
            changed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_RETRY_S):
                    await changed.wait()
