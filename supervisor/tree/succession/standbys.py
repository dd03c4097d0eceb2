"""When a replica's standby starts, takes over and ends.

A standby is a successor that has done all of its start beside the incarnation that serves.
"""

from collections.abc import Iterator

from supervisor.tree.incarnation import Incarnation
from supervisor.tree.registry import Registry
from supervisor.tree.replica_set import ReplicaSet
from supervisor.tree.restart_policy import FIRST_BACKOFF_S, LONGEST_BACKOFF_S


def due(registry: Registry, now: float) -> Iterator[ReplicaSet]:
    """The replica sets whose standbys should start now.

    A set serves for a moment first, so that the start does not slow the resumed requests.
    """
    for name, replica_set in registry.replica_sets.items():
        if not registry.specs[registry.members[name][0]].standby:
            continue
        standbys = replica_set.standbys.values()
        if standbys and all(each.is_up for each in standbys):
            replica_set.standby_backoff_s = 0.0
        is_settled = registry.is_serving(replica_set) and not replica_set.on_trial
        if not is_settled or not all(each.gone for each in standbys):
            replica_set.standby_at = None
        elif replica_set.standby_at is None:
            wait_s = min(2 * replica_set.standby_backoff_s or FIRST_BACKOFF_S, LONGEST_BACKOFF_S)
            replica_set.standby_backoff_s, replica_set.standby_at = wait_s, now + wait_s
        elif now >= replica_set.standby_at:
            yield replica_set


def unwanted(registry: Registry) -> Iterator[tuple[Incarnation, str]]:
    """The standbys that can never take over, each with the cause."""
    for replica_set in registry.all_replica_sets():
        for standby in replica_set.standbys.values():
            if replica_set in registry.relieved:
                yield standby, "its replica is being replaced"
            elif standby.lineage != replica_set.lineage:
                yield standby, "the state that it would inherit was discarded"
