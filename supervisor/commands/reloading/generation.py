"""A generation is the supervision tree of one release, with an API and workers of its own.

Its actors hear of no other generation's. So a request that an API has accepted meets only that
generation's tokenizer, template and workers, whether it is resumed, moved or drained.
"""

import dataclasses
import platform
from collections.abc import Iterable
from functools import partial
from importlib import metadata
from pathlib import Path

from msgspec.structs import replace

from actors.args import ApiArgs
from actors.planning.download import explain_crash
from actors.planning.reload_plan import ESSENTIAL
from actors.planning.scaling import Scaling
from actors.topology import API
from conf.loader import ConfError, render
from conf.schema import Conf
from npu.platform import cards, errors
from supervisor import __version__
from supervisor.admin.stand_in import stand_in
from supervisor.commands.reloading.release import Release
from supervisor.commands.reloading.shared_host import HostShare
from supervisor.ipc.messages import Census, TakeOver
from supervisor.process.host import Ending
from supervisor.runtime.clock import AwakeClock
from supervisor.telemetry.counters import continued
from supervisor.telemetry.events import Events
from supervisor.telemetry.incidents import Incidents
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.post_mortem import Devices
from supervisor.tree.reconfigure import Changes
from supervisor.tree.spec import ActorSpec, Intensity
from supervisor.tree.supervisor import Supervisor

_PACKAGES = ("torch", "torch_npu", "triton", "transformers", "tokenizers", "llguidance", "ray")


class Generation(Supervisor):
    def __init__(
        self,
        release: Release,
        scaling: Scaling,
        host: HostShare,
        clock: AwakeClock,
        events: Events,
        predecessor: "Generation | None" = None,
    ) -> None:
        """Raises ConfError."""
        settings = release.conf.supervisor
        super().__init__(
            scaling.tree(scaling.counts),
            host,
            clock,
            Intensity(settings.max_restarts, settings.restart_window_s, settings.give_up_after_s),
            restart_hung=settings.on_hang == "restart",
            devices=_Cards(host.name),
            incidents=_incidents(release.conf),
            explain_crash=partial(explain_crash, release.model),
            events=events,
        )
        self.number = events.generation
        self.agent = host.agent
        # Why the tree has ended, if it did so by itself.
        self.failure: str | None = None
        self.release = release
        self.scaling = scaling
        self.changes = Changes(self, scaling, settings.drain_s)
        self._is_first = predecessor is None
        self._predecessor = predecessor
        self._counted_before = Census()
        self._holds_api_back = False
        if predecessor is not None:
            self.policy.assume_served()
            self.integrity.card_verdicts = predecessor.integrity.card_verdicts

    @property
    def api(self) -> Incarnation | None:
        """The latest API, if it is ready."""
        incarnation = self.registry.replica_sets[API].incarnations.get(API)
        return incarnation if incarnation is not None and incarnation.serving else None

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    @property
    def is_whole(self) -> bool:
        return all(self.state(name) in ("ready", "stopped") for name in self.registry.specs)

    def may_serve(self, but: str | None = None) -> bool:
        """Whether a decode replica, or another of the stage of `but`, serves or is on its way."""
        registry = self.registry
        stage = "decode" if but is None else registry.role(but)
        return any(
            self.state(first) not in ("failed", "stopped")
            for replica, (first, *_) in registry.members.items()
            if replica != but and registry.role(replica) == stage
        )

    def can_spare(self, replica: str) -> bool:
        """Whether every request can be served without it, as far as it is with it."""
        registry = self.registry
        is_needed = registry.role(replica) in ESSENTIAL and not self.changes.has_stand_in(replica)
        return not (is_needed and registry.is_serving(registry.replica_sets[replica]))

    def stopped(self) -> set[str]:
        """The replicas that were stopped, or that were given up because their card is unfit."""
        return {
            replica
            for replica, (first, *_) in self.registry.members.items()
            if self.state(first) == "stopped" or self.policy.is_retired(first)
        }

    def workers(self) -> list[str]:
        """The replicas of the stages, apart from those that are stopped."""
        registry, stopped = self.registry, self.stopped()
        replicas = (name for name in registry.replicas if name not in stopped)
        return [name for name in replicas if registry.role(name) in self.changes.counts]

    def why_not_starting(self) -> str | None:
        """The cause, if a replica has died before it was ready, or keeps dying, or has no host."""
        if self.has_ended:
            return self.failure or "it was stopped"
        for name, replica_set in self.registry.replica_sets.items():
            down, state = replica_set.last_down, self.state(self.registry.members[name][0])
            never_served = not replica_set.died_serving and state != "ready"
            if down is not None and (never_served or state == "failed"):
                return f"{down.origin.who.name}: {down.origin.detail}"
            if state == "failed":
                return f"{name}: an actor that it needs is stopped or has failed"
        for each in self.registry.everyone():
            waited_s = self.clock.now() - each.born_at
            if not (each.process or each.down) and waited_s > each.spec.timeouts.load_timeout_s:
                return f"{each.who.name}: it could not be launched in {waited_s:.0f} s"
        return None

    def hold(self, replicas: Iterable[str]) -> None:
        """Keeps those of these replicas that the tree has from starting. Call it before `run`."""
        for replica in self.registry.members.keys() & replicas:
            self.policy.hold(self.registry.members[replica][0])

    def configure(self, release: Release) -> None:
        """Adopts a release with the same workers. It applies to each actor that starts from now."""
        self.release = release
        self.scaling.configure(release.conf)
        self.reshape(self.scaling.tree(self.changes.counts))

    def hold_api_back(self) -> None:
        """An API that starts from now on accepts no connection until it is told to take over."""

        def held(spec: ActorSpec) -> ActorSpec:
            assert isinstance(spec.args, ApiArgs)
            return dataclasses.replace(spec, args=replace(spec.args, takes_over=True))

        self._holds_api_back = True
        root = self.scaling.tree(self.changes.counts)
        api = next(child for child in root.children if child.name == API)
        assert isinstance(api, ActorSpec)
        children = tuple(held(api) if child is api else child for child in root.children)
        self.reshape(dataclasses.replace(root, children=children))

    def let_api_accept(self) -> None:
        self._holds_api_back = False
        self.reshape(self.scaling.tree(self.changes.counts))

    def keep_stand_in(self) -> None:
        """Call this once, when the port becomes this generation's."""
        self.tasks.permanent(
            "the API's stand-in", lambda: stand_in(self, API, lambda: self.release.api_tls)
        )

    def forget_predecessor(self) -> None:
        """Keeps only the counts of a predecessor that has ended."""
        if self._predecessor is not None:
            self._counted_before, self._predecessor = self._predecessor.census(), None

    def census(self) -> Census:
        """Its counters go on from the earlier generations', so that no metric falls."""
        if self._is_first:
            return super().census()
        before = self._predecessor.census() if self._predecessor else self._counted_before
        # The server has started long ago, so /ready does not wait for an optional stage.
        return replace(continued(super().census(), before), starting=[])

    def ready(self, incarnation: Incarnation, address: str) -> None:
        super().ready(incarnation, address)
        if incarnation.who.name == API and not self._holds_api_back:
            incarnation.tell(TakeOver())  # it may have been launched while it was held back

    def refused(self, incarnation: Incarnation, ending: Ending) -> bool:
        """An actor that can never start ends only the server's first start."""
        return self._is_first and super().refused(incarnation, ending)


class _Cards(Devices):
    """Diagnoses this host's cards. The driver's tools and logs know nothing of other hosts."""

    def __init__(self, own_host: str) -> None:
        self._own_host = own_host

    def is_memory_fault(self, cause: str) -> bool:
        return errors.is_memory_fault(cause)

    def health(self, host: str, device: str) -> str:
        if host != self._own_host or device == "cpu":
            return f"{device} of {host}"
        return f"{device}, physical id {cards.physical_id(device)}; {cards.health_line(device)}"

    def log_tail(self, host: str, device: str, pid: int) -> str:
        return cards.log_tail(device, pid) if host == self._own_host and device != "cpu" else ""


def _incidents(conf: Conf) -> Incidents | None:
    if (folder := conf.log.incident_dir) is None:
        return None
    versions = [f"vigil {__version__}", f"python {platform.python_version()}", platform.platform()]
    for package in _PACKAGES:
        versions += [f"{package} {each.version}" for each in metadata.distributions(name=package)]
    common = {"conf.toml": render(conf), "versions.txt": "\n".join(versions) + "\n"}
    try:
        return Incidents(Path(folder).expanduser(), conf.log.max_incidents, common)
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfError(f"cannot write to {folder} (log.incident_dir): {cause}") from None
