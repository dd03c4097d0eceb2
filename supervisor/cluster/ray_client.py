"""The supervisor's side of Ray. It talks to the cluster through a replaceable client process."""

import asyncio
import os
import secrets
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

import msgspec
from msgspec.structs import replace

from supervisor.cluster.hosts import ClusterError, Hosts, Provision, cards
from supervisor.cluster.messages import Invitation
from supervisor.ipc.tcp import Site
from supervisor.process.auxiliary import Auxiliaries
from supervisor.process.auxiliary_process import AuxiliaryLost, AuxiliarySpec
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry import logs
from supervisor.telemetry.events import Events
from supervisor.tree.spec import ActorSpec

LABEL = "vigil-host"
_RESOURCES = {"cuda": "GPU", "npu": "NPU"}
_SURVEY_S = 60.0
_RETRY_S = 5.0


class Node(msgspec.Struct, frozen=True):
    id: str
    label: str | None
    ip: str
    alive: bool
    cards: dict[str, int]


class Survey(msgspec.Struct, frozen=True, tag=True):
    own: Node
    # The nodes that have a label, dead ones included.
    labelled: list[Node]


class Trouble(msgspec.Struct, frozen=True, tag=True):
    host: str
    why: str
    node_lost: bool = False


class AgentSpec(msgspec.Struct, frozen=True):
    invitation: Invitation
    # None for the node of the supervisor.
    label: str | None
    cards: dict[str, int]


class AgentSpecs(msgspec.Struct, frozen=True):
    tree: str
    agents: list[AgentSpec]


def one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return " ".join(str(error).split())[:500] or type(error).__name__


def own_name(survey: Survey, listed: Collection[str]) -> str:
    name = socket.gethostname()
    return survey.own.label or (survey.own.ip if name in listed else name)


def check_labels(survey: Survey, listed: Iterable[str]) -> None:
    known = sorted({str(node.label) for node in survey.labelled})
    for label in listed:
        if label not in known:
            others = f"its nodes have {', '.join(known)}" if known else "no node has that label"
            raise ClusterError(f"no node of the Ray cluster has {LABEL}={label}; {others}")
        ips = sorted(node.ip for node in survey.labelled if node.alive and node.label == label)
        if len(set(ips)) > 1:
            raise ClusterError(f"several nodes have {LABEL}={label}: {', '.join(ips)}")


def reservations(survey: Survey, own: str, specs: Iterable[ActorSpec]) -> dict[str, dict[str, int]]:
    """The hosts that need an agent, and their cards by Ray's names. Raises ClusterError."""
    needs: dict[str, dict[str, int]] = {}
    for spec in specs:
        for host in spec.hosts or (own,):
            counts = needs.setdefault(host, {})
            for kind, index in cards(spec):
                counts[_RESOURCES[kind]] = max(index + 1, counts.get(_RESOURCES[kind], 0))
    nodes = {node.label: node for node in survey.labelled if node.alive} | {own: survey.own}
    for host, counts in needs.items():
        for kind, count in counts.items():
            if host in nodes and (has := nodes[host].cards[kind]) < count:
                raise ClusterError(f"the host {host} needs {count} {kind}, and Ray counts {has}")
    return {host: counts for host, counts in needs.items() if counts or host != own}


class RayClient:
    """Use it on the main thread, in this order: `connect`, `hosts`, `run`.

    Each of them raises ClusterError.
    """

    def __init__(self, address: str) -> None:
        self._address = address

    async def connect(self, listed: Collection[str]) -> str:
        """Returns the name of the supervisor's own host."""
        if find_spec("ray") is None:
            raise ClusterError("cluster.ray_address needs Ray: pip install 'vigil-serve[ray]'")
        self._auxiliaries = Auxiliaries("supervisor", AwakeClock())
        entry = "supervisor.cluster.ray_process:serve"
        spec = AuxiliarySpec("ray-client", "ray_client", entry, self._address)
        self._client = self._auxiliaries.start(spec)
        self._survey = await self._await_survey()
        check_labels(self._survey, listed)
        self._own = own_name(self._survey, listed)
        return self._own

    def hosts(
        self, clock: AwakeClock, specs: Iterable[ActorSpec], provision: Provision, timeout_s: float
    ) -> Hosts:
        self._needs = reservations(self._survey, self._own, specs)
        site = Site(self._own, self._survey.own.ip, secrets.token_bytes(32), timeout_s)
        try:
            self._hosts = Hosts(clock, site, self._needs.keys(), provision)
        except OSError as error:
            cause = f"cannot listen on {site.ip}: {os.strerror(error.errno or 0)}"
            raise ClusterError(f"the supervisor must run on a Ray node; {cause}") from None
        return self._hosts

    async def run(self, events: Events) -> None:
        """Keeps an agent on each host, and watches them, until it is cancelled."""
        self._auxiliaries.report_to(partial(self._hosts.report, self._own))
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._hosts.run(events))
                tasks.create_task(self._place(self._hosts, events))
        except* ClusterError as refusals:
            raise refusals.exceptions[0] from None

    async def _place(self, hosts: Hosts, events: Events) -> None:
        for name in self._needs.keys() - {hosts.name}:
            if not any(node.alive and node.label == name for node in self._survey.labelled):
                hosts.lose(name, "its Ray node is dead")
        tree = secrets.token_hex(8)
        try:
            while True:
                agents = [
                    self._agent_spec(hosts, name, counts) for name, counts in self._needs.items()
                ]
                await self._follow(hosts, AgentSpecs(tree, agents))
                await self._reconnect(events)
        finally:
            self._client.stop()

    async def _reconnect(self, events: Events) -> None:
        why, said = "Ray's client was lost", ""
        while True:
            if why != said:
                events.record("ray_lost", "ray", f"{why}; trying again")
            try:
                self._survey = await self._await_survey()
                return
            except ClusterError as error:
                why, said = str(error), why
            await asyncio.sleep(_RETRY_S)

    def _agent_spec(self, hosts: Hosts, name: str, counts: dict[str, int]) -> AgentSpec:
        label = None if name == hosts.name else name
        site, log_format = replace(hosts.site, host=name), os.environ.get(logs.FORMAT_VARIABLE)
        return AgentSpec(Invitation(site, hosts.endpoint, log_format), label, counts)

    async def _follow(self, hosts: Hosts, agents: AgentSpecs) -> None:
        """Returns when the client has died."""
        with suppress(AuxiliaryLost):
            await self._process.send(agents)
            while True:
                trouble = await self._process.receive(Trouble)
                if not trouble.node_lost:  # the agent's own link reported a lost node long ago
                    hosts.refuse(trouble.host, trouble.why)

    async def _await_survey(self) -> Survey:
        """Asks the current client process to connect, and replaces the process if it cannot."""
        try:
            self._process = self._client.process()
            await self._process.send(None)
            answer = await asyncio.wait_for(self._process.receive(Survey | Trouble), _SURVEY_S)
        except TimeoutError:
            answer = Trouble("", f"no answer in {_SURVEY_S:g} s")
            self._process.kill("stalled", answer.why)
        except (AuxiliaryLost, OSError) as error:
            answer = Trouble("", f"Ray's client was lost: {error}")
        else:
            if isinstance(answer, Survey):
                return answer
            self._process.kill("requested", answer.why)
        raise ClusterError(f"cannot use the Ray cluster at {self._address}: {answer.why}")
