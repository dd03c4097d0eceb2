"""The actors that use memory which another actor owns, as workers use their keeper's.

A dependent ends with its owner. An owner outlives its dependents, unless its memory may be what
killed one.
"""

from collections.abc import Callable

from supervisor.ipc.messages import Dependents
from supervisor.tree.incarnation import Incarnation
from supervisor.tree.registry import Registry


class Dependencies:
    def __init__(self, registry: Registry, is_memory_fault: Callable[[str], bool]) -> None:
        self._registry = registry
        self._is_memory_fault = is_memory_fault
        self._newest = 0
        self._told: dict[Incarnation, Dependents] = {}

    def dependents_of(self, owner: Incarnation) -> list[Incarnation]:
        return [each for each in self._registry.everyone() if self._uses(each, owner)]

    def suspects(self, dead: Incarnation) -> list[tuple[Incarnation, str]]:
        """The owners that must be replaced after the verdict on `dead`, each with the cause."""
        assert dead.down is not None
        if not (why := self._suspicion(dead)):
            return []
        is_on_group = dead.down.cause is not None
        peers = self._registry.replica_set_of(dead).peers_of(dead).values()
        accused = list(peers) if is_on_group else [dead]
        owners = self._registry.serving()
        return [(owner, why) for owner in owners if any(self._uses(it, owner) for it in accused)]

    def tell_owners(self, is_stopped: Callable[[str], bool]) -> None:
        """Tells each owner whose state is still wanted, if that has changed."""
        registry = self._registry
        told, self._told = self._told, {}
        self._newest = max(self._newest, *(each.lineage for each in registry.all_replica_sets()))
        for owner in registry.serving():
            if not (names := registry.dependents.get(owner.who.name)):
                continue
            lineages = {each.lineage for each in registry.unreaped}
            for replica_set in registry.all_replica_sets():
                hosts = {each.host for each in replica_set.incarnations.values()}
                if hosts <= {"", owner.host}:
                    lineages.add(replica_set.lineage)
            expected = [name for name in names if not is_stopped(name)]
            self._told[owner] = notice = Dependents(sorted(lineages), self._newest, expected)
            if notice != told.get(owner):
                owner.tell(notice)

    def _uses(self, dependent: Incarnation, owner: Incarnation) -> bool:
        names = self._registry.dependents.get(owner.who.name, ())
        return owner.up is not None and dependent.who.name in names and dependent.host == owner.host

    def _suspicion(self, dead: Incarnation) -> str:
        down, why = dead.down, dead.implicates
        assert down is not None
        if down.reason == "corrupt" or self._is_memory_fault(down.detail):
            return down.detail
        is_own_doing = down.reason in ("crashed", "silent", "stalled") and not down.external
        if not why or not is_own_doing or dead.is_standby:
            return ""
        replica_set = self._registry.replica_set_of(dead)
        was_excused, replica_set.excused = replica_set.excused, bool(down.subject)
        # The request that it was working on is the likelier cause, but not twice in a row.
        return why if was_excused or not down.subject else ""
