"""One host agent for all generations, so that they share its fork servers and its other hosts."""

from collections import Counter

from supervisor.ipc.messages import AuxiliaryStatus
from supervisor.process.host import AuxiliaryReport, HostAgent, Process
from supervisor.tree.spec import ActorSpec, Environment

_Key = tuple[str, Environment]


class SharedHost:
    def __init__(self, host: HostAgent) -> None:
        # How many generations have prepared each actor.
        self.uses = Counter[_Key]()
        self._statuses: dict[tuple[str, str], AuxiliaryStatus] = {}
        self._report: AuxiliaryReport = lambda host, status: None
        host.report_auxiliaries(self._update)

    def report_to(self, report: AuxiliaryReport) -> None:
        """Only one generation lists the agent's own auxiliaries, so a loss is one event."""
        self._report = report
        for (host, _), status in self._statuses.items():
            report(host, status)

    def _update(self, host: str, status: AuxiliaryStatus) -> None:
        self._statuses[host, status.name] = status
        if status.state == "stopped":
            del self._statuses[host, status.name]
        self._report(host, status)


class HostShare:
    """One generation's HostAgent. Closing it releases only what no other generation uses."""

    def __init__(self, shared: SharedHost, host: HostAgent) -> None:
        self.name = host.name
        self._uses = shared.uses
        self.agent = host
        self._prepared: dict[str, ActorSpec] = {}

    def report_auxiliaries(self, report: AuxiliaryReport) -> None:
        """`SharedHost.report_to` does this instead."""

    def prepare(self, spec: ActorSpec) -> None:
        if spec.name not in self._prepared:
            self._prepared[spec.name] = spec
            self._uses[spec.name, spec.environment] += 1
        self.agent.prepare(spec)

    def forget(self, spec: ActorSpec) -> None:
        key = spec.name, self._prepared.pop(spec.name).environment
        self._uses[key] -= 1
        if not self._uses[key]:
            del self._uses[key]
            self.agent.forget(spec)

    async def reachable(self, spec: ActorSpec) -> None:
        await self.agent.reachable(spec)

    async def launch(self, spec: ActorSpec) -> Process:
        return await self.agent.launch(spec)

    async def close(self) -> None:
        for spec in list(self._prepared.values()):
            self.forget(spec)
