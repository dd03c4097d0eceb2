"""The generations of one server: the one that gets new requests, and during a reload another."""

import asyncio
import socket
from collections.abc import Mapping

from actors.planning.devices import Placement
from actors.planning.download import ModelProvision
from actors.planning.scaling import Scaling
from actors.topology import WEIGHTS
from conf.schema import Conf
from supervisor.cluster.hosts import Hosts, ProvisionedHosts
from supervisor.commands.reloading.generation import Generation
from supervisor.commands.reloading.release import Release
from supervisor.commands.reloading.shared_host import HostShare, SharedHost
from supervisor.process.host import HostAgent
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.events import Events
from supervisor.tree.tasks import Tasks

# After the drain, for the last errors to reach their clients.
_DRAIN_SLACK_S = 5.0


class Generations:
    def __init__(
        self,
        release: Release,
        scaling: Scaling,
        host: HostAgent,
        clock: AwakeClock,
        listener: socket.socket,
        own_host: str | None,
    ) -> None:
        self.clock = clock
        self.events = Events()
        # For the work that outlasts a generation.
        self.tasks = Tasks(self.events, self._fail)
        self.is_stopping = False
        self._host, self._shared = host, SharedHost(host)
        self._listener, self._own_host = listener, own_host
        self._running: dict[Generation, asyncio.Task[None]] = {}
        self._ended = asyncio.Future[BaseException | None]()
        self._last_number = 1
        if isinstance(host, Hosts):
            host = ProvisionedHosts(host, host.provision)
        share = HostShare(self._shared, host)
        self.current = Generation(release, scaling, share, clock, self.events)
        self.make_current(self.current)

    @property
    def others(self) -> list[Generation]:
        return [each for each in self._running if each is not self.current]

    async def run(self) -> None:
        """Returns after `stop`, or raises what ended the current generation."""
        self.launch(self.current)
        try:
            if (error := await self._ended) is not None:
                raise error
        finally:
            self.stop()
            await asyncio.gather(*self._running.values())
            await self.tasks.cancel()
            await self._host.close()

    def scaling(self, release: Release, conf: Conf, kept: Mapping[str, Placement] = {}) -> Scaling:
        return Scaling(conf, release.model, self._listener, self._own_host, kept)

    def successor(self, release: Release, scaling: Scaling) -> Generation:
        """A generation that has not been launched. Raises ConfError."""
        host = self._host
        if isinstance(host, Hosts):
            host = ProvisionedHosts(host, ModelProvision(release.conf, release.model))
        events = self.events.of_generation(self._last_number + 1)
        share = HostShare(self._shared, host)
        successor = Generation(release, scaling, share, self.clock, events, self.current)
        successor.provide(WEIGHTS)
        return successor

    def launch(self, generation: Generation) -> None:
        async def supervise() -> None:
            try:
                await generation.run()
            except Exception as error:
                generation.failure = str(error)
                if generation is self.current:
                    self._fail(error)
                else:
                    generation.events.record("failed", "root", f"its tree has ended: {error}")
            finally:
                del self._running[generation]

        self._last_number = generation.number
        self._running[generation] = asyncio.create_task(supervise())
        if self.is_stopping:
            generation.stop()

    def make_current(self, generation: Generation) -> None:
        self.current = generation
        self._shared.report_to(generation.auxiliaries.update)
        generation.keep_stand_in()
        if isinstance(generation.agent, ProvisionedHosts):
            generation.agent.welcome_others()

    async def end(self, generation: Generation) -> None:
        """Returns when its processes are gone."""
        generation.stop()
        if (task := self._running.get(generation)) is not None:
            await asyncio.shield(task)

    async def drain(self) -> None:
        async def drain(generation: Generation) -> None:
            settings = generation.release.conf.supervisor
            await generation.drain(settings.drain_delay_s + settings.drain_s + _DRAIN_SLACK_S)

        self.is_stopping = True
        await asyncio.gather(*map(drain, self._running))
        self.stop()

    def stop(self, *, at_once: bool = False) -> None:
        self.is_stopping = True
        for generation in self._running:
            generation.stop(at_once=at_once)
        if not self._ended.done():
            self._ended.set_result(None)

    def _fail(self, error: BaseException) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
        for generation in self._running:
            generation.stop(error)
