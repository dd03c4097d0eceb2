"""Presents all the hosts of a tree as one: tracks which are connected, and places the actors."""

import asyncio
from collections.abc import Collection, Iterable
from typing import Protocol
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from supervisor.cluster import messages as m
from supervisor.cluster.remote import RemoteHost
from supervisor.ipc import tcp
from supervisor.ipc.messages import AuxiliaryStatus
from supervisor.ipc.tcp import Site, TcpLink
from supervisor.process.host import AuxiliaryReport, HostLost, Process
from supervisor.process.local_host import LocalHost
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.events import Events
from supervisor.tree.spec import ActorSpec, Environment
from supervisor.tree.supervisor import StartRefused

# How long an agent may be silent while it imports or checks files, before it has actors.
_JOINING_SILENCE_S = 60.0
# How long to wait for a host's first connection, before trying the next host on an actor's list.
_FIRST_CALL_S = 60.0


class ClusterError(StartRefused):
    """The tree cannot start on this cluster. The message is one line."""


class Provision(Protocol):
    """What actors need of a host, such as their model. The runtime does not look inside."""

    welcome: m.Welcome

    def adapt(self, spec: ActorSpec, facts: bytes) -> ActorSpec:
        """The spec for a host whose agent answered the welcome with `facts`."""


class Hosts:
    """A HostAgent for several hosts. `agents` names the hosts from which an agent will connect.

    The supervisor's host may be among them. Its agent launches nothing, and only holds the cards
    that were reserved for the local actors.
    """

    def __init__(
        self, clock: AwakeClock, site: Site, agents: Collection[str], provision: Provision
    ) -> None:
        self.name = site.host
        self.site = site
        self.local = LocalHost(clock, site)
        self._listener, self.endpoint = tcp.listen(site.ip)
        self._clock = clock
        # What a host that joins is prepared for.
        self.provision = provision
        # By host: its facts for each provision that it has been prepared for.
        self._facts: dict[str, WeakKeyDictionary[Provision, bytes]] = {}
        self._version = m.version()
        self._agents = agents
        self._remotes: dict[str, RemoteHost] = {}
        self._links: set[TcpLink] = set()
        # An actor does not wait for one of these hosts if it has another.
        self._lost: set[str] = set()
        self._has_joined: set[str] = set()
        self._prepared: dict[tuple[str, Environment], tuple[ActorSpec, Provision]] = {}
        self._troubles: dict[str, str] = {}
        self._refusal: str | None = None
        self._changed = asyncio.Event()
        self._events = Events()
        self._server: asyncio.Server | None = None
        self.report: AuxiliaryReport = lambda host, status: None

    def report_auxiliaries(self, report: AuxiliaryReport) -> None:
        self.report = report
        self.local.report_auxiliaries(report)

    async def run(self, events: Events) -> None:
        """Accepts the agents' connections and watches them. Raises ClusterError."""
        self._events = events
        loop, began = asyncio.get_running_loop(), self._clock.now()
        self._server = await loop.create_server(self._answer, sock=self._listener)
        while self._refusal is None:
            for remote in self._remotes.values():
                limit_s = _JOINING_SILENCE_S if remote.facts is None else self.site.timeout_s
                if remote.silent_s >= limit_s:
                    remote.link.close(f"no word from its agent for {remote.silent_s:.1f} s")
            if self._clock.now() - began > _FIRST_CALL_S:
                for name in {*self._agents} - self._remotes.keys() - self._lost:
                    self.lose(name, "no agent has called; its cards may be in use (ray status)")
            await asyncio.sleep(m.report_interval_s(self.site))
        raise ClusterError(self._refusal)

    def lose(self, name: str, why: str) -> None:
        if name not in self._lost:
            self._lost.add(name)
            self._events.record("host_lost", name, why)
            self._changed.set()

    def refuse(self, name: str, why: str) -> None:
        """Rejects a host.

        That stops a starting tree, and a tree that has served goes on without it.
        """
        if name not in self._has_joined and name not in self._lost:
            self._refusal = f"the host {name} cannot join: {why}"
        elif self._troubles.get(name) != why:
            self._troubles[name] = why
            self._events.record("host_refused", name, why)

    def prepare(self, spec: ActorSpec, provision: Provision | None = None) -> None:
        provision = provision or self.provision
        self._prepared[spec.name, spec.environment] = spec, provision
        if self._is_there(name := self._choices(spec)[0], spec):
            if name == self.name:
                self.local.prepare(spec)
            else:
                self._remotes[name].link.post(m.Prepare(self._recipe(spec, name, provision)))

    def forget(self, spec: ActorSpec) -> None:
        _, provision = self._prepared.pop((spec.name, spec.environment), (spec, self.provision))
        self.local.forget(spec)
        for name, remote in self._remotes.items():
            if name != self.name and name in spec.hosts and remote.facts is not None:
                remote.link.post(m.Forget(self._recipe(spec, name, provision)))

    async def reachable(self, spec: ActorSpec) -> None:
        while self._choose(spec) is None:
            self._changed.clear()
            await self._changed.wait()

    def host_for(self, spec: ActorSpec) -> str:
        """Where the actor would be launched now. Raises HostLost."""
        if (name := self._choose(spec)) is None:
            raise HostLost(f"its host {self._choices(spec)[0]} is out of reach")
        return name

    async def facts(self, name: str, provision: Provision) -> bytes:
        """Prepares another host, unless that is done. Raises LaunchError."""
        if name not in self._remotes:
            raise HostLost(f"the host {name} is out of reach")
        known = self._facts[name]
        if provision not in known:
            known[provision] = await self._remotes[name].provide(provision.welcome)
        return known[provision]

    async def launch(self, spec: ActorSpec, provision: Provision | None = None) -> Process:
        if (name := self.host_for(spec)) == self.name:
            return await self.local.launch(spec)
        provision, remote = provision or self.provision, self._remotes[name]
        return await remote.launch(provision.adapt(spec, await self.facts(name, provision)))

    async def close(self) -> None:
        """Closes the port for agents. An agent that finds it closed exits."""
        if self._server is not None:
            self._server.close()
        self._listener.close()
        self._lost.update(self._agents)
        for link in self._links:
            link.close()
        await self.local.close()

    def _choices(self, spec: ActorSpec) -> tuple[str, ...]:
        return spec.hosts or (self.name,)

    def _choose(self, spec: ActorSpec) -> str | None:
        """The spec's first host that is not lost.

        Ranks that start in the same iteration of the event loop therefore get the same host.
        """
        for name in self._choices(spec):
            if self._is_there(name, spec):
                return name
            if name not in self._lost:
                break
        return None

    def _is_there(self, name: str, spec: ActorSpec) -> bool:
        if name == self.name:
            return name not in self._agents or name in self._has_joined or not cards(spec)
        remote = self._remotes.get(name)
        return remote is not None and remote.facts is not None and not remote.link.closed

    def _recipe(self, spec: ActorSpec, name: str, provision: Provision) -> m.Recipe:
        """A recipe depends only on the host, so its facts for any provision will do."""
        return m.Recipe.of(provision.adapt(spec, self._remotes[name].facts or b""))

    def _answer(self) -> TcpLink:
        remote: RemoteHost | None = None

        def greeted(hello: m.Hello) -> None:
            nonlocal remote
            if hello.host not in self._agents or hello.host in self._remotes:
                link.close()  # the agent retries, and by then its dead predecessor is detected
            elif hello.version != self._version:
                why = f"it runs Vigil {hello.version}, and the supervisor runs {self._version}"
                self._dismiss(hello.host, link, why)
            else:
                remote = self._welcome(hello.host, link)

        def lost(cause: str) -> None:
            self._links.discard(link)
            if remote is not None:
                del self._remotes[remote.name]
                if self._refusal is None:
                    self.lose(remote.name, cause)
                remote.lost(cause)
                for status in remote.auxiliaries.values():
                    self.report(remote.name, replace(status, state="stopped"))

        link = TcpLink(self.site, self._clock, m.Hello, greeted, lost)
        self._links.add(link)
        return link

    def _dismiss(self, name: str, link: TcpLink, why: str) -> None:
        self.refuse(name, why)
        link.expect(object, lambda message: None)
        link.post(m.Dismiss(why))

    def _welcome(self, name: str, link: TcpLink) -> RemoteHost:
        def receive(message: m.FromAgent) -> None:
            match message:
                case m.Joined(facts):
                    self._facts[name] = WeakKeyDictionary({provision: facts})
                    self._join(remote, message)
                case m.Unfit(why):
                    self._dismiss(name, link, why)
                case AuxiliaryStatus():
                    remote.auxiliaries[message.name] = message
                    self.report(name, message)
                case _:
                    remote.receive(message)

        provision = self.provision
        remote = RemoteHost(name, link, self._clock, m.report_interval_s(self.site))
        self._remotes[name] = remote
        link.expect(m.FromAgent, receive)
        link.post(m.Welcome() if name == self.name else provision.welcome)
        return remote

    def _join(self, remote: RemoteHost, joined: m.Joined) -> None:
        name, remote.facts, remote.heard_at = remote.name, joined.facts, self._clock.now()
        if name == self.name and name not in self._has_joined:
            self.local.variables = joined.cards
        self._has_joined.add(name)
        remote.was_lost = name in self._lost
        self._lost.discard(name)
        self._troubles.pop(name, None)
        self._events.record("host_joined", name, f"Vigil {self._version}")
        for spec, provision in list(self._prepared.values()):
            if self._choices(spec)[0] == name:
                self.prepare(spec, provision)
        self._changed.set()


class ProvisionedHosts:
    """`Hosts` as the HostAgent of one generation, whose actors need their own provision."""

    def __init__(self, hosts: Hosts, provision: Provision) -> None:
        self.name = hosts.name
        self._hosts = hosts
        self._provision = provision
        self.report_auxiliaries = hosts.report_auxiliaries
        self.forget, self.reachable, self.close = hosts.forget, hosts.reachable, hosts.close

    async def provide(self, specs: Iterable[ActorSpec]) -> None:
        """Prepares the hosts of these actors, before any is launched. Raises LaunchError."""
        names = set()
        for spec in specs:
            try:
                names.add(self._hosts.host_for(spec))
            except HostLost as error:
                raise HostLost(f"{spec.name} cannot start, since {error}") from None
        asked = (self._hosts.facts(name, self._provision) for name in names - {self.name})
        await asyncio.gather(*asked)

    def welcome_others(self) -> None:
        """From now on, a host must suit this generation to join."""
        self._hosts.provision = self._provision

    def prepare(self, spec: ActorSpec) -> None:
        self._hosts.prepare(spec, self._provision)

    async def launch(self, spec: ActorSpec) -> Process:
        return await self._hosts.launch(spec, self._provision)


def cards(spec: ActorSpec) -> list[tuple[str, int]]:
    """The kind and the index of each device such as "npu:3"."""
    parts = (device.partition(":") for device in spec.devices)
    return [(kind, int(index)) for kind, _, index in parts if index]
